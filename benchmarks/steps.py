"""What a stream costs a training step that is Python, and how long it holds the GIL."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from contenders import Ours, PlainFor
from measure import print_header, print_row, timed
from workloads import CORE, WORKLOADS

SAMPLES_PER_SECOND = 500


class FinishedError(Exception):
    pass


def epochs_for(reader, seconds):
    timed(reader, "", 1)
    return max(round(4 * seconds / timed(reader, "", 4).seconds), 1)


def step_seconds(workload):
    """Twice the processor time of a batch, and at least 1 ms."""
    reader = Ours(workload, workload.files())
    run = timed(reader, "", epochs_for(reader, 1))
    return max(2 * run.cpu_seconds * workload.batch_size / run.records, 0.001)


def share_in_steps(reader, each_seconds, seconds=2):
    """Return the steps' processor time over the wall time, from the first batch on."""
    start, worked = None, 0.0

    def step(_):
        nonlocal start, worked
        start = start or time.perf_counter()
        begun = time.thread_time()
        while (spent := time.thread_time() - begun) < each_seconds:
            for _ in range(500):
                pass
        worked += spent
        if time.perf_counter() - start > seconds:
            raise FinishedError(worked / (time.perf_counter() - start))

    try:
        reader.run("", None, step)
    except FinishedError as finished:
        return finished.args[0]


class NoReader:
    """Only gives the loop its turn before each step, as any `async for` must that lets other tasks run."""

    def run(self, variant, epochs, consume):
        async def main():
            while True:
                await asyncio.sleep(0)
                consume(None)

        asyncio.run(main())


def steps(names=CORE, rounds=3):
    print_header(
        "Shuffled",
        "Step, ms",
        "Share of the time in steps, `async for`",
        "`for`",
        "`for`, in order",
        "No stream",
    )
    for name in names:
        workload = replace(WORKLOADS[name], shuffled=True)
        each = step_seconds(workload)
        readers = [kind(workload, workload.files()) for kind in (Ours, PlainFor)]
        readers += PlainFor(WORKLOADS[name], workload.files()), NoReader()
        shares = ([share_in_steps(reader, each) for _ in range(rounds)] for reader in readers)
        print_row(name, f"{each * 1e3:.1f}", *(f"{statistics.median(part):.3f}" for part in shares))


def gil_seconds(name, shuffled, epochs):
    """Stream in a process of its own, while py-spy counts the samples in which one of ours holds the GIL."""
    with tempfile.TemporaryDirectory() as folder:
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
        spy += ["--format", "speedscope", "--rate", str(SAMPLES_PER_SECOND), "--output", f"{folder}/samples"]
        command = [sys.executable, __file__, name, str(int(shuffled)), str(epochs)]
        subprocess.run([*spy, "--", *command], capture_output=True)
        samples = json.loads(Path(folder, "samples").read_text())
    files = [frame["file"] for frame in samples["shared"]["frames"]]
    stacks = [
        [files[frame] for frame in stack] for thread in samples["profiles"] for stack in thread["samples"]
    ]
    ours = [stack for stack in stacks if stack and stack[0].endswith("threading.py")]
    return sum(not any("importlib" in file for file in stack) for stack in ours) / SAMPLES_PER_SECOND


def gil(names=CORE):
    print_header("GIL time", "In order, ms/GB", "Ceiling, GB/s", "Shuffled, ms/GB", "Ceiling, GB/s")
    for name in names:
        cells, workload = [], WORKLOADS[name]
        plain_files = WORKLOADS[name.removesuffix("-gzip")].files()
        for shuffled in (False, True):
            epochs = epochs_for(Ours(replace(workload, shuffled=shuffled), workload.files()), 4)
            gigabytes = epochs * sum(map(os.path.getsize, plain_files)) / 1e9
            seconds = gil_seconds(name, shuffled, epochs) / gigabytes
            cells += [f"{seconds * 1e3:.0f}", f"{1 / seconds:.0f}"]
        print_row(name, *cells)


if __name__ == "__main__":
    workload = replace(WORKLOADS[sys.argv[1]], shuffled=sys.argv[2] == "1")
    PlainFor(workload, workload.files()).run("", int(sys.argv[3]), len)
