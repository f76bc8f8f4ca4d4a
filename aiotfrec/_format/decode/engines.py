"""The fast decoders' interface, and the native one.

Each takes only plain, correct records, and flags the others for the fallback.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..._buffers import Allowance
from ..._features import BYTES
from ..._native import kernels
from ..._ragged import Array
from ..framing.records import RecordRefs, payloads
from .fields import KINDS, Field, Layout
from .padded import Batching

NEEDS_FALLBACK, UNKNOWN_KEY = 1, 2  # as in example.h
BYTES_OBJECT_BYTES = 80  # what a bytes value takes besides its content: its header, and the pointers to it
_SPLITS = np.dtype(np.int64)

Source: TypeAlias = list[bytes] | list[RecordRefs]
Key: TypeAlias = tuple[str, bool]  # a name, and whether it is a feature list's
# Values (a list, for bytes), row splits, step splits, a byte a record that is 1 where a nullable feature is
# missing; then the `Batching`, if they are padded for one.
Flat: TypeAlias = tuple[Any, ...]
# The flat columns, or None if a record needs the fallback; and a flag a record, or none if all are 0.
Outcome: TypeAlias = tuple[list[Flat] | None, bytes]
Empty: TypeAlias = Callable[..., Array]


def as_payloads(source: Source) -> list[bytes]:
    parts: list[Any] = source
    return payloads(parts) if parts and isinstance(parts[0], RecordRefs) else parts


def count_records(source: Source) -> int:
    return sum(map(len, source)) if source and isinstance(source[0], RecordRefs) else len(source)


class NativeEngine:
    """Decodes in C. With `known`, a record with any other key is flagged with `UNKNOWN_KEY`."""

    def __init__(self, fields: Sequence[Field], read_lists: bool, known: Collection[Key] | None) -> None:
        self._fields = fields
        self._dtypes = [field.stored_dtype for field in fields]
        ignored = set(known or ()) - {(field.name, field.is_list) for field in fields}
        slots = [_slot(field) for field in fields]
        slots += [
            (name.encode(), is_list, 1, Layout.KNOWN, 0, 0, 0, 0, False, False, None)
            for name, is_list in ignored
        ]
        self._schema = kernels.compile_schema(tuple(slots), read_lists, known is not None)
        self._padded = bytes(map(_pads_with_zeros, fields))

    def decode(self, source: Source, allowance: Allowance, batching: Batching | None = None) -> Outcome:
        records: list[Any] = source
        if records and isinstance(records[0], RecordRefs):
            records = [(part.buffers, part.refs) for part in records]
        padding = (self._padded, *batching) if batching and any(self._padded) else ()
        latest: list[Field] = []  # the field of the last allocation

        def allocate(slot: int, count: int) -> Array:
            if slot < 0:
                return allowance.empty(count, _SPLITS)
            latest[:] = self._fields[slot : slot + 1]
            return allowance.empty(count, self._dtypes[slot])

        def reserve(slot: int, count: int, content_bytes: int) -> None:
            latest[:] = self._fields[slot : slot + 1]
            allowance.charge(count * BYTES_OBJECT_BYTES + content_bytes)

        flat: list[Flat] | None
        try:
            flat, flags = kernels.decode(self._schema, records, allocate, reserve, *padding)
        except MemoryError as error:
            raise (latest[0].out_of_memory(error) if latest else error) from None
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
    return *described, field.stored_dtype.itemsize, *field.int_range, field.required, field.nullable, fill
