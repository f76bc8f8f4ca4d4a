"""Where an item's rows stand in the data. A `Position` is only worked out when someone asks for it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._format.records import paths_of
from .._order.state import Position
from .._storage.names import listed


class Excerpt(NamedTuple):
    """Consecutive records of one `RecordBatch`, from number `first` on, without their data."""

    position_after: Callable[[int], Position]
    first: int
    paths: list[str]
    refs: NDArray[np.int64]


class PositionMap:
    """Maps an item's places to positions in the epoch, and to files."""

    def __init__(self, excerpts: Sequence[Excerpt]) -> None:
        self._excerpts = excerpts
        self._ends = list(accumulate(len(excerpt.refs) for excerpt in excerpts))

    def __len__(self) -> int:
        return self._ends[-1]

    @staticmethod
    def joined(maps: Sequence["PositionMap"]) -> "PositionMap":
        return PositionMap([excerpt for part in maps for excerpt in part._excerpts])

    def after(self, places: int) -> Position:
        index = bisect_left(self._ends, places)
        position_after, first, _, refs = self._excerpts[index]
        return position_after(first + places - (self._ends[index] - len(refs)))

    def files(self, start: int, stop: int) -> str:
        """Name the files of these places, for an error message."""
        paths: dict[str, None] = {}
        for excerpt, end in zip(self._excerpts, self._ends, strict=True):
            base = end - len(excerpt.refs)
            refs = excerpt.refs[max(start - base, 0) : max(stop - base, 0)]
            paths |= dict.fromkeys(paths_of(excerpt.paths, refs))
        return listed(list(paths), str) or "no file"


@dataclass(slots=True)
class BatchPosition:
    """The places `[start, stop)` of a `PositionMap`, wrapped with the batcher's own counters."""

    positions: PositionMap
    start: int
    stop: int
    epoch: int
    step: int  # the batch's number, across epochs and resumes
    records: int  # in this stream's batches so far, with this one and without repeats

    def after(self) -> Position:
        return self.positions.after(self.stop)

    def __str__(self) -> str:
        return f"batch {self.step} (epoch {self.epoch}), from {self.positions.files(self.start, self.stop)}"
