"""Columns that were decoded straight into padded batches, which saves copying each value twice."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._ragged import Array, Ragged, splits_of, take_ranges


class Batching(NamedTuple):
    """How the rows are expected to be cut: `first` of them, then `size` at a time."""

    first: int
    size: int

    def starts(self, rows: int) -> list[int]:
        return [0, *range(self.first, rows, self.size)] if rows else []


def padded_lengths(lengths: NDArray[np.int64], batching: Batching) -> NDArray[np.int64]:
    """Return, for each row, the length of the longest row in its batch."""
    starts = batching.starts(len(lengths))
    if not starts:
        return lengths
    return np.repeat(np.maximum.reduceat(lengths, starts), np.diff([*starts, len(lengths)]))


class Padded:
    """A column that the C decoder has padded already: each batch to its longest row, one after another.

    A skipped record moves the cuts. So any other slice can be had too, as a `Ragged` copy.
    """

    def __init__(self, steps: Array, row_splits: NDArray[np.int64], batching: Batching) -> None:
        """`row_splits` count the steps without the padding."""
        self._steps, self._lengths = steps, np.diff(row_splits)
        count = len(self._lengths)
        starts = batching.starts(count)
        self._cuts = set(zip(starts, [*starts[1:], count], strict=False))
        self._places = splits_of(padded_lengths(self._lengths, batching))

    def batch(self, cut: slice) -> tuple[Array, NDArray[np.int64]] | None:
        """Return the padded rows and their lengths, if `cut` is one of the expected batches."""
        if (cut.start, cut.stop) not in self._cuts:
            return None
        steps, rows = self._steps[self._places[cut.start] : self._places[cut.stop]], cut.stop - cut.start
        return steps.reshape(rows, len(steps) // rows, *steps.shape[1:]), self._lengths[cut]

    def __getitem__(self, rows: slice | Array) -> Ragged:
        return take_ranges(self._steps, self._places[:-1][rows], self._lengths[rows])
