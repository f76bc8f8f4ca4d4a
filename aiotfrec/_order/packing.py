"""Which rows of a group share a packed row, and where. Saved states depend on these choices."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._native import backend, kernels
from .._options import Pack
from .._ragged import splits_of
from .blocks import Ints
from .hashing import permutation

_PROBES = 8  # TFR_PROBES in packing.h


class Packing(NamedTuple):
    """Segments of rows, in their packed order. Packed row `i` has segments `splits[i]` to `splits[i + 1]`."""

    rows: Ints  # that each segment is a part of
    offsets: Ints  # of each segment in its row
    lengths: Ints  # [columns, segments]
    splits: Ints


def plan_packing(
    lengths: Ints, widths: Ints, pack: Pack, order: Ints, seed: int | None, as_in_version_2: bool = False
) -> Packing:
    """Pack rows of `lengths[column, row]`, taken in `order`. With a `seed`, permute the packed rows.

    Groups that were open in states of version 2 are permuted only after best fit, and are otherwise
    left as they were packed.

    A row that is too long is truncated, unless it is to be split.
    """
    rows = order[lengths.max(axis=0)[order] > 0]
    lengths, width = lengths[:, rows], int(widths[0])
    if pack.concatenate:
        return _concatenated(rows, lengths, width, None if as_in_version_2 else seed)
    if pack.overflow == "split":
        pieces = -(-lengths[0] // width)
        offsets = (np.arange(pieces.sum()) - np.repeat(splits_of(pieces)[:-1], pieces)) * width
        rows, lengths = np.repeat(rows, pieces), np.repeat(lengths, pieces, axis=1) - offsets
    else:
        offsets = np.zeros(len(rows), np.int64)
    lengths = np.minimum(lengths, widths[:, None])

    # The column that fills its width soonest decides what "longest" and "best" mean.
    columns = np.argsort(-lengths.sum(axis=1) / widths, kind="stable")
    longest_first = np.lexsort(-lengths[columns[::-1]])
    bins = np.zeros(len(rows), np.int64)
    sizes = np.ascontiguousarray(lengths[columns][:, longest_first].T)
    fit = kernels.best_fit if backend == "native" else best_fit
    count = fit(sizes, widths[columns], min(pack.max_segments or len(rows), len(rows)), bins)
    if seed is None and as_in_version_2:
        places, counts = np.argsort(bins, kind="stable"), np.bincount(bins, minlength=count)
    else:
        places, counts = arranged(longest_first, bins, count, seed)
    chosen = longest_first[places]
    return Packing(rows[chosen], offsets[chosen], lengths[:, chosen], splits_of(counts))


def arranged(items: Ints, bins: Ints, count: int, seed: int | None) -> tuple[Ints, Ints]:
    """Put `count` bins in order. Return places in `items`, bin after bin, and how many each bin has.

    With a `seed` the bins are permuted. Without one, they and their items come by their first items' numbers.
    """
    if seed is None:
        firsts = np.full(count, len(items))
        np.minimum.at(firsts, bins, items)
        bins = np.argsort(np.argsort(firsts))[bins]
        return np.lexsort([items, bins]), np.bincount(bins, minlength=count)
    bins = permutation(count, seed)[bins]
    return np.argsort(bins, kind="stable"), np.bincount(bins, minlength=count)


def _concatenated(rows: Ints, lengths: Ints, width: int, seed: int | None) -> Packing:
    """Lay the rows end to end, and cut a segment wherever a row or a packed row begins."""
    row_starts = splits_of(lengths[0])
    total = int(row_starts[-1])
    cuts = np.arange(0, total, width)
    starts = np.union1d(row_starts[:-1], cuts)
    owners = row_starts.searchsorted(starts, "right") - 1
    sizes = np.tile(np.diff(starts, append=total), (len(lengths), 1))
    chosen, counts = arranged(np.arange(len(starts)), starts // width, len(cuts), seed)
    return Packing(
        rows[owners][chosen], (starts - row_starts[owners])[chosen], sizes[:, chosen], splits_of(counts)
    )


def best_fit(sizes: Ints, widths: Ints, max_segments: int, bins: Ints) -> int:
    """The portable twin of `tfr_best_fit`."""
    rooms: list[list[int]] = []  # of each bin, in each column
    segments: list[int] = []
    stacks: dict[int, list[int]] = {}  # the open bins, by their room in the first column
    levels: list[int] = []  # the keys of `stacks`, in order
    least = sizes.min(axis=0, initial=widths.max()).tolist()

    def candidates(size: int) -> Iterator[int]:
        for index in range(bisect_left(levels, size), len(levels)):
            yield from islice(reversed(stacks[levels[index]]), _PROBES)

    for item, size in enumerate(sizes.tolist()):
        fitting = (bin for bin in candidates(size[0]) if all(map(int.__le__, size, rooms[bin])))
        bin = bins[item] = next(fitting, len(rooms))
        if bin == len(rooms):
            rooms.append(widths.tolist())
            segments.append(0)
        else:
            stacks[level := rooms[bin][0]].remove(bin)
            if not stacks[level]:
                del stacks[level]
                levels.remove(level)
        room = rooms[bin] = list(map(int.__sub__, rooms[bin], size))
        segments[bin] += 1
        if segments[bin] < max_segments and all(map(int.__le__, least, room)):
            if room[0] not in stacks:
                insort(levels, room[0])
            stacks.setdefault(room[0], []).append(bin)
    return len(rooms)
