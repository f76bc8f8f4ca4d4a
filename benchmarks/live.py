"""Data that is still arriving, and work that is still in flight."""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import aiotfrec
from aiotfrec import Follow, ShardWriter

from measure import memory_bytes, print_header, print_row
from workloads import WORKLOADS

ID = {"id": aiotfrec.FixedLenFeature([], "int64")}


def one_shard(folder):
    """Return the path and content of a `ShardWriter`'s file of one record, which is then deleted."""
    with ShardWriter(folder / "game") as writer:
        writer.write({"id": 1})
    (path,) = folder.iterdir()
    content = path.read_bytes()
    path.unlink()
    return path, content


def publish(shard, numbers):
    """Make files as a `ShardWriter` would, but without waiting for the disk."""
    path, content = shard
    paths = [path.with_name(path.name.replace("game", f"game{number}")) for number in numbers]
    for each in paths:
        path.with_name(".new").write_bytes(content)
        path.with_name(".new").rename(each)
    return paths


async def delay(folder):
    print_header("From publishing to the learner", "Median, in polls", "Longest of 20")
    for poll_seconds in (0.1, 0.5):
        delays, follow = [], Follow(folder / str(poll_seconds), poll_seconds=poll_seconds)
        async with aiotfrec.stream(follow, ID, batch_size=1, shuffle=True) as batches:
            with ShardWriter(folder / str(poll_seconds) / "game", max_records=1) as writer:
                for pause in np.random.default_rng(0).uniform(0, poll_seconds, 20):
                    await asyncio.sleep(pause)
                    writer.write({"id": 1})
                    published = time.perf_counter()
                    await anext(batches)
                    delays.append((time.perf_counter() - published) / poll_seconds)
        print_row(f"`poll_seconds={poll_seconds}`", f"{statistics.median(delays):.2f}", f"{max(delays):.2f}")


async def waiting(folder):
    print_header("Waiting on 10,000 files", "Share of a core")
    publish(one_shard(folder), range(10_000))
    for title, pattern in (("a folder", folder), ("a glob", folder / "*.tfrecord")):
        async with aiotfrec.stream(Follow(pattern), ID, batch_size=10_000) as batches:
            await anext(batches)
            start, cpu = time.perf_counter(), time.process_time()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(anext(batches), 5)
            print_row(title, f"{(time.process_time() - cpu) / (time.perf_counter() - start):.1%}")


async def turnover(folder):
    print_header("Files that have come and gone, 1,000 at a time", "Resident MiB", "State, kB")
    shard = one_shard(folder)
    async with aiotfrec.stream(Follow(folder, poll_seconds=0.05), ID, batch_size=1000) as batches:
        sizes = []
        for first in range(0, 100_000, 1000):
            paths = publish(shard, range(first, first + 1000))
            await anext(batches)
            sizes.append(len(json.dumps(batches.state_dict())))
            list(map(os.unlink, paths))
            if first + 1000 in (10_000, 50_000, 100_000):
                print_row(
                    f"{first + 1000:,}",
                    f"{memory_bytes('VmRSS') / 2**20:.0f}",
                    f"{max(sizes[-10:]) / 1e3:.0f}",
                )


async def slow_calls(_):
    print_header("2,000 calls, 256 at once", "Seconds", "Times the pool")
    seconds = np.random.default_rng(0).lognormal(np.log(0.1), 1, 2000).tolist()
    workload, times = WORKLOADS["mnist"], {}

    async def pool():
        async def work(left):
            for each in left:
                await asyncio.sleep(each)

        await asyncio.gather(*map(work, [iter(seconds)] * 256))

    async def streamed(ordered):
        left = iter(seconds)

        async def call(batch):
            await asyncio.sleep(next(left))

        options = {"transform": call, "concurrency": 256, "ordered": ordered}
        async for _ in aiotfrec.stream(
            workload.files(), workload.features, batch_size=8, steps=2000, **options
        ):
            pass

    for title, run in {
        "a pool of tasks": pool(),
        "`ordered=False`": streamed(False),
        "in order": streamed(True),
    }.items():
        start = time.perf_counter()
        await run
        times[title] = time.perf_counter() - start
        print_row(title, f"{times[title]:.2f}", f"{times[title] / times['a pool of tasks']:.2f}")


async def hung_call(_):
    print_header("Results while one call hangs", "Resident MiB", "State, kB")
    workload, calls = WORKLOADS["mnist"], []

    async def call(batch):
        calls[:] = [len(calls)]
        await asyncio.sleep(0 if calls[0] else 3600)

    options = {"transform": call, "concurrency": 256, "ordered": False, "epochs": None}
    async with aiotfrec.stream(
        workload.files(), workload.features, batch_size=64, steps=50_001, **options
    ) as results:
        for count in range(1, 50_001):
            await anext(results)
            if count in (10_000, 50_000):
                size = len(json.dumps(results.state_dict()))
                print_row(f"{count:,}", f"{memory_bytes('VmRSS') / 2**20:.0f}", f"{size / 1e3:.0f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (delay, waiting, turnover, slow_calls, hung_call)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(parts[name](Path(scratch)))
