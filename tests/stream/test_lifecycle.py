import asyncio
import contextlib
import os
import threading
import time

import pytest
import trio

from aiotfrec import DataLossError, Limits, acount, backend, stream
from aiotfrec._storage.storage import Storage

from support import ID, baseline, flip, interrupted, is_back_to, make_files, python, settle, wait_until


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [300, 300], padding=500, compression=["none", "gzip"])


async def idle(batch):
    await asyncio.sleep(0 if batch["id"][0] == 0 else 3600)


@pytest.mark.parametrize("way", ["break", "cancel", "raise"])
@pytest.mark.exhaustive
async def test_200_rounds_leave_nothing_behind(files, way, caplog, capfd):
    before, tasks = baseline(), asyncio.all_tasks()
    caplog.clear()
    variants = [{}, {"shuffle": True}, {"indexed": True}, {"transform": len}, {"transform": idle}]

    async def train(options, started):
        async for _ in stream(files, ID, epochs=None, limits=Limits(buffer_bytes=1 << 18), **options):
            started.set()
            if way == "break":
                break
            if way == "raise":
                raise KeyError

    for number in range(200):
        started = asyncio.Event()
        task = asyncio.create_task(train(variants[number % 5], started))
        if way == "cancel":
            await (started.wait() if number % 2 else asyncio.sleep(number * 1e-5))
            task.cancel()
        outcome = type((await asyncio.gather(task, return_exceptions=True))[0])
        assert outcome is {"break": type(None), "cancel": asyncio.CancelledError, "raise": KeyError}[way]
    del task
    await settle()
    wait_until(lambda: is_back_to(before))
    await settle()
    assert asyncio.all_tasks() == tasks
    assert not [record for record in caplog.records if "portable" not in record.message]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("options", [{}, {"transform": idle}, {"shuffle": True, "indexed": True}])
async def test_aclose_waits_for_everything(files, options):
    before, tasks = baseline(), asyncio.all_tasks()
    async with stream(files, ID, epochs=None, **options) as source:
        await anext(source)
    assert is_back_to(before)
    assert asyncio.all_tasks() == tasks


def test_closing_at_any_moment_of_the_start_frees_the_index(files, cache):
    before = baseline()
    for number in range(400):
        with stream(files, ID, indexed=True) as source:
            time.sleep(number % 40 * 5e-5)
        wait_until(lambda: is_back_to(before), 5)
        assert source.step is None
        assert not list(cache.glob("*.lock"))
        for entry in cache.iterdir():
            entry.unlink()


def test_a_swallowed_cancellation_still_stops_the_stream(files, monkeypatch):
    before, listing, real = baseline(), threading.Event(), Storage.stat

    async def stat(self, paths):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0 if listing.is_set() else listing.set() or 3600)
        return await real(self, paths)

    monkeypatch.setattr(Storage, "stat", stat)
    with stream(files, ID, indexed=True):
        listing.wait()
    wait_until(lambda: is_back_to(before), 5)


async def test_a_timed_out_anext_loses_no_batch(files):
    source, got, timeouts = stream(files, ID, batch_size=3, limits=Limits(buffer_bytes=1, prefetch=1)), [], 0
    while len(got) < 600:
        try:
            async with asyncio.timeout(0 if timeouts % 2 else 1e-4):
                got += (await anext(source))["id"].tolist()
        except TimeoutError:
            timeouts += 1
    assert got == list(range(600))
    assert timeouts


async def test_other_tasks_run_before_any_batch_that_comes_a_millisecond_after_their_turn(files):
    ticks = 0

    async def tick():
        nonlocal ticks
        while True:
            ticks += 1
            await asyncio.sleep(0)

    ticker = asyncio.create_task(tick())
    seen = []
    async for _ in stream(files, ID, batch_size=1):
        seen.append(ticks)
        time.sleep(0.001 * (len(seen) % 3 == 0))
    ticker.cancel()
    assert len(seen) == 600
    assert all(before < after for before, after in zip(seen[2::3], seen[3::3], strict=False))


async def test_a_referenced_stream_continues_after_break(files):
    source = stream(files, ID, batch_size=100)
    async for _ in source:
        break
    assert [int(batch["id"][0]) for batch in source] == [100, 200, 300, 400, 500]
    with pytest.raises(RuntimeError, match="finished"):
        aiter(source)
    assert await anext(source, "end") == "end"


