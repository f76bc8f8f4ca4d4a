"""Storage that fails, stalls, lies and changes, played by a stand-in for `os.preadv`."""

import asyncio
import errno
import os
import random
import threading
import time

import pytest

from aiotfrec import DataLossError, Limits, Shuffle, StorageError, stream
from aiotfrec._format.decode.decoder import Decoder

from support import (
    ID,
    baseline,
    example,
    flat,
    flip,
    ids,
    is_back_to,
    make_files,
    offset_of,
    wait_until,
    write,
)

pytestmark = pytest.mark.usefixtures("no_backoff", "python_reads")
PREADV = os.preadv
SMALL = Limits(buffer_bytes=1 << 16)


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [60, 60], padding=1000)


def failing(monkeypatch, code, times):
    calls = []

    def preadv(*arguments):
        calls.append(arguments)
        if len(calls) <= times:
            raise OSError(code, os.strerror(code))
        return PREADV(*arguments)

    monkeypatch.setattr(os, "preadv", preadv)
    return calls


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ECONNRESET])
def test_transient_errors_are_retried(files, monkeypatch, code):
    failing(monkeypatch, code, 4)
    source = stream(files, ID, limits=SMALL)
    assert flat(batch["id"].tolist() for batch in source) == list(range(120))
    assert source.stats().retries == 4


@pytest.mark.parametrize("on_corrupt", ["raise", "skip"])
def test_retries_run_out(files, monkeypatch, on_corrupt):
    calls = failing(monkeypatch, errno.EIO, 99)
    with pytest.raises(StorageError, match="gave up after 3 attempts") as caught:
        ids(files[0], limits=Limits(retries=2), on_corrupt=on_corrupt)
    assert (caught.value.path, caught.value.errno, len(calls)) == (str(files[0]), errno.EIO, 3)


def test_denied_access_fails_at_once(files, monkeypatch):
    calls = failing(monkeypatch, errno.EACCES, 99)
    with pytest.raises(PermissionError, match=files[0].name):
        ids(files[0])
    assert len(calls) == 1


