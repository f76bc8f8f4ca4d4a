"""The two fast decoders. Each takes only plain, correct records, and flags the others for the judge."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from .._features import BYTES
from .._native import kernels
from .._ragged import Array, splits_of
from . import protos
from .fields import KINDS, Field, Layout
from .judge import PARSE_ERRORS
from .padded import Batching
from .rows import Rows, payloads

ODD, STRANGER = 1, 2  # as in example.h

Source: TypeAlias = list[bytes] | list[Rows]
Key: TypeAlias = tuple[str, bool]  # a name, and whether it is a feature list's
# Values (a list, for bytes), row splits, step splits; then the `Batching`, if they are padded for one.
Flat: TypeAlias = tuple[Any, ...]
# The flat columns, or None if a record is odd; and a flag a record, or none if all are 0.
Outcome: TypeAlias = tuple[list[Flat] | None, bytes]
Empty: TypeAlias = Callable[..., Array]


def as_payloads(source: Source) -> list[bytes]:
    parts: list[Any] = source
    return payloads(parts) if parts and isinstance(parts[0], Rows) else parts


def count_records(source: Source) -> int:
    return sum(map(len, source)) if source and isinstance(source[0], Rows) else len(source)


class NativeEngine:
    """Decodes in C. With `known`, a record with any other key is flagged as a stranger."""

    def __init__(self, fields: Sequence[Field], read_lists: bool, known: Collection[Key] | None) -> None:
        self._dtypes = [field.stored_dtype for field in fields] + [np.dtype(np.int64)]  # -1 is for splits.
        ignored = set(known or ()) - {(field.name, field.is_list) for field in fields}
        slots = [_slot(field) for field in fields]
        slots += [
            (name.encode(), is_list, 1, Layout.KNOWN, 0, 0, 0, 0, False, None) for name, is_list in ignored
        ]
        self._schema = kernels.compile_schema(tuple(slots), read_lists, known is not None)
        self._padded = bytes(map(_pads_with_zeros, fields))

    def decode(self, source: Source, empty: Empty, batching: Batching | None = None) -> Outcome:
        dtypes = self._dtypes
        records: list[Any] = source
        if records and isinstance(records[0], Rows):
            records = [(part.buffers, part.refs) for part in records]
        padding = (self._padded, *batching) if batching and any(self._padded) else ()
        flat: list[Flat] | None
        flat, flags = kernels.decode(
            self._schema, records, lambda slot, count: empty(count, dtypes[slot]), *padding
        )
        if flat and padding:
            flat = [
                (*parts, batching) if padded else parts
                for parts, padded in zip(flat, self._padded, strict=False)
            ]
        return flat, flags


def _pads_with_zeros(field: Field) -> bool:
    return (
        field.pad_value is not None
        and field.dtype != BYTES
        and not any(np.asarray(field.pad_value).tobytes())
    )


def _slot(field: Field) -> tuple[Any, ...]:
    fill: Any = field.default
    if fill is not None:
        fill = tuple(fill) if field.dtype == BYTES else fill.astype(field.stored_dtype).tobytes()
    described = field.name.encode(), field.is_list, KINDS.index(field.kind) + 1, field.layout, field.count
    return *described, field.stored_dtype.itemsize, *field.int_range, field.required, fill


class _OddError(Exception):
    pass


class PortableEngine:
    """Decodes with protobuf, a column at a time. If one record is odd, it flags them all."""

    def __init__(self, fields: Sequence[Field], read_lists: bool, known: Collection[Key] | None) -> None:
        self._fields, self._read_lists = fields, read_lists
        self._known = None if known is None else [{key for key, flag in known if flag == i} for i in (0, 1)]

    def decode(self, source: Source, empty: Empty, batching: Batching | None = None) -> Outcome:
        records = as_payloads(source)
        lists: list[Any] = []
        try:
            if self._read_lists:
                messages = list(map(protos.SequenceExample.FromString, records))
                maps = [message.context.feature for message in messages]
                lists = [message.feature_lists.feature_list for message in messages]
            else:
                maps = [message.features.feature for message in map(protos.Example.FromString, records)]
            flags = b""
            if known := self._known:
                pairs = zip(maps, lists, strict=True)
                flags = bytes(
                    0 if known[0].issuperset(a) and known[1].issuperset(b) else STRANGER for a, b in pairs
                )
            columns = [
                _steps(field, lists) if field.is_list else _plain(field, maps) for field in self._fields
            ]
        except (_OddError, *PARSE_ERRORS):
            return None, bytes([ODD]) * len(records)
        return columns, flags


def _plain(field: Field, maps: list[Any]) -> Flat:
    name = field.name
    features = [mapping[name] for mapping in maps]  # A missing key reads as a Feature with no kind.
    rows, lengths = _lists(field, features)
    if field.layout == Layout.RAGGED:
        _expect(not field.count or not any(length % field.count for length in lengths))
        return _flatten(field, rows, lengths), splits_of(lengths), None
    if 0 in lengths:
        for row, feature in enumerate(features):
            if not lengths[row] and not feature.WhichOneof("kind"):
                _expect(field.default is not None)
                rows[row], lengths[row] = _stored_default(field), field.count
    _expect(lengths.count(1 if field.layout == Layout.RAW else field.count) == len(lengths))
    if field.layout != Layout.RAW:
        return _flatten(field, rows, lengths), None, None
    values = [row[0] for row in rows]
    _expect(set(map(len, values)) <= {field.count})
    return np.frombuffer(bytearray().join(values), np.uint8), None, None


def _steps(field: Field, maps: list[Any]) -> Flat:
    _expect(not field.required or all(field.name in mapping for mapping in maps))
    steps = [mapping[field.name].feature[:] for mapping in maps]
    rows, lengths = _lists(field, list(chain.from_iterable(steps)))
    _expect(not field.count or lengths.count(field.count) == len(lengths))
    return _flatten(field, rows, lengths), splits_of(list(map(len, steps))), splits_of(lengths)


def _lists(field: Field, features: list[Any]) -> tuple[list[Any], list[int]]:
    kind = field.kind
    rows = [getattr(feature, kind).value for feature in features]
    lengths = list(map(len, rows))
    if 0 in lengths:  # A list of another kind reads as an empty one.
        empties = (feature for feature, length in zip(features, lengths, strict=True) if not length)
        _expect(all(feature.WhichOneof("kind") in (None, kind) for feature in empties))
    return rows, lengths


def _stored_default(field: Field) -> list[Any]:
    assert field.default is not None
    values: list[Any] = (
        field.default.astype(np.int64) if field.kind == "int64_list" else field.default
    ).tolist()
    return values


def _flatten(field: Field, rows: list[Any], lengths: list[int]) -> Any:
    wide = np.int64 if field.kind == "int64_list" else field.stored_dtype
    if field.dtype != BYTES and sum(lengths) > 16 * len(rows):
        values = np.concatenate([np.asarray(row, wide) for row in rows])
    else:
        single = lengths.count(1) == len(lengths)
        items = [row[0] for row in rows] if single else list(chain.from_iterable(row[:] for row in rows))
        if field.dtype == BYTES:
            return items
        values = np.array(items, wide)
    if field.kind == "int64_list" and field.dtype.itemsize < 8 and len(values):
        low, high = field.int_range
        _expect(low <= values.min() and values.max() <= high)
    return values.astype(field.stored_dtype, copy=False)


def _expect(condition: Any) -> None:
    if not condition:
        raise _OddError
