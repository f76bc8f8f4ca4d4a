"""Ray Data: the mean brightness of each class, over all shards.

Usage: ray_statistics.py 'DATA/train-*'
"""

import sys

import numpy as np
import ray

import aiotfrec.ray

FEATURES = {"image_raw": aiotfrec.RawFeature([784], "uint8"), "label": aiotfrec.FixedLenFeature([], "int64")}


def sums(batch):
    labels, brightness = batch["label"], batch["image_raw"].mean(axis=1)
    return {"count": [np.bincount(labels, minlength=10)], "brightness": [np.bincount(labels, brightness, 10)]}


if __name__ == "__main__":
    # On a cluster, call ray.init() with no arguments.
    ray.init(
        address="local",
        num_cpus=2,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=300_000_000,
    )
    parts = aiotfrec.ray.read_tfrecords(sys.argv[1], FEATURES).map_batches(sums, batch_size=4096).take_all()
    counts, totals = (sum(np.asarray(part[name]) for part in parts) for name in ("count", "brightness"))
    for label, (count, total) in enumerate(zip(counts, totals, strict=True)):
        print(f"class {label}: {count} images, mean brightness {total / max(count, 1):.2f}")
    ray.shutdown()
