"""gcsfuse, rclone and s3fs over a bucket that is 30 ms away, beside a plain thread for each file."""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import aiotfrec
from aiotfrec._cli import _run

from measure import print_header, print_row
from workloads import BLOBS, DATA


def shards(name, count, records):
    """Files of 100 kB records, with their sidecars."""
    if not (DATA / name).exists():
        rows = [{"blob": os.urandom(100_000), "label": 1} for _ in range(64)] * (count * records // 64)
        aiotfrec.write_shards(DATA / name / "part", rows, count, index=True)
    return sorted((DATA / name).iterdir())


def plain(paths):
    def read(path):
        buffer = bytearray(1 << 20)
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    with ThreadPoolExecutor(len(paths)) as pool:
        list(pool.map(read, paths))


def streamed(expected, **options):
    def read(paths):
        records = sum(
            len(batch["label"]) for batch in aiotfrec.stream(paths, BLOBS, batch_size=64, **options)
        )
        if records != expected:
            raise SystemExit(f"read {records} records of {paths}")

    return read


def loader_rank(rank, paths):
    from aiotfrec.torch import TFRecordLoader

    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")  # as torchrun sets them
    return sum(len(batch["label"]) for batch in TFRecordLoader(paths, BLOBS, batch_size=64, shuffle=True))


def under_loaders(ranks):
    def read(paths):
        if sum(ranks.map(loader_rank, (0, 1), [paths] * 2)) != 5120:
            raise SystemExit(f"the ranks missed records of {paths}")

    return read


def verified(paths):
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        if _run(["verify", *map(str, paths)]):
            raise SystemExit(f"{paths} did not verify")


def on_object_mounts(daemons, rounds):
    import mounts

    one, eight = shards("one-large", 1, 2560), shards("eight-of-64", 8, 640)
    ranks = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    under_loaders(ranks)(eight[::2])  # so that both have imported torch
    patterns = {
        "one file of 256 MB": (one, streamed(2560)),
        "8 of 64 MB, in order": (eight, streamed(5120)),
        "8, shuffled": (eight, streamed(5120, shuffle=True)),
        "8, indexed shuffle": (eight, streamed(5120, shuffle=True, indexed=True)),
        "8, a loader's shuffle on two ranks": (eight, under_loaders(ranks)),
        "8, count with no index": (eight[::2], aiotfrec.count),
        "8, verify": (eight, verified),
    }
    print_header("Mount", "Files", "Plain, MB/s", "Ours, MB/s", "Ratio", "Bytes fetched for each read")
    with tempfile.TemporaryDirectory(dir=DATA) as work, mounts.slow_bucket(work) as bucket:
        for daemon in daemons:
            for title, (files, ours) in patterns.items():
                data = [file for file in files if file.suffix == ".tfrecord"]
                size, runs = sum(map(os.path.getsize, data)), {plain: [], ours: []}
                names = [(read, bucket.add(files)) for _ in range(rounds) for read in runs]
                with (
                    tempfile.TemporaryDirectory() as scratch,
                    mounts.mounted(daemon, bucket, scratch) as mount,
                ):
                    os.environ["AIOTFREC_CACHE_DIR"] = scratch
                    for read, name in names:
                        bucket.counts()
                        start = time.perf_counter()
                        read([mount / name / Path(file).name for file in data])
                        runs[read].append(
                            (size / (time.perf_counter() - start) / 1e6, bucket.counts()["bytes"] / size)
                        )
                (theirs, _), (rate, fetched) = (
                    map(statistics.median, zip(*runs[read], strict=True)) for read in runs
                )
                print_row(
                    daemon, title, f"{theirs:.0f}", f"{rate:.0f}", f"{rate / theirs:.2f}", f"{fetched:.2f}"
                )
    ranks.shutdown()
    del os.environ["AIOTFREC_CACHE_DIR"]
