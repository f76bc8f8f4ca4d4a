"""Arrow tables on the tabular workload: reading beside `stream` and tfx-bsl, writing beside TensorFlow."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import aiotfrec
import aiotfrec.arrow

from measure import print_header, print_row
from workloads import LABEL, TABULAR, WORKLOADS


def tally(labels):
    """Return the number of rows and the sum of their labels, on which all contenders must agree."""
    parts = [(len(part), int(part.sum())) for part in labels]
    return tuple(map(sum, zip(*parts, strict=True)))


def streamed(files, features=LABEL, **options):
    return tally(batch["label"] for batch in aiotfrec.stream(files, features, **options))


def time_stream(files, epochs):
    start = time.perf_counter()
    counts = streamed(files, TABULAR, batch_size=WORKLOADS["tabular"].batch_size, epochs=epochs)
    return time.perf_counter() - start, *counts


def time_arrow(files, features, epochs):
    start = time.perf_counter()
    counts = tally(batch["label"].to_numpy() for batch in aiotfrec.arrow.read(files, features, epochs=epochs))
    return time.perf_counter() - start, *counts


def time_tfx(process, files, batch_size, threads, epochs):
    types = {name: "FLOAT" if feature.dtype.kind == "f" else "INT" for name, feature in TABULAR.items()}
    request = {"files": files, "types": types, "epochs": epochs, "batch_size": batch_size, "threads": threads}
    print(json.dumps(request), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def time_writing(write):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        write(f"{folder}/part")
        return time.perf_counter() - start, *streamed(folder)


def example_loop(tf, columns, path):
    """The quickest such loop: the values are already Python's, and are appended in place."""
    kinds = [(name, TABULAR[name].dtype.kind == "f") for name in columns]
    with tf.io.TFRecordWriter(path) as writer:
        for row in zip(*columns.values(), strict=True):
            example = tf.train.Example()
            features = example.features.feature
            for (name, is_float), value in zip(kinds, row, strict=True):
                (features[name].float_list if is_float else features[name].int64_list).value.append(value)
            writer.write(example.SerializeToString())


def report(title, contenders, expected, rounds):
    """Let the contenders take turns. Each returns its seconds, its rows and the sum of their labels."""
    rates = {name: [] for name in contenders}
    for _ in range(1 + rounds):  # The first round warms up.
        for name, run in contenders.items():
            seconds, rows, label_sum = run()
            if not rows or rows % expected[0] or label_sum != rows // expected[0] * expected[1]:
                raise SystemExit(f"{name} gave {rows, label_sum}, which is no multiple of {expected}")
            rates[name].append(rows / seconds)
    medians = {name: statistics.median(found[1:]) for name, found in rates.items()}
    ours = [name for name in medians if name.startswith("arrow.")]
    print_header(title, "Records/s", *(f"{name}, as a multiple" for name in ours))
    for name, rate in medians.items():
        print_row(name, f"{rate:,.0f}", *(f"{medians[own] / rate:.2f}" for own in ours))


def reading(files, tfx_python, epochs, rounds):
    contenders = {
        "arrow.read": partial(time_arrow, files, TABULAR, epochs),
        "arrow.read, inferred": partial(time_arrow, files, None, epochs),
        "stream": partial(time_stream, files, epochs),
    }
    command = [tfx_python, Path(__file__).with_name("tfx_reader.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        setups = [(size, threads) for size in (256, 1024, 4096) for threads in (1, os.cpu_count())]
        time_tfx(process, files[:1], *setups[0], 1)
        size, threads = min(setups, key=lambda setup: time_tfx(process, files, *setup, 1)[0])
        name = f"tfx-bsl (batches of {size}, threads: {threads})"
        contenders[name] = partial(time_tfx, process, files, size, threads, -(-epochs // 5))
        report("Reading", contenders, streamed(files), rounds)


def writing(files, rounds):
    import tensorflow as tf

    table = aiotfrec.arrow.read(files, TABULAR).read_all()
    contenders = {
        "arrow.write": partial(time_writing, partial(aiotfrec.arrow.write, table=table)),
        "tf.train.Example loop": partial(time_writing, partial(example_loop, tf, table.to_pydict())),
    }
    report("Writing", contenders, streamed(files), rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tfx-python", required=True, help="an interpreter that has tfx-bsl")
    parser.add_argument("--epochs", type=int, default=10, help="of each of our reads; tfx-bsl gets a fifth")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    files = WORKLOADS["tabular"].files()
    reading(files, arguments.tfx_python, arguments.epochs, arguments.rounds)
    writing(files, arguments.rounds)


if __name__ == "__main__":
    main()
