"""The order of one indexed epoch. docs/shuffling.md describes the scheme."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._options import Shuffle
from .._ragged import splits_of
from .blocks import BlockRead, BlockTable, Ints, last_of_run
from .hashing import Purpose, key, permutation
from .shares import Segment, cut
from .subset import Subset

_UNSHUFFLED_BLOCKS = 256  # made at a time


@dataclass(frozen=True)
class Window:
    """Blocks to read. All their records are permuted by `seed` (if any), and those at `rows` are given."""

    reads: list[BlockRead]
    seed: int | None = None
    rows: range | None = None


class _Blocks(NamedTuple):
    """Blocks in order, each with the rows `[lows, highs)` of the subset that it contributes."""

    blocks: Ints
    lows: Ints
    highs: Ints
    runs: Ints

    def at(self, which: "slice | Ints") -> "_Blocks":
        return _Blocks(*(column[which] for column in self))


class EpochPlan:
    """Lays the runs out once, then gives the windows of any rank."""

    def __init__(
        self, table: BlockTable, subset: Subset, shuffle: Shuffle | None, even: bool, epoch: int
    ) -> None:
        self._table, self._subset, self._shuffle, self._even, self._epoch = (
            table,
            subset,
            shuffle,
            even,
            epoch,
        )
        self._run_starts = table.run_starts(shuffle is None, shuffle.run_bytes if shuffle else None)
        count = len(self._run_starts) - 1
        self._offset = 0
        if shuffle:
            self._order = permutation(count, key(Purpose.RUNS, shuffle.seed, epoch))
            self._offset = key(Purpose.OFFSET, shuffle.seed, epoch) % max(len(subset), 1)
        else:
            self._order = np.arange(count)
        self._run_rows = splits_of(np.diff(self._rows_before(self._run_starts))[self._order])

    def windows(self, world_size: int, segment: Segment) -> Iterator[Window]:
        """Yield the windows that hold a segment of what one of `world_size` ranks was dealt."""
        share = cut(len(self._subset), world_size, segment.rank, self._even)
        if not self._shuffle:
            chosen = self._blocks(share[segment.start : segment.stop])
            lasts = last_of_run(chosen.blocks, chosen.runs)
            for start in range(0, len(lasts), _UNSHUFFLED_BLOCKS):
                part = slice(start, start + _UNSHUFFLED_BLOCKS)
                yield Window(self._block_reads(chosen.at(part), lasts[part]))
            return

        chosen = self._blocks(share)
        chosen = chosen.at(_interleaved(chosen.runs, self._shuffle.interleave))
        sizes = self._table.ends_of(chosen.blocks) - self._table.offsets[chosen.blocks]
        edges = _window_edges(sizes, self._shuffle.window_bytes)
        rows = splits_of(chosen.highs - chosen.lows)[edges]
        first, stop = int(rows.searchsorted(segment.start, "right")) - 1, int(rows.searchsorted(segment.stop))
        chosen = chosen.at(slice(edges[first], edges[stop]))
        lasts = last_of_run(chosen.blocks, chosen.runs)
        for number in range(first, stop):
            part = slice(edges[number] - edges[first], edges[number + 1] - edges[first])
            low, high = int(rows[number]), int(rows[number + 1])
            yield Window(
                self._block_reads(chosen.at(part), lasts[part]),
                window_seed(self._shuffle, self._epoch, segment.rank, number),
                range(max(segment.start, low) - low, min(segment.stop, high) - low),
            )

    def _rows_before(self, blocks: Ints) -> Ints:
        """Count the subset's records that come before each block, in file order."""
        return self._subset.rows_before(self._table.firsts[blocks])

    def _blocks(self, rows: range) -> _Blocks:
        """Find rows of the laid-out runs, counted from the offset and wrapping around."""
        total = len(self._subset)
        start = (rows.start + self._offset) % total
        head = self._stretch(start, min(start + len(rows), total))
        if start + len(rows) <= total:
            return head
        tail = self._stretch(0, start + len(rows) - total)
        tail = tail._replace(runs=tail.runs + len(self._order))  # A run that is in both is read twice.
        return _Blocks(*map(np.concatenate, zip(head, tail, strict=True)))

    def _stretch(self, start: int, stop: int) -> _Blocks:
        first, last = (
            int(self._run_rows.searchsorted(start, "right")) - 1,
            int(self._run_rows.searchsorted(stop)),
        )
        order = self._order[first:last]
        lengths = self._run_starts[order + 1] - self._run_starts[order]
        blocks = np.repeat(self._run_starts[order] - splits_of(lengths)[:-1], lengths)
        blocks += np.arange(len(blocks))
        lows, highs = self._rows_before(blocks), self._rows_before(blocks + 1)
        laid = splits_of(highs - lows) + self._run_rows[first]
        lows += np.maximum(start - laid[:-1], 0)
        highs -= np.maximum(laid[1:] - stop, 0)
        return _Blocks(blocks, lows, highs, np.repeat(np.arange(first, last), lengths)).at(
            np.flatnonzero(lows < highs)
        )

    def _block_reads(self, chosen: _Blocks, last_blocks: Ints) -> list[BlockRead]:
        step = self._subset.step
        starts = self._subset.records_at(chosen.lows) - self._table.firsts[chosen.blocks]
        stops = starts + (chosen.highs - chosen.lows - 1) * step + 1
        keeps = [
            range(start, stop, step) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
        ]
        return self._table.reads(chosen.blocks, keeps, chosen.runs, last_blocks)


def window_seed(shuffle: Shuffle, epoch: int, rank: int, number: int) -> int:
    return key(Purpose.WINDOW, shuffle.seed, epoch, rank, number)


def _interleaved(runs: Ints, width: int) -> "slice | Ints":
    """Order blocks by taking one in turn from `width` runs. One that ends is replaced at the back."""
    starts = np.flatnonzero(np.diff(runs, prepend=-1))
    if len(starts) == len(runs):
        return slice(None)
    waiting = zip(map(int, starts), map(int, np.append(starts[1:], len(runs))), strict=True)

    def turns() -> Iterator[int]:
        active = deque(islice(waiting, width))
        while active:
            block, stop = active.popleft()
            yield block
            active.extend([(block + 1, stop)] if block + 1 < stop else islice(waiting, 1))

    return np.fromiter(turns(), np.int64, len(runs))


def _window_edges(sizes: Ints, window_bytes: int) -> list[int]:
    """A window closes after the block that brings it to `window_bytes`."""
    before = splits_of(sizes)
    window_bytes = min(window_bytes, int(before[-1]))
    edges = [0]
    while edges[-1] < len(sizes):
        edges.append(min(int(before.searchsorted(before[edges[-1]] + window_bytes)), len(sizes)))
    return edges
