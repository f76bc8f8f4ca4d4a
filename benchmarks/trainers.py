"""Inside other frameworks: PyTorch's DataLoader, Ray Data, and a service that trains from a slow mount."""

import argparse
import http.client
import json
import logging
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import aiotfrec

from measure import print_header, print_row, timed
from mount import SLOW
from workloads import DATA, ROOT, WORKLOADS, tabular


class Labels:
    """A contender for `timed`: a function of (variant, epochs) that yields each batch's labels."""

    def __init__(self, labels):
        self.labels = labels

    def run(self, variant, epochs, consume):
        for labels in self.labels(variant, epochs):
            consume(labels)


def race(title, entries, rounds, digits=1):
    """`entries` maps a name to (labels, variant, epochs). They take turns; the first is ours."""
    runs = {name: [] for name in entries}
    for _ in range(rounds):
        for name, (labels, variant, epochs) in entries.items():
            runs[name].append(timed(Labels(labels), variant, epochs))
    totals = {
        (run.records / entries[name][2], run.label_sum / entries[name][2])
        for name in runs
        for run in runs[name]
    }
    if len(totals) != 1:
        raise SystemExit(f"{title}: the readers disagree: {totals}")
    speeds = {
        name: statistics.median(run.records / run.seconds for run in some) for name, some in runs.items()
    }
    print_header(title, "Records/s", "Ours, as a multiple")
    for name, speed in speeds.items():
        print_row(name, f"{speed:,.0f}", f"{next(iter(speeds.values())) / speed:.{digits}f}")


def data_loaders(rounds):
    from tfrecord.tools.tfrecord2idx import create_index
    from tfrecord.torch.dataset import TFRecordDataset
    from torch.utils.data import ChainDataset, DataLoader

    workload = WORKLOADS["mnist"]

    def ours(workers, epochs):
        dataset = aiotfrec.torch.TFRecordDataset(
            workload.files(), workload.features, batch_size=256, epochs=epochs
        )
        return (batch["label"] for batch in DataLoader(dataset, None, num_workers=workers))

    def as_image(row):
        return row | {"image_raw": np.frombuffer(row["image_raw"], np.uint8).reshape(28, 28)}

    with tempfile.TemporaryDirectory() as work, warnings.catch_warnings(action="ignore"):
        parts = []
        for path in workload.files():
            create_index(path, index := f"{work}/{Path(path).name}.idx")
            parts.append(TFRecordDataset(path, index, list(workload.features), transform=as_image))

        def theirs(workers, epochs):
            return (
                batch["label"] for batch in DataLoader(ChainDataset(parts * epochs), 256, num_workers=workers)
            )

        entries = {"aiotfrec, 0 workers": (ours, 0, 30), "aiotfrec, 2 workers": (ours, 2, 5)}
        race(
            "DataLoader, mnist",
            entries | {f"tfrecord, {n} workers": (theirs, n, 1) for n in (0, 1, 2)},
            rounds,
        )


def workers(rounds):
    """Two workers against none, and against workers that only hand over batches that are already made."""
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    from aiotfrec._torch.tensors import WorkerBatch

    workload = WORKLOADS["mnist"]

    def dataset(epochs):
        return aiotfrec.torch.TFRecordDataset(
            workload.files(), workload.features, batch_size=256, epochs=epochs
        )

    class ReadyMade(IterableDataset):
        def __init__(self, kind, epochs):
            self.kind, self.epochs = kind, epochs

        def __iter__(self):
            worker = get_worker_info()
            for batch in made[worker.id :: worker.num_workers] * self.epochs:
                # A tensor that has been sent is already in shared memory, which no fresh batch is.
                yield self.kind({name: column.clone() for name, column in batch.items()})

    def labels(source, count, epochs):
        loader = DataLoader(
            source(epochs), None, num_workers=count, multiprocessing_context="fork" if count else None
        )
        return (batch["label"] for batch in loader)

    made = list(dataset(1))
    entries = {
        "aiotfrec, 2 workers": (partial(labels, dataset), 2, 10),
        "aiotfrec, 0 workers": (partial(labels, dataset), 0, 30),
        "ready-made, through our pipe, 2 workers": (partial(labels, partial(ReadyMade, WorkerBatch)), 2, 10),
        "ready-made, as torch sends them, 2 workers": (partial(labels, partial(ReadyMade, dict)), 2, 10),
    }
    race("DataLoader workers, mnist", entries, rounds, digits=2)


def ray_data(rounds):
    import ray

    import servers

    # A tenth of the records, or each of Ray's own runs would take five minutes.
    workload = replace(WORKLOADS["tabular"], name="tabular-tenth", rows=partial(tabular, count=16_000))
    ray.init(**servers.RAY_OPTIONS, log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)

    def labels(read, epochs):
        return (
            batch["label"].to_numpy()
            for batch in read(workload.files()).iter_batches(batch_size=None, batch_format="pyarrow")
        )

    def ours(files):
        return aiotfrec.ray.read_tfrecords(files, workload.features)

    for read in (ours, ray.data.read_tfrecords):  # So that no worker has imports left to do.
        read(workload.files()[:2]).count()
    race(
        "Ray Data, tabular",
        {"aiotfrec": (labels, ours, 1), "ray.data": (labels, ray.data.read_tfrecords, 1)},
        rounds,
    )
    ray.shutdown()


def service(rounds):
    import servers

    WORKLOADS["mnist"].files()
    with tempfile.TemporaryDirectory() as work, servers.slow_mount(DATA, f"{work}/mount", *SLOW) as mount:
        call = [
            sys.executable,
            ROOT / "examples/service.py",
            mount.path / "mnist",
            f"{work}/saved.npz",
            "--port",
            "0",
        ]
        with subprocess.Popen(call, stdout=subprocess.PIPE, text=True) as process:
            try:
                port = int(re.search(r"port (\d+)", process.stdout.readline())[1])
                connection, times = http.client.HTTPConnection("127.0.0.1", port), []
                for _ in range(400 * rounds):
                    time.sleep(0.004)
                    start = time.perf_counter()
                    connection.request("GET", "/stats")
                    stats = json.load(connection.getresponse())
                    times.append(1e3 * (time.perf_counter() - start))
                connection.close()
            finally:
                process.terminate()
                process.communicate()
    print_header("Service on the slow mount", "Steps trained", "/stats p50, ms", "p99, ms")
    print_row(
        f"{len(times)} requests", stats["step"], *(f"{value:.1f}" for value in np.percentile(times, [50, 99]))
    )


if __name__ == "__main__":
    parts = {"torch": data_loaders, "workers": workers, "ray": ray_data, "service": service}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments.rounds)
