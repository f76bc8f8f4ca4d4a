"""Digit data sets for the examples: scikit-learn's, or any folder of MNIST-style idx files.

Usage: digits.py DATA [FOLDER OF IDX FILES] writes train-* and test-* shards into DATA.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

import aiotfrec


def load(folder=None):
    """Return {"train": (images, labels), "test": (images, labels)}, with uint8 images."""
    if folder:
        return {
            split: (read_idx(folder, f"{prefix}-images"), read_idx(folder, f"{prefix}-labels"))
            for split, prefix in (("train", "train"), ("test", "t10k"))
        }
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = (digits.images * (255 / 16)).astype(np.uint8), digits.target
    held_out = np.arange(len(labels)) % 5 == 0
    return {"train": (images[~held_out], labels[~held_out]), "test": (images[held_out], labels[held_out])}


def read_idx(folder, name):
    paths = sorted(path for path in Path(folder).glob(f"{name}*idx*") if path.is_file())
    if not paths:
        raise SystemExit(f"{folder} has no file such as {name}-idx3-ubyte or {name}-idx1-ubyte.gz")
    data = paths[0].read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    if not data.startswith(b"\0\0\x08"):
        raise SystemExit(f"{paths[0]} is not an idx file of bytes")
    shape = np.frombuffer(data, ">u4", data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)


def write(prefix, images, labels, num_shards=8, **options):
    """Write shards whose Examples have `image_raw`, `label` and `pixels`. Return their paths."""
    rows = [
        {"image_raw": image.tobytes(), "label": label, "pixels": image.size}
        for image, label in zip(images, labels, strict=True)
    ]
    return aiotfrec.write_shards(prefix, rows, num_shards, **options)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        raise SystemExit(__doc__)
    for split, arrays in load(*sys.argv[2:]).items():
        write(Path(sys.argv[1]) / split, *arrays)
