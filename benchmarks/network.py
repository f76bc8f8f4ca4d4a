"""An indexed shuffle, the cache and stalled reads on s3://, and a start among many files on a mount."""

import itertools
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time

import aiotfrec
from aiotfrec import Shard

from measure import print_header, print_row
from object_mounts import shards
from workloads import BLOBS, DATA

INDEXED = {"shuffle": True, "indexed": True}


def timed(files, **options):
    """Return the seconds of a stream, and its figures."""
    start = time.perf_counter()
    with aiotfrec.stream(files, BLOBS, batch_size=64, **options) as batches:
        for _ in batches:
            pass
    return time.perf_counter() - start, batches.stats()


def on_s3(url):
    return {"storage_options": {"endpoint_url": url, "anon": True}}


def shuffle_and_cache(rounds):
    import mounts

    files = shards("sixteen-of-64", 16, 640)
    data = files[::2]
    size, seconds, fetched = sum(map(os.path.getsize, data)), {}, {}
    with tempfile.TemporaryDirectory(dir=DATA) as work, mounts.slow_bucket(work) as bucket:
        indexed, bare = (f"s3://b/{bucket.add(some)}/*.tfrecord" for some in (files, data))
        cached = {"cache": f"{work}/cache", **on_s3(bucket.url)}

        def run(title, files, **options):
            bucket.counts()
            seconds.setdefault(title, []).append(timed(files, **options)[0] / options.get("epochs", 1))
            fetched[title] = bucket.counts()["bytes"] / size

        def forget():
            shutil.rmtree(cached["cache"], ignore_errors=True)
            os.sync()

        timed(indexed, **INDEXED, **on_s3(bucket.url))
        for _ in range(rounds):
            for order, options in (("in order", {}), ("indexed shuffle", INDEXED)):
                run((order, "no cache"), indexed, **options, **on_s3(bucket.url))
                forget()
                run((order, "first epoch with `cache`"), indexed, **options, **cached)
                os.sync()
                run((order, "ten later epochs"), indexed, **options, **cached, epochs=10)
                run((order, "local files, ten epochs"), data, **options, epochs=10)
        forget()
        run(
            ("indexed shuffle", "three epochs and a cold index, with `cache`"),
            bare,
            **INDEXED,
            **cached,
            epochs=3,
        )
    print_header("s3://, 1 GB", "Read", "MB/s", "Bytes fetched for each of the files'")
    for title, times in seconds.items():
        print_row(*title, f"{size / statistics.median(times) / 1e6:.0f}", f"{fetched[title]:.2f}")


def stalls():
    from servers import TOOLS

    sys.path.append(str(TOOLS))
    import slowstore

    numbers, over, delay = itertools.count(), threading.Event(), None

    class Handler(slowstore.Handler):
        def content(self, about):
            over.wait(delay(next(numbers)))
            super().content(about)

    files = shards("sixteen-of-64", 16, 640)
    store = slowstore.Store(files[0].parent)
    store.RequestHandlerClass = Handler
    store.start()
    cases = {
        "none": lambda _: 0,
        "1 in 100 stalls for 10 s": lambda number: 10 * (number % 100 == 50),
        "all take 2 s more, from the 100th on": lambda number: 2 * (number >= 100),
    }
    print_header("Slow reads on s3://", "Requests", "Sent again", "Seconds")
    for title, delay in {"": cases["none"], **cases}.items():  # noqa: B007
        numbers = itertools.count()
        seconds, stats = timed("s3://b/*.tfrecord", **on_s3(store.url))
        if title:
            print_row(title, next(numbers), stats.hedged, f"{seconds:.1f}")
    over.set()
    store.shutdown()


def many_files(slow):
    import servers

    folder = DATA / "twenty-thousand"
    if not folder.exists():
        folder.mkdir()
        with aiotfrec.TFRecordWriter(first := folder / "00000.tfrecord") as writer:
            for _ in range(10):
                writer.write({"blob": os.urandom(1000), "label": 1})
        for number in range(1, 20_000):
            shutil.copy(first, folder / f"{number:05d}.tfrecord")
    print_header("20,000 files on the slow mount", "Seconds")
    with tempfile.TemporaryDirectory() as work, servers.slow_mount(folder, f"{work}/mount", *slow) as mount:
        shuffled = {"shuffle": True, "shard": Shard(0, 8)}
        for title, options in (
            ("listing them, and one batch in order", {}),
            ("the first shuffled batch of rank 0 of 8, cold index", shuffled),
            ("warm index", shuffled),
        ):
            seconds = []
            for _ in range(1 if "cold" in title else 3):
                mount.look_up_names()
                seconds.append(timed(mount.path, steps=1, **options)[0])
            print_row(title, f"{statistics.median(seconds):.2f}")
