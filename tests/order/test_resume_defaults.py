"""What a resume takes from the state, and what version 3 binds."""

import json

import numpy as np
import pytest

import aiotfrec
from aiotfrec import Mix, Pack, Shard, Shuffle, Source, stream

from support import (
    ID,
    batches,
    example,
    flat,
    flip,
    head_and_state,
    ids,
    make_files,
    offset_of,
    until_error,
    write,
)

KINDS = {"plain": {}, "rows": {"flat_map": lambda record: {"id": [record["id"]]}}}
any_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
SMALL = Shuffle(0, 300_000)


@any_kind
@pytest.mark.parametrize(
    "began",
    [
        {"first_epoch": 1},
        {"indexed": True},
        {"indexed": False},
        {"shuffle": Shuffle(0, 300_000, run_bytes=600_000)},
    ],
    ids=str,
)
def test_an_option_that_is_left_out_is_the_states(tmp_path, kind, began):
    files, options = (
        make_files(tmp_path, [30, 30], 30_000),
        kind | {"shuffle": SMALL, "epochs": 3, "batch_size": 7},
    )
    head, state = head_and_state(files, 2, **options | began)
    assert head + batches(files, state=state, **options) == batches(files, **options | began)


def test_the_rows_of_a_group_are_the_states(tmp_path):
    files, options = make_files(tmp_path, [90]), KINDS["rows"] | {"batch_size": 7}
    head, state = head_and_state(files, 2, shuffle=Shuffle(rows=9), **options)
    assert head + batches(files, state=state, shuffle=True, **options) == batches(
        files, shuffle=Shuffle(rows=9), **options
    )


def test_a_given_first_epoch_wins(tmp_path):
    files = make_files(tmp_path, [10])
    assert len(ids(files, state=head_and_state(files, 0, first_epoch=5)[1], first_epoch=7)) == 30


@pytest.mark.parametrize(
    ("options", "compression", "chosen"),
    [
        ({"shuffle": SMALL}, "none", "auto"),
        ({"shuffle": Shuffle(0, 300_000, 2)}, "none", False),
        ({"shuffle": Shuffle(0, 3_000_000)}, "none", False),
        ({"shuffle": Shuffle(0, 1000)}, ["none", "gzip"], False),
        ({}, "none", False),
    ],
)
def test_when_a_shuffle_chooses_the_index(tmp_path, options, compression, chosen):
    files = make_files(tmp_path, [30, 30], 30_000, compression)
    assert head_and_state(files, 1, **options)[1]["order"]["indexed"] == chosen


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_that_choice_changes_only_the_order(tmp_path, drop_remainder):
    files = make_files(tmp_path, [30, 32], 30_000)
    flip(files[0], offset_of(3, 30_000) + 99)
    options = {"shuffle": SMALL, "on_corrupt": "skip", "batch_size": 10, "drop_remainder": drop_remainder}
    head, state = head_and_state(files, 2, **options)
    for source in (stream(files, ID, **options), stream(files, ID, state=state, **options)):
        with pytest.raises(TypeError, match="len"):
            len(source)
    got = head + batches(files, state=state, **options)
    assert (list(map(len, got)), len(set(flat(got)))) == (
        [10] * 6 + [1] * (not drop_remainder),
        61 - drop_remainder,
    )


@any_kind
@pytest.mark.parametrize("taken", [0, 2])
def test_a_state_with_that_choice_goes_on_on_several_ranks(tmp_path, kind, taken):
    files, options = make_files(tmp_path, [30, 30], 30_000), kind | {"shuffle": SMALL, "batch_size": 5}
    source = stream(files, ID, **options)
    head, state = [next(source)["id"].tolist() for _ in range(taken)], source.state_dict()
    rest = [ids(files, state=[state], shard=Shard(rank, 3, False), **options) for rank in range(3)]
    assert sorted(flat(head + rest)) == list(range(60))


def written_anew(files, numbers):
    for index in numbers:
        write(files[index], [example(n, 2000) for n in reversed(range(40 * index + 128, 40 * index + 168))])


@any_kind
@pytest.mark.parametrize("on_corrupt", ["raise", "skip"])
@pytest.mark.parametrize(
    "options", [{}, {"indexed": True}, {"shuffle": True}, {"shuffle": True, "indexed": True}], ids=str
)
def test_a_set_that_was_shuffled_anew_is_refused(tmp_path, kind, on_corrupt, options):
    files = [write(tmp_path / f"{i}", [example(128 + 40 * i + n, 2000) for n in range(40)]) for i in range(3)]
    options = options | kind | {"on_corrupt": on_corrupt, "batch_size": 7}
    state = head_and_state(files, 1, **options)[1]
    written_anew(files, range(3))
    with pytest.raises(
        ValueError, match=r"the state is for other files: the content of . differs|damaged or written anew"
    ):
        ids(files, state=state, **options)


@pytest.mark.parametrize("count", [3, 200])
def test_under_skip_damage_in_a_few_files_is_no_other_set(tmp_path, count):
    files = make_files(tmp_path, [2] * count, 100)
    head, state = head_and_state(files, 1, indexed=True, batch_size=1)
    for path in files[1::5]:
        flip(path, 40)
    with pytest.raises(ValueError, match='pass on_corrupt="skip"'):
        ids(files, state=state)
    assert len(flat(head) + ids(files, state=state, on_corrupt="skip")) == 2 * count - len(files[1::5])


