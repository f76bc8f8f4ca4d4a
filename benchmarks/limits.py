"""The edges: a trainer's share of the time, the GIL, unusual shapes of data, memory, planning, start-up."""

import argparse
import compileall
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np

import aiotfrec
from aiotfrec import FixedLenFeature, FixedLenSequenceFeature, Limits, Shuffle, TensorFeature, VarLenFeature
from aiotfrec._format.protos import Tensor
from aiotfrec._order.blocks import BlockTable, FileBlocks, planning_block_bytes
from aiotfrec._order.plan import EpochPlan
from aiotfrec._order.position import Position
from aiotfrec._order.schedule import Schedule
from aiotfrec._order.subset import Subset

from contenders import Limit, Ours
from measure import median_seconds, memory_bytes, print_header, print_row, reset_peak_memory, timed
from steps import gil, steps
from workloads import BLOBS, LABEL, TABULAR, WORKLOADS, Workload, mnist, tabular

MNIST = WORKLOADS["mnist"]


def wide(rng):
    for row in range(6000):
        yield {f"feature_{n}": row + n for n in range(499)} | {"label": 1}


def reordered(rng):
    for row in tabular(rng, 20_000):
        entries = [aiotfrec.encode_example({name: value})[2:] for name, value in row.items()]
        body = b"".join(entries[index] for index in rng.permutation(len(entries)))
        yield bytes([0x0A, len(body) & 0x7F | 0x80, len(body) >> 7]) + body


def sized(count, size):
    return lambda rng: ({"blob": rng.bytes(size), "label": 1} for _ in range(count))


def tenfold(rng):
    return [aiotfrec.encode_example(row) for row in mnist(rng)] * 10


FIVE = {f"feature_{n}": FixedLenFeature([], "int64") for n in (3, 100, 250, 498)} | LABEL
SHAPES = {
    "mnist, batches of 256": (MNIST, 20),
    "batches of 1": (WORKLOADS["batches-of-1"], 1),
    "batches of 8,192": (replace(MNIST, batch_size=8192), 20),
    "ten times the data": (replace(MNIST, name="mnist-x10", rows=tenfold), 2),
    "10,000 files of 6 records": (WORKLOADS["mnist-tiny"], 1),
    "tabular": (WORKLOADS["tabular"], 5),
    "keys in a new order in each record": (Workload("reordered", reordered, 1024, TABULAR), 30),
    "5 of 500 features": (Workload("wide", wide, 1024, FIVE), 20),
    "100 MB records": (Workload("huge", sized(4, 100_000_000), 1, BLOBS, shards=2), 2),
}


def shapes():
    print_header("Shape", "Records/s", "MB/s")
    for title, (workload, epochs) in SHAPES.items():
        files = workload.files()
        run = sorted(
            (timed(Ours(workload, files), "", epochs) for _ in range(3)), key=lambda run: run.seconds
        )[1]
        size = epochs * sum(map(os.path.getsize, files))
        print_row(title, f"{run.records / run.seconds:,.0f}", f"{size / run.seconds / 1e6:,.0f}")


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def one_long_row_a_batch(rng):
    short, long = (aiotfrec.encode_example({"x": [1] * length}) for length in (1, 8000))
    return ([long] + [short] * 255) * 1000


def sparse(rng):
    return ({f"f{number}": 1 for number in rng.integers(2000, size=5)} for _ in range(20_000))


def filled_tensors(rng):
    tensor = Tensor(dtype=1, tensor_shape={"dim": [{"size": 16_384}]}, float_val=[1.0])
    return [aiotfrec.encode_example({"x": tensor.SerializeToString()})] * 50_000


def thirty_bytes(rng):
    return [aiotfrec.encode_example({"i": 1})] * 13_000_000


MEGABYTES = Workload("megabytes", sized(300, 1_000_000), 8, BLOBS)
PADDED = {"x": FixedLenSequenceFeature([], "int64", allow_missing=True)}
SPARSE = {f"f{number}": VarLenFeature("int64") for number in range(2000)}
FILLED = {"x": TensorFeature([-1], "float32")}
# The workload, how often its files are listed, the window in MiB, whether indexed, and a batch's bytes.
MEMORY = {
    "1 MB records": (MEGABYTES, 10, 32, False, 8e6),
    "1 MB records, a larger window": (MEGABYTES, 10, 128, False, 8e6),
    "1 MB records, indexed": (MEGABYTES, 10, 128, True, 8e6),
    "padded: one row of 8,000 in 256": (
        Workload("padded", one_long_row_a_batch, 256, PADDED),
        1,
        0,
        False,
        16.4e6,
    ),
    "5 of 2,000 sparse features": (Workload("sparse", sparse, 32, SPARSE), 1, 0, False, 1.5e6),
    "tensors of 64 KiB from one fill value": (
        Workload("filled", filled_tensors, 32, FILLED),
        1,
        0,
        False,
        2.1e6,
    ),
    "30-byte records": (Workload("tiny", thirty_bytes, 8192, {"i": LABEL["label"]}), 1, 128, False, 7e4),
    "30-byte records, indexed": (
        Workload("tiny", thirty_bytes, 8192, {"i": LABEL["label"]}),
        1,
        128,
        True,
        7e4,
    ),
}


