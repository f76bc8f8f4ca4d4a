"""What users have stored must keep its meaning. Never regenerate these files; add new ones beside them."""

import json
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import aiotfrec
from aiotfrec import Bucket, Mix, Pack, Shard, Shuffle, Source
from aiotfrec._order.hashing import _sorted_by_hash, key, permutation, permuted

from support import ID, ROOT, batches, flat, head_and_state, ids

GOLDEN = ROOT / "tests/data/golden"
SHUFFLE = Shuffle(seed=7, window_bytes=700_000, interleave=2)
CASES = {
    "in order": {},
    "shuffled": {"shuffle": SHUFFLE},
    "shuffled files of a rank": {"shuffle": SHUFFLE, "shard": Shard(0, 2), "indexed": False},
    "shuffled blocks of a rank": {"shuffle": SHUFFLE, "shard": Shard(1, 2), "subset": slice(3, None)},
}


@pytest.fixture
def files(tmp_path):
    """One uncompressed file, which is too large to keep as it is, and two compressed ones."""
    with aiotfrec.TFRecordWriter(tmp_path / "plain.tfrecord") as writer:
        for payload in flat(aiotfrec.records(GOLDEN / "first.tfrecord.gz")):
            writer.write(payload)
    shutil.copy(GOLDEN / "plain.tfrecord.aioidx", tmp_path)
    return [tmp_path / "plain.tfrecord", GOLDEN / "second.tfrecord.gz", GOLDEN / "third.tfrecord.zz"]


@pytest.fixture
def saved():
    return json.loads((GOLDEN / "version-1.json").read_text())


def as_written_in(version, state):
    """Return a plain stream's state without what version 3 has added."""
    added = {"first_epoch", "samples", "checksums"}
    if not isinstance(state, dict):
        return state
    kept = {name: as_written_in(version, value) for name, value in state.items() if name not in added}
    return kept | {"version": version} if "version" in state else kept