def test_the_content_is_bound_without_the_files_times_and_wherever_the_index_is(tmp_path):
    files = aiotfrec.write_shards(tmp_path / "t", [example(n, 9000) for n in range(80)], 2, index=True)
    states = [head_and_state(files, 1, indexed=True)[1]]
    for sidecar in tmp_path.glob("*.aioidx"):
        sidecar.unlink()
        sidecar.with_suffix("").touch()
    states += [head_and_state(files, 1, indexed=True)[1] for _ in ("built", "cached")]
    assert states[0] == states[1] == states[2]
    assert len(states[0]["files"]["samples"]) == 2


@pytest.mark.parametrize("shuffle", [False, Shuffle(0, 200, 2)])
@pytest.mark.parametrize("chain", [(3, 2, 5, 1), (1, 4, 2), (8, 3, 3, 8)], ids=str)
def test_an_unindexed_plain_stream_resumes_on_any_world_size(tmp_path, shuffle, chain):
    files, got, states = make_files(tmp_path, [9, 0, 14, 5, 23, 2], compression=["none", "gzip"]), [], None
    options = {"shuffle": shuffle, "epochs": 4, "batch_size": 3}
    for number, world_size in enumerate(chain, 1):
        sources = [
            stream(
                files,
                ID,
                shard=Shard(n, world_size),
                state=states,
                indexed=None if states else False,
                **options,
            )
            for n in range(world_size)
        ]
        for rank, source in enumerate(sources):
            count = 999 if number == len(chain) else 2 + 5 * (rank % 3)
            got += [batch["id"].tolist() for _, batch in zip(range(count), source, strict=False)]
        states = json.loads(json.dumps([source.state_dict() for source in sources]))
    assert sorted(flat(got)) == sorted(list(range(53)) * 4)
    with pytest.raises(ValueError, match="incomplete"):
        ids(files, state=[*states, states[0]], **options)


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("epochs", [None, 3])
@pytest.mark.exhaustive
def test_a_state_does_not_grow_as_ranks_drift_apart(tmp_path, indexed, epochs):
    files, sizes = make_files(tmp_path, [2] * 8), []
    options = {"filter": lambda batch: batch["id"] >= 0, "indexed": indexed, "epochs": None}
    for drift in (5, 12):
        runs = [
            head_and_state(files, 1, shard=Shard(n, 8), batch_size=1 + 2 * drift * n, **options)
            for n in range(8)
        ]
        states = [state for _, state in runs]
        sizes.append(len(json.dumps(head_and_state(files, 1, shard=Shard(1, 3), state=states, **options)[1])))
        end = epochs or 7 * drift + 2
        rest = [
            ids(files, shard=Shard(n, 3, False), state=states, **options | {"epochs": end}) for n in range(3)
        ]
        early = [head[0][: 2 * end] for head, _ in runs]
        assert np.bincount(flat(early + rest)).tolist() == [end] * 16
    assert sizes[1] < sizes[0] + 100 < 2500


@pytest.mark.parametrize("indexed", [False, True])
def test_groups_that_span_epochs_are_dealt_whole(tmp_path, indexed):
    mix = Mix({"a": Source(make_files(tmp_path, [1, 2, 1, 1, 1]))})
    options = {"pack": Pack(2), "shuffle": True, "epochs": None, "batch_size": 1, "indexed": indexed}
    # The draw tells a record's epochs apart.
    options["flat_map"] = lambda record, rng: {"id": [[1 + rng.integers(1 << 60)]]}
    got, states = [], None
    for world_size in (4, 3, 5, 2):
        runs = [
            head_and_state(mix, 3 + 4 * n, shard=Shard(n, world_size), state=states, **options)
            for n in range(world_size)
        ]
        got, states = got + flat(flat(flat(head for head, _ in runs))), [state for _, state in runs]
    assert any(state["sources"]["a"]["group"][4] > state["epoch"] for state in states)
    sources = [state["sources"]["a"] for state in states]
    begun = [source["group"][4] for source in sources if source["group"]]
    begun += [source["position"].get(name, 0) for source in sources for name in ("epoch", "next_epoch")]
    finite = options | {"epochs": max(begun) + 1, "batch_size": 99}
    assert sorted(filter(None, got + flat(ids(mix, state=states, **finite)))) == sorted(
        filter(None, flat(ids(mix, **finite)))
    )


def test_a_group_does_not_wait_for_ever_on_a_rank_whose_files_are_empty(tmp_path):
    files = make_files(tmp_path, [3, 0, 0])
    options = {"pack": Pack(2), "epochs": None, "batch_size": 1, "indexed": False}
    options["flat_map"] = lambda record: {"id": [[record["id"] + 1]]}
    states = [head_and_state(files, int(n == 0), shard=Shard(n, 4), **options)[1] for n in range(4)]
    got, error = until_error(stream(files, ID, shard=Shard(1, 3), state=states, **options), ValueError)
    assert "this rank's files are" in str(error)
    assert set(flat(flat(batch["id"].tolist() for batch in got))) - {0} == {1, 2, 3}


def test_a_state_cannot_claim_a_huge_world_size(tmp_path):
    files = make_files(tmp_path, [9])
    state = head_and_state(files, 1, indexed=True, batch_size=2)[1]
    state["position"]["history"] = [[10**10, 1]]
    with pytest.raises(ValueError, match="world size must be at most 1048576"):
        stream(files, ID, state=state)
    with pytest.raises(ValueError, match="world_size must be at most 1048576"):
        Shard(0, 10**10)
