"""Where a group of rows closes, and the seeds of a row stream. docs/rows.md describes the order."""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from .._ragged import splits_of
from .blocks import Ints
from .hashing import key
from .mixing import Sizes

ROW_BYTES = 24  # that a row counts beside its values: its split, its place in the order, and so on
CARRIED_ROWS = 8  # In an endless stream, a group that cannot fill so many packed rows outlasts its epoch.
_ROWS_PER_RECORD = 8  # So a group of 8,192 rows needs 1,024 records, however many rows each gives.


class GroupSize(NamedTuple):
    """What a group holds; or the size at which it closes: at `bytes`, or at both `rows` and `records`."""

    rows: int
    records: int  # that gave a row
    bytes: float


def closing_size(sizes: Sizes, by_rows_alone: bool) -> GroupSize:
    if by_rows_alone:
        return GroupSize(sizes.rows, 0, math.inf)
    return GroupSize(sizes.rows, sizes.rows // _ROWS_PER_RECORD, sizes.window_bytes)


def running_sizes(rows_before: Ints, value_bytes_before: Ints) -> Ints:
    """Return the fields of a `GroupSize` as running totals, for each record and from 0."""
    return np.stack(
        [rows_before, splits_of(np.diff(rows_before) > 0), value_bytes_before + ROW_BYTES * rows_before]
    )


def records_that_close(size: GroupSize, limit: GroupSize, totals: Ints, first: int) -> int | None:
    """Return the end of the records, from `first` on, that bring a group to `limit`; None if all do not."""
    # In Python's numbers, since a limit may be infinite, or beyond int64.
    by_rows, by_records, by_bytes = (
        int(before.searchsorted(min(before.item(first) + most - held, before.item(-1) + 1)))
        for before, most, held in zip(totals, limit, size, strict=True)
    )
    end = min(max(by_rows, by_records), by_bytes)
    return end if end < totals.shape[1] else None


def source_seed(seed: int, name: str | None) -> int:
    """Return the seed of a mix's source. It goes by the name, so other sources may come and go."""
    if name is None:
        return seed
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return key(seed, int.from_bytes(digest, "little"))
