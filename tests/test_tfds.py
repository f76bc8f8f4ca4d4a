"""Folders written by hand. The integration tests hold us against ones that TFDS wrote."""

import functools
import json
import pickle
import re
import shutil
import sys

import fsspec
import numpy as np
import pytest

import aiotfrec
from aiotfrec import DataLossError, DecodeError, Mix, Shard, Shuffle, tfds

from pictures import jpeg, scene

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


def amend(folder, **fields):
    path = folder / "dataset_info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("split", ["train[5:5]", "train[:1%]", "train[9:2]+none", "none"])
def test_an_empty_split_is_refused(folder, split):
    amend(folder, splits=[{"name": "train", "shardLengths": [5, 5]}, {"name": "none", "shardLengths": [0]}])
    with pytest.raises(ValueError, match="has no records"):
        tfds.source(folder, split)
    assert len(ids(tfds.stream(folder, "train[5:5]+train[:1]"))) == 1


def test_tfrecord_may_be_an_alternative_format(folder):
    amend(folder, fileFormat="array_record", alternativeFileFormats=["riegeli"])
    with pytest.raises(ValueError, match=r"stored as array_record.*convert_format"):
        tfds.stream(folder)
    amend(folder, alternativeFileFormats=["riegeli", "tfrecord"])
    assert ids(tfds.stream(folder)) == list(range(10))


def test_several_folders_are_not_taken_for_the_first(folder):
    with pytest.raises(ValueError, match="Mix"):
        tfds.stream([folder, folder])


def test_a_part_of_a_custom_feature_that_the_sample_missed(folder, monkeypatch):
    monkeypatch.setattr("aiotfrec._dataset.sample.SAMPLE_BYTES", 100)
    amend(folder, splits=[{"name": "test", "shardLengths": [2002]}])
    with aiotfrec.TFRecordWriter(folder / "toy-test.tfrecord-00000-of-00001") as writer:
        for late in [{}] * 2000 + [{"undescribed": 1}, {"odd/late": 1}]:
            writer.write({"id": 0, "odd/part": b"x", **late})
    with pytest.raises(DecodeError, match=r"record 2001.*'odd/late'.*select="):
        ids(tfds.stream(folder, "test", on_corrupt="skip"))
    assert len(ids(tfds.stream(folder, "test", select=["id", "odd/part"]))) == 2002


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
                row = {"id": b"wrong" if n == 9 else n, **(bad if n == 8 else good)}
                writer.write(aiotfrec.encode_example(row))
    with pytest.raises(DecodeError, match=f"00001-of-00002, record 3, .*feature 'x': .*{problem}"):
        ids(tfds.stream(folder))
    skipping = tfds.stream(folder, on_corrupt="skip")
    assert ids(skipping) == list(range(8))
    assert skipping.stats().skipped == 2


def tensor(*shape, **fields):
    return {"tensor": {"shape": {"dimensions": list(shape)}, "dtype": "int32", **fields}}


@pytest.mark.parametrize(
    ("feature", "shape"),
    [
        (tensor(2, -1), (2, -1)),
        (tensor(2, 3, -1, 2), (2, 3, -1, 2)),
        (sequence(tensor(-1, 3), 2), (2, -1, 3)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"filter": lambda batch: batch["id"] >= 0}])
def test_a_free_size_that_is_not_the_first(folder, feature, shape, options):
    (folder / "features.json").write_text(json.dumps(dictionary(id=LABEL, x=feature)))
    shapes = [[n if size < 0 else size for size in shape] for n in (1, 3, 0, 2, 1)]
    arrays = [np.arange(np.prod(sizes)).reshape(sizes) for sizes in shapes]
    with aiotfrec.TFRecordWriter(folder / "toy-train.tfrecord-00000-of-00002") as writer:
        for array in arrays:
            writer.write({"id": 0, "x": array})
    found = tfds.stream(folder, "train[:5]", batch_size=2, **options)
    assert [row for batch in found for row in batch["x"].tolist()] == [array.tolist() for array in arrays]


