"""The training and the evaluation input of an ImageNet job.

    python examples/imagenet_input.py [FOLDER]

FOLDER has the usual train-* and validation-* shards. Without it, a few crops of two photographs stand in.
Under torchrun or Slurm, each rank reads its share.
"""

import io
import math
import sys
import tempfile

import numpy as np

import aiotfrec
from aiotfrec import CenterCrop, FixedLenFeature, ImageFeature, RandomCrop, Shard

IMAGE, LABEL = "image/encoded", "image/class/label"
BATCH_SIZE = 32


def training_input(folder, epochs, state=None):
    features = {
        IMAGE: ImageFeature((224, 224), crop=RandomCrop(), flip=True),
        LABEL: FixedLenFeature([], "int32"),
    }
    options = {"batch_size": BATCH_SIZE, "shuffle": True, "drop_remainder": True, "shard": Shard.from_env()}
    return aiotfrec.stream(f"{folder}/train-*", features, epochs=epochs, state=state, **options)


def evaluation_input(folder):
    """Every image once, in batches of one shape, of which each rank gets the same number."""
    features = {IMAGE: ImageFeature((224, 224), crop=CenterCrop()), LABEL: FixedLenFeature([], "int32")}
    options = {"batch_size": BATCH_SIZE, "pad_remainder": True, "shard": Shard.from_env()}
    return aiotfrec.stream(f"{folder}/validation-*", features, **options)


def write_stand_in(folder):
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs = load_sample_images().images

    def record(number):
        label, encoded = number % 2, io.BytesIO()
        Image.fromarray(photographs[label][number % 50 :, number:]).save(encoded, "JPEG")
        return {IMAGE: encoded.getvalue(), LABEL: label}

    aiotfrec.write_shards(f"{folder}/train", map(record, range(128)), 4)
    aiotfrec.write_shards(f"{folder}/validation", map(record, range(128, 178)), 2)


def colours(batch):
    return batch[IMAGE][:, ::8, ::8].mean(axis=(1, 2))


def main(folder):
    """A stand-in for a model: it learns each class's mean colour."""
    sums, counts = np.zeros((1001, 3)), np.zeros(1001)
    for batch in training_input(folder, epochs=2):
        np.add.at(sums, batch[LABEL], colours(batch))
        np.add.at(counts, batch[LABEL], 1)
    means = np.where(counts[:, None], sums / np.maximum(counts, 1)[:, None], math.inf)
    print(f"trained on {counts.sum():.0f} crops of {batch[IMAGE].shape[1:]}")

    right = seen = 0
    for batch in evaluation_input(folder):
        guesses = np.square(colours(batch)[:, None] - means).sum(axis=2).argmin(axis=1)
        right += (guesses == batch[LABEL])[batch["_mask"]].sum()
        seen += batch["_mask"].sum()
    print(f"{right} of {seen} right")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) < 2:
            write_stand_in(scratch)
        main(sys.argv[1] if sys.argv[1:] else scratch)
