"""Packing a group's values, as `_order.packing` plans it."""

from collections.abc import Sequence

import numpy as np

from .._format.decode.engines import Empty
from .._options import Pack, cuts_rows
from .._order.blocks import Ints
from .._order.packing import plan_packing
from .columns import Columns, name_of, with_suffix
from .layout import MismatchError
from .padding import POSITIONS, SEGMENT_IDS
from .sequences import Misfit, Sequences, check_sequences, pad_for


def widths_of(pack: Pack, columns: Columns) -> Ints:
    """Return each column's packed length, or raise a `MismatchError` if `pack` has other columns."""
    names = list(map(name_of, columns))
    if isinstance(pack.length, int):
        return np.full(len(names), pack.length)
    if pack.length.keys() != set(names):
        raise MismatchError(f"Pack has lengths for {list(pack.length)}, but the columns are {names}")
    return np.array([pack.length[name] for name in names])


def tokens_of(pack: Pack, columns: Columns) -> Ints:
    """Return how many places these rows fill, in each column."""
    lengths = np.stack([column.row_lengths for column in columns.values()])
    kept: Ints = lengths if cuts_rows(pack) else np.minimum(lengths, widths_of(pack, columns)[:, None])
    return np.asarray(kept.sum(axis=1))


def first_misfit(pack: Pack, columns: Columns) -> Misfit | None:
    """Return a row that does not fit, or raise a `MismatchError` if the columns cannot be packed."""
    check_sequences("pack", columns, pack.pad)
    widths, names = widths_of(pack, columns), list(map(name_of, columns))
    for taken in {name + suffix for name in names for suffix in (SEGMENT_IDS, POSITIONS)}.intersection(names):
        raise MismatchError(f"pack adds the column {taken!r}, but the rows have that already")
    lengths = np.stack([column.row_lengths for column in columns.values()])
    if cuts_rows(pack):
        for row in (lengths != lengths[0]).any(axis=0).nonzero()[0][:1].tolist():
            option = "concatenate=True" if pack.concatenate else 'overflow="split"'
            found = dict(zip(names, lengths[:, row].tolist(), strict=True))
            return Misfit(row, f"{option} needs columns of equal lengths, but a row has {found}", None)
    elif pack.overflow == "raise":
        for row, column in np.argwhere((lengths > widths[:, None]).T)[:1].tolist():
            problem = (
                f"a row of {lengths[column, row]} values does not fit in a length of {widths[column]}; "
                'raise the length, or pass Pack(overflow="truncate") or "split"'
            )
            return Misfit(row, problem, names[column])
    return None


class PackedGroup:
    """A group's packed rows. They are filled in on request, straight from the parts of the group."""

    def __init__(
        self, parts: Sequence[Columns], pack: Pack, order: Ints, seed: int | None, as_in_version_2: bool
    ) -> None:
        self._pad, self._widths = pack.pad, widths_of(pack, parts[0])
        self._columns = {path: Sequences([part[path] for part in parts]) for path in parts[0]}
        columns = list(self._columns.values())
        lengths = np.stack([column.lengths for column in columns])
        plan = self._plan = plan_packing(lengths, self._widths, pack, order, seed, as_in_version_2)
        self.truncated = 0 if cuts_rows(pack) else int((lengths > self._widths[:, None]).any(axis=0).sum())
        self._segments = [
            column.segments(plan.rows, plan.offsets, sizes)
            for column, sizes in zip(columns, plan.lengths, strict=True)
        ]
        self.row_bytes = int(self._widths @ [column.model.nbytes + 8 for column in columns])

    def __len__(self) -> int:
        return len(self._plan.splits) - 1

    def cells(self, start: int, stop: int) -> tuple[int, int]:
        """Return how many places these rows have, and how many of those are padding."""
        cells, splits = (stop - start) * int(self._widths.sum()), self._plan.splits
        return cells, cells - int(self._plan.lengths[:, splits[start] : splits[stop]].sum())

    def take(self, start: int, stop: int, empty: Empty) -> Columns:
        splits = self._plan.splits[start : stop + 1]
        packed: Columns = {}
        for (path, column), width, segments in zip(
            self._columns.items(), self._widths.tolist(), self._segments, strict=True
        ):
            pad = pad_for(self._pad, name_of(path), column.model.dtype)
            paths = path, with_suffix(path, SEGMENT_IDS), with_suffix(path, POSITIONS)
            packed.update(zip(paths, column.fill(segments, splits, width, pad, empty), strict=True))
        return packed
