"""Packing a group's values, as `_order.packing` plans it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._format.decode.engines import Empty
from .._native import backend, kernels
from .._options import Pack, cuts_rows
from .._order.blocks import Ints
from .._order.packing import plan_packing
from .._ragged import Array, Ragged, splits_of
from .columns import Columns, PadValues, Path, join_column, name_of
from .layout import MismatchError

_SUFFIXES = ("", "_segment_ids", "_positions")


class Misfit(NamedTuple):
    """A row that cannot be packed."""

    row: int
    problem: str
    too_long: str | None  # the column, if that is the problem


def widths_of(pack: Pack, columns: Columns, pads: PadValues) -> Ints:
    """Return each column's packed length, or raise a `MismatchError` if the columns cannot be packed."""
    names = list(map(name_of, columns))
    for name, (path, column) in zip(names, columns.items(), strict=True):
        if path in pads or not isinstance(column, Ragged) or isinstance(column.values, Ragged):
            raise MismatchError(
                f"pack needs every column to be a one-level Ragged, as a VarLenFeature or a list of "
                f"1-D arrays from flat_map is, but column {name!r} is not"
            )
        if taken := next((name + suffix for suffix in _SUFFIXES[1:] if name + suffix in names), None):
            raise MismatchError(f"pack adds the column {taken!r}, but the rows have that already")
    if isinstance(pack.length, int):
        return np.full(len(names), pack.length)
    if pack.length.keys() != set(names):
        raise MismatchError(f"Pack has lengths for {list(pack.length)}, but the columns are {names}")
    return np.array([pack.length[name] for name in names])


def first_misfit(pack: Pack, columns: Columns, pads: PadValues) -> Misfit | None:
    widths, names = widths_of(pack, columns, pads), list(map(name_of, columns))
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

    def __init__(self, parts: Sequence[Columns], pack: Pack, order: Ints, seed: int | None) -> None:
        self._paths, self._widths = list(parts[0]), widths_of(pack, parts[0], {})
        columns = [[part[path] for part in parts] for path in self._paths]
        lengths = np.stack([np.concatenate([part.row_lengths for part in column]) for column in columns])
        plan = self._plan = plan_packing(lengths, self._widths, pack, order, seed)
        self.truncated = 0 if cuts_rows(pack) else int((lengths > self._widths[:, None]).any(axis=0).sum())
        owners = np.repeat(np.arange(len(parts)), list(map(len, columns[0])))[plan.rows]
        self._values: list[tuple[Array, ...]] = []
        self._segments: list[Ints] = []  # for each column: the part, start and length of each segment
        for column, sizes in zip(columns, plan.lengths, strict=True):
            values = tuple(np.ascontiguousarray(part.values) for part in column)
            starts = np.concatenate([part.row_splits[:-1] for part in column])[plan.rows] + plan.offsets
            segments = np.stack([owners, starts, sizes], axis=1)
            if backend != "native" or _model(values).dtype.hasobject:
                segments[:, 1] += splits_of(list(map(len, values)))[owners]
                values = (join_column(values),)
            self._values.append(values)
            self._segments.append(segments)
        self.row_bytes = sum(
            width * (_model(values)[:1].nbytes + 8)
            for width, values in zip(self._widths.tolist(), self._values, strict=True)
        )

    def __len__(self) -> int:
        return len(self._plan.splits) - 1

    def cells(self, start: int, stop: int) -> tuple[int, int]:
        """Return how many places these rows have, and how many of those are padding."""
        cells, splits = (stop - start) * int(self._widths.sum()), self._plan.splits
        return cells, cells - int(self._plan.lengths[:, splits[start] : splits[stop]].sum())

    def take(self, start: int, stop: int, empty: Empty) -> Columns:
        splits = self._plan.splits[start : stop + 1]
        packed: Columns = {}
        for path, width, values, segments in zip(
            self._paths, self._widths.tolist(), self._values, self._segments, strict=True
        ):
            model, shape = _model(values), (stop - start, width)
            arrays = (
                empty((*shape, *model.shape[1:]), model.dtype),
                empty(shape, np.int32),
                empty(shape, np.int32),
            )
            fill = kernels.fill_packed if backend == "native" and not model.dtype.hasobject else fill_packed
            fill(values, segments, splits, *arrays)
            packed |= {
                _with_suffix(path, suffix): array for suffix, array in zip(_SUFFIXES, arrays, strict=True)
            }
        return packed


def _model(values: Sequence[Array]) -> Array:
    """Return a part that has the column's dtype, which one with no values may lack."""
    return next((part for part in values if len(part)), values[0])


def _with_suffix(path: Path, suffix: str) -> Path:
    return (*path[:-1], f"{path[-1]}{suffix}") if suffix else path


def fill_packed(
    parts: tuple[Array, ...], segments: Ints, splits: Ints, values: Array, ids: Any, positions: Any, /
) -> None:
    """The portable twin of `tfr_fill_packed`, for one part. It also takes objects."""
    _, starts, lengths = segments[splits[0] : splits[-1]].T
    splits, ends = splits - splits[0], splits_of(lengths)
    used = np.arange(ids.shape[1]) < np.diff(ends[splits])[:, None]
    inside = np.arange(ends[-1]) - np.repeat(ends[:-1], lengths)
    numbers = np.arange(len(lengths)) - np.repeat(splits[:-1], np.diff(splits)) + 1
    values[...], ids[...], positions[...] = b"" if values.dtype.hasobject else 0, 0, 0
    values[used] = parts[0][inside + np.repeat(starts, lengths)]
    ids[used], positions[used] = np.repeat(numbers, lengths), inside
