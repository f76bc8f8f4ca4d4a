"""Specs and results, in the notation of parse_cases.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wire import BYTES, FLOAT

Json = dict[str, Any]
Spec = dict[str, Json]


def fixed(dtype: str, *shape: int, **options: Any) -> Json:
    return {"type": "fixed", "shape": list(shape), "dtype": dtype, **options}


def varlen(dtype: str) -> Json:
    return {"type": "varlen", "dtype": dtype}


def fixed_sequence(dtype: str, *shape: int, **options: Any) -> Json:
    options.setdefault("allow_missing", True)
    return fixed(dtype, *shape, **options) | {"type": "fixed_sequence"}


def to_json(dtype: str, values: Any) -> list[Any]:
    if dtype == BYTES:
        return [v.hex() for v in values]
    if dtype == FLOAT:
        return list(np.array(values, np.float32).view(np.uint32).tolist())
    return [int(v) for v in values]


def dense_result(dtype: str, shape: Sequence[int], values: list[Any]) -> Json:
    return {"shape": list(shape), "dtype": dtype, "values": values}


def varlen_result(dtype: str, values: list[Any], row_lengths: list[Any]) -> Json:
    return {"dtype": dtype, "values": values, "row_lengths": row_lengths}


def flatten(nested: Any) -> list[Any]:
    if isinstance(nested, list):
        return [leaf for item in nested for leaf in flatten(item)]
    return [nested]


def decode_default(dtype: str, default: Any) -> Any:
    if isinstance(default, list):
        return [decode_default(dtype, item) for item in default]
    return bytes.fromhex(default) if dtype == BYTES else default


@dataclass
class ParseCase:
    name: str
    records: list[bytes]
    spec: Spec
    sequence_spec: Spec | None = None
