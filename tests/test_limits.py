"""Small input cannot take huge memory or time."""

import gzip
import json
import os
import tracemalloc
import zlib

import numpy as np
import pytest

import aiotfrec
from aiotfrec import (
    DataLossError,
    DecodeError,
    FixedLenFeature,
    Limits,
    RawFeature,
    Schema,
    TensorFeature,
    tfds,
)
from aiotfrec._cli import _run
from aiotfrec._dataset import sample
from aiotfrec._format import codecs
from aiotfrec._format.decode import infer
from aiotfrec._format.protos import Tensor

from support import ID, example, framed, header, write

MIB = 1 << 20


@pytest.fixture
def little_memory():
    """Python and numpy must have asked for under 64 MiB at a time."""
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * MIB


def tensor_record(shape, dtype=2, **values):
    message = Tensor(dtype=dtype, **values)
    for size in shape:
        message.tensor_shape.dim.add(size=size)
    return aiotfrec.encode_example({"x": message.SerializeToString()})


@pytest.mark.parametrize(
    ("record", "feature"),
    [
        (tensor_record([1 << 24], double_val=[1]), TensorFeature([-1], "float64")),
        (tensor_record([1 << 30, 0]), TensorFeature([-1, -1], "float64")),
        (tensor_record([1 << 15, 1 << 15, 0]), TensorFeature([-1, -1, -1], "float64")),
        (tensor_record([4096], 7, string_val=[bytes(4096)]), TensorFeature([-1], "bytes")),
    ],
    ids=["repeats", "empty-rows", "nested-empty-rows", "long-string"],
)
def test_a_tensor_cannot_claim_much_more_than_it_stores(record, feature, little_memory):
    with pytest.raises(DecodeError, match=r"feature 'x'.*does not store.*1 MiB"):
        aiotfrec.parse_example([record] * 100, {"x": feature})


def test_small_claims_hold_but_cannot_add_up(tmp_path, monkeypatch, little_memory):
    monkeypatch.setattr(codecs, "MAX_GROWTH_BYTES", 8 * MIB)
    path = write(tmp_path / "data", [tensor_record([100_000], double_val=[1, 2])] * 200)
    features = {"x": TensorFeature([-1], "float64")}
    assert (
        sum(batch["x"].values.sum() for batch in aiotfrec.stream(path, features, batch_size=2))
        == 200 * 199_999
    )
    with pytest.raises(DecodeError, match=r"record 10, .*smaller batch_size"):
        next(aiotfrec.stream(path, features, batch_size=200))


def test_a_declared_shape_may_be_filled():
    record = tensor_record([1000, 1000], double_val=[3])
    assert (aiotfrec.parse_example([record], {"x": TensorFeature([1000, 1000], "float64")})["x"] == 3).all()


def zlib_folder(folder, sizes, values):
    tensor = {"dtype": "uint8", "encoding": "zlib", "shape": {"dimensions": sizes}}
    features = {"featuresDict": {"features": {"x": {"tensor": tensor}}}, "pythonClassName": "FeaturesDict"}
    splits = [{"name": "train", "shardLengths": [len(values)]}]
    (folder / "features.json").write_text(json.dumps(features))
    (folder / "dataset_info.json").write_text(json.dumps({"name": "toy", "splits": splits}))
    write(folder / "toy-train.tfrecord-00000-of-00001", [aiotfrec.encode_example({"x": x}) for x in values])
    return folder


@pytest.mark.parametrize(
    ("sizes", "mibs", "message"),
    [
        ([4], [200], "expected 4 bytes.*found more"),
        ([-1], [200], "do not store"),
        ([-1], [3] * 32, "do not store"),
    ],
)
def test_zlib_tensors_inflate_only_so_far(tmp_path, monkeypatch, little_memory, sizes, mibs, message):
    monkeypatch.setattr(codecs, "MAX_GROWTH_BYTES", 8 * MIB)
    deflater = zlib.compressobj()
    value = b"".join(deflater.compress(bytes(MIB)) for _ in range(mibs[0])) + deflater.flush()
    with pytest.raises(DecodeError, match=message):
        next(tfds.stream(zlib_folder(tmp_path, sizes, [value] * len(mibs))))


@pytest.mark.parametrize("size", [0, 5, 1 << 24, (1 << 24) + 1])
@pytest.mark.parametrize("free", [False, True])
def test_zlib_tensors_within_the_limit_come_whole(tmp_path, size, free):
    data = (b"abc" * size)[:size]
    sizes = [-1 if free else size]
    assert next(tfds.stream(zlib_folder(tmp_path, sizes, [zlib.compress(data)])))["x"][0].tobytes() == data
    with pytest.raises(DecodeError, match="cut short"):
        next(tfds.stream(zlib_folder(tmp_path, sizes, [zlib.compress(data)[:-2]])))


