"""The fast decoders' interface, and the native one.

Each takes only plain, correct records, and flags the others for the judge.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._features import BYTES
from .._native import kernels
from .._ragged import Array
from .fields import KINDS, Field, Layout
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