def memory_growth(title):
    workload, copies, window_mib, indexed, _ = MEMORY[title]
    options = {"batch_size": workload.batch_size, "indexed": indexed}
    options["shuffle"] = window_mib > 0 and Shuffle(window_bytes=window_mib << 20)
    batches = aiotfrec.stream(workload.files() * copies, workload.features, **options)
    reset_peak_memory()
    before = memory_bytes("VmRSS")
    for number, _ in enumerate(batches):
        time.sleep(0.5 if number % 200 == 20 else 0.002)  # The long pauses let every buffer fill.
    return memory_bytes("VmHWM") - before


def memory():
    print_header("A slow consumer of", "Window, MiB", "Peak growth, MiB", "Bound, MiB")
    limits = Limits()
    for title, (workload, _, window_mib, _, batch_bytes) in MEMORY.items():
        workload.files()
        growth = in_fresh_process(memory_growth, title)
        bound = (
            limits.buffer_bytes + (2 * window_mib + 64 << 20) + limits.prefetch * max(batch_bytes, 8 << 20)
        )
        print_row(title, window_mib or "", f"{growth / 2**20:.0f}", f"{bound / 2**20:.0f}")


def plan_an_epoch(history):
    file_bytes, count = 10**9, 100_000
    offsets = np.arange(0, file_bytes, planning_block_bytes(file_bytes * count))
    reset_peak_memory()
    before, start = memory_bytes("VmRSS"), time.perf_counter()
    table = BlockTable.of(
        [FileBlocks(offsets.copy(), np.full(len(offsets), 150), file_bytes, True) for _ in range(count)]
    )
    share = Schedule(table.records, 7, 1024, True, 256, False).epoch(Position(0, history))
    plan = EpochPlan(table, Subset(table.records), Shuffle(), True, 0)
    windows = sum(1 for segment in share.segments for _ in plan.windows(share.first_world_size, segment))
    return len(table.offsets), windows, time.perf_counter() - start, memory_bytes("VmHWM") - before


def planning():
    print_header("100,000 files, 100 TB, one of 1,024 ranks", "Blocks", "Its windows", "Seconds", "Peak MB")
    for title, history in (
        ("a new epoch", ()),
        ("after two other world sizes", ((4096, 50_000), (512, 90_000))),
    ):
        blocks, windows, seconds, peak = in_fresh_process(plan_an_epoch, history)
        print_row(title, f"{blocks:,}", windows, f"{seconds:.1f}", f"{peak / 1e6:.0f}")


def start_up():
    def seconds(*arguments, rounds=7):
        return median_seconds(
            lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True), rounds
        )

    def import_seconds(name):
        code = f"import time; start = time.perf_counter(); {name}; print(time.perf_counter() - start)"
        return float(subprocess.check_output([sys.executable, "-c", code]))

    compileall.compile_dir(os.path.dirname(aiotfrec.__file__), quiet=1)  # as an install does
    print_header("Start", "Seconds")
    names = ("import numpy", "import aiotfrec", "from aiotfrec import stream")
    for name, median in zip(
        names, np.median([list(map(import_seconds, names)) for _ in range(11)], axis=0), strict=True
    ):
        print_row(name, f"{median:.3f}")
    print_row("aiotfrec --help", f"{seconds('-m', 'aiotfrec', '--help'):.2f}")
    print_row("aiotfrec head", f"{seconds('-m', 'aiotfrec', 'head', *MNIST.files()):.2f}")

    print_header("aiotfrec verify, start-up included", "MB/s", "Share of only reading and checksumming")
    for workload, copies in ((SHAPES["ten times the data"][0], 60), (WORKLOADS["blobs"], 140)):
        files, times = workload.files() * copies, []
        limit = Limit(workload, files)
        for _ in range(3):
            best = min(timed(limit, variant, 1).seconds for variant in limit.variants)
            times.append((seconds("-m", "aiotfrec", "verify", *files, rounds=1), best))
        ours, best = np.median(times, axis=0)
        size = sum(map(os.path.getsize, files))
        print_row(f"{workload.name}, {size / 1e9:.0f} GB", f"{size / ours / 1e6:,.0f}", f"{best / ours:.0%}")


if __name__ == "__main__":
    parts = {
        "steps": steps,
        "gil": gil,
        "shapes": shapes,
        "memory": memory,
        "planning": planning,
        "start": start_up,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for part in parser.parse_args().parts:
        parts[part]()
