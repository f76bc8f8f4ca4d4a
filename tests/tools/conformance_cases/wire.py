"""Protobuf's wire format, byte by byte, so that a case can hold what no library would write.

`pad` adds that many redundant bytes to a varint. A float32 value is its uint32 bit pattern.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

Values = Sequence[Any]

FLOAT, INT, BYTES = DTYPES = ("float32", "int64", "bytes")
KIND_FIELD = {BYTES: 1, FLOAT: 2, INT: 3}


def varint(number: int, pad: int = 0) -> bytes:
    number %= 2**64
    size = min(10, max(1, math.ceil(number.bit_length() / 7)) + pad)
    return bytes((number >> 7 * i & 0x7F) | (i < size - 1) << 7 for i in range(size))


def tag(field: int, wire_type: int, pad: int = 0) -> bytes:
    return varint(field << 3 | wire_type, pad)


def delimited(field: int, payload: bytes, pad: int = 0) -> bytes:
    return tag(field, 2) + varint(len(payload), pad) + payload


def unpacked(dtype: str, values: Values, pad: int = 0) -> bytes:
    """Encode a list's body with one tag per value."""
    if dtype == BYTES:
        return b"".join(delimited(1, v, pad) for v in values)
    if dtype == FLOAT:
        return b"".join(tag(1, 5) + struct.pack("<I", v) for v in values)
    return b"".join(tag(1, 0) + varint(v, pad) for v in values)


def packed(dtype: str, values: Values, pad: int = 0) -> bytes:
    """Encode a list's body the way ordinary writers do."""
    if dtype == BYTES or not values:
        return unpacked(dtype, values, pad)
    if dtype == FLOAT:
        return delimited(1, struct.pack(f"<{len(values)}I", *values), pad)
    return delimited(1, b"".join(varint(v, pad) for v in values), pad)


def kind(dtype: str, body: bytes, pad: int = 0) -> bytes:
    """Wrap a list's body as the body of a Feature."""
    return delimited(KIND_FIELD[dtype], body, pad)


def feature(dtype: str, values: Values) -> bytes:
    return kind(dtype, packed(dtype, values))


def entry(key: str | bytes, value: bytes, pad: int = 0) -> bytes:
    raw_key = key.encode() if isinstance(key, str) else key
    return delimited(1, delimited(1, raw_key, pad) + delimited(2, value, pad), pad)


def features(*entries: bytes) -> bytes:
    """Encode Example.features, which is also SequenceExample.context."""
    return delimited(1, b"".join(entries))


def feature_lists(*entries: bytes) -> bytes:
    return delimited(2, b"".join(entries))


def steps(*step_features: bytes) -> bytes:
    return b"".join(delimited(1, step) for step in step_features)