def test_a_stale_handle_is_reopened(files, monkeypatch):
    opened, real_open = [], os.open
    monkeypatch.setattr(os, "open", lambda *arguments: opened.append(arguments) or real_open(*arguments))

    def preadv(fd, buffers, offset):
        if offset > 20_000 and len(opened) == 1:
            raise OSError(errno.ESTALE, "stale")
        return PREADV(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", preadv)
    assert ids(files[0], limits=SMALL) == list(range(60))


def test_a_timeout_names_the_file(files, monkeypatch):
    before, release = baseline(), threading.Event()
    monkeypatch.setattr(os, "preadv", lambda *arguments: release.wait() and PREADV(*arguments))
    with pytest.raises(StorageError, match=f"{files[0].name}: timed out"):
        ids(files[0], limits=Limits(read_timeout=0.3, retries=0))
    release.set()
    wait_until(lambda: is_back_to(before))


def test_a_late_read_harms_nothing(tmp_path, monkeypatch):
    """It lands after its retry was verified and before that is decoded, when no checksum would notice."""
    (path,), calls, decode = make_files(tmp_path, [200], padding=1000), [], Decoder.decode
    release, landed = threading.Event(), threading.Event()

    def preadv(fd, buffers, offset):
        calls.append(offset)
        if len(calls) > 1:
            return PREADV(fd, buffers, offset)
        release.wait()
        buffers[0][:] = bytes(len(buffers[0]))
        landed.set()
        return len(buffers[0])

    def decode_after_it(*arguments):
        release.set()
        landed.wait()
        return decode(*arguments)

    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(Decoder, "decode", decode_after_it)
    monkeypatch.setattr(Decoder, "_is_plain", lambda *_: False)  # No job would call it.
    assert ids(path, limits=Limits(read_timeout=0.3)) == list(range(200))
    assert landed.is_set()


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("position", [0, 1, 9, 300, -1])
def test_a_bad_checksum_is_read_again(tmp_path, monkeypatch, compression, position):
    (path,), lied = make_files(tmp_path, [60], 1000, compression), []

    def preadv(fd, buffers, offset):
        count = PREADV(fd, buffers, offset)
        buffers[0][position] ^= 0 if lied else 0x40
        lied.append(True)
        return count

    monkeypatch.setattr(os, "preadv", preadv)
    assert ids(path) == list(range(60))


def test_a_transient_flip_after_real_damage_is_not_skipped(files, monkeypatch):
    flip(files[0], offset_of(3, 1000) + 50)
    target = offset_of(40, 1000) + 50

    def preadv(fd, buffers, offset):
        count = PREADV(fd, buffers, offset)
        if offset < offset_of(40, 1000) and target < offset + count:
            buffers[0][target - offset] ^= 1
        return count

    monkeypatch.setattr(os, "preadv", preadv)
    assert ids(files[0], on_corrupt="skip") == [number for number in range(60) if number != 3]


@pytest.mark.parametrize("on_corrupt", ["raise", "skip"])
@pytest.mark.parametrize("change", ["replace", "overwrite", "shrink"])
def test_a_file_that_changes_is_an_error(tmp_path, change, on_corrupt):
    path = write(tmp_path / "data", [example(1, 1000)] * 500)
    os.utime(path, (1, 1))
    source = stream(path, ID, batch_size=1, limits=SMALL, on_corrupt=on_corrupt)
    got = [next(source)]
    if change == "shrink":
        os.truncate(path, offset_of(1, 1000, first=1) * 400)
    else:
        write(tmp_path / ("new" if change == "replace" else "data"), [example(2, 1000)] * 500)
    if change == "replace":
        os.utime(tmp_path / "new", (1, 1))
        os.replace(tmp_path / "new", path)
    with pytest.raises(StorageError, match="changed while it was being read"):
        got.extend(source)
    assert {int(batch["id"][0]) for batch in got} == {1}


def test_slow_storage_gets_many_reads_at_once_across_files(tmp_path, monkeypatch):
    paths, active, most = make_files(tmp_path, [2] * 300), set(), []

    def preadv(*arguments):
        active.add(threading.get_ident())
        most.append(len(active))
        time.sleep(0.05 if len(most) > 70 else 0.005)
        active.discard(threading.get_ident())
        return PREADV(*arguments)

    monkeypatch.setattr(os, "preadv", preadv)
    assert ids(paths, epochs=2, limits=Limits(readers=40)) == list(range(600)) * 2
    assert 20 <= max(most) <= 40


@pytest.mark.exhaustive
async def test_1000_rounds_of_trouble(tmp_path, monkeypatch):
    paths = make_files(tmp_path, [25, 0, 40, 15], padding=700, compression=["none", "none", "gzip"])
    variants = [
        {},
        {"indexed": True},
        {"shuffle": Shuffle(window_bytes=20_000)},
        {"shuffle": True, "indexed": True},
    ]
    clean = [ids(paths, **options) for options in variants]
    before, outcomes = baseline(), set()

    def troubled(rng, rate):
        def preadv(fd, buffers, offset):
            trouble = (
                rng.choice(["error", "error", "short", "delay", "flip"]) if rng.random() < rate else None
            )
            if trouble == "error":
                raise OSError(rng.choice([errno.EIO, errno.ESTALE]), "injected")
            if trouble == "delay":
                time.sleep(rng.random() * 0.004)
            buffer = buffers[0][: rng.randint(1, len(buffers[0]))] if trouble == "short" else buffers[0]
            count = PREADV(fd, [buffer], offset)
            if trouble == "flip":
                buffer[rng.randrange(count)] ^= 1
            return count

        return preadv

    for seed in range(1000):
        rng, got = random.Random(seed), []
        monkeypatch.setattr(os, "preadv", troubled(random.Random(seed), rng.choice([0.05, 0.2, 0.5])))
        limits = Limits(buffer_bytes=rng.choice([1, 1 << 17, 1 << 27]), retries=rng.choice([1, 5]))
        stop_at = rng.choice([None, None, rng.randrange(80)])
        try:
            async with stream(paths, ID, batch_size=7, limits=limits, **variants[seed % 4]) as source:
                while stop_at is None or len(got) < stop_at:
                    try:
                        async with asyncio.timeout(rng.choice([0, 0.001, None])):
                            got += (await anext(source))["id"].tolist()
                    except TimeoutError:
                        continue
            outcomes.add("left")
        except StopAsyncIteration:
            assert got == clean[seed % 4], seed
            outcomes.add("whole")
        except (StorageError, DataLossError) as error:
            outcomes.add(error.path in map(str, paths))
        assert got == clean[seed % 4][: len(got)], seed
    assert outcomes == {"left", "whole", True}
    wait_until(lambda: is_back_to(before))


@pytest.mark.parametrize("ending", ["whole", "early", "denied"])
def test_on_slow_storage_the_next_file_opens_before_its_reads(tmp_path, monkeypatch, ending):
    paths, before = make_files(tmp_path, [60] * 4, padding=1000), baseline()
    real_open, opened, opened_at_last_read = os.open, set(), []

    def slow_open(path, flags):
        opened.add(path)
        if ending == "denied" and path == str(paths[2]):
            raise PermissionError(errno.EACCES, "denied")
        return real_open(path, flags)

    def preadv(fd, buffers, offset):
        time.sleep(0.01)
        if os.fstat(fd).st_ino == paths[1].stat().st_ino:
            opened_at_last_read[:] = opened.copy()
        return PREADV(fd, buffers, offset)

    monkeypatch.setattr(os, "open", slow_open)
    monkeypatch.setattr(os, "preadv", preadv)
    # With one request at a time, no read of the third file comes before the second has ended.
    with stream(paths, ID, batch_size=60, limits=Limits(buffer_bytes=1 << 16, readers=1)) as source:
        assert flat(next(source)["id"].tolist() for _ in range(2)) == list(range(120))
        assert str(paths[2]) in opened_at_last_read
        if ending == "whole":
            assert flat(batch["id"].tolist() for batch in source) == list(range(120, 240))
        elif ending == "denied":
            with pytest.raises(PermissionError, match=paths[2].name):
                next(source)
    monkeypatch.undo()
    wait_until(lambda: is_back_to(before))
