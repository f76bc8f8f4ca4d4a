"""Ids and timestamps are never merged by rounding them to float32."""

from decimal import Decimal

import numpy as np
import pytest

from aiotfrec import encode_example, encode_sequence_example
from aiotfrec._format.encode.float32 import first_changed

CHANGED = [2**24 + 1, 123456789, 1e9 + 0.5, 1700000000.25, 2**53 + 2, 2**63 - 1024]
KEPT = [
    0.1,
    2**24,
    2**24 + 2,
    2**24 + 0.5,
    999999999.5,
    1e9,
    2**62,
    2**63,
    2**63 + 2048,
    1e30,
    np.inf,
    np.nan,
]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dtype", [np.float64, ">f8", np.longdouble, object])
def test_only_whole_or_large_values_under_two_to_the_63_count(dtype, sign):
    assert first_changed(sign * np.array(KEPT, dtype)) is None
    assert first_changed(np.array([], dtype)) is None
    for value in CHANGED:
        assert first_changed(sign * np.array([KEPT, [value] * len(KEPT)], dtype)) == len(KEPT)


@pytest.mark.parametrize("value", [2**53 + 1, 2**63 - 1, -(2**63) + 1])
def test_values_that_float64_would_round_are_compared_exactly(value):
    assert first_changed(np.array([-(2**63), value], np.int64)) == 1
    assert first_changed(np.array([0.5, value], object)) == 1
    assert first_changed(np.array([Decimal("0.1"), Decimal(value)], object)) == 1


@pytest.mark.parametrize(
    "value",
    [
        123456789.0,
        np.float64(1700000000.25),
        [np.nan, -123456789.0],
        [0.5, np.nan, 2**53 + 1],
        [[0.5], np.array([2**53 + 1], np.uint64)],
        np.array([[0, 123456789]], np.longdouble).T,
        np.array([0.5, 123456789], object),
    ],
    ids=repr,
)
def test_the_encoders_name_the_feature_and_the_cures(value):
    for encode in (
        lambda: encode_example({"x": value}),
        lambda: encode_sequence_example({"x": value}, {}),
        lambda: encode_sequence_example({}, {"x": [value]}),
    ):
        with pytest.raises(ValueError, match=r"'x': .* would change .* integer type.* cast to numpy.float32"):
            encode()


def test_an_integer_step_among_floats_is_checked():
    with pytest.raises(ValueError, match="would change 9007199254740993 to 9007199254740992"):
        encode_sequence_example({}, {"x": [2**53 + 1, 0.5]})


def test_an_explicit_cast_and_other_values_are_rounded():
    cast = encode_example({"x": np.array(CHANGED, np.float32)})
    assert encode_example({"x": list(map(np.float32, CHANGED))}) == cast
    assert encode_example({"x": KEPT}) == encode_example({"x": np.array(KEPT, np.float32)})


@pytest.mark.parametrize("value", [10**39, 10**400])
def test_a_huge_integer_among_floats_does_not_fit(value):
    with pytest.raises(ValueError, match="does not fit float32"):
        encode_example({"x": [0.5, value]})
