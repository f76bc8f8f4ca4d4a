"""Folders written by hand. The integration tests hold us against ones that TFDS wrote."""

import json
import re

import pytest

import aiotfrec
from aiotfrec import DataLossError, DecodeError, Shard, Shuffle, tfds

LABEL = {"pythonClassName": "ClassLabel", "classLabel": {"numClasses": "2"}}
BOX = {"pythonClassName": "BBoxFeature", "boundingBox": {"shape": {"dimensions": ["2"]}, "dtype": "float32"}}


def dictionary(**features):
    return {"pythonClassName": "FeaturesDict", "featuresDict": {"features": features}}


@pytest.fixture
def folder(tmp_path):
    objects = {"sequence": {"feature": dictionary(label=LABEL, box=BOX), "length": "-1"}}
    features = dictionary(id=LABEL, objects=objects, odd={"pythonClassName": "my.Odd", "jsonFeature": {}})
    splits = [{"name": "train", "shardLengths": ["5", "5"]}, {"name": "test", "shardLengths": ["1"]}]
    (tmp_path / "features.json").write_text(json.dumps(features))
    (tmp_path / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": splits}))
    (tmp_path / "objects-label.labels.txt").write_bytes("\ufeffcat\r\nbig dog\r\n".encode())
    for name, numbers in [
        ("train.tfrecord-00000-of-00002", range(5)),
        ("train.tfrecord-00001-of-00002", range(5, 10)),
        ("test.tfrecord-00000-of-00001", [10]),
    ]:
        with aiotfrec.TFRecordWriter(tmp_path / f"toy-{name}") as writer:
            for n in numbers:
                writer.write(
                    {"id": n, "objects/label": [1] * n, "objects/box": [0.5] * 2 * n, "odd/part": b"x"}
                )
    return tmp_path


def test_nested_batches_names_and_unknown_kinds(folder, caplog):
    with tfds.stream(folder, batch_size=2) as batches:
        batch = next(batches)
    assert batch["objects"]["box"].tolist() == [[], [[0.5, 0.5]]]
    assert batch["odd"]["part"].tolist() == [b"x", b"x"]
    assert "'odd' (my.Odd)" in caplog.text
    assert batches.label_names == tfds.label_names(folder) == {"objects/label": ["cat", "big dog"]}


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("test", [10]),
        ("train[:20%]", [0, 1]),
        ("train[-2:]", [8, 9]),
        ("train[-3:9]", [7, 8]),
        ("train[50:80%]", [5, 6, 7]),
        ("train[:12.5%]", [0]),
        ("train[9:1_0]", [9]),
        ("train[-1shard]", [5, 6, 7, 8, 9]),
        ("train[8:] + test + train[:20%] + train[1:3]", [8, 9, 10, 0, 1, 1, 2]),
        ("all", list(range(11))),
        ("test+train", [10, *range(10)]),
    ],
)
def test_splits(folder, split, expected):
    assert list(tfds.stream(folder, split, transform=lambda batch: batch["id"].tolist())) == [expected]


def test_the_older_format(folder):
    content = {"id": {"type": "x.Tensor", "content": {"shape": [], "dtype": "int32"}}}
    (folder / "features.json").write_text(json.dumps({"type": "x.FeaturesDict", "content": content}))
    assert next(tfds.stream(folder))["id"].dtype == "int32"
    (folder / "features.json").unlink()
    assert len(next(tfds.stream(folder))) == 4


def test_mistakes_are_named(folder):
    with pytest.raises(ValueError, match="no split 'valid'; the data set has 'train', 'test'"):
        tfds.stream(folder, "valid")
    with pytest.raises(FileNotFoundError, match=r"dataset_info\.json"):
        tfds.stream(folder.parent)
    with aiotfrec.TFRecordWriter(folder / "toy-test.tfrecord-00000-of-00001") as writer:
        writer.write({"id": 0, "objects/box": [0.5] * 3})
    with pytest.raises(DecodeError, match=r"toy-test.*record 0.*'objects/box'"):
        list(tfds.stream(folder, "test"))
    (folder / "features.json").write_text("{")
    with pytest.raises(ValueError, match=r"features\.json is not a JSON object"):
        tfds.stream(folder)


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


