import asyncio
import gzip
import math
import os
import random
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from bucket import serving, urls_of

import aiotfrec
from aiotfrec import DataLossError, Limits, Shard, Shuffle, count, open_indexed
from aiotfrec._cli import _run
from aiotfrec._dataset import index as indexing
from aiotfrec._format.framing.index import parse_index, sample_digest

from support import (
    ID,
    baseline,
    example,
    flat,
    flip,
    framed,
    ids,
    is_back_to,
    make_files,
    offset_of,
    refused,
    write,
)


@pytest.fixture
def builds(monkeypatch):
    """The names of the files that get indexed by reading them."""
    names, real = [], indexing.build_index

    def build(io, readers, file, **options):
        names.append(file.name)
        return real(io, readers, file, **options)

    monkeypatch.setattr(indexing, "build_index", build)
    return names


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [30, 0, 25, 12], padding=40_000, compression=["none", "none", "gzip"])


async def test_an_index_is_built_once(files, builds):
    assert count(files) == await aiotfrec.acount(files) == 67
    assert sorted(builds) == [file.name for file in files if file.stat().st_size]


def test_the_order_does_not_depend_on_the_cache(files, cache, monkeypatch, caplog):
    options = {"shuffle": Shuffle(window_bytes=600_000), "shard": Shard(1, 2)}
    cold = ids(files, **options)
    assert ids(files, **options) == cold
    monkeypatch.setenv("AIOTFREC_CACHE_DIR", str(files[0] / "not a folder"))
    assert ids(files, **options) == cold
    assert caplog.text.count("cannot be kept") == 1


@pytest.mark.parametrize(
    "harm", [lambda data: b"", lambda data: data[:-5], lambda data: data[:60] + b"x" + data[61:]]
)
def test_a_broken_index_is_rebuilt(files, cache, builds, harm):
    count(files[0])
    (entry,) = cache.iterdir()
    entry.write_bytes(harm(entry.read_bytes()))
    assert count(files[0]) == count(files[0]) == 30
    assert len(builds) == 2


def test_a_long_entry_is_read_whole(files, builds, monkeypatch):
    monkeypatch.setattr("aiotfrec._dataset.index_cache._FIRST_BYTES", 70)
    assert (count(files[0]), count(files[0]), len(builds)) == (30, 30, 1)


def test_a_stale_cache_entry_is_noticed(tmp_path):
    """Also where the time was kept, and the sample cannot see the change."""
    big = [bytes(100_000)] * 2
    path = write(tmp_path / "data", [bytes(16), *big, bytes(16), *big, *big, *big])
    assert count(path) == 10
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    for number, middle in ((11, [bytes(16)]), (12, [b"", b""])):
        time.sleep(0.02)  # The ctime goes by a coarse clock.
        os.utime(write(path, [b"", b"", *big, *middle, *big, *big, *big]), ns=times)
        assert count(path) == number


def test_a_sidecar_that_misses_a_change_is_not_silent_and_can_be_replaced(tmp_path):
    big = [bytes(100_000)] * 2
    path = write(tmp_path / "data", [*big, bytes(16), *big, *big, *big])
    assert _run(["index", str(path)]) == 0
    time.sleep(0.02)
    write(path, [*big, b"", b"", *big, *big, *big])
    with pytest.raises(DataLossError, match="changed in place"):
        list(aiotfrec.records(path, indexed=True))
    assert _run(["index", str(path)]) == 0
    assert count(path) == 10


@pytest.mark.parametrize("sidecars", [False, True])
def test_with_a_warm_cache_a_rank_reads_only_its_share(tmp_path, sidecars):
    paths = make_files(tmp_path, [40, 2] * 8, padding=10_000, compression=["none"] * 14 + ["gzip"] * 2)
    with serving(tmp_path) as store:
        if sidecars:
            assert _run(["index", *map(str, paths)]) == 0
        for files in (paths, urls_of(store, paths)):
            assert count(files) == 336
            with aiotfrec.stream(files, ID, shard=Shard(0, 8)) as batches:
                assert flat(batch["id"].tolist() for batch in batches) == list(range(42))
            assert batches.stats().bytes == paths[0].stat().st_size + paths[1].stat().st_size


