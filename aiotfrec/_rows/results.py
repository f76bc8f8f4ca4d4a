"""Checking what the caller's `filter`, `map` and `flat_map` return, and turning it into columns."""

import contextlib
from array import array as typed_list
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from .._order.blocks import Ints
from .._ragged import Array, Ragged, object_array, splits_of, unchecked_ragged
from .columns import Columns, flatten, join_column, name_of
from .layout import MismatchError

_NO_VALUES = np.empty(0, np.int64)


def kept_rows(mask: Any, rows: int) -> Ints:
    """Return the rows that a filter's result keeps."""
    array = _as_array(mask, "the filter's result")
    if array.dtype != bool or array.shape != (rows,):
        found = "None" if mask is None else f"{array.dtype} with shape {list(array.shape)}"
        raise MismatchError(f"filter must return a boolean mask with shape [{rows}], but returned {found}")
    return array.nonzero()[0]


def as_columns(result: Any, function: str) -> Columns:
    """Return the rows that `map` or `flat_map` gave; for none, no columns."""
    if result is None:
        return {}
    if not isinstance(result, Mapping):
        raise MismatchError(f"{function} must return a dict of columns, not a {type(result).__name__}")
    columns = {path: _as_column(value, path, function) for path, value in flatten(result).items()}
    lengths = set(map(len, columns.values()))
    if len(lengths) > 1:
        found = {name_of(path): len(column) for path, column in columns.items()}
        raise MismatchError(f"the columns from {function} must have one length, but have {found}")
    return columns if any(lengths) else {}


def _as_column(value: Any, path: Any, function: str) -> Any:
    if type(value) is np.ndarray and value.ndim and value.dtype.kind not in "SU":
        return value
    if isinstance(value, Ragged):
        if value.dtype.kind in "SU":  # Such a dtype changes with the longest string.
            return unchecked_ragged(_as_column(value.values, path, function), value.row_splits)
        return value
    what = f"column {name_of(path)!r} from {function}"
    if isinstance(value, list | tuple) and value and _is_sequence(value[0]):
        return _as_ragged(value, what)
    if not (array := _as_array(value, what)).ndim:
        raise MismatchError(
            f"{what} is one {type(value).__name__}, but needs a value for each row; put it in a list"
        )
    return array


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _as_ragged(rows: Sequence[Any], what: str) -> Ragged:
    arrays = [_as_array(row, what) for row in rows]
    # An empty list says nothing of the shape of its items.
    shapes = {array.shape[1:] if array.ndim else None for array in arrays if array.shape != (0,)}
    if len(shapes) > 1 or None in shapes:
        raise MismatchError(
            f"{what} is a list, whose items must be arrays that differ only in their first size"
        )
    if shapes - {()}:
        arrays = [array.reshape(0, *next(iter(shapes))) if array.shape == (0,) else array for array in arrays]  # type: ignore[misc]
    if len(dtypes := {array.dtype for array in arrays if len(array)}) > 1:
        raise MismatchError(f"{what} has rows of different dtypes: {', '.join(sorted(map(str, dtypes)))}")
    if len(arrays) == 1:
        return unchecked_ragged(arrays[0], np.array([0, len(arrays[0])], np.int64))
    return unchecked_ragged(join_column(arrays), splits_of(list(map(len, arrays))))


def _as_array(value: Any, what: str) -> Array:
    if isinstance(value, list | tuple):
        if not value:
            return _NO_VALUES
        if type(value[0]) is int:  # Token ids come so, and numpy would go through them twice.
            with contextlib.suppress(TypeError, OverflowError):
                return np.frombuffer(typed_list("q", value), np.int64)
        if isinstance(value[0], bytes | str):  # numpy's own string types drop trailing NULs, and copy.
            if not all(issubclass(kind, bytes | str) for kind in set(map(type, value))):
                raise MismatchError(f"{what} has both strings and other values")
            return object_array(value)
    if np.ma.is_masked(value):
        raise MismatchError(f"{what} has masked values; fill them")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise MismatchError(f"{what} is no array: {error}") from None
    if array.dtype.kind in "SU" and isinstance(value, list | tuple):
        raise MismatchError(f"{what} has both strings and other values")
    if array.dtype.kind == "f" and isinstance(value, list | tuple | range) and _loses_integers(value, array):
        raise MismatchError(
            f"{what} has integers that would become floats, beyond int64 or among floats; "
            "return an array of the type that you mean, such as np.array(values, np.uint64)"
        )
    return array.astype(object) if array.dtype.kind in "SU" else array


def _loses_integers(items: Sequence[Any], array: Array) -> bool:
    """numpy makes float64 of integers of which some need uint64. Only large ones are the worse for it."""
    if not (np.abs(array) >= 2**53).any():
        return False
    return any(
        isinstance(item, Integral) and abs(int(item)) >= 2**53 for item in np.array(items, object).flat
    )
