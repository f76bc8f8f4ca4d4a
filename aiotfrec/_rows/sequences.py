"""Columns of sequences, as `pack` and `bucket` take them, and copying their values into fixed shapes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._format.decode.engines import Empty
from .._native import backend, kernels
from .._order.blocks import Ints
from .._ragged import Array, Ragged, splits_of, unchecked_ragged
from .columns import Columns, join_column, name_of
from .layout import MismatchError


class Misfit(NamedTuple):
    """A row that `pack` or `bucket` cannot take."""

    row: int
    problem: str
    too_long: str | None  # the column, if that is the problem


def as_sequences(columns: Columns, names: Collection[str] | None) -> Columns:
    """Make a `Ragged` of each array whose second axis is the sequence: of those `names`, or of all."""
    return columns | {
        path: unchecked_ragged(
            column.reshape(len(column) * column.shape[1], *column.shape[2:]),
            np.arange(len(column) + 1) * column.shape[1],
        )
        for path, column in columns.items()
        if isinstance(column, np.ndarray) and column.ndim > 1 and (names is None or name_of(path) in names)
    }


def check_sequences(option: str, columns: Columns, pad: Any) -> None:
    """Raise a `MismatchError` unless the columns are sequences, which `pad` can fill."""
    for path, column in columns.items():
        name = name_of(path)
        if not isinstance(column, Ragged) or isinstance(column.values, Ragged):
            raise MismatchError(
                f"{option} needs a sequence in each row of column {name!r}: a one-level Ragged, as a "
                "VarLenFeature or a list of arrays is, or an array whose second axis is the sequence"
            )
        value, dtype = pad_for(pad, name, column.dtype), column.dtype
        if len(column.values) and not dtype.hasobject:
            with np.errstate(all="ignore"):
                fits = not isinstance(value, bytes | str) and (
                    value == 0 or dtype.kind in "fc" or np.array(value).astype(dtype).item() == value
                )
            if not fits:
                raise MismatchError(f"column {name!r} is {dtype}, which cannot hold the pad {value!r}")
    names = list(map(name_of, columns))
    if isinstance(pad, Mapping) and not pad.keys() <= set(names):
        raise MismatchError(f"pad has values for {list(pad)}, but the columns that {option} pads are {names}")


def pad_for(pad: Any, name: str, dtype: np.dtype[Any]) -> Any:
    """Return one column's value, given the `pad` of a `Pack` or `Bucket`."""
    value = pad.get(name, 0) if isinstance(pad, Mapping) else pad
    return b"" if dtype.hasobject and not isinstance(value, bytes | str) else value


class Sequences:
    """One column of a group. Its values stay in the parts that they came in, until `fill` copies some."""

    def __init__(self, parts: Sequence[Ragged]) -> None:
        values = [np.ascontiguousarray(part.values) for part in parts]
        self.lengths = np.concatenate([part.row_lengths for part in parts])
        # A part with no values may lack the column's dtype.
        self.model = next((part for part in values if len(part)), values[0])[:1]
        self._owners = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        self._starts = np.concatenate([part.row_splits[:-1] for part in parts])
        self._is_native = backend == "native" and not self.model.dtype.hasobject
        if not self._is_native:
            self._starts += splits_of(list(map(len, values)))[self._owners]
            values = [join_column(values)]
        self._values = tuple(values)

    def segments(self, rows: Ints, offsets: Ints | int, lengths: Ints) -> Ints:
        """Return the part, start and length of a range in each of `rows`."""
        return np.stack([self._owners[rows], self._starts[rows] + offsets, lengths], axis=1)

    def fill(
        self, segments: Ints, splits: Ints, width: int, pad: Any, empty: Empty
    ) -> tuple[Array, Array, Array]:
        """Lay `segments[splits[i]:splits[i + 1]]` into row `i`. Return values, ids and positions."""
        shape = len(splits) - 1, width
        values = empty((*shape, *self.model.shape[1:]), self.model.dtype)
        ids, positions = empty(shape, np.int32), empty(shape, np.int32)
        if values.size:
            fill = kernels.fill_packed if self._is_native else fill_packed
            fill(self._values, segments, splits, values, ids, positions)
            if pad != 0:
                values[ids == 0] = pad
        return values, ids, positions


def fill_packed(
    parts: tuple[Array, ...], segments: Ints, splits: Ints, values: Array, ids: Any, positions: Any, /
) -> None:
    """The portable twin of `tfr_fill_packed`, for one part. It also takes objects."""
    _, starts, lengths = segments[splits[0] : splits[-1]].T
    splits, ends = splits - splits[0], splits_of(lengths)
    used = np.arange(ids.shape[1]) < np.diff(ends[splits])[:, None]
    inside = np.arange(ends[-1]) - np.repeat(ends[:-1], lengths)
    numbers = np.arange(len(lengths)) - np.repeat(splits[:-1], np.diff(splits)) + 1
    values[...], ids[...], positions[...] = 0, 0, 0
    values[used] = parts[0][inside + np.repeat(starts, lengths)]
    ids[used], positions[used] = np.repeat(numbers, lengths), inside