@pytest.mark.parametrize("feature", [sequence(tensor(-1)), tensor(2, dtype="qint8")])
def test_a_tensor_never_comes_flat(folder, feature):
    (folder / "features.json").write_text(json.dumps(dictionary(id=LABEL, x=feature)))
    with pytest.raises(ValueError, match=r"'x' .* cannot be restored; leave it out with select="):
        tfds.stream(folder)
    assert ids(tfds.stream(folder, select="id")) == list(range(10))


def nested(wrap, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), LABEL)


@pytest.mark.parametrize(
    "feature",
    [
        nested(sequence, 40),
        nested(lambda inner: dictionary(x=inner), 35),
        nested(lambda inner: dictionary(x=inner), 200),
        {"type": "x.FeaturesDict", "proto_cls": "x", "content": "[" * 10_000},
        dictionary(**{"x" * 2000: LABEL}),
        tensor(10**6, 10**6),
        tensor(*[1] * 100),
        tensor(10**8, -1),
        tensor(1e999),
        tensor(10**8, optional=True),
        dictionary(**dict.fromkeys(map(str, range(500)), tensor(10**6, optional=True))),
        sequence(LABEL, 10**12),
        {"image": {"shape": {"dimensions": [10**5, 10**5, 3]}}},
    ],
)
def test_features_past_the_limits_are_refused_by_name(folder, feature):
    (folder / "features.json").write_text(json.dumps(dictionary(x=feature)))
    for read in (tfds.source, tfds.label_names):
        with pytest.raises(ValueError, match=r"features\.json"):
            read(folder)


@pytest.mark.parametrize(
    "split",
    [
        {"numShards": 10**10},
        {"shardLengths": [10**30]},
        {"shardLengths": [-1]},
        {"numShards": 9, "filepathTemplate": "{SPLIT:>9999999999}"},
        {"numShards": 99_999, "filepathTemplate": "{SPLIT}" * 9999},
    ],
)
def test_splits_past_the_limits_are_refused_by_name(folder, split):
    amend(folder, splits=[{"name": "train", **split}])
    with pytest.raises(ValueError, match=r"dataset_info\.json"):
        tfds.source(folder)


@pytest.mark.parametrize("name", ["1.0.0/features.json", "1.0.0/dataset_info.json", ".config/metadata.json"])
def test_deep_json_is_refused_by_name(folder, tmp_path_factory, name):
    root = tmp_path_factory.mktemp("data")
    shutil.copytree(folder, root / "toy/1.0.0")
    (root / "toy/.config").mkdir()
    (root / "toy" / name).write_text('{"a":' * 50_000 + "1" + "}" * 50_000)
    with pytest.raises(ValueError, match=f"{name} .*nested too deeply"):
        tfds.stream("toy", data_dir=root)


def test_the_names_of_a_labeled_image(folder):
    image = {"image": {"shape": {"dimensions": [-1, -1, 1]}, "dtype": "uint8", "label": {"numClasses": "2"}}}
    (folder / "features.json").write_text(json.dumps(dictionary(mask=image)))
    (folder / "mask.labels.txt").write_text("sky\nroad\n")
    assert tfds.label_names(folder) == tfds.stream(folder).label_names == {"mask": ["sky", "road"]}


def paths_of(batch):
    return [
        f"{name}/{inner}".rstrip("/")
        for name, item in batch.items()
        for inner in (paths_of(item) if isinstance(item, dict) else [""])
    ]


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (["objects"], ["objects/label", "objects/box"]),
        (["objects/box", "id", "id"], ["id", "objects/box"]),
        ("odd/part", ["odd/part"]),
        (["odd/"], ["odd/part"]),
    ],
)
def test_select(folder, select, expected):
    (batch,) = tfds.stream(folder, select=select)
    assert paths_of(batch) == expected


@pytest.mark.parametrize("path", ["object", "objects/box/x", "odd/other", "box"])
def test_a_path_that_selects_nothing_gets_the_choices(folder, path):
    with pytest.raises(
        ValueError, match=f"'{path}', which matches no .* id, objects/box, objects/label, odd"
    ):
        tfds.source(folder, select=["id", path])


