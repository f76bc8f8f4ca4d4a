import asyncio
import errno
import gc
import gzip
import itertools
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import aiotfrec
from aiotfrec import AsyncTFRecordWriter, TFRecordWriter, awrite_shards, encode_example, write_shards
from aiotfrec._writing.atomic import AtomicFile
from aiotfrec._writing.shard_set import ShardSet

from support import baseline, example, framed, ids, is_back_to, python

RECORDS = [b"raw", {"id": 1}, aiotfrec.Example.FromString(encode_example({"id": 2})), memoryview(b"")]
EXPECTED = framed(b"raw", encode_example({"id": 1}), encode_example({"id": 2}), b"")
FORMS = [
    ("a", "auto", bytes),
    ("a.GZ", "auto", gzip.decompress),
    ("a.zz", "auto", zlib.decompress),
    ("a.deflate", "auto", zlib.decompress),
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
        (tmp_path / "pipe/where", OSError),
        (tmp_path / "pipe", ValueError),
    ]:
        with pytest.raises(error, match=target.name.replace("where", "pipe")):
            TFRecordWriter(target)


@pytest.mark.parametrize("kind", [list, iter])
@pytest.mark.parametrize(("count", "sizes"), [(10, [3, 2, 3, 2]), (2, [1, 1, 0, 0]), (0, [0] * 4)])
def test_shards_are_equal_and_keep_the_order(tmp_path, kind, count, sizes):
    paths = write_shards(tmp_path / "new" / "train", kind([{"id": n} for n in range(count)]), 4)
    assert paths == [str(tmp_path / "new" / f"train-0000{n}-of-00004.tfrecord") for n in range(4)]
    assert [len(ids(path)) for path in paths] == sizes
    assert ids(tmp_path / "new") == list(range(count))


async def test_shards_by_size_from_an_async_source(tmp_path):
    async def rows():
        reused = np.zeros(1, int)
        for reused[0] in range(10):
            yield {"id": reused, "padding": bytes(5000 if reused[0] == 4 else 1000)}

    paths = await awrite_shards(tmp_path / "train.tfrecord.gz", rows(), max_bytes=3500, index=True)
    assert [ids(path) for path in paths] == [[0, 1, 2], [3], [4], [5, 6, 7], [8, 9]]
    assert paths[4].endswith("train-00004-of-00005.tfrecord.gz")
    assert len(os.listdir(tmp_path)) == 10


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


@pytest.mark.parametrize("count", [None, 40])
@pytest.mark.parametrize("options", [{"num_shards": 7}, {"max_bytes": 150_000}, {"max_bytes": 1 << 70}])
def test_frames_in_bulk_give_the_same_files(tmp_path, count, options):
    rng = np.random.default_rng(0)
    payloads = [rng.bytes(size) for size in rng.choice([0, 10, 30_000, 200_000], 40)]
    offsets = np.cumsum([0] + [len(payload) + 16 for payload in payloads])
    with ShardSet(tmp_path / "a/x", count=count, index=True, **options) as shards:
        for first, last in itertools.pairwise([0, 0, 1, 17, 18, 40]):
            shards.add_frames(np.frombuffer(framed(*payloads), np.uint8), offsets[first : last + 1])
        paths = shards.close()
    write_shards(tmp_path / "b/x", payloads, index=True, **options)
    a, b = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in "ab")
    assert a == b
    assert b"".join(a[os.path.basename(path)] for path in paths) == framed(*payloads)


def test_a_set_that_lost_records_cannot_be_closed(tmp_path):
    with ShardSet(tmp_path / "data") as shards:
        with pytest.raises(TypeError):
            shards.add([b"lost", None])
        with pytest.raises(ValueError, match="earlier write failed"):
            shards.close()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["data", "data.gz"])