@pytest.mark.parametrize(
    "split",
    ["train[:11]", "train[-11:]", "train[:101%]", "train[3]", "train[1:2:3]", "train[1.5:]", "all[:1]", "+"],
)
def test_a_split_that_tfds_refuses_is_refused(folder, split):
    with pytest.raises(ValueError, match=re.escape(repr(split))):
        tfds.stream(folder, split)


def test_an_empty_slice_is_pointed_out(folder, caplog):
    assert ids(tfds.stream(folder, "train[5:5]")) == []
    assert "has no records" in caplog.text


def test_joined_slices_shuffle_shard_and_resume(folder):
    options = {"split": "train[:3]+test+train[60%:]", "batch_size": 1, "shuffle": Shuffle(3)}
    first = tfds.stream(folder, **options)
    found = ids([next(first), next(first)])
    for rank in range(2):
        found += ids(tfds.stream(folder, **options, shard=Shard(rank, 2), state=first.state_dict()))
    assert sorted(found) == [0, 1, 2, 6, 7, 8, 9, 10]


@pytest.mark.parametrize("count", [0, 4, 6])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"indexed": True}])
def test_a_shard_must_have_the_records_that_the_metadata_says(folder, caplog, count, options):
    with aiotfrec.TFRecordWriter(folder / "toy-train.tfrecord-00000-of-00002") as writer:
        for n in range(count):
            writer.write({"id": n, "odd/part": b"x"})
    with pytest.raises(DataLossError, match=f"00000-of-00002: the file has {count} records, but .* says 5"):
        ids(tfds.stream(folder, **options))
    assert len(ids(tfds.stream(folder, **options, on_corrupt="skip"))) == count + 5
    assert "metadata says 5" in caplog.text
    with pytest.raises(DataLossError, match="says 5"):
        ids(tfds.stream(folder, "train[:9]+test", on_corrupt="skip"))


def test_content_may_be_a_string(folder):
    content = json.dumps({"features": {"id": LABEL}})
    layout = {"type": "x.FeaturesDict", "content": content, "proto_cls": "tensorflow_datasets.FeaturesDict"}
    (folder / "features.json").write_text(json.dumps(layout))
    assert ids(tfds.stream(folder)) == list(range(10))


def sequence(feature, length=-1):
    return {"sequence": {"feature": feature, "length": str(length)}}


def packed(*shape):
    return {"tensor": {"shape": {"dimensions": list(shape)}, "dtype": "uint8", "encoding": "bytes"}}


@pytest.mark.parametrize(
    ("feature", "good", "bad", "problem"),
    [
        (sequence(packed(1), 2), {"x": [b"a"] * 2}, {"x": [b"a"] * 3}, "expected 2 steps, found 3"),
        (
            sequence(sequence(LABEL)),
            {"x/ragged_flat_values": [1, 2, 3], "x/ragged_row_lengths_0": [2, 1]},
            {"x/ragged_flat_values": [1, 2, 3], "x/ragged_row_lengths_0": [2, 2]},
            r"row lengths \[2, 2\] do not fit 3",
        ),
        (
            packed(-1, -1),
            {"x/value": b"abcd", "x/shape": [2, 2]},
            {"x/value": b"abcd", "x/shape": [2, 3]},
            r"shape \[2, 3\] does not fit",
        ),
    ],
)
def test_a_record_whose_parts_do_not_fit_is_located_or_skipped(folder, feature, good, bad, problem):
    (folder / "features.json").write_text(json.dumps(dictionary(id=LABEL, x=feature)))
    for shard in range(2):
        with aiotfrec.TFRecordWriter(folder / f"toy-train.tfrecord-0000{shard}-of-00002") as writer:
            for n in range(5 * shard, 5 * shard + 5):
                writer.write({"id": b"wrong" if n == 9 else n, **(bad if n == 8 else good)})
    with pytest.raises(DecodeError, match=f"00001-of-00002, record 3, .*feature 'x': .*{problem}"):
        ids(tfds.stream(folder))
    skipping = tfds.stream(folder, on_corrupt="skip")
    assert ids(skipping) == list(range(8))
    assert skipping.stats().skipped == 2
