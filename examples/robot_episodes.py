"""Robot episodes (RLDS) to shuffled frames, as Octo and OpenVLA train on them.

    python examples/robot_episodes.py [FOLDER_OR_NAME ...]

The data sets need the features in SELECT. If none is given, TensorFlow Datasets writes two small ones.
Reading needs neither it nor TensorFlow.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import aiotfrec
import aiotfrec.tfds

SELECT = ["steps/observation/image", "steps/action", "steps/language_instruction"]
HISTORY, CHUNK = 2, 4  # A frame has this many images up to its step, and this many actions from it on.
IMAGE = aiotfrec.ImageFeature(size=(64, 64))


def robot_frames(weights, split="train", **options):
    """Stream frames from the folders in `weights`. `options` go to `aiotfrec.stream`."""

    def has_instruction(episodes):
        return np.array([any(texts) for texts in episodes["steps"]["language_instruction"]])

    def cut_frames(episode):
        steps = episode["steps"]
        now = np.arange(len(steps["action"]))[:, None]
        past, future = now + np.arange(1 - HISTORY, 1), now + np.arange(CHUNK)
        return {  # Beyond an episode's ends, its first image and its last action repeat.
            "image": steps["observation"]["image"][past.clip(min=0)],
            "action": steps["action"][future.clip(max=len(now) - 1)],
            "action_mask": future < len(now),
            "instruction": steps["language_instruction"],
        }

    def decode(frames):  # Last, so that the shuffle holds each image once, and as bytes.
        return frames | {"image": aiotfrec.decode_images(frames["image"], IMAGE)}

    sources = {
        str(folder): aiotfrec.tfds.source(folder, split, weight, select=SELECT, decode_images=False)
        for folder, weight in weights.items()
    }
    options = {"shuffle": aiotfrec.Shuffle(rows=100_000), "batch_size": 64, "epochs": None} | options
    mix = aiotfrec.Mix(sources)
    return aiotfrec.stream(mix, filter=has_instruction, flat_map=cut_frames, transform=decode, **options)


def write_data_sets(data_dir, episodes=12):
    """Have TFDS write two robots' episodes, whose other features differ. Return the folders, with weights."""
    import tensorflow_datasets as tfds

    weights, rng = {}, np.random.default_rng(0)
    for name, other_camera, weight in (("kitchen", "wrist_image", 3), ("workshop", "top_image", 1)):
        cameras = ("image", other_camera)
        step = {
            "observation": {camera: tfds.features.Image(shape=(64, 64, 3)) for camera in cameras},
            "action": tfds.features.Tensor(shape=(7,), dtype=np.float32),
            "language_instruction": tfds.features.Text(),
            "is_first": np.bool_,
            "is_last": np.bool_,
        }
        folder = Path(data_dir, name, "1.0.0")
        folder.mkdir(parents=True)
        info = tfds.core.DatasetInfo(
            builder=tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(folder), __name__),
            features=tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)}),
        )
        writer = tfds.core.SequentialWriter(info, max_examples_per_shard=episodes // 3 + 1)
        writer.initialize_splits(["train"])
        for number in range(episodes):
            instruction = f"fetch item {number} in the {name}" if number % 4 else ""
            writer.add_examples({"train": [{"steps": random_steps(rng, cameras, instruction)}]})
        writer.close_all()
        weights[folder] = weight
    return weights


def random_steps(rng, cameras, instruction):
    length = rng.integers(1, 40)
    return [
        {
            "observation": {camera: random_image(rng) for camera in cameras},
            "action": rng.normal(size=7).astype(np.float32),
            "language_instruction": instruction,
            "is_first": step == 0,
            "is_last": step == length - 1,
        }
        for step in range(length)
    ]


def random_image(rng):
    return rng.integers(256, size=(16, 16, 3), dtype=np.uint8).repeat(4, axis=0).repeat(4, axis=1)


def main(folders):
    with tempfile.TemporaryDirectory() as scratch:
        weights = dict.fromkeys(folders, 1) or write_data_sets(scratch)
        with robot_frames(weights, steps=20) as batches:
            for batch in batches:
                shapes = {name: column.shape for name, column in batch.items()}
            print(shapes)
            for name, source in batches.stats().sources.items():
                print(f"{source.rows} frames from {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
