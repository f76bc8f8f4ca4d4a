"""Where a group of rows closes, and the seeds of a row stream. docs/rows.md describes the order."""

import hashlib
from typing import NamedTuple

from .blocks import Ints
from .hashing import key


class GroupSize(NamedTuple):
    """What a group holds, or the amount at which it closes."""

    rows: int
    value_bytes: float


def records_that_close(room: GroupSize, rows_before: Ints, bytes_before: Ints, first: int) -> int | None:
    """Return the end of the records, from `first` on, that use up a group's `room`; None if all leave some.

    Both arrays are running totals for each record, and start at 0.
    """

    def end_of(before: Ints, amount: float) -> int:
        # In Python's numbers, since a limit may be infinite, or beyond int64.
        return int(before.searchsorted(min(before.item(first) + amount, before.item(-1) + 1)))

    end = min(end_of(rows_before, room.rows), end_of(bytes_before, room.value_bytes))
    return end if end < len(rows_before) else None


def source_seed(seed: int, name: str | None) -> int:
    """Return the seed of a mix's source. It goes by the name, so other sources may come and go."""
    if name is None:
        return seed
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return key(seed, int.from_bytes(digest, "little"))
