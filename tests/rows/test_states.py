"""What a row stream's state binds, what it costs, and what becomes of a wrong one."""

import copy
import json

import numpy as np
import pytest

from aiotfrec import Limits, Mix, Pack, Shard, Shuffle, Source, stream

from support import ID, batches, head_and_state, ids, make_files


def expand(record, rows=3):
    return {"id": record["id"] * 10 + np.arange(rows)}


OPTIONS = {"flat_map": expand, "shuffle": Shuffle(rows=12), "batch_size": 5, "epochs": 2}


def states_of(files, world_size, count=2, **options):
    shards = [Shard(rank, world_size, False) for rank in range(world_size)]
    return [head_and_state(files, count, shard=shard, **OPTIONS | options)[1] for shard in shards]


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"flat_map": lambda record: expand(record, 4)}, "flat_map has changed"),
        ({"flat_map": lambda record: expand(record, 2)}, "flat_map has changed"),
        ({"flat_map": lambda record: None}, "flat_map has changed"),
        ({"filter": lambda batch: batch["id"] >= 0}, "filter=False"),
        ({"pack": Pack(4)}, "pack=None"),
        ({"shuffle": Shuffle(rows=13)}, "shuffle="),
        ({"shuffle": Shuffle(rows=12, run_bytes=1)}, "shuffle="),
        ({"subset": slice(50)}, "subset="),
        ({"indexed": False}, "indexed="),
        ({"shard": Shard(1, 2, False)}, "rank 0 of 1"),
        ({"flat_map": None, "shuffle": True}, "this one has none"),
    ],
)
def test_what_a_state_binds(files, change, word):
    (state,) = states_of(files, 1)
    assert state["version"] == 3
    with pytest.raises(ValueError, match=word):
        next(stream(files, ID, state=state, **OPTIONS | {"indexed": True} | change))


def test_a_changed_function_is_noticed_in_an_inherited_group_and_its_source_is_named(files):
    mix = Mix({"web": Source(files)})
    with pytest.raises(ValueError, match="has changed") as caught:
        ids(mix, state=states_of(mix, 2), indexed=True, **OPTIONS | {"flat_map": lambda r: expand(r, 2)})
    assert "source 'web'" in caught.value.__notes__[0]


def test_foreign_states(files):
    plain, two, three = head_and_state(files, 1)[1], states_of(files, 2), states_of(files, 3)
    assert plain["version"] == 3
    assert "rows" not in head_and_state(files, 1, shuffle=True)[1]["order"]["shuffle"]
    for state, word in [
        (plain, "this one has one"),
        ([], "incomplete"),
        (two[:1], "incomplete"),
        ([two[0], two[0]], "incomplete"),
        ([two[0], three[1]], "incomplete"),
        ([two[0], None], "state must be"),
        ([two[0], states_of(files[:1], 2)[1]], "not of one run"),
        ([two[0], states_of(files, 2, shuffle=True)[1]], "shuffle="),
        (states_of(files[::-1], 2), "other files"),
        (states_of(Mix({"a": Source(files)}), 1), "mix="),
        (states_of(files, 2, indexed=False), "indexed=False"),
        (two[0] | {"version": 4}, "version 4"),
        (two[0] | {"version": 1}, "version 2"),
    ]:
        with pytest.raises(ValueError, match=word):
            ids(files, state=state, indexed=True, **OPTIONS)


def test_a_list_may_be_in_any_order(files):
    states = states_of(files, 3)
    for shard in (Shard(0, 3, False), Shard(1, 2, False)):
        assert ids(files, state=states[::-1], shard=shard, **OPTIONS) == ids(
            files, state=states, shard=shard, **OPTIONS
        )


def test_a_stream_without_a_shard_goes_on_from_several_ranks(files):
    states = states_of(files, 3)
    assert ids(files, state=states, indexed=True, **OPTIONS) == ids(
        files, state=states, shard=Shard(0, 1), **OPTIONS
    )


def test_other_streams_take_a_list_too(files):
    def states(counts, **options):
        return [
            head_and_state(files, n, shard=Shard(rank, 2), batch_size=5, **options)[1]
            for rank, n in enumerate(counts)
        ]

    assert ids(files, state=states([1, 2], indexed=False), shard=Shard(1, 2), indexed=False) == list(
        range(50, 100)
    )
    assert ids(files, state=states([1, 1]), indexed=True) == [*range(5, 50), *range(55, 100)]
    with pytest.raises(ValueError, match="differ"):
        ids(files, state=states([1, 2]), indexed=True)


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, item in items:
        yield (*path, name)
        yield from places(item, (*path, name))


