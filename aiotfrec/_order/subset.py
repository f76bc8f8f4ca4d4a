"""The records of a data set that a stream is limited to."""

from collections.abc import Sequence

import numpy as np

from .._ragged import splits_of
from .blocks import Ints


class Subset:
    """Ranges of record numbers, which ascend and have one step. A *row* is a record's number among them.

    No two of the ranges may reach into one file, so the rows of a block are always evenly spaced records.
    """

    def __init__(self, records: int, slices: Sequence[slice] = ()) -> None:
        ranges = [range(records)[part] for part in slices or [slice(None)]]
        self.step = ranges[0].step
        self._starts = np.array([part.start for part in ranges], np.int64)
        self._first_rows = splits_of(list(map(len, ranges)))

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def rows_before(self, records: Ints) -> Ints:
        """Count the rows that come before each of these record numbers."""
        part = np.maximum(self._starts.searchsorted(records, "right") - 1, 0) if len(self._starts) > 1 else 0
        rows = records - (self._starts[part] - self.step + 1)
        rows //= self.step
        rows += self._first_rows[part]
        return np.clip(rows, 0, self._first_rows[part + 1], out=rows)

    def records_at(self, rows: Ints) -> Ints:
        part = self._first_rows.searchsorted(rows, "right") - 1
        return self._starts[part] + (rows - self._first_rows[part]) * self.step
