import asyncio
import logging
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiotfrec
from aiotfrec import DataLossError, Limits, Shard, Shuffle, count, open_indexed
from aiotfrec._dataset import index as indexing

from support import ID, baseline, example, flip, framed, ids, is_back_to, make_files, offset_of, write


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


def test_a_stale_cache_entry_is_noticed(tmp_path):
    """By content where the time was kept, and by time where the sample cannot see the change."""
    big = [bytes(100_000)] * 2
    path = write(tmp_path / "data", [bytes(16), *big, bytes(16), *big, *big, *big])
    assert count(path) == 10
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    os.utime(write(path, [b"", b"", *big, bytes(16), *big, *big, *big]), ns=times)
    assert count(path) == 11
    os.utime(write(path, [b"", b"", *big, b"", b"", *big, *big, *big]), ns=times)
    with pytest.raises(DataLossError, match="changed in place"):  # Not even this is silent.
        list(aiotfrec.records(path, indexed=True))
    os.utime(path, ns=(1, 1))
    assert count(path) == 12


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_sidecars_survive_a_copy_but_not_a_change(tmp_path, builds, compression):
    rows = [example(number, 30_000) for number in range(50)]
    aiotfrec.write_shards(tmp_path / "a" / "part", rows, 2, index=True, compression=compression)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    assert sorted(ids(tmp_path / "b" / "*", shuffle=True, indexed=True)) == list(range(50))
    assert builds == []
    write(min((tmp_path / "b").iterdir()), rows[:3])
    assert count(tmp_path / "b") == 28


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
    monkeypatch.setattr(indexing, "_LOG_SECONDS", 0)
    with caplog.at_level(logging.INFO):
        count(files)
    assert "indexing: 4 of 4 files" in caplog.text


def test_indexing_checks_headers_only(files):
    flip(files[0], 100)
    assert count(files) == 67
    flip(files[0], offset_of(3, 40_000))
    with pytest.raises(DataLossError, match="record 3"):
        count(files)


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
