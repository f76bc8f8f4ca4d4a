"""An Example has no unsigned integers."""

import numpy as np
import pytest

from aiotfrec import encode_example, encode_sequence_example

BIG = 2**63 + 2**50


@pytest.mark.parametrize("big", [BIG, np.uint64(BIG), np.array([BIG], np.uint64)])
def test_among_floats_a_large_integer_keeps_its_value(big):
    assert encode_example({"x": [big, 0.5]}) == encode_example({"x": [float(BIG), 0.5]})


def test_among_integers_a_uint64_keeps_its_bits():
    found = encode_example({"x": [np.uint64(BIG), np.uint64(2), -1]})
    assert found == encode_example({"x": [BIG - 2**64, 2, -1]})


def test_among_steps_of_floats_a_uint64_keeps_its_value():
    found = encode_sequence_example(None, {"x": iter([np.uint64(BIG), -1, 0.5])})
    assert found == encode_sequence_example(None, {"x": [float(BIG), -1.0, 0.5]})
