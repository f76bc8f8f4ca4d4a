"""Rows of different lengths."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]


class Ragged:
    """Rows of different lengths: row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    `values` is an array or, for rows of rows, another `Ragged`.
    """

    __slots__ = ("row_splits", "values")
    values: Any
    row_splits: NDArray[np.int64]

    def __init__(self, values: "ArrayLike | Ragged", row_splits: ArrayLike) -> None:
        if isinstance(values, list | tuple) and values and isinstance(values[0], bytes):
            values = object_array(values)  # numpy's own string types drop trailing NULs.
        self.values = values if isinstance(values, Ragged) else np.asarray(values)
        splits = self.row_splits = np.asarray(row_splits, np.int64)
        ends = (splits[0], splits[-1]) if splits.ndim == 1 and len(splits) else None
        if ends != (0, len(self.values)) or (splits[1:] < splits[:-1]).any():
            raise ValueError(f"row_splits must rise from 0 to len(values), which is {len(self.values)}")

    @property
    def row_lengths(self) -> NDArray[np.int64]:
        return self.row_splits[1:] - self.row_splits[:-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.values.dtype
        return dtype

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int | slice | Array | list[int] | list[bool]) -> Any:
        """Return one row; or a `Ragged` of the rows of a slice, a boolean mask or an array of indexes."""
        if isinstance(index, list) or (isinstance(index, np.ndarray) and index.ndim):
            if np.ndim(index) != 1:
                raise IndexError(f"a mask or an array of indexes must have 1 dimension, not {np.ndim(index)}")
            starts = self.row_splits[:-1][index]
            return take_ranges(self.values, starts, self.row_splits[1:][index] - starts)
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if rows.step != 1:
                return self[np.arange(rows.start, rows.stop, rows.step)]
            splits = self.row_splits[rows.start : rows.start + len(rows) + 1]
            return unchecked_ragged(self.values[splits[0] : splits[-1]], splits - splits[0])
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is out of range for {len(self)} rows")
        row %= len(self)
        return self.values[self.row_splits[row] : self.row_splits[row + 1]]

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, row_splits={self.row_splits!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return unchecked_ragged, (self.values, self.row_splits)

    def tolist(self) -> list[Any]:
        """Return the rows as nested Python lists."""
        return [row.tolist() for row in self]

    def to_dense(self, pad_value: Any = None, length: int | None = None) -> Array:
        """Pad the rows to the longest one, or pad and cut them to `length`.

        `pad_value` defaults to 0, or `b""` for bytes. Inner rows are padded to their longest.
        """
        if length is not None and length < 0:
            raise ValueError(f"length must not be negative, got {length}")
        if pad_value is None:
            pad_value = b"" if self.dtype == object else 0
        return pad(self, pad_value, length, np.empty)

    def to_sparse(self) -> tuple[NDArray[np.int64], Array, NDArray[np.int64]]:
        """Return `(indices, values, dense_shape)`, the parts of TensorFlow's `SparseTensor`."""
        lengths = self.row_lengths
        rows = np.repeat(np.arange(len(self)), lengths)
        places = np.stack([rows, np.arange(len(rows)) - self.row_splits[rows]], axis=1)
        if isinstance(self.values, Ragged):
            inner, values, shape = self.values.to_sparse()
        else:
            values, shape = self.values.reshape(-1), np.array(self.values.shape)
            inner = np.indices(self.values.shape).reshape(self.values.ndim, -1).T
        indices = np.concatenate([places[inner[:, 0]], inner[:, 1:]], axis=1)
        return indices, values, np.array([len(self), lengths.max(initial=0), *shape[1:]], np.int64)


Column: TypeAlias = Array | Ragged


def unchecked_ragged(values: Any, row_splits: Any) -> Ragged:
    """Make a `Ragged` from parts that are known to fit."""
    ragged = Ragged.__new__(Ragged)
    ragged.values, ragged.row_splits = values, row_splits
    return ragged


def take_ranges(values: Any, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> Ragged:
    """Return a row for each range of `values`."""
    splits = splits_of(lengths)
    places = np.repeat(starts - splits[:-1], lengths)
    places += np.arange(len(places))
    return unchecked_ragged(values[places], splits)


def slices(column: Any, cuts: Sequence[slice]) -> list[Any]:
    """Return `column[cut]` for each cut, which has no step. For a `Ragged` this is twice as quick."""
    if not isinstance(column, Ragged):
        return [column[cut] for cut in cuts]
    values, row_splits, parts = column.values, column.row_splits, []
    for cut in cuts:
        splits = row_splits[cut.start : None if cut.stop is None else cut.stop + 1]
        first = splits.item(0)
        parts.append(unchecked_ragged(values[first : splits.item(-1)], splits - first))
    return parts


def splits_of(lengths: ArrayLike) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def object_array(items: Sequence[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def concatenate(columns: Sequence[Any]) -> Any:
    """Join arrays, `Ragged`s or lists along their first axis."""
    if len(columns) == 1:
        return columns[0]
    if isinstance(columns[0], list):
        return [item for column in columns for item in column]
    if not isinstance(columns[0], Ragged):
        return np.concatenate(columns, dtype=columns[0].dtype)
    lengths = np.concatenate([column.row_lengths for column in columns])
    return unchecked_ragged(concatenate([column.values for column in columns]), splits_of(lengths))


def pad(ragged: Ragged, pad_value: Any, length: int | None, empty: Callable[..., Array]) -> Array:
    """Do the work of `to_dense`, in memory from `empty(shape, dtype)`."""
    values = ragged.values
    if isinstance(values, Ragged):
        values = pad(values, pad_value, None, empty)
    lengths = ragged.row_lengths
    longest = int(lengths.max(initial=0))
    width = longest if length is None else length
    dense = empty((len(ragged), width, *values.shape[1:]), values.dtype)
    if width < longest:
        values = values[np.arange(len(values)) - np.repeat(ragged.row_splits[:-1], lengths) < width]
    used = np.arange(width) < lengths[:, None]
    dense.fill(pad_value)
    dense[used] = values
    return dense