@pytest.mark.parametrize("kind", [TFRecordWriter, AsyncTFRecordWriter])
def test_threads_share_a_writer_and_race_with_close(tmp_path, name, kind):
    writer = kind(tmp_path / name)
    run = asyncio.run if kind is AsyncTFRecordWriter else bool

    def write(number):
        run(writer.close() if number in (500, 501) else writer.write(example(number, 20_000)))

    with ThreadPoolExecutor(4) as pool:
        errors = [future.exception() for future in [pool.submit(write, number) for number in range(600)]]
    written = [number for number, error in enumerate(errors) if not error and number not in (500, 501)]
    assert sorted(ids(tmp_path)) == written
    assert len(written) > 490
    assert {str(error) for error in errors if error} == {f"the writer of {tmp_path / name} is closed"}


async def test_tasks_share_a_writer(tmp_path):
    writer = AsyncTFRecordWriter(tmp_path / "data")

    async def close():
        await writer.close()
        return os.listdir(tmp_path)

    writes = [writer.write(example(number, 300_000)) for number in range(20)]
    assert (await asyncio.gather(*writes, close(), close()))[-2:] == [["data"]] * 2
    assert ids(tmp_path) == list(range(20))


async def test_a_write_that_races_with_an_error_ends(tmp_path):
    writer = AsyncTFRecordWriter(tmp_path / "data")
    await asyncio.gather(writer.write(bytes(2 << 20)), writer.__aexit__(KeyError))
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("options", [{"num_shards": 2}, {"max_bytes": 1}])
async def test_the_working_directory_may_change(tmp_path, monkeypatch, options):
    def rows():
        yield {"id": 0}
        os.chdir(tmp_path / "other")
        yield {"id": 1}

    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    writer, async_writer = TFRecordWriter("one"), AsyncTFRecordWriter("two")
    assert ids(write_shards("out/a", rows(), index=True, **options)) == [0, 1]
    writer.close()
    await async_writer.close()
    os.chdir(tmp_path)
    assert ids(await awrite_shards("out/b", rows(), index=True, **options)) == [0, 1]
    assert (sorted(os.listdir(tmp_path)), os.listdir()) == (["one", "other", "out", "two"], [])
    assert len(os.listdir(tmp_path / "out")) == 8


def test_a_disk_that_takes_no_more_is_named(tmp_path):
    code = f"""
import resource, aiotfrec
rows = [bytes(1000)] * 3000
def one_file():
    with aiotfrec.TFRecordWriter("{tmp_path}/one") as writer:
        writer.write(rows[0])
def shards(rows):
    return lambda: aiotfrec.write_shards("{tmp_path}/set", rows, 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
for write in one_file, shards(rows), shards(iter(rows)), shards(iter(rows[:1])):
    try:
        write()
    except OSError as error:
        print(error.errno, error.filename)
"""
    names = ["/one", "/set-00000-of-00002.tfrecord", "", ""]
    assert python("-B", "-c", code).stdout.splitlines() == [
        f"{errno.EFBIG} {tmp_path}{name}" for name in names
    ]
    assert os.listdir(tmp_path) == []


def test_suffixes_of_other_tools(tmp_path):
    (path,) = write_shards(tmp_path / "data.tfrecord.deflate", [example(1)])
    assert path.endswith("data-00000-of-00001.tfrecord.deflate")
    assert zlib.decompress(Path(path).read_bytes()) == framed(example(1))


@pytest.mark.parametrize("name", ["data.zst", "data.tfrecord.BZ2", "data.lz4"])
@pytest.mark.parametrize("compression", ["auto", "gzip"])
@pytest.mark.parametrize("write", [TFRecordWriter, AsyncTFRecordWriter, partial(write_shards, rows=[b""])])
def test_a_suffix_of_another_compression_is_refused(tmp_path, write, compression, name):
    with pytest.raises(ValueError, match=r"cannot be compressed as .* end the name in \.gz"):
        write(tmp_path / name, compression=compression)
    assert os.listdir(tmp_path) == []


def test_a_url_in_a_path_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"^a s3:// URL has lost a slash[^@]*$"):
        write_shards(Path("s3://me:hunter2@bucket/train"), [b""])
    assert os.listdir() == []
