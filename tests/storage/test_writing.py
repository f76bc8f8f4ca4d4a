import asyncio
import errno
import gc
import gzip
import os
import zlib

import numpy as np
import pytest

import aiotfrec
from aiotfrec import AsyncTFRecordWriter, TFRecordWriter, awrite_shards, encode_example, write_shards
from aiotfrec._storage.atomic import AtomicFile

from support import baseline, example, framed, ids, is_back_to

RECORDS = [b"raw", {"id": 1}, aiotfrec.Example.FromString(encode_example({"id": 2})), memoryview(b"")]
EXPECTED = framed(b"raw", encode_example({"id": 1}), encode_example({"id": 2}), b"")
FORMS = [
    ("a", "auto", bytes),
    ("a.GZ", "auto", gzip.decompress),
    ("a.zz", "auto", zlib.decompress),
    ("a.gz", "", bytes),
]


@pytest.mark.parametrize(("name", "compression", "inflate"), FORMS)
async def test_a_file_appears_when_it_is_closed(tmp_path, name, compression, inflate):
    before, path = baseline(), tmp_path / name
    with TFRecordWriter(path, compression) as writer:
        for record in RECORDS:
            writer.write(record)
        writer.flush()
        with pytest.raises(FileNotFoundError):
            ids(tmp_path)
    assert inflate(path.read_bytes()) == EXPECTED
    path.unlink()
    async with AsyncTFRecordWriter(path, compression) as async_writer:
        for record in RECORDS:
            await async_writer.write(record)
        await async_writer.flush()
        assert not path.exists()
    assert (inflate(path.read_bytes()), os.listdir(tmp_path)) == (EXPECTED, [name])
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"")
    with pytest.raises(ValueError, match="closed"):
        await async_writer.write(b"")
    assert is_back_to(before)


async def test_an_error_keeps_the_old_file(tmp_path):
    (path := tmp_path / "data").write_bytes(b"old")
    with pytest.raises(TypeError, match="not str"), TFRecordWriter(path) as writer:
        writer.write("text")

    async def write_for_ever():
        async with AsyncTFRecordWriter(path) as writer:
            while True:
                await writer.write(bytes(100_000))

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(write_for_ever(), 0.05)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["data"])


async def test_a_failed_write_cannot_be_papered_over(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    writer, async_writer = TFRecordWriter(tmp_path / "a"), AsyncTFRecordWriter(tmp_path / "b")
    with monkeypatch.context() as patch:
        patch.setattr(AtomicFile, "write", full)
        with pytest.raises(OSError, match="No space"):
            writer.write(bytes(2 << 20))
        with pytest.raises(OSError, match="No space"):
            await async_writer.write(bytes(2 << 20))
    with pytest.raises(OSError, match="earlier write failed"):
        writer.close()
    with pytest.raises(OSError, match="No space"):
        await async_writer.close()
    assert os.listdir(tmp_path) == []


def test_a_forgotten_writer_says_where_its_records_are(tmp_path, caplog):
    TFRecordWriter(tmp_path / "data.gz").write({"id": 5})
    gc.collect()
    (left,) = tmp_path.iterdir()
    assert f"never closed, so its records are in {left}" in caplog.text
    assert ids(left) == [5]


def test_impossible_targets(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target, error in [
        (tmp_path, OSError),
        (tmp_path / "no/where", OSError),
        (tmp_path / "pipe", ValueError),
    ]:
        with pytest.raises(error, match=target.name):
            TFRecordWriter(target)


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize(("count", "sizes"), [(10, [3, 2, 3, 2]), (2, [1, 1, 0, 0]), (0, [0] * 4)])
def test_shards_are_equal_and_keep_the_order(tmp_path, kind, count, sizes):
    paths = write_shards(tmp_path / "new" / "train", kind([{"id": n} for n in range(count)]), 4)
    assert paths == [str(tmp_path / "new" / f"train-0000{n}-of-00004.tfrecord") for n in range(4)]
    assert [len(ids(path)) for path in paths] == sizes
    assert ids(tmp_path / "new") == list(range(count))


async def test_shards_by_size_from_an_async_source(tmp_path, caplog):
    async def rows():
        reused = np.zeros(1, int)
        for reused[0] in range(10):
            yield {"id": reused, "padding": bytes(5000 if reused[0] == 4 else 1000)}

    paths = await awrite_shards(tmp_path / "train.tfrecord.gz", rows(), max_bytes=3500, index=True)
    assert [ids(path) for path in paths] == [[0, 1, 2], [3], [4], [5, 6, 7], [8, 9]]
    assert paths[4].endswith("train-00004-of-00005.tfrecord.gz")
    assert len(os.listdir(tmp_path)) == 10
    await awrite_shards(tmp_path / "train", [example(1)])
    assert "older shards" in caplog.text


@pytest.mark.parametrize("options", [{"num_shards": 3}, {"max_bytes": 100}])
async def test_no_shard_appears_after_an_error(tmp_path, options):
    def rows():
        yield from [bytes(300_000)] * 10
        raise KeyError

    with pytest.raises(KeyError):
        write_shards(tmp_path / "data", rows(), **options)
    with pytest.raises(KeyError):
        await awrite_shards(tmp_path / "data", rows(), **options)
    assert os.listdir(tmp_path) == []
