"""Each record once, equal ranks, and head plus tail equals the whole: on real files, in any shape."""

import itertools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotfrec
from aiotfrec import Limits, Shard, Shuffle, stream

from support import ID, batches, flat, head_and_state, ids, make_files, write

COUNTS = st.lists(st.integers(0, 25), min_size=1, max_size=5)
PADDINGS = st.sampled_from([0, 40_000, 90_000, 300_000])
COMPRESSIONS = st.lists(st.sampled_from(["none", "none", "gzip", "zlib"]), min_size=1, max_size=3)
SHUFFLES = st.just(False) | st.builds(
    Shuffle,
    st.integers(-3, 2**65),
    st.sampled_from([1, 500_000, 1 << 20, 1 << 27]),
    st.integers(1, 4),
    run_bytes=st.sampled_from([None, None, 1, 600_000, 1 << 70]),
)
LIMITS = st.sampled_from([Limits(), Limits(buffer_bytes=1 << 20, readers=2, decoders=1, prefetch=1)])
SUBSETS = st.none() | st.builds(slice, *[st.none() | st.integers(-40, 60)] * 2, st.none() | st.integers(1, 9))


@pytest.fixture(scope="module")
def scratch():
    """Return a function that empties one folder, for each example to fill."""
    with tempfile.TemporaryDirectory() as folder:
        yield lambda: shutil.rmtree(folder) or Path(folder).mkdir() or Path(folder)