def test_an_entry_that_goes_by_the_sample_is_taken_over(files, cache, builds):
    """The last release keyed its entries so, and its first ones lack the sample at their end."""
    count(files[0])
    (entry,) = cache.iterdir()
    current, status = entry.read_bytes(), files[0].stat()
    key = sample_digest([current[-16:], str(status.st_mtime_ns).encode()])
    older = parse_index(current[:-16], status.st_size, None).to_bytes(status.st_size, key)
    for content in (older, older + current[-16:]):
        entry.write_bytes(content)
        assert (count(files[0]), len(builds), entry.read_bytes()) == (30, 1, current)


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_sidecars_survive_a_copy_but_not_a_change(tmp_path, builds, compression):
    rows = [example(number, 30_000) for number in range(50)]
    aiotfrec.write_shards(tmp_path / "a" / "part", rows, 2, index=True, compression=compression)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert sorted(ids(tmp_path / "b" / "*", shuffle=True, indexed=True)) == list(range(50))
    assert builds == []
    write(min((tmp_path / "b").iterdir()), rows[:3])
    assert count(refused(tmp_path / "b", "its sidecar index was made for")) == 28


def test_ranks_divide_the_work(tmp_path, builds):
    paths = make_files(tmp_path, [20] * 24, padding=20_000)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda rank: len(ids(paths, shard=Shard(rank, 4))), range(4))) == {120}
    assert sorted(builds) == [path.name for path in paths]


def test_a_rank_that_dies_while_indexing_blocks_nobody(files):
    code = f"""
import time, aiotfrec, aiotfrec._dataset.index as indexing
indexing.build_index = lambda *_, **__: print(flush=True) or time.sleep(600)
aiotfrec.count({str(files[0])!r})
"""
    with (
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as other,
        ThreadPoolExecutor() as pool,
    ):
        try:
            other.stdout.readline()
            counting = pool.submit(count, files)
            with pytest.raises(TimeoutError):
                counting.result(0.5)
        finally:
            other.kill()
        assert counting.result() == 67


def test_long_indexing_logs_its_progress(files, monkeypatch, caplog):
    monkeypatch.setattr("aiotfrec._dataset.index_progress._FIRST_SECONDS", 0)
    monkeypatch.setattr("aiotfrec._dataset.index_progress._LATER_SECONDS", 0.01)
    with serving(files[0].parent) as store:
        store.latency = 0.05
        count(urls_of(store, files))
    assert "indexing: 4 of 4 files and 2 of 2 MB are left. " in caplog.text
    assert re.search(r"are left, for about 0:00:\d\d\. .* run `aiotfrec index`", caplog.text)


def test_indexing_checks_headers_only(files):
    flip(files[0], 100)
    assert count(files) == 67
    flip(files[0], offset_of(3, 40_000))
    with pytest.raises(DataLossError, match="record 3"):
        count(files)


@pytest.mark.parametrize(
    ("sizes", "share"),
    [
        ([2 << 20] * 6, 0.01),
        ([5, *[2 << 20] * 6], 0.01),
        ([2 << 20, 0, 9, 2 << 20, 300_000, 2 << 20], 0.01),
        ([*[4 << 20] * 2, *[1000] * 1000], 0.15),
        ([1000] * 10_000, 1.01),
    ],
    ids=["large", "a small first", "mixed", "then small", "small"],
)
@pytest.mark.usefixtures("python_reads")
def test_large_records_are_hopped_over(tmp_path, monkeypatch, sizes, share):
    (path,) = aiotfrec.write_shards(tmp_path / "data", map(bytes, sizes), 1, index=True)
    written, sizes_read, preadv = Path(f"{path}.aioidx").read_bytes(), [], os.preadv
    monkeypatch.setattr("aiotfrec._storage.storage._FAST_SECONDS", math.inf)
    monkeypatch.setattr(os, "preadv", lambda *call: sizes_read.append(len(call[1][0])) or preadv(*call))
    assert _run(["index", path]) == 0
    assert Path(f"{path}.aioidx").read_bytes() == written
    assert sum(sizes_read) < share * os.path.getsize(path)
    assert len(sizes_read) < 40


