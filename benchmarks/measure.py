"""Timing contenders side by side. Each lives in a process of its own, and they take turns."""

import contextlib
import math
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import aiotfrec

from workloads import LABEL, ROOT, WORKLOADS

ONLY_BYTES = ("limit", "64 raw reads", "ranged GETs")  # These yield no records.


@dataclass
class Run:
    seconds: float
    cpu_seconds: float
    first_batch_seconds: float
    peak_bytes: int  # over what the process had after its imports
    records: int
    label_sum: int


@dataclass
class Score:
    per_second: float  # records
    cpu_microseconds: float  # a record
    first_batch_ms: float
    peak_mib: float
    variant: object


def memory_bytes(field):
    with contextlib.suppress(OSError):  # Only Linux has it.
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return 0


def reset_peak_memory():
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def timed(contender, variant, epochs, baseline_bytes=0):
    records = label_sum = 0
    first = None

    def consume(labels):
        nonlocal records, label_sum, first
        first = first or time.perf_counter()
        records += len(labels)
        label_sum += int(labels.sum())

    reset_peak_memory()
    start, cpu = time.perf_counter(), time.process_time()
    contender.run(variant, epochs, consume)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    return Run(
        seconds, cpu, (first or start) - start, memory_bytes("VmHWM") - baseline_bytes, records, label_sum
    )


def serve(connection, kind, name, files, options):
    contender = kind(WORKLOADS[name], files, **options)
    baseline = memory_bytes("VmRSS")
    connection.send(list(contender.variants))
    while request := connection.recv():
        connection.send(timed(contender, *request, baseline))


@contextlib.contextmanager
def importing_from(commit):
    """Have the processes that are spawned in the block import aiotfrec as it was at a commit."""
    if commit is None:
        yield
        return
    if not (folder := ROOT / "build/commits" / commit).exists():
        source = f"git+file://{ROOT}@{commit}"
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, source], check=True
        )
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


class Worker:
    def __init__(self, kind, name, files, backend="", commit=None, **options):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        os.environ.update(AIOTFREC_BACKEND=backend, TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
        self.process = context.Process(target=serve, args=(theirs, kind, name, files, options), daemon=True)
        with importing_from(commit):
            self.process.start()
        theirs.close()
        self.variants = self.connection.recv()

    def run(self, variant, epochs):
        self.connection.send((variant, epochs))
        return self.connection.recv()

    def calibrate(self, seconds):
        """Pick the fastest variant, and enough epochs to fill the time."""
        variant, epochs = self.variants[0], 1
        if (took := self.run(variant, epochs).seconds) < 2 * seconds:  # That one was mostly warming up.
            while (took := self.run(variant, epochs).seconds) < seconds / 2:
                epochs = max(2 * epochs, int(epochs * 0.6 * seconds / took))
        if len(self.variants) > 1:
            times = {variant: self.run(variant, epochs).seconds for variant in self.variants}
            finalists = sorted(times, key=times.get)[:3]
            took, variant = min(
                ((min(times[v], self.run(v, epochs).seconds), v) for v in finalists), key=lambda x: x[0]
            )
        self.variant, self.epochs = variant, math.ceil(1.2 * epochs * seconds / took)

    def close(self):
        self.connection.send(None)
        self.process.join()


def compare(name, workers, rounds, seconds=1.0, copies=1, watch=contextlib.nullcontext, prepare=lambda: None):
    """Return the medians of each worker. All that yield records must agree on them.

    The workers' files hold the workload `copies` times. `prepare()` comes before each worker's turn, and
    `watch(worker)` surrounds each timed run.
    """
    files = WORKLOADS[name].files() * copies
    labels = [batch["label"] for batch in aiotfrec.stream(files, LABEL, batch_size=4096)]
    records, label_sum = sum(map(len, labels)), sum(int(part.sum()) for part in labels)
    for worker in workers.values():
        prepare()
        worker.calibrate(seconds)
    runs = {title: [] for title in workers}
    for _ in range(rounds):
        for title, worker in workers.items():
            prepare()
            with watch(worker):
                run = worker.run(worker.variant, worker.epochs)
            expected = records * worker.epochs, label_sum * worker.epochs
            if title not in ONLY_BYTES and (run.records, run.label_sum) != expected:
                raise SystemExit(f"{title} on {name}: read {run.records, run.label_sum}, expected {expected}")
            runs[title].append(run)

    def score(title, worker):
        def median(field):
            return statistics.median(getattr(run, field) for run in runs[title])

        total = records * worker.epochs
        worker.close()
        return Score(
            total / median("seconds"),
            1e6 * median("cpu_seconds") / total,
            1e3 * median("first_batch_seconds"),
            median("peak_bytes") / 2**20,
            worker.variant,
        )

    return {title: score(title, worker) for title, worker in workers.items()}


def median_seconds(function, rounds=5):
    def once():
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(rounds))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