@pytest.mark.parametrize(
    "feature",
    [
        FixedLenFeature([1 << 28], "int64", np.broadcast_to(0, 1 << 28)),
        FixedLenFeature([2], "int64", np.broadcast_to(0, 1 << 28)),
        FixedLenFeature([1] * 100, "int64"),
        TensorFeature([1 << 20], "bytes"),
        TensorFeature([1 << 40], "float32"),
        RawFeature([-1, 1 << 70], "uint8"),
    ],
    ids=range(6),
)
def test_a_huge_shape_or_default_is_refused_by_name(feature, little_memory):
    with pytest.raises(ValueError, match="feature 'x'"):
        aiotfrec.parse_example([example(0)], {"x": feature})


def dense(name, sizes, default):
    shape = "".join(f"dim {{ size: {size} }}" for size in sizes)
    tensor = f'dense_tensor {{ column_name: "{name}" shape {{ {shape} }} default_value {{ {default} }} }}'
    return (
        f'feature {{ name: "{name}" type: INT }}',
        f'tensor_representation {{ key: "{name}" value {{ {tensor} }} }}',
    )


@pytest.mark.parametrize(
    "features",
    [
        [dense("x", [1 << 15, 1 << 15], "int_value: 0")],
        [dense(f"x{number}", [1 << 20], "int_value: 0") for number in range(100)],
        [dense("x", [1 << 20], f'bytes_value: "{"a" * 1000}"')],
        [dense("x", [1] * 100, "int_value: 0")],
    ],
    ids=["one", "many", "long", "rank"],
)
def test_a_huge_default_in_a_tfx_schema(tmp_path, features, little_memory):
    declared, tensors = map(" ".join, zip(*features, strict=True))
    path = tmp_path / "schema.pbtxt"
    path.write_text(f'{declared} tensor_representation_group {{ key: "" value {{ {tensors} }} }}')
    with pytest.raises(ValueError, match=r"schema\.pbtxt.*feature 'x\d*'.* over "):
        Schema.from_tfx(path)


@pytest.mark.parametrize("level", ["feature { struct_domain {", "unknown { unknown {"])
def test_a_deeply_nested_tfx_schema(tmp_path, level):
    (tmp_path / "schema.pbtxt").write_text(level * 3000 + "}}" * 3000)
    with pytest.raises(ValueError, match=r"schema\.pbtxt.*deep"):
        Schema.from_tfx(tmp_path / "schema.pbtxt")


def test_other_deep_nesting(tmp_path):
    with pytest.raises(DecodeError):
        aiotfrec.parse_example([b"\x1b" * 100_000 + b"\x1c" * 100_000], ID)
    assert _run(["count", str(tmp_path), "--storage-option", "a=" + "[" * 1_000_000]) == 2


@pytest.mark.parametrize("skip", ["raise", "skip"])
def test_features_are_not_inferred_from_huge_records(tmp_path, skip, little_memory):
    # The record is refused by its header, so its payload need not be there.
    for number in range(9):
        (tmp_path / f"part-{number}.gz").write_bytes(gzip.compress(header(500_000_000) + os.urandom(MIB)))
    with pytest.raises(DecodeError, match=r"part-0\.gz.*over 64 MiB.*features="):
        next(aiotfrec.stream(tmp_path, on_corrupt=skip))


def test_a_huge_record_only_ends_the_sample(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sample, "MAX_SAMPLED_RECORD_BYTES", 1000)
    mixed = write(tmp_path / "mixed", [example(0, 1), example(1, 5000), example(2, 1)], "gzip")
    assert next(aiotfrec.stream(mixed))["id"].tolist() == [0, 1, 2]
    huge = write(tmp_path / "huge", [example(0, 5000), example(1, 5000)], "gzip")
    assert _run(["inspect", str(huge), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["sampled"] and report["records_read"] == 1


def test_damage_in_a_sample_names_the_callers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MAX_SAMPLED_RECORD_BYTES", 1000)
    (tmp_path / "cut").write_bytes(framed(example(0, 5000))[:-9])
    with pytest.raises(DataLossError, match=r"truncated.*than are left$"):
        aiotfrec.infer_features(tmp_path / "cut")
    with pytest.raises(DataLossError, match=r"max_record_bytes \(2000\)"):
        aiotfrec.infer_features(
            write(tmp_path / "big", [example(0, 5000)]), limits=Limits(max_record_bytes=2000)
        )


def test_records_that_each_bring_a_new_feature(tmp_path, monkeypatch):
    monkeypatch.setattr(infer, "MAX_INFERRED_FEATURES", 3000)
    made, decoder = [], infer.Decoder
    monkeypatch.setattr(
        infer, "Decoder", lambda *args, **options: made.append(1) or decoder(*args, **options)
    )
    path = write(tmp_path / "data", [aiotfrec.encode_example({f"f{number}": 1}) for number in range(4000)])
    with pytest.raises(DecodeError, match=r"record 3000.*too many to infer"):
        aiotfrec.infer_features(path)
    assert len(made) < 7
