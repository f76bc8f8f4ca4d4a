"""The data sets of the benchmarks. They are seeded, and written once."""

import io
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

import aiotfrec
from aiotfrec import FixedLenFeature, FixedLenSequenceFeature, ImageFeature, RawFeature, VarLenFeature

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "examples"), str(ROOT / "tests/integration")]
DATA = Path(os.environ.get("BENCH_DATA") or ROOT / "build" / "bench")
FASHION = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
LABEL = {"label": FixedLenFeature([], "int64")}


@dataclass(frozen=True)
class Workload:
    name: str
    rows: Callable
    batch_size: int
    features: dict
    sequence_features: dict = field(default_factory=dict)
    compression: str = "none"
    shards: int = 8
    shuffled: bool = False
    data: str = ""  # the workload whose files it reads

    def files(self):
        folder = DATA / (self.data or self.name)
        if not list(folder.glob("part-*")):
            rows = self.rows(np.random.default_rng(0))
            aiotfrec.write_shards(folder / "part", rows, self.shards, compression=self.compression)
        return sorted(map(str, folder.glob("part-*")))


def mnist(rng):
    import digits

    for image, label in zip(*digits.load(FASHION)["train"], strict=True):
        yield {"image_raw": image.tobytes(), "label": label, "pixels": image.size}


def tabular(rng, count=160_000):
    bits = np.linspace(4, 31, 26).round().astype(int)
    floats, ints = rng.normal(size=(count, 13)).tolist(), rng.integers(1 << bits, size=(count, 26)).tolist()
    names = [*TABULAR]
    for row in range(count):
        yield dict(zip(names, [*floats[row], *ints[row], row % 2], strict=True))


def log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size)).astype(np.int64)


def tokens(rng):
    for row in range(100_000):
        yield {"ids": log_uniform(rng, 1, 50_257, rng.integers(32, 1025)), "label": row % 2}


def embeddings(rng):
    for row in range(32_768):
        yield {"vector": rng.normal(size=1024), "label": row % 100}


def blobs(rng):
    for row in range(2048):
        yield {"blob": rng.bytes(rng.integers(40_000, 180_001)), "label": row % 1000}


def small_files(rng):
    for row in range(20_000):
        yield {"blob": rng.bytes(10_000), "label": row % 1000}


def sequences(rng):
    for row in range(3072):
        frames = rng.normal(size=(rng.integers(20, 201), 128))
        yield aiotfrec.encode_sequence_example({"label": row % 10}, {"frames": frames})


def photographs(rng):
    """Crops of scikit-learn's two sample photographs, at a size that is typical of ImageNet."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    originals = load_sample_images().images
    for row in range(1024):
        top, left = rng.integers(427 - 375), rng.integers(640 - 500)
        encoded = io.BytesIO()
        Image.fromarray(originals[row % 2][top : top + 375, left : left + 500]).save(
            encoded, "JPEG", quality=90
        )
        yield {"image": encoded.getvalue(), "label": row % 1000}


MNIST = {"image_raw": RawFeature([28, 28], "uint8"), "pixels": FixedLenFeature([], "int64")} | LABEL
TABULAR = (
    {f"dense_{i}": FixedLenFeature([], "float32") for i in range(13)}
    | {f"sparse_{i}": FixedLenFeature([], "int64") for i in range(26)}
    | LABEL
)
BLOBS = {"blob": FixedLenFeature([], "bytes")} | LABEL
FRAMES = {"frames": FixedLenSequenceFeature([128], "float32", lengths_key="steps")}
CENTER_CROP = ImageFeature((224, 224), crop=aiotfrec.CenterCrop())
RANDOM_CROP = ImageFeature((224, 224), crop=aiotfrec.RandomCrop(), flip=True)
READY = {"normalize": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), "channels_first": True}
IS_CURRENT = hasattr(RANDOM_CROP, "normalize")  # `against.py` imports this beside an older commit.
NORMALIZED, BICUBIC = (
    replace(RANDOM_CROP, **each) if IS_CURRENT else None for each in (READY, {"resample": "bicubic"})
)

CORE = ["mnist", "tabular", "tokens", "embeddings", "blobs", "mnist-gzip"]
WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("mnist", mnist, 256, MNIST),
        Workload("tabular", tabular, 1024, TABULAR),
        Workload("tokens", tokens, 64, {"ids": VarLenFeature("int64")} | LABEL),
        Workload("embeddings", embeddings, 256, {"vector": FixedLenFeature([1024], "float32")} | LABEL),
        Workload("blobs", blobs, 64, BLOBS),
        Workload("mnist-gzip", mnist, 256, MNIST, compression="gzip"),
        Workload("mnist-shuffled", mnist, 256, MNIST, shuffled=True, data="mnist"),
        Workload("batches-of-1", mnist, 1, MNIST, data="mnist"),
        Workload("mnist-tiny", mnist, 256, MNIST, shards=10_000),
        Workload("sequences", sequences, 32, LABEL, FRAMES),
        Workload("jpeg", photographs, 32, {"image": ImageFeature((224, 224))} | LABEL),
        Workload("jpeg-center-crop", photographs, 32, {"image": CENTER_CROP} | LABEL, data="jpeg"),
        Workload("jpeg-random-crop", photographs, 32, {"image": RANDOM_CROP} | LABEL, data="jpeg"),
        Workload("jpeg-normalized", photographs, 32, {"image": NORMALIZED} | LABEL, data="jpeg"),
        Workload("jpeg-bicubic", photographs, 32, {"image": BICUBIC} | LABEL, data="jpeg"),
        Workload("small-files", small_files, 64, BLOBS, shards=2000),
    ]
}
