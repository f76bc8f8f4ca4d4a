"""The decoder that needs no compiler."""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import numpy as np

from ..._buffers import Allowance
from ..._features import BYTES
from ..._options import KIB
from ..._ragged import splits_of
from .. import protos
from ..framing.records import RecordRefs, payload_views
from .engines import BYTES_OBJECT_BYTES, NEEDS_FALLBACK, UNKNOWN_KEY, Flat, Key, Outcome, Source
from .fallback import PARSE_ERRORS
from .fields import Field, Layout
from .padded import Batching
from .wire import parse_all

_GROUP_BYTES, _GROUP_RECORDS = 1024 * KIB, 64


class _NeedsFallbackError(Exception):
    """A record is not what its features expect, or is encoded in an unusual way."""


class PortableEngine:
    """Decodes with protobuf, a column at a time. If one record needs the fallback, it flags them all."""

    def __init__(self, fields: Sequence[Field], read_lists: bool, known: Collection[Key] | None) -> None:
        self._fields, self._read_lists = fields, read_lists
        self._known = None if known is None else [{key for key, flag in known if flag == i} for i in (0, 1)]

    def decode(self, source: Source, allowance: Allowance, batching: Batching | None = None) -> Outcome:
        records: list[Any] = source
        if records and isinstance(records[0], RecordRefs):
            records = payload_views(records)
        # Messages take many times their records' bytes, so few are kept at a time: they stay in the cache.
        size = min(max(_GROUP_BYTES * len(records) // (sum(map(len, records)) or 1), 1), _GROUP_RECORDS)
        try:
            groups = [self._decode_group(records[at : at + size]) for at in range(0, len(records) or 1, size)]
        except (_NeedsFallbackError, *PARSE_ERRORS):
            return None, bytes([NEEDS_FALLBACK]) * len(records)
        columns, flags = zip(*groups, strict=True)
        joined = []
        for field, parts in zip(self._fields, zip(*columns, strict=True), strict=True):
            try:
                joined.append(_joined(parts, allowance))
            except MemoryError as error:
                raise field.out_of_memory(error) from None
        return joined, b"".join(flags)

    def _decode_group(self, records: list[Any]) -> tuple[list[Flat], bytes]:
        lists: list[Any] = []
        if self._read_lists:
            messages = parse_all(protos.ExactSequenceExample, records)
            maps = [message.context.feature for message in messages]
            lists = [message.feature_lists.feature_list for message in messages]
        else:
            maps = [message.features.feature for message in parse_all(protos.ExactExample, records)]
        flags = b""
        if known := self._known:
            pairs = zip(maps, lists, strict=True)
            flags = bytes(
                0 if known[0].issuperset(a) and known[1].issuperset(b) else UNKNOWN_KEY for a, b in pairs
            )
        return [
            _steps(field, lists) if field.is_list else _plain(field, maps) for field in self._fields
        ], flags


def _joined(parts: Sequence[Flat], allowance: Allowance) -> Flat:
    """Join one column's groups. They hold lengths, where the result holds splits."""
    values, *lengths, flags = zip(*parts, strict=True)
    missing = None if flags[0] is None else b"".join(flags)
    splits = [None if some[0] is None else splits_of(list(chain.from_iterable(some))) for some in lengths]
    allowance.charge(sum(some.nbytes for some in splits if some is not None))
    if isinstance(values[0], list):
        items = list(chain.from_iterable(values))
        allowance.charge(len(items) * BYTES_OBJECT_BYTES + sum(map(len, items)))
        return items, *splits, missing
    joined = np.concatenate(values, out=allowance.empty(sum(map(len, values)), values[0].dtype))
    return joined, *splits, missing


def _plain(field: Field, maps: list[Any]) -> Flat:
    name = field.name
    features = [mapping[name] for mapping in maps]  # A missing key reads as a Feature with no kind.
    rows, lengths = _lists(field, features)
    if field.layout == Layout.RAGGED:
        _expect(not field.count or not any(length % field.count for length in lengths))
        missing = bytes(not feature.WhichOneof("kind") for feature in features) if field.nullable else None
        return _flatten(field, rows, lengths), lengths, None, missing
    missing = bytes(not length for length in lengths) if field.nullable else None
    defaulted = []
    if 0 in lengths:
        for row, feature in enumerate(features):
            if not lengths[row] and (field.nullable or not feature.WhichOneof("kind")):
                _expect(field.default is not None)
                rows[row], lengths[row] = [b"" if field.dtype == BYTES else 0] * field.count, field.count
                defaulted.append(row)
    _expect(lengths.count(1 if field.layout == Layout.RAW else field.count) == len(lengths))
    if field.layout != Layout.RAW:
        flat = _flatten(field, rows, lengths)
        if defaulted:
            _fill_defaults(field, flat, defaulted)
        return flat, None, None, missing
    values = [row[0] for row in rows]
    _expect(set(map(len, values)) <= {field.count})
    return np.frombuffer(bytearray().join(values), np.uint8), None, None, None


def _steps(field: Field, maps: list[Any]) -> Flat:
    _expect(not field.required or all(field.name in mapping for mapping in maps))
    missing = bytes(field.name not in mapping for mapping in maps) if field.nullable else None
    steps = [mapping[field.name].feature[:] for mapping in maps]
    rows, lengths = _lists(field, list(chain.from_iterable(steps)))
    _expect(not field.count or lengths.count(field.count) == len(lengths))
    return _flatten(field, rows, lengths), list(map(len, steps)), lengths, missing


def _lists(field: Field, features: list[Any]) -> tuple[list[Any], list[int]]:
    kind = field.kind
    rows = [getattr(feature, kind).value for feature in features]
    lengths = list(map(len, rows))
    if 0 in lengths:  # A list of another kind reads as an empty one.
        empties = (feature for feature, length in zip(features, lengths, strict=True) if not length)
        _expect(all(feature.WhichOneof("kind") in (None, kind) for feature in empties))
    return rows, lengths


def _fill_defaults(field: Field, flat: Any, rows: list[int]) -> None:
    """This follows flattening, which a float64 would not survive: floats go through it as 32 bits."""
    assert field.default is not None
    if field.dtype == BYTES:
        for row in rows:
            flat[row * field.count : (row + 1) * field.count] = field.default.tolist()
    elif field.count:
        flat.reshape(-1, field.count)[rows] = field.default


def _flatten(field: Field, rows: list[Any], lengths: list[int]) -> Any:
    wide = np.int64 if field.kind == "int64_list" else np.uint32  # Floats come as their bits.
    if field.dtype != BYTES and sum(lengths) > 16 * len(rows):
        # np.concatenate would give up the GIL, and wait for it, at each row.
        values = np.frombuffer(bytearray().join([np.asarray(row, wide).data for row in rows]), wide)
    else:
        single = lengths.count(1) == len(lengths)
        items = [row[0] for row in rows] if single else list(chain.from_iterable(row[:] for row in rows))
        if field.dtype == BYTES:
            return items
        values = np.array(items, wide)
    if field.kind == "float_list":
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN.
            return values.view(np.float32).astype(field.stored_dtype, copy=False)
    if field.dtype.itemsize < 8 and len(values):
        low, high = field.int_range
        _expect(low <= values.min() and values.max() <= high)
    return values.astype(field.stored_dtype, copy=False)


def _expect(condition: Any) -> None:
    if not condition:
        raise _NeedsFallbackError
