"""What reading through gcsfuse, rclone and s3fs costs the bucket behind them, in requests and bytes."""

import os
import tempfile

import pytest

import aiotfrec
from aiotfrec import Shuffle
from aiotfrec._cli import _run

import mounts
from support import example, ids

FILES, RECORDS = 4, 640  # of 100 kB, in each file


def streamed(**options):
    def read(paths):
        assert sorted(ids(paths, **options)) == list(range(RECORDS * len(paths)))

    return read


def cached(paths):
    """Three epochs and a cold index."""
    with tempfile.TemporaryDirectory() as folder:
        got = ids(paths, shuffle=True, indexed=True, epochs=3, cache=folder)
    assert sorted(got) == sorted(list(range(RECORDS * len(paths))) * 3)


def counted(paths):
    assert aiotfrec.count(paths) == RECORDS * len(paths)


def verified(paths):
    assert _run(["verify", *map(str, paths)]) == 0


# How to read, how many of the files, and whether they have sidecars.
PATTERNS = {
    "one file": (streamed(), 1, False),
    "in order": (streamed(), FILES, False),
    "shuffled": (streamed(shuffle=True), FILES, False),
    "indexed": (streamed(shuffle=True, indexed=True), FILES, True),
    "cached": (cached, FILES, False),
    "runs": (streamed(shuffle=Shuffle(run_bytes=48 << 20), indexed=True), FILES, True),
    "count": (counted, FILES, False),
    "verify": (verified, FILES, False),
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    rows = (example(number, 100_000) for number in range(FILES * RECORDS))
    return aiotfrec.write_shards(tmp_path_factory.mktemp("shards") / "part", rows, FILES, index=True)


@pytest.fixture(scope="module", params=list(mounts.DAEMONS))
def mount(request, need, shards, tmp_path_factory):
    need.loopback(), need.program("fusermount3"), need(mounts.DAEMONS[request.param], request.param)
    with mounts.slow_bucket(tmp_path_factory.mktemp("bucket")) as bucket:
        folders = {
            name: bucket.add(shards + [f"{path}.aioidx" for path in shards] * sidecars)
            for name, (_, _, sidecars) in PATTERNS.items()
        }
        folders["episodes"] = bucket.add(
            aiotfrec.write_shards(tmp_path_factory.mktemp("episodes") / "part", [bytes(48_000_000)] * 6, 1)
        )
        with mounts.mounted(request.param, bucket, tmp_path_factory.mktemp("mount")) as path:
            yield bucket, {name: path / folder for name, folder in folders.items()}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_requests_and_bytes(mount, shards, pattern):
    (bucket, folders), (read, count, _) = mount, PATTERNS[pattern]
    size = sum(map(os.path.getsize, shards[:count]))
    bucket.counts()
    read([folders[pattern] / os.path.basename(path) for path in shards[:count]])
    counts = bucket.counts()
    assert size <= counts["bytes"] <= (1.1 if pattern == "cached" else 2) * size, counts
    assert counts["read"] <= size / 2e6, counts  # Reads that jump about cost one for each 128 KiB or so.


def test_indexing_large_records_leaves_most_bytes_in_the_bucket(mount):
    bucket, folders = mount
    bucket.counts()
    assert aiotfrec.count(folders["episodes"]) == 6
    # s3fs fetches 50 MB for any read, so it would gain nothing from hopping over these.
    share = 1.01 if "s3fs" in folders["episodes"].parent.name else 0.5
    assert bucket.counts()["bytes"] < share * 6 * 48_000_000
