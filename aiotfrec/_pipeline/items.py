"""What travels between the stages: `RecordBatch`, then `ColumnBatch`, then `BatchGroup`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._errors import DecodeError
from .._format.records import RecordRefs
from .._order.state import Position
from .._tasks.limiter import Lease
from .positions import BatchPosition, PositionMap

Leases: TypeAlias = tuple[Lease, ...]


@dataclass(slots=True)
class RecordBatch:
    """Raw records in their final order: one read's worth, or a shuffle window."""

    epoch: int
    refs: RecordRefs
    record_bytes: float  # of an average record
    position_after: Callable[[int], Position]  # that many of the records. It must hold none of their data.
    lease: Lease  # of `Memory.records`, until the last record is decoded
    is_window: bool = False  # The next window may be waiting for this one's memory.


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


@dataclass(slots=True)
class EpochEnd:
    """Follows an epoch's last records."""

    epoch: int
    whole: bool  # whether the stream began at the epoch's start
    leases: Leases = ()  # for the short batch that it may complete


@dataclass(slots=True)
class OutputBatch:
    """What the caller gets from one `next`, and where it stands afterwards."""

    value: Any
    position: BatchPosition


@dataclass(slots=True)
class BatchGroup:
    """Consecutive batches, perhaps none. The leases are released when the caller has the last."""

    batches: list[OutputBatch]
    leases: Leases


Raw: TypeAlias = RecordBatch | EpochEnd
Decoded: TypeAlias = ColumnBatch | EpochEnd
