import numpy as np
import pytest

import aiotfrec
from aiotfrec import (
    DataLossError,
    DecodeError,
    FixedLenFeature,
    FixedLenSequenceFeature,
    Limits,
    VarLenFeature,
    encode_example,
    encode_sequence_example,
    infer_features,
    stream,
)
from aiotfrec._dataset import sample

from support import example, flip, make_files, offset_of, until_error, write


def examples(path, rows, compression="none"):
    return write(path, map(encode_example, rows), compression)


@pytest.mark.parametrize("late", [1, 700])
async def test_one_length_throughout_is_fixed(tmp_path, late):
    usual = {
        "one": 1,
        "two": [0.5, 1],
        "grows": [1],
        "goes": b"x",
        "empty": np.zeros(0, int),
        "untyped": None,
    }
    odd = {"one": 2, "two": [1.5, 1], "grows": [1, 2], "comes": 1.0, "untyped": 3}
    path = examples(tmp_path / "data", [usual] * late + [odd])
    schema = await aiotfrec.ainfer_features(path)
    assert schema == infer_features(path)
    assert schema.features == {
        "one": FixedLenFeature([], "int64"),
        "two": FixedLenFeature([2], "float32"),
        "grows": VarLenFeature("int64"),
        "goes": VarLenFeature("bytes"),
        "comes": VarLenFeature("float32"),
        "empty": VarLenFeature("int64"),
        "untyped": VarLenFeature("int64"),
    }
    assert next(stream(path)).keys() == schema.features.keys()


def test_sequences_are_recognised_and_the_result_pastes_back(tmp_path):
    rows = [
        encode_sequence_example({"it's\n": n}, {"frames": np.ones((n, 3)), "words": [[1] * n]})
        for n in (1, 2)
    ]
    schema = infer_features(path := write(tmp_path / "data", rows))
    assert schema.sequence_features == {
        "frames": FixedLenSequenceFeature([3], "float32", lengths_key="frames_length"),
        "words": VarLenFeature("int64"),
    }
    pasted = {}
    exec(str(schema), pasted)
    assert (pasted["features"], pasted["sequence_features"]) == (schema.features, schema.sequence_features)
    assert eval(repr(schema), vars(aiotfrec)) == schema
    assert next(stream(path))["frames_length"].tolist() == [1, 2]


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_16_mib_are_read_whole(tmp_path, compression):
    examples(tmp_path / "a", [{"x": bytes(1 << 20)}] * 15 + [{"x": [b"", b""]}], compression)
    for number in range(100):
        examples(tmp_path / f"b{number:03}", [{"x": b"", f"only {number}": 1}], compression)
    features = infer_features(tmp_path).features
    assert (len(features), features["x"]) == (101, VarLenFeature("bytes"))


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 10_000)


def test_the_sample_spans_the_files_whatever_the_limits(tmp_path, small_sample):
    for number in range(5):
        examples(tmp_path / f"part{number}", [{f"key {number} {row // 100}": row} for row in range(1000)])
    schema = infer_features(tmp_path)
    assert sorted(schema.features) == [f"key {number} 0" for number in range(5)]
    assert infer_features(tmp_path, limits=Limits(buffer_bytes=1, readers=1)) == schema


def test_a_later_contradiction_shows_what_to_declare(tmp_path, small_sample):
    path = examples(tmp_path / "data", [{"x": 1}] * 2000 + [{"x": [1, 2]}])
    got, error = until_error(stream(path, batch_size=100), DecodeError)
    assert (len(got), error.record) == (20, 2000)
    assert "'x': VarLenFeature('int64')" in str(error)


@pytest.mark.parametrize(
    "options", [{}, {"on_corrupt": "skip"}, {"on_corrupt": "skip", "filter": lambda b: b["x"] > 0}]
)
@pytest.mark.parametrize(
    ("late", "argument"),
    [
        (encode_example({"x": 1, "new": 2}), "features"),
        (encode_example({"new": 2}), "features"),
        (encode_sequence_example({"x": 1}, {"new": [1]}), "sequence_features"),
    ],
)
def test_a_feature_that_the_sample_missed_is_never_dropped(tmp_path, small_sample, late, argument, options):
    path = write(tmp_path / "data", [encode_example({"x": 1})] * 2000 + [late] * 9)
    got, error = until_error(stream(path, batch_size=100, **options), DecodeError)
    assert (len(got), type(error), error.path, error.record) == (20, DecodeError, str(path), 2000)
    assert error.feature == "new" and f"as {argument}=, with 'new': VarLenFeature('int64')" in str(error)
    with aiotfrec.open_indexed(path) as indexed, pytest.raises(DecodeError, match=r"record 2001.*'new'"):
        indexed.take([2001])


def test_damage_before_a_missed_feature_is_still_skipped(tmp_path, small_sample):
    good = [encode_example({"x": 1})] * 1000
    path = write(tmp_path / "data", [*good, b"junk", *good, encode_example({"x": 1, "new": 2})])
    source = stream(path, batch_size=100, on_corrupt="skip")
    got, error = until_error(source, DecodeError)
    assert (len(got), error.record, source.stats().skipped) == (20, 2001, 1)


def test_a_later_key_with_no_list_loses_nothing(tmp_path, small_sample):
    keyed = encode_example({"x": 1}) + b"\n\x07\n\x05\n\x01k\x12\x00"
    path = write(tmp_path / "data", [encode_example({"x": 1})] * 2000 + [keyed])
    assert sum(len(batch["x"]) for batch in stream(path)) == 2001


@pytest.mark.parametrize("payload", [b"plain text", b"\x09" + bytes(8) + b"\x10\x05", b""])
def test_other_payloads_point_to_records(tmp_path, payload):
    with pytest.raises(DecodeError, match=r"not Examples.*records\(\)"):
        list(stream(write(tmp_path / "data", [payload] * 3)))


def test_two_types_under_one_name(tmp_path):
    with pytest.raises(DecodeError, match=r"record 1.*'x'.*float_list here, but as int64_list"):
        infer_features(examples(tmp_path / "data", [{"x": 1}, {"x": 1.0}]))


def test_damage_in_the_sample_waits_its_turn(tmp_path):
    (path,) = make_files(tmp_path, [10])
    flip(path, offset_of(7) + 14)
    assert len(until_error(stream(path, batch_size=2), DataLossError)[0]) == 3
    with pytest.raises(DataLossError):
        infer_features(path)
    write(tmp_path / "other", [b"junk", example(1)])
    assert len(next(stream(tmp_path, on_corrupt="skip"))["id"]) == 10


def test_no_records_give_no_features(tmp_path):
    assert infer_features(write(tmp_path / "empty", [])).features == {}
    assert list(stream(tmp_path)) == []