@pytest.mark.parametrize("harm", ["header", "cut", "cut in a header", "limit"])
def test_hopping_overlooks_no_bad_header(tmp_path, harm):
    path, third = write(tmp_path / "data", [bytes(1 << 20)] * 2 + [bytes(2 << 20)] * 2), 2 * ((1 << 20) + 16)
    if harm == "header":
        flip(path, third + 1)
    elif harm != "limit":
        os.truncate(path, third + (5 if harm == "cut in a header" else 1 << 20))
    with pytest.raises(DataLossError, match=f"record 2, byte {third}"):
        count(path, limits=Limits(max_record_bytes=1 << 20 if harm == "limit" else 1 << 30))


@pytest.mark.usefixtures("python_reads")
def test_a_small_file_costs_one_read_once(tmp_path, monkeypatch):
    paths, calls, preadv = make_files(tmp_path, [10] * 150, padding=10_000), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *call: calls.append(call[2]) or preadv(*call))
    assert (count(paths), count(paths), calls) == (1500, 1500, [0] * 150)
    flip(paths[70], offset_of(3, 10_000, first=700) + 100)
    assert count(paths) == 1500
    flip(paths[70], offset_of(5, 10_000, first=700))
    with pytest.raises(DataLossError, match=r"part-070\.tfrecord, record 5"):
        count(paths)


def test_run_bytes_keeps_consecutive_blocks_together(tmp_path):
    paths = make_files(tmp_path, [64, 64], padding=65_000)  # 4 records to a block

    def jumps(run_bytes):
        shuffle = Shuffle(window_bytes=1, interleave=1, run_bytes=run_bytes)
        order = ids(paths, shuffle=shuffle, indexed=True)
        assert sorted(order) == list(range(128))
        return int((abs(np.diff(order)) > 9).sum())

    assert 1 < jumps(1 << 20) <= 8 < 16 < jumps(None)


def test_larger_planning_blocks(files, monkeypatch):
    monkeypatch.setattr("aiotfrec._order.blocks._MAX_BLOCKS", 3)
    shares = [ids(files, shuffle=True, shard=Shard(rank, 3, even=False)) for rank in range(3)]
    assert np.sort(np.concatenate(shares)).tolist() == list(range(67))


async def test_random_access(files):
    before, rng = baseline(), random.Random(0)
    requests = [[rng.randrange(-67, 67) for _ in range(size)] for size in (0, 1, 5, 200)]
    expected = [[number % 67 for number in request] for request in requests]
    with open_indexed(files, ID, limits=Limits(buffer_bytes=1 << 20)) as data:
        assert len(data) == 67
        assert [data.take(request)["id"].tolist() for request in requests] == expected
        with pytest.raises(IndexError, match="record 67"):
            data.take([67])
    async with open_indexed(files) as data:
        got = await asyncio.gather(*map(data.atake, map(np.array, requests[1:])))
        assert [batch["id"].tolist() for batch in got] == expected[1:]
    with pytest.raises(RuntimeError, match="closed"):
        data.take([0])
    assert is_back_to(before)


@pytest.mark.parametrize("compression", ["none", "gzip"])
async def test_random_access_to_raw_records(tmp_path, compression):
    payloads = [b"no Example", b"", example(2), b"\xff" * 300_000, b"last"]
    files = [write(tmp_path / "a", payloads[:2], compression), write(tmp_path / "b", payloads[2:])]
    async with open_indexed(files, raw=True) as data:
        assert data.take([3, 0, -1, 1, 3]) == [payloads[number] for number in (3, 0, -1, 1, 3)]
        assert await data.atake([2]) == [payloads[2]]
        assert data.take([]) == []
    with pytest.raises(ValueError, match="cannot go with features"):
        open_indexed(files, ID, raw=True)


def test_random_access_reports_bad_records(tmp_path):
    (path := tmp_path / "data").write_bytes(framed(example(0), b"junk", example(2)))
    flip(path, path.stat().st_size - 6)
    with open_indexed(path, ID) as data:
        for number, error in ((1, aiotfrec.DecodeError), (2, DataLossError)):
            with pytest.raises(error, match=f"data, record {number}"):
                data.take([number, 0])
        assert data.take([0])["id"].tolist() == [0]
    with pytest.raises(FileNotFoundError), open_indexed(tmp_path / "missing"):
        pass


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_counting_goes_past_a_damaged_payload(tmp_path, compress):
    data = bytearray(framed(*map(example, range(50))))
    data[offset_of(20) + 14] ^= 1
    (tmp_path / "data").write_bytes(compress(data))
    assert count(tmp_path / "data") == 50
