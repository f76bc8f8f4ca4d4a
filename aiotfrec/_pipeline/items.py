"""What travels between the stages: raw records or ranges, then columns, perhaps rows, and batches."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._errors import DecodeError
from .._format.framing.records import RecordRefs
from .._io.context import IOContext
from .._io.ranges import FileRange, JobPolicy
from .._order.backlog import RecordPosition
from .._order.blocks import Ints
from .._order.row_state import RowPosition
from .._rows.columns import Columns, PadValues
from .._tasks.channel import Channel
from .._tasks.limiter import Lease
from .positions import Numbering, PositionMap, Progress, RangeRecords

Leases: TypeAlias = tuple[Lease, ...]


def release(leases: Leases) -> None:
    for lease in leases:
        lease.release()


@dataclass(slots=True)
class RecordBatch:
    """Raw records in their final order: one read's worth, or a shuffle window."""

    epoch: int
    refs: RecordRefs
    files: list[int]  # for each of the refs' chunks, its file's place in the list
    record_bytes: float  # of an average record
    position_after: Callable[[int], RecordPosition]  # that many records. It must hold none of their data.
    lease: Lease  # of `Memory.records`, until the last record is decoded
    is_window: bool = False  # The next window may be waiting for this one's memory.
    roomy: bool = False  # Jobs have read it, so its groups may be as large as `Memory.roomy_bytes`.
    _numbering: Numbering | None = None

    def numbering(self) -> Numbering:
        self._numbering = self._numbering or Numbering.of_chunks(self.refs.chunks, self.files)
        return self._numbering


@dataclass(slots=True)
class RangeBatch:
    """Raw records in their final order that are still in their files, for a job to read as it decodes."""

    epoch: int
    ranges: list[FileRange]
    position_after: Callable[[RangeRecords, int], RecordPosition]  # that many of what a job has taken
    # It sends what the job has given back as a reader would, and returns the offset and number that follow.
    reread: Callable[[list[FileRange], "Channel[Raw]", IOContext], Awaitable[tuple[int, int]]]
    policy: JobPolicy
    lease: Lease  # of `Memory.records`, until its job is made
    end: asyncio.Future[tuple[int, int]] = field(default_factory=asyncio.Future)  # that offset and number
    places: int = 0  # that have been decoded so far


@dataclass(slots=True)
class ColumnBatch:
    """Decoded records, usually those of several whole batches.

    A *place* is a record's number in the item. Lost and failed records have a place but no row.
    """

    epoch: int
    places: int
    columns: list[Any]
    good: NDArray[np.int64] | None  # the place of each row; None if all places have rows
    failures: dict[int, DecodeError]  # by place
    positions: PositionMap
    leases: Leases = ()

    @property
    def rows(self) -> int:
        return self.places if self.good is None else len(self.good)


class RecordRows(NamedTuple):
    """Which records some rows came from: the places from `first` on."""

    positions: PositionMap
    first: int
    rows_before: Ints  # each record, and then the total
    bytes_before: Ints | None  # likewise, of the rows' values; only if they will be grouped

    def after_records(self, records: int) -> RowPosition:
        return RowPosition.at(self.positions.after(self.first + records))

    def after_rows(self, rows: int) -> RowPosition:
        return self.after_records(int(self.rows_before.searchsorted(rows)))

    def place_of(self, row: int) -> Ints:
        return self.rows_before.searchsorted([row], "right") - 1 + self.first

    def origin_of(self, row: int) -> tuple[int, ...]:
        return tuple(numbers.item() for numbers in self.positions.origins(self.place_of(row)))


@dataclass(slots=True)
class RowBatch:
    """Rows of one source of a row stream. With no rows it has no columns."""

    epoch: int
    columns: Columns
    pads: PadValues
    rows: int
    value_bytes: int
    records: int  # that it stands for. A group that has rows leaves this at 0.
    position_after: Callable[[int], RowPosition]  # that many of the rows. It must hold none of their values.
    leases: Leases = ()
    by_record: RecordRows | None = None  # until the rows are grouped
    empty_rows: int = 0  # of a group that `pack` has made nothing of
    paths: Mapping[int, list[str]] = field(default_factory=dict)  # that its rows may come from, for errors


@dataclass(slots=True)
class EpochEnd:
    """Follows an epoch's last records."""

    epoch: int
    whole: bool  # whether the stream began at the epoch's start
    following: RecordPosition | None = None  # where the records after it begin
    leases: Leases = ()  # for the short batch that it may complete


@dataclass(slots=True)
class OutputBatch:
    """What the caller gets from one `next`, and where it stands afterwards."""

    value: Any
    position: Progress


@dataclass(slots=True)
class LazyBatches(Sequence[OutputBatch]):
    """Consecutive batches, each of which is made by whoever asks for it, and may be made again."""

    length: int
    value_of: Callable[[int], Any]
    position_of: Callable[[int], Progress]  # It must hold none of the values.

    @classmethod
    def of(cls, batches: Sequence[OutputBatch]) -> "LazyBatches":
        if isinstance(batches, LazyBatches):
            return batches
        values, positions = [batch.value for batch in batches], [batch.position for batch in batches]
        return cls(len(batches), values.__getitem__, positions.__getitem__)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        index = range(self.length)[index]
        return OutputBatch(self.value_of(index), self.position_of(index))


@dataclass(slots=True)
class BatchGroup:
    """Consecutive batches, perhaps none. The leases are released when the caller has the last."""

    batches: Sequence[OutputBatch]
    leases: Leases
    blank: Callable[[], Any] | None = None  # makes a batch of no rows, where only the rows tell its columns


Raw: TypeAlias = RecordBatch | RangeBatch | EpochEnd
Decoded: TypeAlias = ColumnBatch | EpochEnd
Rows: TypeAlias = RowBatch | EpochEnd
