"""Rows as a flat dict of columns, and the way from there to batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._format.decode.engines import Empty
from .._native import backend, kernels
from .._order.blocks import Ints
from .._ragged import Array, Ragged, pad, slices, splits_of, unchecked_ragged

Path: TypeAlias = tuple[Any, ...]  # a column's keys in a nested batch; none for the payloads of `records()`
Columns: TypeAlias = dict[Path, Any]  # each an array or a `Ragged`
PadValues: TypeAlias = Mapping[Path, Any]  # of the `Ragged` columns that each batch pads to its longest row

_SMALL_BYTES = 16 * 1024


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def with_suffix(path: Path, suffix: str) -> Path:
    return (*path[:-1], f"{path[-1]}{suffix}")


def flatten(batch: Any, path: Path = ()) -> Columns:
    if not isinstance(batch, Mapping):
        return {path: batch}
    return {
        inner: leaf for name, item in batch.items() for inner, leaf in flatten(item, (*path, name)).items()
    }


def nest(paths: Sequence[Path], values: Sequence[Sequence[Any]]) -> list[Any]:
    """Return a nested dict for each index of `values`, which has a sequence for each path."""
    if all(len(path) == 1 for path in paths):
        names = [path[0] for path in paths]
        return [dict(zip(names, row, strict=True)) for row in zip(*values, strict=True)]
    branches: dict[Any, tuple[list[Path], list[Sequence[Any]]]] = {}
    for path, column in zip(paths, values, strict=True):
        if not path:
            return list(column)
        branches.setdefault(path[0], ([], []))[0].append(path[1:])
        branches[path[0]][1].append(column)
    return nest([(name,) for name in branches], [nest(*branch) for branch in branches.values()])


def batches_of(
    columns: Columns, pads: PadValues, cuts: Sequence[slice], empty: Empty = np.empty
) -> list[Any]:
    """Return each slice of the rows as the caller gets it."""
    if () in columns:
        return [columns[()][cut].tolist() for cut in cuts]
    values = [
        [pad(rows, pads[path], None, empty) for rows in slices(column, cuts)]
        if path in pads
        else slices(column, cuts)
        for path, column in columns.items()
    ]
    return nest(list(columns), values)


def count_rows(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def part_of(columns: Columns, start: int, stop: int) -> Columns:
    return {path: column[start:stop] for path, column in columns.items()}


def take(columns: Columns, rows: Ints, empty: Empty = np.empty) -> Columns:
    taken: Columns = {}
    arrays: list[Array] = []
    for path, column in columns.items():
        if backend == "native" and _is_plain(column):
            taken[path] = empty((len(rows), *column.shape[1:]), column.dtype)
            arrays += column, taken[path]
        else:
            taken[path] = column[rows]
    if arrays:  # numpy would give up the GIL for each column, and then wait to get it back.
        kernels.gather(tuple(arrays), count_rows(columns), rows)
    return taken


def _is_plain(column: Any) -> bool:
    return type(column) is np.ndarray and column.dtype.kind in "biufc" and column.flags.c_contiguous


def join(parts: Sequence[Columns], empty: Empty = np.empty) -> Columns:
    """Copy the rows of parts with one layout into new columns, which keep nothing else alive."""
    return {path: join_column([part[path] for part in parts], empty) for path in parts[0]}


def join_column(parts: Sequence[Any], empty: Empty = np.empty) -> Any:
    first = parts[0]
    if (
        all(_is_plain(part) and part.nbytes < _SMALL_BYTES and part.dtype == first.dtype for part in parts)
        and first.size
    ):
        # This keeps the GIL, which numpy would give up for a few microseconds of work.
        return np.frombuffer(bytearray().join(parts), first.dtype).reshape(-1, *first.shape[1:])
    # A part with no values has only a guess for its dtype.
    parts = [part for part in parts if len(part)] or parts[:1]
    if isinstance(parts[0], Ragged):
        lengths = np.concatenate([part.row_lengths for part in parts])
        return unchecked_ragged(join_column([part.values for part in parts], empty), splits_of(lengths))
    return np.concatenate(parts, out=empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype))


def merge(parts: Sequence[Columns], sources: Ints, empty: Empty = np.empty) -> Columns:
    """Interleave rows: `sources` has the source of each, and `parts` the rows of one source after another."""
    places = np.argsort(sources.astype(np.min_scalar_type(sources.max())), kind="stable")  # a radix sort
    ends = splits_of(list(map(count_rows, parts))).tolist()
    order = np.empty_like(places)
    order[places] = np.arange(len(places))
    merged: Columns = {}
    for path, first in parts[0].items():
        columns = [part[path] for part in parts]
        if isinstance(first, Ragged) or first.ndim == 1:
            merged[path] = join_column(columns)[order]
            continue
        merged[path] = wide = empty((len(places), *first.shape[1:]), first.dtype)  # It is copied only once.
        for column, start, stop in zip(columns, ends, ends[1:], strict=False):
            wide[places[start:stop]] = column
    return merged


def bytes_before(columns: Columns) -> Ints:
    """Return the running total of the rows' values in bytes, from 0. A `bytes` counts each time it occurs."""
    total = np.zeros(count_rows(columns) + 1, np.int64)
    for column in columns.values():
        total += _bytes_before(column)
    return total


def _bytes_before(column: Any) -> Ints:
    if isinstance(column, Ragged):
        values = column.values
        if isinstance(values, Ragged) or values.dtype.hasobject:
            return _bytes_before(values)[column.row_splits]
        return column.row_splits * _row_bytes(values)
    if not column.dtype.hasobject:
        return np.arange(len(column) + 1) * _row_bytes(column)
    sizes = np.fromiter(_object_sizes(column), np.int64, column.size)
    return splits_of(sizes.reshape(len(column), column[:1].size).sum(axis=1))


def value_bytes(columns: Columns) -> int:
    """Return the last of `bytes_before`, but sooner."""
    total = 0
    for column in columns.values():
        while isinstance(column, Ragged):
            column = column.values
        total += sum(_object_sizes(column)) if column.dtype.hasobject else column.nbytes
    return total


def _row_bytes(column: Array) -> int:
    return column[:1].nbytes


def _object_sizes(column: Array) -> Iterator[int]:
    items = column.reshape(-1).tolist()
    if set(map(type, items)) <= {bytes, str}:
        return map(len, items)
    return (len(item) if isinstance(item, bytes | str) else getattr(item, "nbytes", 8) for item in items)
