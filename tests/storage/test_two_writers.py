"""Writers of one prefix take turns."""

import asyncio
import errno
import fcntl
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest

from aiotfrec import StorageError, awrite_shards, write_shards
from aiotfrec._writing import atomic, locks
from aiotfrec._writing.record_file import RecordFile

from support import ids, python, wait_until


@pytest.mark.parametrize(("place", "seed"), [("disk", 1), ("mount", 2), ("url", 3), ("store", 4)])
@pytest.mark.exhaustive
def test_a_reader_gets_one_whole_set_or_an_error_whatever_befalls_two_writers(tmp_path, place, seed):
    seen = json.loads(python(Path(__file__).with_name("race_with_faults.py"), tmp_path, place, seed).stdout)
    assert seen.keys() >= {"0", "2", "-9", "whole"}


def no_flock(*_):
    raise OSError(errno.ENOSYS, "no flock")


@pytest.fixture(params=["disk", "no flock", "object store", "url"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "no flock":
        monkeypatch.setattr(fcntl, "flock", no_flock)
    if request.param == "object store":
        monkeypatch.setattr(atomic, "object_store_devices", lambda: {tmp_path.stat().st_dev})
    yield f"memory://{tmp_path}" if request.param == "url" else str(tmp_path)
    if request.param == "url":
        fsspec.filesystem("memory").rm(str(tmp_path), recursive=True)


with_claims = pytest.mark.parametrize("folder", ["no flock", "object store", "url"], indirect=True)


def names_in(folder):
    fs, path = fsspec.url_to_fs(folder)
    return [os.path.basename(name) for name in fs.ls(path, detail=False)]


def write(folder, version, count=3, name="train"):
    return write_shards(f"{folder}/{name}", [{"id": version}] * 6, count)


@pytest.fixture
def pause(folder, monkeypatch):
    """Starts a writer of version 1, which stops before its second shard until the result is called."""
    reached, go_on = threading.Event(), threading.Event()

    def publish(self, real=RecordFile.publish):
        if "-00001-" in self._path and not reached.is_set():
            reached.set()
            go_on.wait()
        real(self)

    def start():
        first = pool.submit(write, folder, 1)
        assert reached.wait(60)
        return lambda: go_on.set() or first.result()

    monkeypatch.setattr(RecordFile, "publish", publish)
    with ThreadPoolExecutor(1) as pool:
        yield start
        go_on.set()


def test_threads_take_turns(folder):
    with ThreadPoolExecutor(4) as pool:
        for attempt in range(5):
            list(pool.map(write, [folder] * 4, range(4), [3, 3, 3, 1 + attempt]))
            assert ids(folder) in [[version] * 6 for version in range(4)]
    assert not any(name.startswith(".") for name in names_in(folder))


async def test_only_a_writer_of_that_prefix_waits_and_can_be_cancelled(folder, pause, monkeypatch, caplog):
    monkeypatch.setattr(locks, "_QUIET_SECONDS", 0)
    finish = pause()
    write(folder, 5, 1, "other")
    waiting = asyncio.create_task(awrite_shards(f"{folder}/train", [{"id": 2}]))
    await asyncio.to_thread(wait_until, lambda: "waiting for another writer" in caplog.text)
    waiting.cancel()
    await asyncio.wait([waiting])
    finish()
    assert (ids(folder), len(names_in(folder))) == ([5] * 6 + [1] * 6, 4)


@with_claims
def test_a_slow_writer_keeps_its_claim(folder, pause, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1.5)
    finish = pause()
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(write, folder, 2)
        try:
            wait_until(lambda: any(name.endswith(".9.unfinished") for name in names_in(folder)))
            assert not second.done()
        finally:
            finish()
    assert (ids(folder), len(names_in(folder))) == ([2] * 6, 3)


@with_claims
def test_a_writer_that_stalls_past_its_lease_fails_and_leaves_no_blend(folder, pause, monkeypatch):
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.3)
    monkeypatch.setattr(locks.Claim, "_keep", lambda _: None)
    finish = pause()
    assert ids(write(folder, 2)) == [2] * 6
    with pytest.raises(StorageError, match="another may have taken over"):
        finish()
    assert sorted(names_in(folder)) == [f"train-0000{number}-of-00003.tfrecord" for number in (0, 2)]


@with_claims
def test_a_writer_that_stalls_alone_goes_on(folder, monkeypatch):
    monkeypatch.setattr(locks.Claim, "_keep", lambda claim: setattr(claim, "_renewed", 0))
    monkeypatch.setattr(threading.Thread, "start", run_claims_at_once)
    write(folder, 1)
    assert (ids(folder), len(names_in(folder))) == ([1] * 6, 3)


def run_claims_at_once(thread, start=threading.Thread.start):
    return thread.run() if thread.name == "aiotfrec-claim" else start(thread)
