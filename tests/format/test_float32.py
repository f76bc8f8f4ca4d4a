"""Ids and timestamps are never merged by rounding them to float32."""

from decimal import Decimal

import numpy as np
import pytest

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
