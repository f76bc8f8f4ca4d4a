"""Folders that TensorFlow Datasets wrote, against what it reads from them."""

import random

import numpy as np
import pytest

import aiotfrec.tfds
from aiotfrec import Ragged


def compare(ours, theirs, path=""):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), path
        for name in theirs:
            compare(ours[name], theirs[name], f"{path}/{name}")
    elif hasattr(theirs, "to_list"):
        assert ours.tolist() == theirs.to_list(), path
    else:
        theirs = theirs.numpy()
        if isinstance(ours, Ragged) or (
            isinstance(ours, np.ndarray)
            and ours.dtype.hasobject
            and np.asarray(theirs).dtype.kind not in "OS"
        ):
            ours = np.array([np.asarray(row) for row in ours])
        assert np.array_equal(ours, theirs), path
        assert isinstance(ours, bytes) or ours.dtype == theirs.dtype, path


def row_of(batch, row):
    return (
        {name: row_of(item, row) for name, item in batch.items()} if isinstance(batch, dict) else batch[row]
    )


def test_every_kind_of_feature(need, tf, tmp_path):
    tfds, rng = need.module("tensorflow_datasets"), np.random.default_rng(0)
    kinds = tfds.features

    def pixels(*shape, dtype=np.uint8):
        return rng.integers(250 if dtype == np.uint8 else 60_000, size=shape).astype(dtype)

    cases = {
        "image": (kinds.Image(shape=(4, 5, 3)), lambda n: pixels(4, 5, 3)),
        "any/size": (kinds.Image(shape=(None, None, 1)), lambda n: pixels(n, 3, 1)),
        "deep": (kinds.Image(shape=(2, 2, 1), dtype=np.uint16), lambda n: pixels(2, 2, 1, dtype=np.uint16)),
        "depth": (
            kinds.Image(shape=(2, 2, 1), dtype=np.float32),
            lambda n: pixels(2, 2, 1, dtype=np.float32),
        ),
        "frames": (kinds.Sequence(kinds.Image(shape=(2, 2, 3))), lambda n: list(pixels(n, 2, 2, 3))),
        "video": (kinds.Video(shape=(2, 3, 3, 3)), lambda n: pixels(2, 3, 3, 3)),
        "text": (kinds.Text(), lambda n: "é" * n),
        "flag": (np.bool_, lambda n: n > 1),
        "big": (np.uint64, lambda n: np.uint64(2**64 - n)),
        "matrix": (kinds.Tensor(shape=(2, 2), dtype=np.float64), lambda n: rng.normal(size=(2, 2))),
        "rows": (kinds.Tensor(shape=(None, 2), dtype=np.int32), lambda n: pixels(n, 2, dtype=np.int32)),
        "zlib": (kinds.Tensor(shape=(3,), dtype=np.float64, encoding="zlib"), lambda n: rng.normal(size=3)),
        "free": (
            kinds.Tensor(shape=(None, None), dtype=np.uint8, encoding="bytes"),
            lambda n: pixels(n, n + 1),
        ),
        "pair": (kinds.Sequence(np.int64, length=2), lambda n: [n, n]),
        "nested": (kinds.Sequence(kinds.Sequence(kinds.Sequence(np.int64))), lambda n: [[[1] * n, []]] * n),
        "sound": (kinds.Audio(), lambda n: np.arange(n)),
        "words": (kinds.Translation(["de", "en"]), lambda n: {"de": "ja", "en": "yes"}),
        "objects": (
            kinds.Sequence({"label": kinds.ClassLabel(names=["cat", "dog"]), "box": kinds.BBoxFeature()}),
            lambda n: [{"label": "dog", "box": kinds.BBox(0.0, 0.0, 0.5, 1.0)}] * (n - 1),
        ),
    }
    features = kinds.FeaturesDict({name: feature for name, (feature, _) in cases.items()})
    with tf.io.TFRecordWriter(str(tmp_path / "toy-train.tfrecord-00000-of-00001")) as writer:
        for n in (1, 2, 3):
            writer.write(features.serialize_example({name: make(n) for name, (_, make) in cases.items()}))
    split = tfds.core.SplitInfo(name="train", shard_lengths=[3], num_bytes=0)
    tfds.folder_dataset.write_metadata(
        data_dir=tmp_path, features=features, split_infos=[split], version="1.0.0"
    )

    batches = aiotfrec.tfds.stream(tmp_path)
    (batch,) = batches
    assert batches.label_names == {"objects/label": ["cat", "dog"]}
    for row, theirs in enumerate(tfds.builder_from_directory(tmp_path).as_dataset("train")):
        compare(row_of(batch, row), theirs)
    assert row == 2


