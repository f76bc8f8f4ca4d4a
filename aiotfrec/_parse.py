"""Parsing records that are already in memory."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ._buffers import Allowance
from ._errors import DecodeError
from ._features import FeatureMap, as_dtype
from ._format.codecs import view_raw
from ._format.decode import Decoder
from ._format.fields import feature_maps
from ._format.padded import Batching
from ._ragged import Array, Ragged, unchecked_ragged

_BYTES_LIKE = (bytes, bytearray, memoryview)


def parse_example(records: Iterable[bytes], features: FeatureMap) -> dict[str, Any]:
    """Parse serialized Examples into one batch. A `DecodeError` counts records from 0."""
    return _parse(records, Decoder(_given(features)))


def parse_single_example(record: bytes, features: FeatureMap) -> dict[str, Any]:
    """Parse one Example. The values have no batch dimension, so a `VarLenFeature` is a plain array."""
    return {name: column[0] for name, column in parse_example([record], features).items()}


def parse_sequence_example(
    records: Iterable[bytes], features: FeatureMap | None = None, sequence_features: FeatureMap | None = None
) -> dict[str, Any]:
    """Parse serialized SequenceExamples into one flat batch of their context and feature lists."""
    features, sequence_features = feature_maps(features, sequence_features)
    return _parse(records, Decoder(features, sequence_features or {}))


def decode_raw(values: Any, dtype: Any, little_endian: bool = True) -> Any:
    """Read bytes values of equal length as numbers, which become a new last dimension.

    `values` is one bytes object, or a list, array or `Ragged` of them.
    """
    if isinstance(values, Ragged):
        return unchecked_ragged(decode_raw(values.values, dtype, little_endian), values.row_splits)
    wanted = as_dtype(dtype)
    if wanted.hasobject:
        raise ValueError(f"decode_raw needs a numeric dtype, not {dtype!r}")
    shape, items = _bytes_values(values)
    size = len(items[0]) if items else 0
    for index, item in enumerate(items):
        if len(item) != size:
            raise DecodeError(
                f"expected {size} bytes, as in the first value, found {len(item)}", record=index
            )
    if size % wanted.itemsize:
        raise DecodeError(
            f"expected a multiple of {wanted.itemsize} bytes for {wanted}, found {size}", record=0
        )
    stored = wanted if little_endian else wanted.newbyteorder(">")
    flat = view_raw(np.frombuffer(bytearray().join(items), np.uint8), stored)
    return flat.astype(wanted.newbyteorder("="), copy=False).reshape(*shape, size // wanted.itemsize)


def _bytes_values(values: Any) -> tuple[tuple[int, ...], list[bytes]]:
    if isinstance(values, _BYTES_LIKE):
        return (), [bytes(values)]
    if isinstance(values, np.ndarray) and values.dtype.kind == "S":  # Its items would lose trailing NULs.
        return values.shape, values.reshape(-1).view(f"V{values.itemsize}").tolist()
    array: Array = np.array(values, dtype=object)
    return array.shape, _as_bytes(array.reshape(-1))


def _given(features: FeatureMap | None) -> FeatureMap:
    if features is None:
        raise ValueError("features are needed; infer_features(files) finds them")
    return features


def _as_bytes(records: Iterable[Any]) -> list[bytes]:
    items = list(records)
    for kind in set(map(type, items)):
        if not issubclass(kind, _BYTES_LIKE):
            raise TypeError(f"expected bytes, not {kind.__name__}")
    return [item if type(item) is bytes else bytes(item) for item in items]


def _parse(records: Iterable[bytes], decoder: Decoder) -> dict[str, Any]:
    if isinstance(records, _BYTES_LIKE):
        raise TypeError("expected a list of records; for a single Example, use parse_single_example")
    payloads = _as_bytes(records)
    rows = max(len(payloads), 1)
    columns, failures = decoder.decode(payloads, Allowance(), Batching(rows, rows))
    for row, error in failures.items():
        raise DecodeError(error.problem, record=row, feature=error.feature)
    batch: dict[str, Any] = decoder.batches(columns, [slice(0, rows)])[0]
    return batch
