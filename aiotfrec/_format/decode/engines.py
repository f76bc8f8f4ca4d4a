"""The fast decoders' interface, and the native one.

Each takes only plain, correct records, and flags the others for the fallback.
"""

from collections.abc import Callable, Collection, Sequence
from enum import IntEnum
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
_NO_LIMIT = 1 << 62

Source: TypeAlias = list[bytes] | list[RecordRefs]
Key: TypeAlias = tuple[str, bool]  # a name, and whether it is a feature list's
# Values (a list, for bytes), row splits, step splits, a byte a record that is 1 where a nullable feature is
# missing; then the `Batching`, if they are padded for one.
Flat: TypeAlias = tuple[Any, ...]
# The flat columns, or None if a record needs the fallback; and a flag a record, or none if all are 0.
Outcome: TypeAlias = tuple[list[Flat] | None, bytes]
Empty: TypeAlias = Callable[..., Array]


class Ending(IntEnum):
    """How a job has ended, as in table.h. What it did before still stands."""

    DONE = 0
    NO_ROOM = 1
    UNUSUAL = 2
    NO_MEMORY = 3


def as_payloads(source: Source) -> list[bytes]:
    parts: list[Any] = source
    return payloads(parts) if parts and isinstance(parts[0], RecordRefs) else parts


def count_records(source: Source) -> int:
    return sum(map(len, source)) if source and isinstance(source[0], RecordRefs) else len(source)


class NativeEngine:
    """Decodes in C, by jobs. With `known`, a record with any other key is flagged with `UNKNOWN_KEY`."""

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
        self._padded = bytes(map(pads_with_zeros, fields))

    def decode(self, source: Source, allowance: Allowance, batching: Batching | None = None) -> Outcome:
        """Run a job on this thread."""
        count = count_records(source)
        decoding = self.decoding(allowance.room_bytes, 0, bool(batching))
        job = decode_job(allowance.heap, decoding, source, batching or Batching(1, 1), flag_all=True)
        job.run()
        while job.advance():
            job.run()
        ending, rows, used_bytes, slot, flags = job.outcome()
        if ending == Ending.NO_MEMORY:
            raise self._fields[slot].out_of_memory(MemoryError()) if slot < len(self._fields) else MemoryError
        if ending == Ending.UNUSUAL:
            return None, flags
        expected_bytes = used_bytes * count // max(rows, 1)
        allowance.charge(used_bytes if rows == count else max(expected_bytes, int(allowance.room_bytes) + 1))
        return self.flat(job, batching), flags

    def decoding(self, limit_bytes: float, row_bytes: int, pads: bool) -> Any:
        """Return what tells a job how to decode. It counts `row_bytes` more for each row."""
        return self._schema, int(min(limit_bytes, _NO_LIMIT)), row_bytes, self._padded * pads

    def flat(self, job: "kernels.Job", batching: Batching | None) -> list[Flat]:
        """Take the columns of a job that has finished."""
        flat: list[Flat] = []
        for (values, rows, steps, missing), dtype, padded in zip(
            job.columns(), self._dtypes, self._padded, strict=False
        ):
            parts = (
                values if isinstance(values, list) else np.frombuffer(values, dtype),
                rows and np.frombuffer(rows, np.int64),
                steps and np.frombuffer(steps, np.int64),
                missing,
            )
            flat.append((*parts, batching) if padded and batching else parts)
        return flat


def decode_job(
    heap: Any, decoding: Any, source: Source, batching: Batching, flag_all: bool = False
) -> "kernels.Job":
    """Make a job that decodes whole batches of records in memory. Unless `flag_all`, a flag ends it."""
    records: list[Any] = source
    if records and isinstance(records[0], RecordRefs):
        records = [(part.buffers, part.refs) for part in records]
    return kernels.decode_job(heap, decoding, records, *batching, flag_all)


def pads_with_zeros(field: Field) -> bool:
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
