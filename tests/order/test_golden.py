"""What users have stored must keep its meaning. Never regenerate these files; add new ones beside them."""

import json
import shutil

import pytest

import aiotfrec
from aiotfrec import Shard, Shuffle
from aiotfrec._order.hashing import key, permutation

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