@pytest.mark.parametrize("select", [[], [""], [("objects", "box")], 3, {"objects": {"box": True}}])
def test_select_must_list_paths(folder, select):
    with pytest.raises(ValueError, match="select must list paths"):
        tfds.stream(folder, select=select)


def test_what_is_not_selected_needs_neither_pillow_nor_inference(folder, monkeypatch, caplog):
    image = {"image": {"shape": {"dimensions": [2, 2, 3]}, "dtype": "uint8"}}
    features = dictionary(id=LABEL, odd=dictionary(part=image), custom={"pythonClassName": "my.Odd"})
    (folder / "features.json").write_text(json.dumps(features))
    monkeypatch.setitem(sys.modules, "PIL.PngImagePlugin", None)
    assert ids(tfds.stream(folder, select=["id"])) == list(range(10))
    (batch,) = tfds.stream(folder, select=["odd"], decode_images=False)
    assert batch["odd"]["part"].tolist() == [b"x"] * 10
    assert tfds.label_names(folder) == {}
    with pytest.raises(ImportError, match="Pillow"):
        tfds.stream(folder, select=["odd"])
    for shard in folder.glob("*.tfrecord-*"):
        shard.unlink()
    tfds.source(folder, select=["id"])
    assert not caplog.text


def is_odd(batch):
    return batch["objects"]["label"].row_lengths % 2 == 1


def each_object(record):
    return {"object": record["objects"], "id": np.full(len(record["objects"]["box"]), record["id"])}


def test_sources_pickle_and_mix(folder):
    sources = {
        "head": tfds.source(folder, "train[:4]+test", 2, filter=is_odd, flat_map=each_object),
        "tail": tfds.source(folder, subset=slice(8, None), flat_map=each_object),
    }
    (batch,) = aiotfrec.stream(pickle.loads(pickle.dumps(Mix(sources))), origin=True)
    assert batch["object"]["box"].shape == (21, 2)
    assert batch["id"][batch["_source"] == "head"].tolist() == [1, 3, 3, 3]
    assert batch["id"][batch["_source"] == "tail"].tolist() == [8] * 8 + [9] * 9
    with pytest.raises(ValueError, match="sliced split or subset"):
        tfds.source(folder, "train[:4]", subset=slice(2))
    with pytest.raises(ValueError, match="weight"):
        tfds.source(folder, weight=-1)


@pytest.mark.parametrize(("options", "records"), [({}, [0, 1, 2, 3, 4]), ({"filter": is_odd}, [0, 2, 4])])
def test_padding_and_origins_of_nested_batches(folder, options, records):
    first, last = tfds.stream(
        folder, "train[5:]", batch_size=6, steps=2, pad_remainder=True, origin=True, **options
    )
    assert first["_record"][first["_mask"]].tolist() == records
    assert first["_file"][0].endswith("00001-of-00002") and not last["_mask"].any()
    assert paths_of(first) == paths_of(last)
    for batch in (first, last):
        assert batch["objects"]["box"].row_lengths.tolist() == batch["id"].tolist()
        assert len(batch["id"]) == 6 and batch["odd"]["part"][-1] == b""


@pytest.fixture
def data_dir(folder, tmp_path_factory, monkeypatch):
    """Each folder's first label is named after the folder."""
    root = tmp_path_factory.mktemp("home") / "tensorflow_datasets"
    for path in "toy/1.9.0 toy/1.10.0 toy/2.0.0 toy/3.0.0.incomplete7 toy/4.0.0 c/x/1.0.0 c/y/2.0.0".split():  # noqa: SIM905
        shutil.copytree(folder, root / path)
        (root / path / "id.labels.txt").write_text(path)
    (root / "toy/4.0.0/dataset_info.json").unlink()
    (root / "c/.config").mkdir()
    (root / "c/.config/metadata.json").write_text('{"default_config_name": "x"}')
    monkeypatch.chdir(root.parent)
    monkeypatch.setenv("HOME", str(root.parent))
    monkeypatch.delenv("TFDS_DATA_DIR", raising=False)
    return root


