import pickle
from collections import namedtuple

import numpy as np
import pytest

import aiotfrec
from aiotfrec import (
    DecodeError,
    FixedLenFeature,
    FixedLenSequenceFeature,
    Ragged,
    RawFeature,
    VarLenFeature,
    decode_raw,
    encode_example,
    encode_sequence_example,
    parse_example,
    parse_sequence_example,
    parse_single_example,
)


def parsed(feature, *values):
    return parse_example([encode_example({"x": value}) for value in values], {"x": feature})["x"]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", ">i4", "bool"])
@pytest.mark.parametrize("count", [1, 300])
def test_integers_are_cast_only_if_they_fit(dtype, count):
    low, high = (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    result = parsed(FixedLenFeature([count], dtype), [low] * count, [high] * count)
    assert (result.dtype, result.tolist()) == (np.dtype(dtype), [[low] * count, [high] * count])
    for feature in (FixedLenFeature([count], dtype), VarLenFeature(dtype)):
        for value in (low - 1, high + 1):
            with pytest.raises(DecodeError, match=f"record 1, feature 'x'.*found {value}"):
                parsed(feature, [low] * count, [value] + [0] * (count - 1))


def test_uint64_keeps_the_bits():
    assert parsed(FixedLenFeature([], "uint64", 2**64 - 2), np.uint64(2**64 - 1), None).tolist() == [
        2**64 - 1,
        2**64 - 2,
    ]


def test_a_float64_default_is_not_narrowed():
    assert parsed(FixedLenFeature([], "float64", 0.1), 0.5, None).tolist() == [0.5, 0.1]


@pytest.mark.parametrize("dtype", ["bytes", "string", bytes, object, "S"])
def test_bytes_keep_trailing_nuls(dtype):
    result = parsed(FixedLenFeature([], dtype, b"d\0"), b"a\0\0", "é", None)
    assert (result.dtype, result.tolist()) == (object, [b"a\0\0", "é".encode(), b"d\0"])


@pytest.mark.parametrize(
    ("feature", "value", "message"),
    [
        (FixedLenFeature([2, 2], "int64"), [1, 2, 3], r"expected 4 values for shape \[2, 2\], found 3"),
        (FixedLenFeature([], "float32"), 1, r"expected float32 .*found int64_list"),
        (RawFeature([2], "int32"), b"1234567", r"expected 8 bytes for int32 \[2\], found 7"),
        (RawFeature([-1, 2], "int16"), b"123456", r"a multiple of 4 bytes .* found 6"),
        (RawFeature([1], "uint8"), [b"a", b"b"], "expected 1 bytes value, found 2"),
        (FixedLenSequenceFeature([2], "int64", True), [1, 2, 3], "a multiple of 2 values"),
    ],
)
def test_a_mismatch_gives_expected_and_found(feature, value, message):
    with pytest.raises(DecodeError, match=message) as caught:
        parsed(feature, value)
    assert (caught.value.path, caught.value.record, caught.value.feature) == (None, 0, "x")


def test_a_misspelt_feature_lists_the_names():
    with pytest.raises(DecodeError, match=r"did you mean 'label'.*has 'image', 'label'"):
        parse_example([encode_example({"label": 1, "image": b""})], {"lable": FixedLenFeature([], "int64")})


@pytest.mark.parametrize(
    "feature",
    [
        FixedLenFeature([-1], "int64"),
        FixedLenFeature([], "complex64"),
        FixedLenFeature([], "uint8", 256),
        FixedLenFeature([], "int64", 1.5),
        FixedLenFeature([], "bytes", 1),
        RawFeature([-1, -1], "uint8"),
        RawFeature([2], "bytes"),
        "int64",
    ],
    ids=repr,
)
def test_a_bad_feature_is_named(feature):
    with pytest.raises(ValueError, match="feature 'x'"):
        parse_example([], {"x": feature})


def test_names_must_not_collide():
    with pytest.raises(ValueError, match="'x' would be in the batch twice"):
        parse_sequence_example([], {"x": VarLenFeature("int64")}, {"x": VarLenFeature("int64")})
    with pytest.raises(ValueError, match="'x' would be in the batch twice"):
        parse_example([], {"x": FixedLenSequenceFeature([], "int64", True, lengths_key="x")})


def test_a_free_dimension_gives_a_ragged():
    first, second = np.arange(6, dtype="i2"), np.arange(0, dtype="i2")
    assert parsed(RawFeature([-1, 2], "int16"), first.tobytes(), second.tobytes()).tolist() == [
        [[0, 1], [2, 3], [4, 5]],
        [],
    ]
    assert parsed(RawFeature([2, -1], "int16"), first.tobytes(), b"").tolist() == [
        [[0, 1, 2], [3, 4, 5]],
        [[], []],
    ]


def test_padding_and_lengths():
    feature = FixedLenSequenceFeature([2], "int32", True, -1, lengths_key="n")
    batch = parse_example([encode_example({"x": [1, 2, 3, 4]}), b""], {"x": feature})
    assert batch["x"].tolist() == [[[1, 2], [3, 4]], [[-1, -1], [-1, -1]]]
    assert batch["n"].tolist() == [2, 0]


def test_sequences_round_trip():
    record = encode_sequence_example(
        {"n": 3}, {"a": [[1], [], [2, 3]], "b": [0, 0.5], "c": [b"\1\2", b"\3\4"]}
    )
    lists = {"a": VarLenFeature("int64"), "b": FixedLenSequenceFeature([], "f4"), "c": RawFeature([2], "u1")}
    batch = parse_sequence_example([record], {"n": FixedLenFeature([], "int64")}, lists)
    assert {name: column.tolist() for name, column in batch.items()} == {
        "n": [3],
        "a": [[[1], [], [2, 3]]],
        "b": [[0, 0.5]],
        "c": [[[1, 2], [3, 4]]],
    }
    with pytest.raises(DecodeError, match="it belongs in sequence_features"):
        parse_example([record], {"b": FixedLenFeature([], "f4")})


def test_single_examples_have_no_batch_dimension():
    features = {
        "x": FixedLenFeature([2], "int64"),
        "v": VarLenFeature("float32"),
        "s": FixedLenFeature([], bytes),
    }
    row = parse_single_example(encode_example({"x": [1, 2], "v": [0.5], "s": "hi"}), features)
    assert (row["x"].tolist(), row["v"].tolist(), row["s"]) == ([1, 2], [0.5], b"hi")
    with pytest.raises(TypeError, match="parse_single_example"):
        parse_example(b"one record", features)


def test_foreign_feature_tuples_are_known_by_name():
    theirs = namedtuple("FixedLenFeature", "shape dtype default_value")
    dtype = type("DType", (), {"as_numpy_dtype": np.int32})()
    assert parsed(theirs([], dtype, 7), 1, None).tolist() == [1, 7]


def test_decode_raw():
    assert decode_raw([b"\1\0\2\0", b"\3\0\0\0"], "int16").tolist() == [[1, 2], [3, 0]]
    assert decode_raw(np.array([b"\1\0"]), "int16", little_endian=False).tolist() == [[256]]
    assert decode_raw(b"\1\2", "uint8").flags.writeable
    with pytest.raises(DecodeError, match="record 1: expected 2 bytes"):
        decode_raw([b"12", b"123"], "uint8")
    with pytest.raises(DecodeError, match="multiple of 4"):
        decode_raw([b"12"], "float32")


def test_ragged():
    rows = Ragged([1, 2, 3], [0, 2, 2, 3])
    assert (len(rows), rows[-1].tolist(), rows[1:].tolist(), rows[::-2].tolist()) == (
        3,
        [3],
        [[], [3]],
        [[3], [1, 2]],
    )
    assert rows.to_dense(9).tolist() == [[1, 2], [9, 9], [3, 9]]
    assert rows.to_dense(9, length=1).tolist() == [[1], [9], [3]]
    assert [part.tolist() for part in rows.to_sparse()] == [[[0, 0], [0, 1], [2, 0]], [1, 2, 3], [3, 2]]
    nested = pickle.loads(pickle.dumps(Ragged(rows, [0, 1, 3])))
    assert nested.to_dense(0).tolist() == [[[1, 2], [0, 0]], [[0, 0], [3, 0]]]
    assert [part.tolist() for part in nested.to_sparse()] == [
        [[0, 0, 0], [0, 0, 1], [1, 1, 0]],
        [1, 2, 3],
        [2, 2, 2],
    ]
    assert Ragged([b"a\0"], [0, 1, 1]).to_dense(b"\0").tolist() == [[b"a\0"], [b"\0"]]
    with pytest.raises(IndexError):
        rows[3]
    with pytest.raises(ValueError, match="row_splits"):
        Ragged([1], [0, 2])


@pytest.mark.parametrize(
    ("value", "kind", "stored"),
    [
        (True, "int64_list", [1]),
        (np.array([[1, 2], [3, 4]], "u1").T, "int64_list", [1, 3, 2, 4]),
        ([[1], [2, np.int8(3)]], "int64_list", [1, 2, 3]),
        ([1, 0.5], "float_list", [1.0, 0.5]),
        (np.float64(0.1), "float_list", [float(np.float32(0.1))]),
        (["é", b"\0", bytearray(b"a")], "bytes_list", ["é".encode(), b"\0", b"a"]),
        (np.array(["a", "bc"]), "bytes_list", [b"a", b"bc"]),
        (np.zeros(0, "f4"), "float_list", []),
        (aiotfrec.Int64List(value=[5]), "int64_list", [5]),
        (aiotfrec.Int64List(), "int64_list", []),
        ([], None, None),
    ],
    ids=repr,
)
def test_encoding(value, kind, stored):
    feature = aiotfrec.Example.FromString(encode_example({"x": value})).features.feature["x"]
    assert feature.WhichOneof("kind") == kind
    assert (kind and list(getattr(feature, kind).value)) == stored


@pytest.mark.parametrize("value", [2**63, [1, b"a"], {"a": 1}, np.ones(1, complex), [None]], ids=repr)
def test_what_cannot_be_encoded_is_named(value):
    with pytest.raises((TypeError, ValueError), match="feature 'x'"):
        encode_example({"x": value})


@pytest.mark.parametrize(
    "error",
    [
        aiotfrec.DataLossError("bad", "a", 1, 2),
        DecodeError("bad", "a", 1, "x"),
        aiotfrec.StorageError("bad", "a", 5),
        aiotfrec.OutOfRangeError("done"),
        aiotfrec.QueueClosedError("closed"),
    ],
    ids=repr,
)
def test_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, aiotfrec.TFRecordError)
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
