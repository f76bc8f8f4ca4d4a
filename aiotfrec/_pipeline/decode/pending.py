"""The line of raw records that wait for a decode task."""

from collections import deque
from typing import Self

import numpy as np

from ..._format.framing.records import RecordRefs
from ..._tasks.limiter import Lease
from ..items import RecordBatch
from ..positions import Excerpt, PositionMap


class PendingRecords:
    """A line of records that are yet to be decoded, and where the batch boundaries fall in it."""

    def __init__(self, batch_size: int, begun: int = 0) -> None:
        self.batch_size = batch_size
        self.begun = begun  # rows of the first batch that were taken earlier
        self.rows = self.leased_bytes = 0
        self.record_bytes, self.roomy = 0.0, False  # as of the latest records
        self._parts: deque[tuple[RecordBatch, int, int]] = deque()  # each with the range that is left

    @property
    def epoch(self) -> int:
        return self._parts[0][0].epoch

    def add(self, item: RecordBatch, start: int = 0, stop: int | None = None) -> None:
        stop = len(item.refs) if stop is None else stop
        self._parts.append((item, start, stop))
        self.rows += stop - start
        self.leased_bytes += item.lease.amount
        self.record_bytes, self.roomy = item.record_bytes, item.roomy

    def take(self, rows: int) -> Self:
        """Remove the first `rows`, and return them as a line of their own."""
        front = type(self)(self.batch_size, self.begun)
        while front.rows < rows:
            item, start, stop = self._parts.popleft()
            end = min(start + rows - front.rows, stop)
            front.add(item, start, end)
            if end < stop:
                self._parts.appendleft((item, end, stop))
            else:
                self.leased_bytes -= item.lease.amount
        self.rows -= rows
        self.begun = (self.begun + rows) % self.batch_size
        return front

    def peek(self, rows: int, identify: bool) -> tuple[list[RecordRefs], PositionMap]:
        """Return the first `rows` and their positions."""
        parts, excerpts = [], []
        for item, start, stop in self._parts:
            parts.append(part := item.refs[start : min(start + rows, stop)])
            # A view would keep all of a window's references alive, and `copy` would give up the GIL.
            refs = np.frombuffer(part.refs.tobytes(), np.int64)
            excerpts.append(
                Excerpt(item.position_after, start, part.paths, refs, item.numbering() if identify else None)
            )
            if not (rows := rows - len(part)):
                break
        return parts, PositionMap(excerpts)

    def final_leases(self) -> list[Lease]:
        """Return the leases of the items whose last record is here."""
        return [item.lease for item, _, stop in self._parts if stop == len(item.refs)]
