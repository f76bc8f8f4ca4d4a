"""Dealing an epoch's rows to ranks, and dealing the rest anew when their number changes."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from .hashing import Purpose, key, permutation

History = tuple[tuple[int, int], ...]  # (world size, rows consumed by each rank), oldest first


class Segment(NamedTuple):
    """Rows `[start, stop)` of what `rank` was dealt at the start of the epoch."""

    rank: int
    start: int
    stop: int


def cut(total: int, world_size: int, rank: int, even: bool) -> range:
    """Return a rank's contiguous share of `range(total)`. If uneven, the first ranks get one more."""
    size, extra = divmod(total, world_size)
    extra = 0 if even else extra
    return range(rank * size + min(rank, extra), (rank + 1) * size + min(rank + 1, extra))


def rank_in_turn(total: int, world_size: int, rank: int, epoch: int) -> int:
    """Return whose share a rank of a row stream takes. With too few to go round, the ranks take turns."""
    return (rank - epoch * total) % world_size if total < world_size else rank


def files_of_rank(count: int, world_size: int, rank: int, seed: int | None, epoch: int) -> list[int]:
    """Without an index, ranks are dealt whole files."""
    order = range(count) if seed is None else permutation(count, key(Purpose.RUNS, seed, epoch)).tolist()
    share = cut(count, world_size, rank, even=False)
    return list(order[share.start : share.stop])


def continued(history: History, world_size: int) -> History:
    """Return the history with a last entry for `world_size`."""
    history = tuple(entry for entry in history if entry[1])
    return history if history and history[-1][0] == world_size else (*history, (world_size, 0))


class Remainder:
    """The rows that the last world size of `history` divides among its ranks."""

    def __init__(self, total: int, history: History, even: bool) -> None:
        self.first_world_size = first = history[0][0]
        self._set([Segment(rank, 0, len(cut(total, first, rank, even))) for rank in range(first)])
        for world_size, consumed in history[:-1]:
            tails = (cut(len(self), world_size, rank, even)[consumed:] for rank in range(world_size))
            self._set([segment for tail in tails for segment in self.segments(tail)])

    def __len__(self) -> int:
        return self._starts[-1]

    def segments(self, rows: range) -> list[Segment]:
        found = []
        position, index = rows.start, bisect_right(self._starts, rows.start) - 1
        while position < rows.stop:
            segment, shift = self._segments[index], self._segments[index].start - self._starts[index]
            stop = min(rows.stop, self._starts[index + 1])
            found.append(Segment(segment.rank, position + shift, stop + shift))
            position, index = stop, index + 1
        return found

    def _set(self, segments: Sequence[Segment]) -> None:
        self._segments = [segment for segment in segments if segment.stop > segment.start]
        self._starts = list(
            accumulate((segment.stop - segment.start for segment in self._segments), initial=0)
        )
