"""Folders that TensorFlow Datasets wrote, against what it reads from them."""

import random
import shutil

import numpy as np
import pytest

import aiotfrec.tfds
from aiotfrec import Ragged

from pictures import encoded, jpeg, scene


def compare(ours, theirs, path=""):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), path
        for name in theirs:
            compare(ours[name], theirs[name], f"{path}/{name}")
    elif hasattr(theirs, "to_list"):
        assert ours.tolist() == theirs.to_list(), path
    else:
        theirs = theirs.numpy()
        if isinstance(ours, Ragged) and isinstance(ours.values, Ragged):
            ours = np.array(ours.tolist(), ours.to_dense().dtype)
        elif isinstance(ours, Ragged) or (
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
        "stereo": (kinds.Tensor(shape=(2, None), dtype=np.int32), lambda n: pixels(2, n, dtype=np.int32)),
        "middle": (kinds.Tensor(shape=(2, 3, None, 2), dtype=np.uint8), lambda n: pixels(2, 3, n, 2)),
        "last": (kinds.Tensor(shape=(2, None), dtype=np.uint8, encoding="zlib"), lambda n: pixels(2, n)),
        "tracks": (
            kinds.Sequence(kinds.Tensor(shape=(None,), dtype=np.uint8), length=2),
            lambda n: list(pixels(2, n)),
        ),
        "planes": (
            kinds.Sequence(kinds.Tensor(shape=(None, 2, None), dtype=np.uint8, encoding="bytes")),
            lambda n: list(pixels(n, 3, 2, n)),
        ),
        "mask": (kinds.LabeledImage(labels=["sky", "road"], shape=(2, 2, 1)), lambda n: pixels(2, 2, 1) % 2),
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
    assert batches.label_names == {"objects/label": ["cat", "dog"], "mask": ["sky", "road"]}
    for row, theirs in enumerate(tfds.builder_from_directory(tmp_path).as_dataset("train")):
        compare(row_of(batch, row), theirs)
    assert row == 2

    records = []
    assert not list(aiotfrec.tfds.stream(tmp_path, flat_map=records.append))
    builder = tfds.builder_from_directory(tmp_path)
    assert len(records) == 3
    for theirs in builder.as_dataset("train"):
        (ours,) = (record for record in records if record["text"] == theirs["text"].numpy())
        compare(ours, theirs)

    for options in ({}, {"filter": lambda batch: np.ones(len(batch["flag"]), bool), "shuffle": False}):
        padded, blank = aiotfrec.tfds.stream(tmp_path, batch_size=4, steps=2, pad_remainder=True, **options)
        assert padded.pop("_mask").tolist() == [True] * 3 + [False] and not blank["_mask"].any()
        assert blank["video"].shape == (4, 2, 3, 3, 3) and len(blank["objects"]["box"]) == 4
        for row, theirs in enumerate(builder.as_dataset("train")):
            compare(row_of(padded, row), theirs)

    images = ["image", "any/size", "deep", "depth", "frames", "video"]
    (stored,) = aiotfrec.tfds.stream(tmp_path, select=images, decode_images=False)
    skip = dict.fromkeys(images, tfds.decode.SkipDecoding())
    for row, theirs in enumerate(builder.as_dataset("train", decoders=skip)):
        for name in images:
            assert np.array_equal(stored[name][row], theirs[name].numpy()), name
    assert stored.keys() == set(images)
    assert np.array_equal(aiotfrec.decode_images(stored["video"], aiotfrec.ImageFeature()), batch["video"])


def test_the_real_folders(public_files, need, tf):
    tfds = need.module("tensorflow_datasets")
    folders = [path.parent for path in public_files.rglob("dataset_info.json")]
    assert folders
    for folder in folders:
        (batch,) = aiotfrec.tfds.stream(folder)
        (record,) = tf.data.TFRecordDataset(list(map(str, folder.glob("*.tfrecord-*"))))
        theirs = tfds.features.FeatureConnector.from_config(str(folder)).deserialize_example(record)
        theirs["steps"] = next(iter(theirs["steps"].batch(1000)))
        compare(row_of(batch, 0), theirs)

        name, data_dir = folder.parent.name, folder.parents[1]
        options = {"select": ["steps"], "flat_map": lambda episode: episode["steps"], "batch_size": 1000}
        (steps,) = aiotfrec.tfds.stream(name, data_dir=data_dir, **options)
        compare(steps, theirs["steps"])


def test_names_lead_where_they_lead_tfds(need, tf, tmp_path):
    tfds = need.module("tensorflow_datasets")
    folders = "flat/1.2.0 flat/1.10.0 flat/2.0.0 parts/a/1.0.0 parts/a/1.1.0 parts/b/3.0.0 parts/0.1.0"
    for path in folders.split():
        (folder := tmp_path / path).mkdir(parents=True)
        with aiotfrec.TFRecordWriter(
            folder / f"{path.split('/')[0]}-train.tfrecord-00000-of-00001"
        ) as writer:
            writer.write({"path": path})
        tfds.folder_dataset.write_metadata(
            data_dir=folder,
            features=tfds.features.FeaturesDict({"path": tfds.features.Text()}),
            split_infos=[tfds.core.SplitInfo("train", [1], 0)],
            version=folder.name,
        )
    shutil.copytree(tmp_path / "flat/2.0.0", tmp_path / "flat/3.0.0.incompleteA1B2C3")
    (tmp_path / "parts/.config").mkdir()
    (tmp_path / "parts/.config/metadata.json").write_text('{"default_config_name": "a"}')

    found = 0
    for name in ("flat", "flat/a", "parts", "parts/a", "parts/b", "parts/c", "absent"):
        for version in ("", ":1.*.*", ":*.*.*", ":1.0.0", ":1.2.*", ":0.1.0", ":3.0.0"):
            try:
                theirs = tfds.core.read_only_builder.builder_from_files(name + version, data_dir=tmp_path)
            except tfds.core.DatasetNotFoundError:
                with pytest.raises(FileNotFoundError):
                    aiotfrec.tfds.stream(name + version, data_dir=tmp_path)
                continue
            (batch,) = aiotfrec.tfds.stream(name + version, data_dir=tmp_path)
            assert str(tmp_path / batch["path"][0].decode()) == str(theirs.data_dir), name + version
            found += 1
    assert found == 16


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
        if not builder.info.splits[split].num_examples:
            with pytest.raises(ValueError, match="has no records"):
                aiotfrec.tfds.stream(tmp_path, split)
            continue
        theirs = builder.as_dataset(split, batch_size=1000, read_config=in_order)
        ours = aiotfrec.tfds.stream(tmp_path, split, batch_size=1000)
        assert [batch["id"].tolist() for batch in ours] == [
            batch["id"].numpy().tolist() for batch in theirs
        ], split
        compared += 1
    assert compared > 60 and refused > 30


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_uint16_image_that_is_stored_in_8_bits(need, tf, tmp_path, kind):
    tfds = need.module("tensorflow_datasets")
    features = tfds.features.FeaturesDict({"depth": tfds.features.Image(shape=(8, 8, 1), dtype=np.uint16)})
    with aiotfrec.TFRecordWriter(tmp_path / "toy-train.tfrecord-00000-of-00001") as writer:
        writer.write({"depth": encoded(np.full((8, 8), 200, np.uint8), kind)})
    split = tfds.core.SplitInfo(name="train", shard_lengths=[1], num_bytes=0)
    tfds.folder_dataset.write_metadata(
        data_dir=tmp_path, features=features, split_infos=[split], version="1.0.0"
    )
    (theirs,) = tfds.builder_from_directory(tmp_path).as_dataset("train")
    compare(row_of(next(aiotfrec.tfds.stream(tmp_path)), 0), theirs)


def test_a_jpeg_equals_tensorflows_accurate_decoding(tf):
    for kind in ("4:2:0", "4:4:4", "progressive", "grey"):
        value = jpeg(scene(45, 70), kind)
        theirs = tf.io.decode_jpeg(value, 3, dct_method="INTEGER_ACCURATE").numpy()
        for size in (None, (45, 70)):
            assert np.array_equal(aiotfrec.decode_images(value, aiotfrec.ImageFeature(size)), theirs)
