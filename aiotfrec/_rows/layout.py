"""The columns that all rows of a stream must have."""

from typing import Any, NamedTuple

import numpy as np

from .._features import dtype_name
from .._ragged import Ragged, unchecked_ragged
from .columns import Columns, Path, name_of


class MismatchError(Exception):
    """Rows do not have the columns that earlier ones had. The caller knows where they came from."""


class _ColumnType(NamedTuple):
    """What rows must agree in."""

    depth: int  # levels of `Ragged`
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of a value

    def __str__(self) -> str:
        return f"{'a Ragged of ' * self.depth}{dtype_name(self.dtype)} with shape {list(self.shape)}"


class Layout:
    """Learns the columns from the first rows, and holds later rows to them.

    Rows that are all empty do not settle a `Ragged`'s dtype: `np.array([])` is float64, whatever was meant.
    """

    def __init__(self) -> None:
        self._types: dict[Path, _ColumnType] = {}
        self._guessed: set[Path] = set()

    def fit(self, columns: Columns) -> Columns:
        """Return the columns in the first rows' order, or raise a `MismatchError`."""
        if not self._types:
            self._types = {path: _type_of(column) for path, column in columns.items()}
            self._guessed = {path for path, column in columns.items() if _has_no_values(column)}
        if columns.keys() != self._types.keys():
            path = next(
                path for path in (*self._types, *columns) if (path in columns) != (path in self._types)
            )
            fate = (
                "is there, but earlier rows lack it"
                if path in columns
                else "is missing, but earlier rows have it"
            )
            raise MismatchError(f"column {name_of(path)!r} {fate}")
        fitted = {}
        for path, known in self._types.items():
            column = fitted[path] = columns[path]
            found = _type_of(column)
            if known.depth == 1 and _has_no_values(column):
                fitted[path] = unchecked_ragged(np.empty((0, *known.shape), known.dtype), column.row_splits)
            elif found.depth == 1 and path in self._guessed:
                self._types[path] = found
                self._guessed.remove(path)
            elif found != known:
                raise MismatchError(f"column {name_of(path)!r} is {found}, but in earlier rows it is {known}")
        return fitted


def _type_of(column: Any) -> _ColumnType:
    depth = 0
    while isinstance(column, Ragged):
        depth, column = depth + 1, column.values
    return _ColumnType(depth, column.dtype, column.shape[1:])


def _has_no_values(column: Any) -> bool:
    return isinstance(column, Ragged) and not isinstance(column.values, Ragged) and not len(column.values)
