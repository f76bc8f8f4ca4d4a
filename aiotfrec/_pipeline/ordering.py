"""What the two order stages share."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from .._format.rows import Chunk, Loss, Rows
from .._order.hashing import permutation
from .._order.state import Position
from .._tasks.budget import Budget
from .._tasks.queues import FIFOQueue
from .items import Mark, Piece, Raw
from .session import Session
from .settings import Settings

T = TypeVar("T")

_QUEUED_PIECES = 64
_MADE_AT_ONCE = 32  # So that their reads can share trips.


class Outbox:
    """The queue of raw records. A piece is charged to the budget until its last row is decoded."""

    def __init__(self, session: Session, settings: Settings) -> None:
        self.queue: FIFOQueue[Raw] = FIFOQueue(_QUEUED_PIECES)
        # Windows are counted, not weighed: one drains while the next fills.
        self.windows = settings.shuffle is not None
        self.budget = Budget(2 if self.windows else session.limits.buffer_bytes // 4)
        session.meter.fills["frame"] = self.budget.fill

    def charge_of(self, piece: Piece) -> int:
        return 1 if self.windows else piece.size

    async def put(self, epoch: int, rows: Rows, size: int, mark: Mark) -> None:
        if len(rows):
            piece = Piece(epoch, rows, size, mark)
            self.budget.charge(self.charge_of(piece))
            await self.queue.enqueue(piece)


def epoch_starts(settings: Settings, start: Position) -> Iterator[Position]:
    end = settings.epochs_end
    for epoch in count(start.epoch) if end is None else range(start.epoch, end):
        yield start if epoch == start.epoch else Position(epoch)


def ahead(items: Iterable[T], session: Session) -> Iterator[T]:
    """Make items before they are needed. Making a reader is what starts its reads."""
    items = iter(items)
    made = deque(islice(items, max(2 * session.limits.readers, 256) + session.readahead.width))
    while made:
        made.extend(islice(items, _MADE_AT_ONCE))
        for _ in range(min(_MADE_AT_ONCE, len(made))):
            yield made.popleft()


def window_rows(
    pieces: list[Chunk | Loss], keep: NDArray[np.int64] | None, seed: int | None, which: slice
) -> Rows:
    """Take the `keep` rows of the pieces (or all), permute them (or not), and return `which` of those."""
    rows = Rows.of(pieces)
    if keep is not None:
        rows = rows[keep]
    return rows[which] if seed is None else rows[permutation(len(rows), seed)[which]]
