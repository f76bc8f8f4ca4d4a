"""What threads share. These tests can fail only where threads really run at once: without the GIL."""

import asyncio
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from aiotfrec import Limits, Shuffle, records
from aiotfrec._buffers import BufferPool
from aiotfrec._io.metrics import Stopwatch
from aiotfrec._tasks.threads import DaemonPool, FanOutExecutor

from support import make_files, python, write

MIB = 1 << 20


def race(function, times):
    gate = threading.Barrier(4)

    def repeat(_):
        gate.wait()
        for _ in range(times):
            function()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(repeat, range(4)))


@pytest.mark.skipif("t" not in sys.abiflags, reason="it needs a free-threaded Python")
def test_the_gil_stays_off(tmp_path):
    make_files(tmp_path, [50, 50], compression=["none", "gzip"])
    code = f"""
import io, sys, aiotfrec, aiotfrec._cli, PIL.Image
PIL.Image.new("RGB", (16, 16)).save(jpeg := io.BytesIO(), "JPEG")
images = aiotfrec.decode_images([jpeg.getvalue()], aiotfrec.ImageFeature())
rows = sum(len(batch["id"]) for batch in aiotfrec.stream({str(tmp_path)!r}, shuffle=True))
print(len(images), rows, sys._is_gil_enabled())
"""
    assert python("-c", code).stdout == "1 100 False\n"


def test_a_pool_keeps_as_much_after_threads_have_raced_for_it():
    pool = BufferPool()
    race(lambda: pool.empty(MIB), 20_000)
    memories = [weakref.ref(array.base.obj) for array in [pool.empty(MIB) for _ in range(64)]]
    assert sum(memory() is not None for memory in memories) == 32


def test_a_stopwatch_stops_and_starts_after_threads_have_raced_for_it():
    watch = Stopwatch()

    def wait():
        with watch:
            pass

    race(wait, 50_000)
    before = watch.seconds
    time.sleep(0.01)
    assert watch.seconds == before
    with watch:
        time.sleep(0.02)
    assert watch.seconds - before > 0.015


async def test_a_fan_out_answers_when_all_its_calls_have_returned():
    pool = DaemonPool("test")
    try:
        for _ in range(1000):
            calls = []
            await asyncio.wait_for(FanOutExecutor(pool, 4).submit(lambda calls=calls: calls.append(1)), 20)
            assert len(calls) == 4
    finally:
        pool.shutdown()


def test_idle_threads_keep_no_window_alive(tmp_path):
    path, sizes = write(tmp_path / "data", [b""] * 500_000), []
    options = {"shuffle": Shuffle(window_bytes=2 * MIB), "limits": Limits(buffer_bytes=MIB)}
    arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    tracemalloc.start()
    try:
        for step, _ in enumerate(records(path, batch_size=1000, **options)):
            if step in (60, 190, 320, 450):  # The middle of each window.
                traces = tracemalloc.take_snapshot().filter_traces(arrays).traces
                sizes.append(sum(trace.size for trace in traces))
    finally:
        tracemalloc.stop()
    assert max(sizes) < sizes[0] + MIB


async def test_waking_idle_threads_starts_none():
    pool, before = DaemonPool("wake"), set(threading.enumerate())
    try:
        await pool.submit(int)
        for _ in range(20):
            await asyncio.gather(pool.wake_idle(), pool.wake_idle(), call_on(pool))
        assert len(set(threading.enumerate()) - before) == 1
    finally:
        pool.shutdown()


async def call_on(pool):
    return await pool.submit(int)