def found(name, **options):
    with tfds.stream(name, select=["id"], **options) as batches:
        assert ids(batches) == list(range(10))
    assert tfds.label_names(name, **options)["id"] == batches.label_names["id"]
    return batches.label_names["id"][0]


@pytest.mark.parametrize("on_url", [False, True])
def test_names(data_dir, on_url):
    if on_url:
        local, data_dir = data_dir, f"memory://{data_dir.parent.name}"
        fsspec.filesystem("memory").put(str(local), data_dir, recursive=True)
    for name, expected in {
        "toy": "toy/2.0.0",
        "toy:1.*.*": "toy/1.10.0",
        "toy:1.9.0": "toy/1.9.0",
        "toy/1.9.0": "toy/1.9.0",
        "c": "c/x/1.0.0",
        "c:1.0.0": "c/x/1.0.0",
        "c/y": "c/y/2.0.0",
    }.items():
        assert found(name, data_dir=data_dir) == expected
    for name, hint in {"toy:4.*.*": "1.9.0, 2.0.0", "c:2.0.0": "from 1.0.0", "other": "data_dir"}.items():
        with pytest.raises(FileNotFoundError, match=hint):
            tfds.stream(name, data_dir=data_dir)
    with pytest.raises(ValueError, match=r"1\.\*\.\*"):
        tfds.stream("toy:1", data_dir=data_dir)


def test_where_a_name_is_looked_for(data_dir, monkeypatch):
    assert found("toy") == "toy/2.0.0"
    shutil.copytree(data_dir / "c/x", "other/toy")
    monkeypatch.setenv("TFDS_DATA_DIR", "~/other")
    assert found("toy") == "c/x/1.0.0"
    (data_dir.parent / "toy").mkdir()
    with pytest.raises(FileNotFoundError, match=r"No dataset_info\.json"):
        found("toy")
    assert found("toy", data_dir=data_dir) == "toy/2.0.0"
    shutil.copytree(data_dir / "c/y/2.0.0", "toy", dirs_exist_ok=True)
    assert found("toy") == found("toy", data_dir=data_dir) == "c/y/2.0.0"


def test_images_are_cropped_as_they_are_decoded(tmp_path):
    image = {"image": {"shape": {"dimensions": [-1, -1, 3]}}}
    views = {"pythonClassName": "", "featuresDict": {"features": {"left": image, "right": image}}}
    described = {"views": views, "frames": {"sequence": {"feature": image}}, "label": {"classLabel": {}}}
    (tmp_path / "features.json").write_text(
        json.dumps({"pythonClassName": "", "featuresDict": {"features": described}})
    )
    splits = [{"name": "train", "shardLengths": [2]}]
    (tmp_path / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": splits}))
    value = jpeg(scene(40, 50))
    with aiotfrec.TFRecordWriter(shard := tmp_path / "toy-train.tfrecord-00000-of-00001") as writer:
        for _ in range(2):
            writer.write({"views/left": value, "views/right": value, "frames": [value] * 3, "label": 0})
    crop = aiotfrec.ImageFeature((8, 9), crop=aiotfrec.RandomCrop(), flip=True, normalize=(0.5, 0.5))
    ((expected,),) = (batch.values() for batch in aiotfrec.stream(shard, {"views/left": crop}))

    (batch,) = aiotfrec.tfds.stream(tmp_path, decode_images={"views": crop, "views/right": False})
    assert np.array_equal(batch["views"]["left"], expected)
    assert (batch["views"]["right"][0], batch["frames"].values[0].shape) == (value, (40, 50, 3))
    (batch,) = aiotfrec.stream(pickle.loads(pickle.dumps(aiotfrec.tfds.source(tmp_path, decode_images=crop))))
    assert np.array_equal(batch["frames"].values, np.repeat(expected, 3, axis=0))
    for wrong, problem in [
        ({"label": crop}, "no image matches; they are views/left"),
        ("yes", "must be a bool"),
    ]:
        with pytest.raises(ValueError, match=problem):
            aiotfrec.tfds.stream(tmp_path, decode_images=wrong)
