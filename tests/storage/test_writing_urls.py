"""Writing to URLs, on file systems that need no server."""

import asyncio
import errno
import gc
import gzip
import os
import threading
import traceback
from functools import partial

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

from aiotfrec import AsyncTFRecordWriter, StorageError, TFRecordWriter, awrite_shards, write_shards
from aiotfrec._cli import _run
from aiotfrec._writing import upload, upload_thread

from support import baseline, example, flip, framed, ids, is_back_to, make_files, offset_of, wait_until

ROWS = [example(number, 30_000) for number in range(20)]


class CommitsOnClose(AbstractBufferedFile):
    """Like the files of the cloud clients, it becomes an object when it is closed or collected."""

    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.fs.before("part", self.path)
        self.parts.append(self.buffer.getvalue())
        if final:
            fsspec.filesystem("memory").pipe_file(self.path, b"".join(self.parts))


class HookedFileSystem(MemoryFileSystem):
    """The memory file system, with a call to `before` ahead of each part and each move."""

    protocol, cachable = "hooked", False

    def __init__(self, before, **_):
        super().__init__()
        self.before = before

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.rpartition("@")[2].removeprefix("hooked://").strip("/")

    def _open(self, path, mode="rb", block_size=None, **options):
        return CommitsOnClose(self, path, mode, block_size) if mode == "wb" else super()._open(path, mode)

    def pipe_file(self, path, value):
        fsspec.filesystem("memory").pipe_file(self._strip_protocol(path), value)

    def mv(self, source, target):
        self.before("move", target)
        self.store[target] = self.store.pop(source)


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    monkeypatch.setattr(upload, "_PART_BYTES", 100_000)
    fsspec.register_implementation("hooked", HookedFileSystem, clobber=True)
    return fsspec.filesystem("memory")


def content(fs, folder):
    return {os.path.basename(path): fs.cat_file(path) for path in fs.find(str(folder))}


@pytest.mark.parametrize("name", ["train", "t[0]*.tfrecord.gz"])
@pytest.mark.parametrize("options", [{"num_shards": 3}, {"num_shards": 25}, {"max_bytes": 200_000}])
async def test_shards_and_sidecars_equal_local_ones(memory, tmp_path, name, options):
    before, disk = baseline(), fsspec.filesystem("file")
    names = list(map(os.path.basename, write_shards(tmp_path / "plain" / name, ROWS, index=True, **options)))
    expected = content(disk, tmp_path / "plain")
    assert len(expected) == 2 * len(names)

    urls = write_shards(f"memory://a/{name}", iter(ROWS), index=True, **options)
    assert (urls, content(memory, "a")) == ([f"memory://a/{name}" for name in names], expected)
    await awrite_shards(f"memory://b/{name}", ROWS, index=True, **options)
    assert content(memory, "b") == expected
    write_shards(f"file://localhost{tmp_path}/url/{name}", iter(ROWS), index=True, **options)
    assert content(disk, tmp_path / "url") == expected
    wait_until(lambda: is_back_to(before))


async def test_an_object_appears_when_it_is_closed(memory):
    memory.pipe({"a/one.gz": b"old", "a/one.gz.aioidx": b"other"})
    with TFRecordWriter("memory://a/one.gz") as writer:
        writer.write(ROWS[0])
        writer.flush()
        assert memory.cat_file("a/one.gz") == b"old"
    assert gzip.decompress(memory.cat_file("a/one.gz")) == framed(ROWS[0])
    async with AsyncTFRecordWriter("memory://a/two") as async_writer:
        await async_writer.write(ROWS[1])
        await async_writer.flush()
        assert not memory.exists("a/two")
    assert (ids("memory://a/two"), sorted(content(memory, "a"))) == ([1], ["one.gz", "two"])


@pytest.mark.parametrize("failing", range(6))
def test_whichever_call_fails_no_shard_is_left(memory, failing):
    calls = []

    def before(*call):
        calls.append(call)
        if len(calls) == failing + 1:
            raise OSError(errno.EIO, "hunter2 or swordfish did it")

    url, options = "hooked://me:hunter2@a/train", {"before": before, "token": "swordfish"}
    with pytest.raises(StorageError, match=r"^hooked://a/train-0000\d-of-00002") as caught:
        write_shards(url, ROWS, 2, storage_options=options)
    shown = "".join(traceback.format_exception(caught.value))
    assert "hunter2" not in shown and "swordfish" not in shown
    del caught
    gc.collect()
    assert content(memory, "a") == {}


def test_an_error_or_a_forgotten_writer_keeps_the_old_object(memory, caplog):
    memory.pipe_file("a/data", b"old")
    options = {"storage_options": {"before": lambda *_: None}}
    with pytest.raises(TypeError), TFRecordWriter("hooked://a/data", **options) as writer:  # noqa: PT012
        writer.write(bytes(2 << 20))
        writer.write("text")
    TFRecordWriter("hooked://a/data", **options).write(bytes(2 << 20))
    gc.collect()
    assert content(memory, "a") == {"data": b"old"}
    assert "hooked://a/data was never closed, so its records were dropped" in caplog.text


@pytest.fixture
def stall(monkeypatch):
    """Options for a server that answers no part until `release` is set."""
    monkeypatch.setattr(upload_thread, "_CLEAN_UP_SECONDS", 0.1)
    reached, release = threading.Event(), threading.Event()
    yield {"before": lambda *_: reached.set() or release.wait()}, reached, release
    release.set()


