"""How many rows and batches an indexed rank has in an epoch."""

from dataclasses import dataclass

from .position import Position
from .shares import History, Remainder, Segment, continued, cut


@dataclass(frozen=True)
class RankEpoch:
    """Rows `[start, stop)` of one rank's share. All ranks have the same `start` and `stop`."""

    epoch: int
    history: History  # its last entry is the current world size and `start`
    first_world_size: int
    segments: list[Segment]  # They may be one row short, and then a hole makes up for it.
    stop: int
    last: bool  # whether the epoch ends at `stop`

    @property
    def start(self) -> int:
        return self.history[-1][1]

    @property
    def holes(self) -> int:
        return self.stop - self.start - sum(segment.stop - segment.start for segment in self.segments)

    def batches(self, batch_size: int) -> int:
        return -((self.start - self.stop) // batch_size)

    def position_at(self, row: int) -> Position:
        if row >= self.stop and self.last:
            return Position(self.epoch + 1)
        return Position(self.epoch, (*self.history[:-1], (self.history[-1][0], row)))


@dataclass(frozen=True)
class Schedule:
    """Works out which rows, and how many batches, one rank of an indexed stream has in an epoch."""

    total: int  # records in the subset
    rank: int
    world_size: int
    even: bool
    batch_size: int
    drop_remainder: bool

    def epoch(self, position: Position, batches: range | None = None) -> RankEpoch:
        """Return the rest of the epoch from `position` on, or only some `batches` of that rest."""
        history = continued(position.history, self.world_size)
        remainder = Remainder(self.total, history, self.even)
        start = history[-1][1]
        if self.drop_remainder:
            shortest = len(remainder) // self.world_size
            end = start + max(shortest - start, 0) // self.batch_size * self.batch_size
        else:
            end = max(len(cut(len(remainder), self.world_size, 0, self.even)), start)
        stop = end
        if batches is not None:
            start, stop = (
                min(start + batch * self.batch_size, end) for batch in (batches.start, batches.stop)
            )
        rows = cut(len(remainder), self.world_size, self.rank, self.even)[start:stop]
        history = (*history[:-1], (self.world_size, start))
        return RankEpoch(
            position.epoch, history, remainder.first_world_size, remainder.segments(rows), stop, stop == end
        )

    def batches_left(self, position: Position, epochs_end: int) -> int:
        if position.epoch >= epochs_end:
            return 0
        whole = self.epoch(Position(0)).batches(self.batch_size)
        return self.epoch(position).batches(self.batch_size) + whole * (epochs_end - position.epoch - 1)