@settings(max_examples=120)
@given(
    COUNTS,
    PADDINGS,
    COMPRESSIONS,
    SHUFFLES,
    st.integers(1, 9),
    st.booleans(),
    st.booleans(),
    LIMITS,
    st.data(),
)
def test_head_plus_tail_is_the_whole(
    scratch, counts, padding, compression, shuffle, size, indexed, drop, limits, data
):
    paths = make_files(scratch(), counts, padding, compression)
    options = {
        "shuffle": shuffle,
        "batch_size": size,
        "indexed": indexed,
        "drop_remainder": drop,
        "epochs": 2,
    }
    whole = batches(paths, **options)
    for epoch in (flat(whole[: len(whole) // 2]), flat(whole[len(whole) // 2 :])):
        assert len(set(epoch)) == len(epoch) == sum(counts) - drop * (sum(counts) % size)
    first = data.draw(st.integers(0, len(whole)))
    second = data.draw(st.integers(0, len(whole) - first))
    head, state = head_and_state(paths, first, limits=limits, **options)
    middle, state = head_and_state(paths, second, state=state, **options)
    assert state == head_and_state(paths, first + second, **options)[1] or first + second == 0
    assert head + middle + batches(paths, state=state, limits=limits, **options) == whole


@settings(max_examples=120)
@given(COUNTS, PADDINGS, COMPRESSIONS, SHUFFLES, SUBSETS, st.sampled_from([None, True, False]), st.data())
@pytest.mark.exhaustive
def test_world_sizes_may_change_again_and_again(
    scratch, counts, padding, compression, shuffle, subset, even, data
):
    paths = make_files(scratch(), counts, padding, compression)
    wanted = list(range(sum(counts))[subset or slice(None)])
    worlds = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    seen, state, leaves_out = [], None, bool(shuffle) if even is None else even
    for stage, world in enumerate(worlds):
        options = {
            "shuffle": shuffle,
            "subset": subset,
            "state": state,
            "batch_size": data.draw(st.integers(1, 5)),
        }
        sources = [stream(paths, ID, shard=Shard(rank, world, even), **options) for rank in range(world)]
        if leaves_out and 0 < len(wanted) < world:
            with pytest.raises(ValueError, match="make no batch for each"):
                next(sources[-1])
            return
        (length,) = set(map(len, sources))
        left = length - (0 if not state or state["step"] is None else state["step"] + 1)
        last = stage == len(worlds) - 1
        count = left if last else data.draw(st.integers(0, left))
        for source in sources:
            with source:
                got = [
                    batch["id"].tolist() for batch in (source if last else itertools.islice(source, count))
                ]
            assert len(got) == count
            seen += flat(got)
        (saved,) = {json.dumps(source.state_dict()) for source in sources}
        state = json.loads(saved)
    assert len(seen) == len(set(seen))
    assert set(seen) <= set(wanted)
    assert len(wanted) - len(seen) <= leaves_out * sum(world - 1 for world in worlds)


@settings(max_examples=35)
@given(COUNTS, PADDINGS, COMPRESSIONS, SHUFFLES, st.integers(1, 3), st.sampled_from([0, 5]), st.data())
def test_so_may_those_of_an_unindexed_stream(
    scratch, counts, padding, compression, shuffle, epochs, first_epoch, data
):
    paths = make_files(scratch(), counts, padding, compression)
    worlds = data.draw(st.lists(st.integers(1, 4), min_size=2, max_size=4))
    seen, start = [], {"indexed": False, "first_epoch": first_epoch}
    for stage, world in enumerate(worlds, 1):
        options = {"shuffle": shuffle, "epochs": epochs, "limits": data.draw(LIMITS)}
        options |= start | {"batch_size": data.draw(st.integers(1, 9))}
        states = []
        for rank in range(world):
            count = None if stage == len(worlds) else data.draw(st.sampled_from([1, 0, 2, 3, 5, 11, None]))
            with stream(paths, ID, shard=Shard(rank, world), **options) as source:
                seen += [
                    (source.epoch, number)
                    for batch in itertools.islice(source, count)
                    for number in batch["id"].tolist()
                ]
            states.append(source.state_dict())
        start = {"state": json.loads(json.dumps(states))}
    every_epoch = range(first_epoch, first_epoch + epochs)
    assert sorted(seen) == list(itertools.product(every_epoch, range(sum(counts))))
    assert not ids(paths, shuffle=shuffle, epochs=epochs, **start)


@pytest.mark.parametrize(("drop", "sizes"), [(False, [[2, 2, 1], [2, 2, 0]]), (True, [[2, 2], [2, 2]])])
def test_a_rank_that_is_one_batch_short(tmp_path, drop, sizes):
    paths = make_files(tmp_path, [9])
    ranks = [batches(paths, batch_size=2, shard=Shard(rank, 2), drop_remainder=drop) for rank in range(2)]
    assert [list(map(len, rank)) for rank in ranks] == sizes
    assert flat(flat(ranks)) == ([0, 1, 2, 3, 5, 6, 7, 8] if drop else list(range(9)))


def test_one_gzip_file_is_dealt_anew_each_epoch(tmp_path):
    paths = make_files(tmp_path, [103], compression="gzip")
    epochs = [
        [set(ids(paths, shuffle=True, shard=Shard(r, 4), first_epoch=e)) for r in range(4)] for e in range(4)
    ]
    assert len({frozenset(ranks[0]) for ranks in epochs}) == 4
    assert len({frozenset(set(range(103)).difference(*ranks)) for ranks in epochs}) == 4


def test_unindexed_ranks_get_whole_files(tmp_path):
    paths = make_files(tmp_path, [3, 5, 7])
    assert [ids(paths, shard=Shard(rank, 2), indexed=False) for rank in range(2)] == [
        [*range(8)],
        [*range(8, 15)],
    ]
    state = head_and_state(paths, 1, shard=Shard(0, 2), indexed=False)[1]
    with pytest.raises(ValueError, match=r"shard=\[0, 2\].*the states of all ranks, as a list"):
        stream(paths, ID, shard=Shard(0, 3), indexed=False, state=state)
    with pytest.raises(ValueError, match="even=True"):
        stream(paths, ID, shard=Shard(0, 2, even=True), indexed=False)


def test_seed_and_epoch_are_not_added(tmp_path):
    paths = make_files(tmp_path, [50])
    assert ids(paths, shuffle=Shuffle(0), first_epoch=1) != ids(paths, shuffle=Shuffle(1))


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_mixing(tmp_path, compression):
    for label in range(256):
        write(
            tmp_path / f"{label:03}",
            [aiotfrec.encode_example({"id": label, "x": bytes(4000)})] * 400,
            compression,
        )
    for indexed in (False, True):
        got = batches(tmp_path, batch_size=256, shuffle=Shuffle(window_bytes=32 << 20), indexed=indexed)
        assert np.mean([len(set(batch)) for batch in got]) >= 50
    shutil.rmtree(tmp_path)


def test_eight_ranks_read_little_more_than_the_data(tmp_path):
    paths = make_files(tmp_path, [2000] * 3, padding=4000)
    aiotfrec.count(paths)
    sources = [stream(paths, ID, shuffle=True, shard=Shard(rank, 8)) for rank in range(8)]
    assert sum(len(batch["id"]) for source in sources for batch in source) == 6000
    assert sum(source.stats().bytes for source in sources) < 1.3 * sum(path.stat().st_size for path in paths)


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("shuffle", [False, Shuffle(window_bytes=1 << 20)])
def test_resuming_does_not_read_what_was_consumed(tmp_path, indexed, shuffle):
    paths = make_files(tmp_path, [2000] * 3, padding=4000)
    options = {"batch_size": 100, "indexed": indexed, "shuffle": shuffle}
    source = stream(paths, ID, state=head_and_state(paths, 50, **options)[1], **options)
    assert sum(1 for _ in source) == 10
    assert source.stats().bytes < 1000 * 4060 + (3 << 19)
