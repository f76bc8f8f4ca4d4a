"""Slow storage: object-store mounts, a mount that serves reads in parallel, and an S3 server."""

import argparse
import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import network

import aiotfrec

from contenders import Ours, RangedGets, RawReads, TfData
from measure import Worker, compare, print_header, print_row
from object_mounts import on_object_mounts
from workloads import DATA, WORKLOADS

SLOW = "--latency-ms", "20", "--mbps-per-request", "100"
# For each workload, tf.data's settings as (files interleaved, buffer).
TF_DATA = {
    "blobs": [(8, None), (8, 2 << 20), (16, None), (16, 2 << 20)],
    "small-files": [(16, None), (16, 2 << 20), (128, None)],
}
# Two passes over one name that overlap would share the page cache. So blobs gets eight sets of names.
COPIES = {"blobs": 8, "small-files": 1}


def report(name, workers, rounds, **options):
    files = WORKLOADS[name].files()
    record_bytes = sum(map(os.path.getsize, files)) / aiotfrec.count(files)
    scores = compare(name, workers, rounds, 6, **options)  # Long, since a start takes many round trips.
    for title, score in scores.items():
        ratio = scores["aiotfrec"].per_second / score.per_second
        print_row(name, title, f"{score.per_second * record_bytes / 1e6:.0f}", f"{ratio:.2f}")


def linked(name):
    """Return the workload's files, then hard links to them."""
    files = list(map(Path, WORKLOADS[name].files()))
    links = [
        DATA / f"{name}-links" / f"{copy}-{file.name}" for copy in range(1, COPIES[name]) for file in files
    ]
    for link, file in zip(links, itertools.cycle(files)):
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.hardlink_to(file)
    return files + links


@contextlib.contextmanager
def nothing_cached(mount, size, worker):
    mount.tell("reset")
    yield
    if (share := mount.counters()["bytes"] / (size * worker.epochs)) < 0.99:
        raise SystemExit(f"a reader fetched only {share:.0%} of its bytes from the mount")


def on_mount(mount, data, rounds, commit):
    print_header("Mount", "Reader", "MB/s", "Ours, as a multiple")
    for name, settings in TF_DATA.items():
        files = [str(mount.path / path.relative_to(DATA)) for path in data[name]]
        peer = Worker(Ours, name, files, commit=commit) if commit else Worker(RawReads, name, files)
        workers = {"aiotfrec": Worker(Ours, name, files), commit or "64 raw reads": peer}
        for width, buffer in [] if commit else settings:
            title = f"tf.data, {width} files at once" + (f", {buffer >> 20} MiB buffer" if buffer else "")
            workers[title] = Worker(TfData, name, files, widths=[width], buffers=[buffer])
        size = sum(map(os.path.getsize, data[name]))
        watch = partial(nothing_cached, mount, size)
        report(name, workers, rounds, copies=COPIES[name], watch=watch, prepare=mount.look_up_names)


def on_s3(server, rounds):
    print_header("S3", "Reader", "MB/s", "Ours, as a multiple")
    for name in TF_DATA:
        urls = [f"s3://data/{name}/{Path(path).name}" for path in WORKLOADS[name].files()]
        server.fs.put(WORKLOADS[name].files(), urls, batch_size=8)
        kinds = {"aiotfrec": Ours, "ranged GETs": RangedGets}
        report(
            name,
            {
                title: Worker(kind, name, urls, storage_options=server.options)
                for title, kind in kinds.items()
            },
            rounds,
        )


def first_batches(mount):
    print_header("Seconds to the first shuffled batch of rank 0 of 8", "Cold index", "Warm index")
    for name in ("mnist", "blobs", "small-files"):
        for where, folder in (("disk", DATA), ("mount", mount.path)):
            mount.look_up_names()
            with tempfile.TemporaryDirectory() as os.environ["AIOTFREC_CACHE_DIR"]:
                cells = []
                for _ in range(2):
                    start = time.perf_counter()
                    with aiotfrec.records(folder / name, shuffle=True, shard=aiotfrec.Shard(0, 8)) as batches:
                        next(batches)
                        cells.append(f"{time.perf_counter() - start:.2f}")
            print_row(f"{name}, {where}", *cells)
    del os.environ["AIOTFREC_CACHE_DIR"]


async def while_reads_hang(mount):
    print_header("While reads hang", "Seconds")
    mount.tell("hang")
    async with aiotfrec.records(mount.path / "blobs"):
        await asyncio.sleep(1)
        start = time.perf_counter()
    print_row("aclose()", f"{time.perf_counter() - start:.2f}")
    mount.tell("release")  # Or the next open would wait in the kernel, for pages that those reads hold.
    await asyncio.sleep(1)
    mount.tell("hang")
    code = "import signal, sys, aiotfrec; signal.signal(2, signal.default_int_handler)"
    code += "; list(aiotfrec.records(sys.argv[1]))"
    with subprocess.Popen(
        [sys.executable, "-c", code, mount.path / "blobs"], stderr=subprocess.DEVNULL
    ) as process:
        await asyncio.sleep(2)
        start = time.perf_counter()
        process.send_signal(signal.SIGINT)
    print_row("Ctrl-C to exit", f"{time.perf_counter() - start:.2f}")
    mount.tell("release")


def main():
    import servers

    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["gcsfuse", "rclone", "s3fs", "speed", "start", "hang", "s3", "cache", "stalls", "many"]
    parser.add_argument("parts", nargs="*", default=parts, help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="COMMIT", help="for speed: compare with that commit alone")
    arguments = parser.parse_args()
    if daemons := [part for part in arguments.parts if part in parts[:3]]:
        on_object_mounts(daemons, arguments.rounds)
    with tempfile.TemporaryDirectory() as os.environ["AIOTFREC_CACHE_DIR"]:
        if "cache" in arguments.parts:
            network.shuffle_and_cache(arguments.rounds)
        if "stalls" in arguments.parts:
            network.stalls()
        if "many" in arguments.parts:
            network.many_files(SLOW)
    del os.environ["AIOTFREC_CACHE_DIR"]
    WORKLOADS["mnist"].files()
    data = {name: linked(name) for name in TF_DATA}
    with tempfile.TemporaryDirectory() as work:
        with servers.slow_mount(DATA, f"{work}/mount", *SLOW) as mount:
            if "speed" in arguments.parts:
                on_mount(mount, data, arguments.rounds, arguments.against)
            if "start" in arguments.parts:
                first_batches(mount)
            if "hang" in arguments.parts:
                asyncio.run(while_reads_hang(mount))
        if "s3" in arguments.parts:
            with servers.SeaweedFS(work) as server:
                on_s3(server, arguments.rounds)


if __name__ == "__main__":
    main()
