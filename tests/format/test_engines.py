"""The native decoder against the portable one, and both against what was encoded."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotfrec
from aiotfrec import FixedLenFeature, FixedLenSequenceFeature, Ragged, RawFeature, VarLenFeature
from aiotfrec._buffers import Allowance
from aiotfrec._format.decode.decoder import Decoder
from aiotfrec._format.decode.padded import Batching

INTS = st.integers(0, 63).flatmap(lambda bits: st.integers(-(2**bits), 2**bits - 1))
VALUES = {
    "int": st.lists(INTS, max_size=4)
    | st.lists(st.integers(0, 70_000), max_size=200)
    | st.lists(INTS, max_size=90),
    "float": st.lists(st.floats(width=32, allow_nan=False), max_size=4),
    "bytes": st.lists(st.binary(max_size=4), max_size=3),
}
DTYPES = {
    "int": ["int64", "uint64", "int32", "uint8", "bool", ">i2"],
    "float": ["float32", "float64", "float16"],
}
KINDS = {"i": "int", "a_longer_int_name": "int", "flt": "float", "": "bytes"}


@st.composite
def specs(draw, in_list):
    result = {}
    for key in draw(st.sets(st.sampled_from(list(KINDS)), max_size=2)):
        dtype = draw(st.sampled_from(DTYPES.get(KINDS[key], ["bytes"])))
        choices = [
            VarLenFeature(dtype),
            FixedLenSequenceFeature(draw(st.sampled_from([[], [2]])), dtype, True),
        ]
        if not in_list:
            choices += [
                FixedLenFeature([], dtype, b"x" if dtype == "bytes" else 1),
                FixedLenFeature([2], dtype),
            ]
            choices += [RawFeature([2], "uint8"), RawFeature([-1], "int16")] * (dtype == "bytes")
        result[key + "+" * in_list] = draw(st.sampled_from(choices))
    return result


@st.composite
def records(draw):
    context = {key: draw(VALUES[kind]) for key, kind in KINDS.items() if draw(st.booleans())}
    lists = {
        f"{key}+": draw(st.lists(VALUES[kind], max_size=2))
        for key, kind in KINDS.items()
        if draw(st.booleans())
    }
    data = bytearray(aiotfrec.encode_sequence_example(context, lists))
    if draw(st.integers(0, 3)) == 0:
        position = draw(st.integers(0, len(data) - 1))
        data[position : position + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


BATCHINGS = st.none() | st.builds(Batching, st.integers(1, 4), st.integers(1, 4))


def plain(column):
    if isinstance(column, Ragged):
        return plain(column.values), column.row_splits.tolist()
    return column.dtype, column.shape, repr(column.tolist())


@pytest.mark.skipif(aiotfrec.backend != "native", reason="it needs both decoders")
@settings(max_examples=1500)
@given(specs(False), st.none() | specs(True), st.lists(records(), max_size=3), st.booleans(), BATCHINGS)
@pytest.mark.exhaustive
def test_native_equals_portable(features, sequence_features, some, concatenate, batching):
    some = [*some, b"".join(some)] if concatenate else some
    results = []
    for engine in ("native", "portable"):
        decoder = Decoder(features, sequence_features, engine=engine)
        columns, failures = decoder.decode(list(some), Allowance(), batching)
        batch = decoder.batches(columns, [slice(0, len(some) - len(failures))])[0]
        errors = {row: str(error) for row, error in failures.items()}
        results.append((errors, {name: plain(column) for name, column in batch.items()}))
    assert results[0] == results[1]


@given(st.lists(VALUES["int"], max_size=5))
def test_integers_come_back(rows):
    encoded = [aiotfrec.encode_example({"x": np.array(row, np.int64)}) for row in rows]
    assert aiotfrec.parse_example(encoded, {"x": VarLenFeature("int64")})["x"].tolist() == rows


@pytest.mark.parametrize("count", [63, 64, 68, 511, 512, 513, 5000])
def test_long_values_come_back_at_any_alignment(count):
    data = np.random.default_rng(count).normal(size=(5, count)).astype(np.float32)
    encoded = [aiotfrec.encode_example({"x": row, "raw": row.tobytes()[1:]}) for row in data]
    batch = aiotfrec.parse_example(
        encoded, {"x": FixedLenFeature([count], "f4"), "raw": RawFeature([count * 4 - 1], "u1")}
    )
    assert np.array_equal(batch["x"], data)
    assert np.array_equal(batch["raw"], data.view(np.uint8)[:, 1:])
    values = aiotfrec.parse_example(encoded, {"raw": FixedLenFeature([], bytes)})["raw"]
    assert values.tolist() == [row.tobytes()[1:] for row in data]


@pytest.mark.parametrize("width", [1, 3, 64, 129])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "int16"])
@pytest.mark.parametrize("as_steps", [False, True])
def test_padded_batches_are_the_same_whatever_cuts_were_expected(width, dtype, as_steps):
    rng = np.random.default_rng(width)
    lengths = [0, 0, 9, 0, 1, 30, 2, 2, 2, 17, 0]
    rows = [rng.integers(1, 1000, (length, width)).astype(dtype) for length in lengths]
    features = {"x": FixedLenSequenceFeature([width], dtype, allow_missing=True, lengths_key="n")}
    decoder = Decoder({}, features) if as_steps else Decoder(features)
    encoded = [
        aiotfrec.encode_sequence_example({}, {"x": row}) if as_steps else aiotfrec.encode_example({"x": row})
        for row in rows
    ]

    def dirty(shape, dtype):
        return np.full(shape, 77, dtype)

    cuts = [slice(0, 2), slice(2, 6), slice(6, 10), slice(10, 11)]
    for batching in (Batching(2, 4), Batching(4, 4), Batching(1, 1), Batching(20, 20), None):
        columns = decoder.decode(encoded, Allowance(empty=dirty), batching)[0]
        for cut, batch in zip(cuts, decoder.batches(columns, cuts, dirty), strict=True):
            expected = np.zeros((len(rows[cut]), max(lengths[cut]), width), dtype)
            for place, row in zip(expected, rows[cut], strict=True):
                place[: len(row)] = row
            assert plain(batch["x"]) == plain(expected)
            assert batch["x"].flags.c_contiguous
            assert batch["n"].tolist() == lengths[cut]


@pytest.mark.parametrize("size", [1, 40])
def test_a_float64_default_keeps_its_precision(size):
    features = {"x": FixedLenFeature([size], "float64", [0.1] * size)}
    records = [aiotfrec.encode_example({"x": [0.5] * size}), aiotfrec.encode_example({})]
    assert aiotfrec.parse_example(records, features)["x"].tolist() == [[0.5] * size, [0.1] * size]
