"""What users have stored must keep its meaning. Never regenerate these files; add new ones beside them."""

import json
import shutil
from itertools import islice

import numpy as np
import pytest

import aiotfrec
from aiotfrec import Mix, Pack, Shard, Shuffle, Source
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
    assert head_and_state(files, 5, **options)[1] == saved[name]["state"]
    assert batches(files, state=saved[name]["state"], **options) == saved[name]["batches"][5:]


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
    assert head_and_state(files, 5, **options)[1] == saved["state"]
    assert batches(files, state=saved["state"], **options) == saved["batches"][5:]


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


def run_rows(files, count=None, weights=None, **options):
    """Return some batches of a row stream, as lists, and the state after them."""
    if weights:
        files = Mix({name: Source(files, weight) for name, weight in weights.items()})
    options = {"batch_size": 4, "epochs": 2, "origin": bool(weights)} | options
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


@pytest.mark.parametrize("name", ROW_CASES)
def test_the_order_and_a_saved_state_of_a_row_stream(files, saved_rows, name):
    options, saved = ROW_CASES[name], saved_rows[name]
    assert run_rows(files, **options)[0] == saved["batches"]
    assert run_rows(files, 2, **options)[1] == saved["state"]
    assert run_rows(files, state=saved["state"], **options)[0] == saved["batches"][2:]


def test_saved_states_of_a_row_stream_on_other_world_sizes(files, saved_rows):
    states = [saved_rows[f"mix on rank {rank}"]["state"] for rank in range(3)]
    assert redealt(files, states, 2, 3) == saved_rows["then two ranks"]
    states = [state for _, state in saved_rows["then two ranks"]]
    assert [got for got, _ in redealt(files, states, 4, 10)] == saved_rows["then four ranks"]