def test_a_silent_server_times_out(memory, stall, monkeypatch):
    before, (options, _, release) = baseline(), stall
    monkeypatch.setattr(upload_thread, "_CALL_SECONDS", 1)
    with pytest.raises(StorageError, match=r"a/train-00000-of-00002\.tfrecord: timed out"):
        write_shards("hooked://a/train", ROWS, 2, storage_options=options)
    release.set()
    wait_until(lambda: is_back_to(before))
    assert content(memory, "a") == {}


async def test_cancelling_does_not_wait_for_the_server(memory, stall):
    before, (options, reached, release) = baseline(), stall
    task = asyncio.create_task(awrite_shards("hooked://a/train", iter(ROWS), 2, storage_options=options))
    while not reached.is_set():
        await asyncio.sleep(0.01)
    task.cancel()
    await asyncio.wait([task], timeout=20)
    assert task.cancelled()
    release.set()
    wait_until(lambda: is_back_to(before))
    assert content(memory, "a") == {}


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("http://127.0.0.1:1/data", "read-only"),
        ("memory://a/data?sig=hunter2", "^memory://a/data cannot be written with a query"),
        ("memory://a/", "must end in a file's name"),
        ("nonesuch://a/data", "nonesuch"),
    ],
)
def test_urls_that_cannot_be_written(url, problem):
    with pytest.raises(ValueError, match=problem):
        TFRecordWriter(url)
    with pytest.raises(ValueError, match=problem):
        write_shards(url, ROWS)


LOGIN, SECRET = "hooked://me:hunter2@a/train", {"token": "hunter2"}


@pytest.mark.parametrize("write", [TFRecordWriter, AsyncTFRecordWriter, partial(write_shards, rows=[{1: 2}])])
@pytest.mark.parametrize("url", [LOGIN, LOGIN + ".zst", LOGIN + "/", LOGIN + "?a=b", [LOGIN], "no" + LOGIN])
@pytest.mark.parametrize(
    "options",
    [
        {"storage_options": {"before": print, **SECRET}},
        {"storage_options": SECRET},
        {"storage_options": LOGIN},
        {"storage_options": [SECRET]},
        {"compression": SECRET},
        {"compression": LOGIN},
    ],
)
def test_no_call_shows_a_login(write, url, options):
    try:
        shown = repr(writer := write(url, **options))
        if write is TFRecordWriter:
            with writer:
                writer.write({LOGIN.encode(): 1})
    except (ValueError, TypeError, OSError) as error:
        shown = "".join(traceback.format_exception(error))
    assert "hunter2" not in shown


@pytest.mark.parametrize("wrong", [(LOGIN,), (ROWS, SECRET), (ROWS, LOGIN), (ROWS, None, SECRET)])
def test_an_argument_in_the_wrong_place_shows_no_login(tmp_path, wrong):
    with pytest.raises((ValueError, TypeError)) as caught:
        write_shards(tmp_path / "train", *wrong)
    assert "hunter2" not in str(caught.value)


def test_a_login_that_cannot_delete_leaves_no_second_set(memory, monkeypatch):
    def refuse(*_):
        raise PermissionError

    options = {"storage_options": {"before": lambda *_: None}}
    monkeypatch.setattr(HookedFileSystem, "rm_file", refuse)
    for count in (1, 2):
        for _ in range(2):
            urls = write_shards(f"hooked://{count}/train", ROWS, count, **options)
        old = content(memory, count)
        assert list(old) == list(map(os.path.basename, urls))
        with pytest.raises(PermissionError, match="another number of shards cannot be deleted"):
            write_shards(f"hooked://{count}/train", ROWS, 3, **options)
        assert {name: data for name, data in content(memory, count).items() if name[0] != "."} == old


@pytest.mark.parametrize("folder", ["a b", "a%20b", "100%"])
def test_file_urls_are_decoded_as_the_readers_do(tmp_path, folder):
    url = (tmp_path / folder / "t r").as_uri()
    write_shards(url, ROWS, 3, index=True)
    urls = write_shards(url, ROWS, 2, index=True)
    assert urls == [f"{url}-0000{number}-of-00002.tfrecord" for number in range(2)]
    with TFRecordWriter(url) as writer:
        writer.write(ROWS[5])
    assert ids([*urls, url]) == [*range(20), 5]
    assert (os.listdir(tmp_path), len(list(tmp_path.glob("*/t r*")))) == ([folder], 5)


def test_the_index_command_writes_the_same_sidecars(memory):
    write_shards("memory://a/train", ROWS, 3, index=True)
    write_shards("memory://b/train", ROWS, 3)
    assert _run(["index", "memory://b"]) == 0
    assert content(memory, "a") == content(memory, "b")


def test_repair(memory, tmp_path, capsys):
    (path,) = make_files(tmp_path, [4])
    flip(path, offset_of(1))
    assert _run(["repair", str(path), "-o", "memory://a/new.gz"]) == 0
    assert (ids("memory://a/new.gz"), list(content(memory, "a"))) == ([0, 2, 3], ["new.gz"])
    for arguments, problem in [
        ([str(path), "-o", "memory://a/new.gz"], "--force replaces it"),
        (["memory://a/new.gz", "-o", "memory:///a/new.gz", "--force"], "never changed"),
        ([str(path), "-o", f"file://{path}", "--force"], "never changed"),
        ([f"file://{path}", "-o", str(path), "--force"], "never changed"),
    ]:
        assert _run(["repair", *arguments]) == 2
        assert problem in capsys.readouterr().err