def changed(state, path, value):
    inner = state = copy.deepcopy(state)
    for name in path[:-1]:
        inner = inner[name]
    if value is ...:
        del inner[path[-1]]
    else:
        inner[path[-1]] = value
    return state


@pytest.fixture
def inherited(files):
    """A mix, and the states of two ranks, which have legs and groups from three."""
    mix = Mix({"a": Source(files, 2), "b": Source(files, subset=slice(30))})
    return mix, states_of(mix, 2, count=1, batch_size=2, state=states_of(mix, 3))


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_state_of_the_wrong_form_is_a_value_error_or_does_no_harm(inherited, world_size):
    mix, (first, second) = inherited
    options = OPTIONS | {"shard": Shard(0, world_size, False), "steps": 8}
    expected = batches(mix, state=[first, second], **options)
    for path in places(first):
        for value in (..., "?", -1, float("inf")) if path[:2] != ("sources", "a") else ():
            if value is ... and path[-2:-1] in (("legs",), (2,)):  # This leaves a state with fewer records.
                continue
            if (path[-1], value) == ("owed", -1):  # A source may well be a row ahead.
                continue
            try:
                got = batches(mix, state=[changed(first, path, value), second], **options)
            except ValueError as error:
                got = expected if "state" in str(error) else error
            assert got == expected, (path, value)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("group", 3), 99),
        (("group", 0), 99),
        (("group", 4), 99),
        (("group", 5), 99),
        (("owed",), 99),
        (("since",), 99),
        (("rows",), 99),
        (("position", "legs", 0, 0), 99),
        (("position", "legs", -1, 2, 0, 0), 99),
        (("position", "legs", -1, 2, 0, 1), 99),
        (("position", "legs", -1, 2, 0, 2), 99),
    ],
    ids=str,
)
def test_a_state_with_impossible_numbers(inherited, path, value):
    mix, (state, _) = inherited
    with pytest.raises(ValueError, match="state"):
        ids(mix, state=changed(state, ("sources", "a", *path), value), shard=Shard(0, 2, False), **OPTIONS)


@pytest.mark.parametrize("indexed", [False, True])
def test_a_state_is_under_8_kb_for_each_source(tmp_path, indexed):
    mix = Mix({"a": Source(make_files(tmp_path, [2] * 200))})
    state = head_and_state(mix, 3, indexed=indexed, **OPTIONS | {"shuffle": Shuffle(0, 1000, rows=12)})[1]
    assert len(json.dumps(state)) < 8000


@pytest.mark.parametrize("indexed", [False, True])
def test_a_late_resume_reads_and_expands_no_more_than_an_early_one(tmp_path, indexed):
    files = make_files(tmp_path, [400], padding=50_000)
    limits = Limits(buffer_bytes=1 << 18, prefetch=1, decoders=1, readers=1)
    options = OPTIONS | {"shuffle": Shuffle(0, 1 << 18, 1, rows=12), "indexed": indexed, "epochs": None}
    for steps in (10, 400):  # The second is two thirds into the second epoch.
        state, calls = head_and_state(files, steps, **options)[1], []
        counting = {"flat_map": lambda record, calls=calls: calls.append(1) or expand(record)}
        with stream(files, ID, state=state, limits=limits, **options | counting) as source:
            next(source)
        assert source.stats().bytes < files[0].stat().st_size / 3
        assert len(calls) < 100


def test_a_resume_does_not_replay_the_schedule_or_the_epochs(files):
    mix = Mix({"a": Source(files, 3), "b": Source(files)})
    options = OPTIONS | {"epochs": None, "indexed": True, "batch_size": 4}
    state = head_and_state(mix, 0, **options)[1] | {"step": 10**12 - 1}
    for name, rows in (("a", 3 * 10**12), ("b", 10**12)):
        state["sources"][name] |= {"rows": rows, "position": {"legs": [], "next_epoch": rows // 300}}
    with stream(mix, ID, state=state, **options) as source:
        next(source)
    assert (source.step, source.epoch) == (10**12, 10**12 // 300)
