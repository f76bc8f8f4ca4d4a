"""Local files: our defaults beside the best tf.data, the `tfrecord` package, and the hardware's limit."""

import argparse
import asyncio
import statistics
import time

import numpy as np

from contenders import Dali, Limit, Ours, TfData, TfdsFolder, TfRecordPackage, open_stream
from measure import Worker, compare, print_header, print_row
from workloads import CORE, WORKLOADS

ALL = [
    *CORE,
    "mnist-shuffled",
    "sequences",
    "jpeg",
    "jpeg-center-crop",
    "jpeg-random-crop",
    "jpeg-normalized",
    "jpeg-bicubic",
]


async def heartbeat_p99_ms(name, seconds=1.5):
    """How long a 1 ms sleep on the caller's loop takes while it streams at full speed."""
    gaps = []

    async def beat():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0.001)
            gaps.append(time.perf_counter() - start)

    workload = WORKLOADS[name]
    task, end = asyncio.create_task(beat()), time.perf_counter() + seconds
    async with open_stream(workload, workload.files(), None) as batches:
        async for _ in batches:
            if time.perf_counter() > end:
                break
    task.cancel()
    return 1e3 * np.percentile(gaps, 99)


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aiotfrec"})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    ratios = [scores["aiotfrec"].per_second / scores["tf.data"].per_second for scores in results.values()]
    axes.bar_label(axes.barh(list(results), ratios, color="#2a6f97"), fmt="%.1f", padding=3)
    axes.axvline(1, color="#c44536", linewidth=1)
    axes.set_xlabel("records per second, as a multiple of the best tf.data (red line)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=ALL, metavar="WORKLOAD", help=", ".join(ALL))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="leave out the slow readers")
    parser.add_argument("--chart", metavar="FILE")
    arguments = parser.parse_args()

    results = {}
    print_header(
        "Workload", "Reader", "Records/s", "Times tf.data", "CPU µs/record", "Peak MiB", "First batch, ms"
    )
    for name in arguments.workloads:
        files = WORKLOADS[name].files()
        workers = {"aiotfrec": Worker(Ours, name, files, "native"), "tf.data": Worker(TfData, name, files)}
        if name in CORE:
            workers["limit"] = Worker(Limit, name, files)
            if not arguments.quick:
                workers["portable"] = Worker(Ours, name, files, "portable")
                workers["tfrecord"] = Worker(TfRecordPackage, name, files)
        if name == "jpeg-random-crop":
            workers["as a TFDS folder"] = Worker(TfdsFolder, name, files)
        if name == "jpeg-normalized":  # The same files and labels, so that the two take turns.
            workers["not normalized"] = Worker(Ours, "jpeg-random-crop", files, "native")
        if name == "jpeg-random-crop" and not arguments.quick:
            workers["DALI"] = Worker(Dali, name, files)
            workers["portable"] = Worker(Ours, name, files, "portable")
        scores = results[name] = compare(name, workers, arguments.rounds)
        for title, score in scores.items():
            ratio = score.per_second / scores["tf.data"].per_second
            usage = ("", "") if title == "limit" else (f"{score.peak_mib:.0f}", f"{score.first_batch_ms:.0f}")
            print_row(
                name,
                title,
                f"{score.per_second:,.0f}",
                f"{ratio:.2f}",
                f"{score.cpu_microseconds:.2f}",
                *usage,
            )

    print_header(
        "Workload",
        "Best tf.data (interleave, buffer, parsed early, image calls)",
        "p99 of a 1 ms heartbeat, ms",
    )
    for name, scores in results.items():
        print_row(name, scores["tf.data"].variant, f"{asyncio.run(heartbeat_p99_ms(name)):.1f}")
    if set(CORE) <= set(results):
        ratios = [results[name]["aiotfrec"].per_second / results[name]["tf.data"].per_second for name in CORE]
        print(f"\nGeometric mean of the first six: {statistics.geometric_mean(ratios):.2f} times tf.data")
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