def test_the_hash():
    assert key(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output from seed 0
    assert permutation(10, key(1, 2, 3)).tolist() == [1, 8, 3, 9, 4, 5, 0, 2, 7, 6]


@pytest.mark.parametrize("count", [*range(20), 255, 256, 257, 4096, 100_003, 1 << 20])
def test_both_back_ends_permute_alike(count):
    values = np.arange(count) * 3 - 7
    for seed in (0, key(count), (1 << 64) - 1):
        expected = _sorted_by_hash(count, seed)
        assert np.array_equal(permutation(count, seed), expected)
        assert np.array_equal(permuted(values, seed), values[expected])


@pytest.mark.parametrize("name", CASES)
def test_the_order_and_a_saved_state(files, saved, name):
    options = CASES[name] | {"batch_size": 4, "epochs": 2}
    assert batches(files, **options) == saved[name]["batches"]
    assert as_written_in(1, head_and_state(files, 5, **options)[1]) == saved[name]["state"]
    assert batches(files, state=saved[name]["state"], **options) == saved[name]["batches"][5:]
    state = head_and_state(files, 1, state=saved[name]["state"], **options)[1]
    assert state["version"] == 3
    assert batches(files, state=state, **options) == saved[name]["batches"][6:]


def test_a_saved_state_on_another_world_size(files, saved):
    name = "shuffled blocks of a rank"
    got = [
        ids(files, state=saved[name]["state"], **CASES[name] | {"shard": Shard(rank, 3)}) for rank in range(3)
    ]
    assert got == saved["three ranks"]


def test_the_order_and_a_saved_state_with_run_bytes(files):
    saved = json.loads((GOLDEN / "run-bytes.json").read_text())
    shuffle = Shuffle(seed=7, window_bytes=700_000, interleave=2, run_bytes=512 * 1024)
    options = {"shuffle": shuffle, "shard": Shard(1, 2), "batch_size": 4, "epochs": 2}
    assert saved["state"]["version"] == 2
    assert batches(files, **options) == saved["batches"]
    assert as_written_in(2, head_and_state(files, 5, **options)[1]) == saved["state"]
    assert batches(files, state=saved["state"], **options) == saved["batches"][5:]
    assert batches(files, state=saved["state"], **options | {"shuffle": SHUFFLE}) == saved["batches"][5:]


def test_the_generator_of_a_transform(files, saved):
    def seed(batch, rng):
        return str(rng.bit_generator.seed_seq.entropy)

    assert list(aiotfrec.stream(files, ID, shuffle=SHUFFLE, steps=2, transform=seed)) == saved["seeds"]


def test_a_saved_index_is_used_and_written_alike(files, cache, tmp_path):
    assert aiotfrec.count(files[0]) == 30
    assert not list(cache.iterdir())
    (path,) = aiotfrec.write_shards(tmp_path / "again", flat(aiotfrec.records(files[0])), 1, index=True)
    assert (tmp_path / f"{path}.aioidx").read_bytes() == (GOLDEN / "plain.tfrecord.aioidx").read_bytes()


def keep(batch):
    return batch["id"] % 3 != 1


def expand(record, rng):
    """A bit generator's raw numbers are the same in every release of numpy."""
    rows = int(record["id"]) % 4
    return {"id": [record["id"]] * rows, "draw": rng.bit_generator.random_raw(rows) % 1000}


def tokenize(record):
    number = int(record["id"])
    return {"a": [[number + 1] * (number * 5 % 11)]}


def tokenize_pairs(record):
    return tokenize(record) | {"b": [[1] * (int(record["id"]) % 4)]}


GROUPS = Shuffle(seed=7, window_bytes=700_000, interleave=2, rows=11)
PACKED = {"flat_map": tokenize, "shuffle": GROUPS, "epochs": 1}
MIXED = {
    "weights": {"web": 5, "code": 2.5, "rare": 0.5},
    "flat_map": expand,
    "shuffle": GROUPS,
    "epochs": None,
}
ROW_CASES = {
    "filter": {"filter": keep, "shuffle": SHUFFLE},
    "filter with an index": {"filter": keep, "shuffle": SHUFFLE, "shard": Shard(1, 2, False)},
    "flat_map in order": {"flat_map": expand},
    "groups by rows": {"flat_map": expand, "shuffle": GROUPS},
    "groups by bytes": {"flat_map": expand, "shuffle": Shuffle(7, 200, 2), "indexed": True},
    "pack in order": PACKED | {"pack": Pack(12), "shuffle": False},
    "pack": PACKED | {"pack": Pack(12)},
    "pack two columns": PACKED | {"pack": Pack({"a": 12, "b": 4}), "flat_map": tokenize_pairs},
    "pack with max_segments": PACKED | {"pack": Pack(16, max_segments=2)},
    "truncate": PACKED | {"pack": Pack(7, overflow="truncate")},
    "split": PACKED | {"pack": Pack(7, overflow="split")},
    "concatenate": PACKED | {"pack": Pack(7, concatenate=True)},
    "mix until all have dropped out": {"weights": {"web": 3, "code": 1}, "shuffle": SHUFFLE, "epochs": 1},
    **{f"mix on rank {rank}": MIXED | {"shard": Shard(rank, 3), "steps": 12} for rank in range(3)},
}


ORDERED_ANEW = {"groups by bytes", "pack in order", "concatenate"}  # since version 3


def run_rows(files, count=None, weights=None, **options):
    """Return some batches of a row stream, as lists, and the state after them."""
    if weights:
        files = Mix({name: Source(files, weight) for name, weight in weights.items()})
    options = (
        {"epochs": 2, "origin": bool(weights)} | ({} if "bucket" in options else {"batch_size": 4}) | options
    )
    with aiotfrec.stream(files, ID, **options) as source:
        got = [
            {name: column.tolist() for name, column in batch.items() if name not in ("_file", "_record")}
            for batch in islice(source, count)
        ]
    return got, source.state_dict()


def redealt(files, states, world_size, count):
    options = MIXED | {"state": states}
    return [
        list(run_rows(files, count, shard=Shard(rank, world_size), **options)) for rank in range(world_size)
    ]


@pytest.fixture(scope="module")
def saved_rows():
    return json.loads((GOLDEN / "version-2.json").read_text())


@pytest.mark.parametrize("name", [name for name in ROW_CASES if name not in ORDERED_ANEW])
def test_the_order_and_a_saved_state_of_a_row_stream(files, saved_rows, name):
    options, saved = ROW_CASES[name], saved_rows[name]
    assert run_rows(files, **options)[0] == saved["batches"]
    assert run_rows(files, state=saved["state"], **options)[0] == saved["batches"][2:]


def rows_of(batches):
    return [row for batch in batches for row in zip(*(batch[name] for name in sorted(batch)), strict=True)]


@pytest.mark.parametrize("name", sorted(ORDERED_ANEW))
def test_an_old_open_group_keeps_its_end_and_its_order(files, saved_rows, name):
    options, saved = ROW_CASES[name], saved_rows[name]
    source, expected = saved["state"]["sources"][""], rows_of(saved["batches"][2:])
    left = source["group"][2] - source["group"][3]
    got = rows_of(run_rows(files, state=saved["state"], **options)[0])
    assert got[:left] == expected[:left]
    assert Counter(map(repr, got)) == Counter(map(repr, expected))
    assert run_rows(files, **options)[0] != saved["batches"]

    again, state = [], saved["state"]
    for taken in range(1, left + 1):  # It is saved anew after each of its rows.
        head, state = run_rows(files, 1, state=state, batch_size=1, **options)
        again += head
        assert (state["version"], state["sources"][""]["sizes"]) == (3, source["sizes"])
        assert bool(state["sources"][""]["group"]) == (taken < left)
    assert rows_of(again + run_rows(files, state=state, **options)[0]) == got


def test_saved_states_of_a_row_stream_on_other_world_sizes(files, saved_rows):
    states = [saved_rows[f"mix on rank {rank}"]["state"] for rank in range(3)]
    two = redealt(files, states, 2, 3)
    assert [got for got, _ in two] == [got for got, _ in saved_rows["then two ranks"]]
    for ranks in (saved_rows["then two ranks"], two):
        states = [state for _, state in ranks]
        assert [got for got, _ in redealt(files, states, 4, 10)] == saved_rows["then four ranks"]


def tokenize_all(batch):
    return {"a": [[number + 1] * (1 + number * 5 % 11) for number in batch["id"].tolist()]}


FEW_FILES = {"shuffle": Shuffle(seed=7, window_bytes=300_000)}
UNINDEXED = {"shuffle": SHUFFLE, "indexed": False}
ENDLESS = {"shuffle": SHUFFLE, "epochs": None}
ONE_RANK = [(1, 2, {}), (1, 5, {})]
REDEALT = [(2, 2, {}), (3, 2, {}), (1, None, {})]
# Each has its options and some runs, each of which resumes the one before: ranks, batches, other options.
CHAINS = {
    "in order": ({}, ONE_RANK),
    "unindexed": (UNINDEXED | {"first_epoch": 3}, ONE_RANK),
    "indexed": ({"shuffle": SHUFFLE, "indexed": True}, [(2, 2, {}), (3, 5, {})]),
    "the index is chosen": (FEW_FILES, ONE_RANK),
    "unindexed on other world sizes": (UNINDEXED, REDEALT),
    "filter": (UNINDEXED | {"filter": keep}, REDEALT),
    "map": ({"map": lambda batch: {"id": batch["id"] * 3}, "shuffle": SHUFFLE}, ONE_RANK),
    **{name: (ROW_CASES[name] | {"batch_size": 3}, ONE_RANK) for name in sorted(ORDERED_ANEW)},
    "pack": (PACKED | {"pack": Pack(12, pad=-1), "batch_size": 1, "indexed": True}, [(2, 1, {}), (3, 3, {})]),
    "a carried group": (
        ENDLESS | {"map": tokenize_all, "pack": Pack(12), "subset": slice(4), "batch_size": 2},
        [(2, 1, {}), (3, 3, {}), (1, 12, {})],
    ),
    "bucket": ({"map": tokenize_all, "bucket": Bucket(24), "shuffle": GROUPS}, ONE_RANK),
    "bucket in order": ({"map": tokenize_all, "bucket": Bucket(24, lengths=[6, 12], max_rows=3)}, ONE_RANK),
    "a mix whose weights change": (
        MIXED,
        [
            (1, 2, {}),
            (1, 2, {"weights": {"web": 1, "code": 4, "rare": 2}}),
            (1, 5, {"weights": {"web": 1, "rare": 1}}),
        ],
    ),
    "evaluation by turns": (
        {"filter": keep, "pad_remainder": True, "epochs": 1},
        [(2, 2, {}), (3, None, {})],
    ),
}


def run_ranks(files, name, run, states):
    """Return each rank's batches in one run of a chain, and each rank's state after them."""
    options, runs = CHAINS[name]
    world_size, count, changes = runs[run]
    even = None if "pad_remainder" in options else False
    shards = [Shard(rank, world_size, even) for rank in range(world_size)] if runs[0][0] > 1 else [None]
    files = files[:1] if options is FEW_FILES else files
    ranks = [run_rows(files, count, shard=shard, state=states, **options | changes) for shard in shards]
    return {"batches": [got for got, _ in ranks], "states": [state for _, state in ranks]}


@pytest.fixture(scope="module")
def saved_chains():
    return json.loads((GOLDEN / "version-3.json").read_text())


@pytest.mark.parametrize("name", CHAINS)
def test_states_of_version_3_and_what_follows_them(files, saved_chains, name):
    states = None
    for run, saved in enumerate(saved_chains[name]):
        assert run_ranks(files, name, run, states) == saved
        states = saved["states"]
    assert len(saved_chains[name]) == len(CHAINS[name][1])


def test_the_states_of_a_follow_and_of_batches_in_flight(tmp_path):
    saved = json.loads((GOLDEN / "live.json").read_text())
    for name in ("second.tfrecord.gz", "third.tfrecord.zz"):
        shutil.copy(GOLDEN / name, tmp_path)
    (tmp_path / "_SUCCESS").touch()
    options = {"shuffle": SHUFFLE, "batch_size": 4}
    follow = aiotfrec.Follow(tmp_path, until="_SUCCESS")
    assert ids(follow, state=saved["follow"]["state"], **options) == saved["follow"]["rest"]
    assert ids(tmp_path, state=saved["in flight"]["state"], **options) == saved["in flight"]["rest"]
