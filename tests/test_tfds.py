"""Folders written by hand. The integration tests hold us against ones that TFDS wrote."""

import json

import pytest

import aiotfrec
from aiotfrec import DecodeError, tfds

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
        ("train[-30%:9]", [7, 8]),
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