async def test_closing_wakes_a_waiting_consumer(files):
    source = stream(files, ID, transform=idle)
    await anext(source)
    waiting = asyncio.create_task(anext(source))
    await settle()
    await source.aclose()
    with pytest.raises(RuntimeError, match="closed"):
        await waiting
    with pytest.raises(RuntimeError, match="closed"):
        iter(source)
    assert source.state_dict()["step"] == 0


def test_a_failed_stream_raises_again(files):
    flip(files[0], 20)
    source = stream(files, ID)
    for _ in range(2):
        with pytest.raises(DataLossError):
            list(source)


def test_nothing_starts_before_first_use():
    before = baseline()
    source = stream("missing", ID)
    assert source.state_dict()["files"] is None
    assert is_back_to(before)


def test_a_coroutine_transform_stays_on_its_loop(files):
    async def take(source):
        return await anext(source)

    with stream(files, ID, transform=idle) as source:
        asyncio.run(take(source))
        with pytest.raises(RuntimeError, match="loop that it started on"):
            asyncio.run(take(source))


@pytest.mark.parametrize("call", [anext, lambda source: source.__aenter__(), lambda _: acount("data")])
def test_under_trio_the_error_says_what_to_use(files, call):
    async def main():
        with stream(files, ID) as source:
            with pytest.raises(
                RuntimeError, match=r"asyncio.*trio\.to_thread\.run_sync\(next, batches, None\)"
            ):
                await call(source)
            return await trio.to_thread.run_sync(next, source, None)

    assert trio.run(main)["id"].tolist() == list(range(32))


def test_fork(files):
    code = f"""
import os, aiotfrec
files = {[str(file) for file in files]}
started, fresh = aiotfrec.records(files, epochs=None), aiotfrec.records(files)
data = aiotfrec.open_indexed(files)
next(started), len(data)
if os.fork() == 0:
    try:
        next(started)
    except RuntimeError as error:
        print("fork" in str(error), sum(map(len, fresh)), data.take([7])["id"][0], flush=True)
    started.close()
    os._exit(0)
os.wait()
print(len(next(started)))
"""
    assert python("-c", code).stdout == "True 600 7\n32\n"


@pytest.mark.parametrize(
    "loop",
    [
        "for _ in source: pass",
        "async def main():\n async with source:\n  async for _ in source: pass\nasyncio.run(main())",
    ],
)
@pytest.mark.parametrize("transform", ["None", "lambda _: time.sleep(3600)"])
def test_ctrl_c_ends_the_process(files, loop, transform):
    code = f"""
import asyncio, signal, threading, time, aiotfrec
signal.signal(signal.SIGINT, signal.default_int_handler)
source = aiotfrec.records({str(files[0])!r}, epochs=None, transform={transform})
threading.Timer(0.3, lambda: print(flush=True)).start()
{loop}
"""
    assert interrupted(code, timeout=20).endswith(b"KeyboardInterrupt\n")


def test_exit_with_a_running_stream_is_silent(files):
    code = f"import aiotfrec; s = aiotfrec.stream({str(files[1])!r}, epochs=None); next(s)"
    lines = [line for _ in range(3) for line in python("-X", "dev", "-c", code).stderr.splitlines()]
    assert ["is on its portable back end" in line for line in lines] == [True] * 3 * (backend == "portable")


@pytest.mark.usefixtures("python_reads")
def test_a_stuck_read_does_not_hold_up_closing(files, monkeypatch):
    before, stuck, release, real = baseline(), threading.Event(), threading.Event(), os.preadv
    inodes_before, inodes_after = [], []

    def hanging(fd, *arguments):
        inodes_before.append((fd, os.fstat(fd).st_ino))
        stuck.set()
        release.wait()
        inodes_after.append((fd, os.fstat(fd).st_ino))  # The descriptor must still be open.
        return real(fd, *arguments)

    monkeypatch.setattr(os, "preadv", hanging)
    with stream(files, ID, limits=Limits(buffer_bytes=1 << 18)):
        stuck.wait()
    assert not is_back_to(before)
    release.set()
    wait_until(lambda: is_back_to(before))
    assert sorted(inodes_after) == sorted(inodes_before)