def test_the_real_folders(need, tf, shared):
    tfds = need.module("tensorflow_datasets")
    folders = [path.parent for path in (shared / "real").rglob("dataset_info.json")]
    assert folders
    for folder in folders:
        (batch,) = aiotfrec.tfds.stream(folder)
        (record,) = tf.data.TFRecordDataset(list(map(str, folder.glob("*.tfrecord-*"))))
        theirs = tfds.features.FeatureConnector.from_config(str(folder)).deserialize_example(record)
        theirs["steps"] = next(iter(theirs["steps"].batch(1000)))
        compare(row_of(batch, 0), theirs)


def random_term(rng):
    unit = rng.choice(["", "%", "shard"])

    def bound():
        limit = {"": 130, "%": 105, "shard": 6}[unit]
        number = rng.choice([rng.randint(-limit, limit), rng.randint(0, limit // 3), 0])
        fraction = rng.choice(["", "", ".5", ".25"]) if unit == "%" else ""
        digits = "_".join(str(number)) if number > 9 and rng.random() < 0.1 else number
        return rng.choice(["", f"{digits}{fraction}", *[f"{digits}{fraction}{unit}"] * 4])

    selector = rng.choice([f"{bound()}:{bound()}"] * 9 + [bound()])
    name = rng.choice(["train"] * 12 + ["test"] * 4 + ["all", "valid"])
    return name if selector == ":" or rng.random() < 0.15 else f"{name}[{selector}]"


def test_split_expressions_select_what_tfds_selects(need, tf, tmp_path):
    tfds, rng = need.module("tensorflow_datasets"), random.Random(0)
    lengths, numbers = {"test": [7, 3], "train": [40, 1, 33, 26, 25]}, iter(range(1000))
    for split, counts in lengths.items():
        for shard, count in enumerate(counts):
            name = f"toy-{split}.tfrecord-{shard:05d}-of-{len(counts):05d}"
            with aiotfrec.TFRecordWriter(tmp_path / name) as writer:
                for _ in range(count):
                    writer.write({"id": next(numbers)})
    tfds.folder_dataset.write_metadata(
        data_dir=tmp_path,
        features=tfds.features.FeaturesDict({"id": np.int64}),
        split_infos=[tfds.core.SplitInfo(name, counts, 0) for name, counts in lengths.items()],
        version="1.0.0",
    )
    builder, in_order = tfds.builder_from_directory(tmp_path), tfds.ReadConfig(interleave_cycle_length=1)

    compared = refused = 0
    for _ in range(250):
        split = rng.choice(["+", " + "]).join(random_term(rng) for _ in range(rng.choice([1, 1, 2, 3])))
        try:
            terms = tfds.core.ReadInstruction.from_spec(split).to_absolute(builder.info.splits)
        except (ValueError, NotImplementedError):
            refused += 1
            with pytest.raises(ValueError, match=r"split|past the end|sliced"):
                aiotfrec.tfds.stream(tmp_path, split)
            continue
        if any(term.to is not None and term.to < (term.from_ or 0) for term in terms):
            continue  # For a slice that runs backwards, TFDS gives nothing, an error, or the shard's rest.
        empty = not builder.info.splits[split].num_examples
        theirs = [] if empty else builder.as_dataset(split, batch_size=1000, read_config=in_order)
        ours = aiotfrec.tfds.stream(tmp_path, split, batch_size=1000)
        assert [batch["id"].tolist() for batch in ours] == [
            batch["id"].numpy().tolist() for batch in theirs
        ], split
        compared += not empty
    assert compared > 60 and refused > 30
