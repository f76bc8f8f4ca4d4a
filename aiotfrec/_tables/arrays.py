"""From a stream's columns to Arrow arrays. Numbers are not copied."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from .._features import BYTES
from .._ragged import Array, Ragged, splits_of, unchecked_ragged
from .._rows.columns import flatten, name_of
from .._shown import shown

_MAX_OFFSET = (1 << 31) - 1  # of Arrow's plain lists and strings


def native_order(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def arrow_array(
    name: str,
    column: Any,
    missing: Array | None = None,
    *,
    large: bool = False,
    text: bool = False,
    rank: int | None = None,
) -> Any:
    """Turn a column into plain Arrow values and lists. Only the outermost level has nulls.

    large: give all lists and bytes Arrow's types with 64-bit offsets.
    text: give bytes as strings, unchecked.
    rank: of the arrays in a column of objects, if that is known without looking at them.
    """
    rows, validity = len(column), None
    if missing is not None and missing.any():
        validity = pa.py_buffer(np.packbits(~missing, bitorder="little"))
    if isinstance(column, Ragged):
        values = arrow_array(name, column.values, large=large, text=text, rank=rank)
        _check_size(name, 0 if large else len(values))
        kind, width = (pa.large_list, np.int64) if large else (pa.list_, np.int32)
        buffers = [validity, pa.py_buffer(np.ascontiguousarray(column.row_splits, width))]
        return pa.Array.from_buffers(kind(values.type), rows, buffers, children=[values])
    if column.ndim > 1:
        size = column.shape[1]
        inner = column.reshape(rows * size, *column.shape[2:])
        if large:
            lists = unchecked_ragged(inner, np.arange(rows + 1) * size)
            return arrow_array(name, lists, missing, large=large, rank=rank)
        values = arrow_array(name, inner, text=text, rank=rank)
        return pa.Array.from_buffers(pa.list_(values.type, size), rows, [validity], children=[values])
    if column.dtype.kind in "iuf":
        data = pa.py_buffer(np.ascontiguousarray(native_order(column)))
        return pa.Array.from_buffers(pa.from_numpy_dtype(column.dtype), rows, [validity, data])
    if column.dtype.kind in "cV":
        raise ValueError(f"column {name!r}: Arrow has no type for {column.dtype}")
    if column.dtype != BYTES:
        return pa.array(native_order(column), mask=missing)
    first = column[0] if rows else None
    if rank := first.ndim if isinstance(first, np.ndarray) else rank:
        return arrow_array(name, _as_lists(column, rank), missing, large=large, text=text)
    try:
        array = pa.array(column, pa.large_binary(), mask=missing)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise ValueError(f"column {name!r} has objects that are no bytes, text or arrays: {error}") from None
    if large:
        return array
    _check_size(name, array.buffers()[2].size)
    return array.cast(pa.binary()).view(pa.string() if text or isinstance(first, str) else pa.binary())


def named_columns(batch: Any) -> Iterator[tuple[str, Any]]:
    """Yield the columns of a batch, with a nested one under a name such as "steps/action"."""
    seen = set()
    for path, column in flatten(batch).items():
        if (name := name_of(path)) in seen:
            raise ValueError(f"two columns would be named {name!r}")
        seen.add(name)
        yield name, column


def record_batch(batch: Any, text: Collection[str]) -> Any:
    """Convert a batch of `stream`."""
    arrays = {name: arrow_array(name, column, text=name in text) for name, column in named_columns(batch)}
    for name in text:
        kind = arrays[name].type if name in arrays else pa.null()
        while pa.types.is_nested(kind):
            kind = kind.value_type
        if kind != pa.string():
            raise ValueError(
                f"text names {shown(name)}, which is no column of bytes; there are {list(arrays)}"
            )
        try:
            arrays[name].validate(full=True)
        except pa.ArrowInvalid:
            raise ValueError(
                f"column {name!r} is not UTF-8; leave it out of `text` to get its bytes"
            ) from None
    return pa.record_batch(arrays)


def _check_size(name: str, size: int) -> None:
    if size > _MAX_OFFSET:
        raise ValueError(f"column {name!r} is too large for one Arrow array; pass a smaller batch_size")


def _as_lists(column: Array, rank: int) -> Any:
    """Turn arrays of different shapes, such as images, into nested lists. Padding's b"" is an empty one."""
    arrays = [item for item in column if isinstance(item, np.ndarray)]
    shapes = np.zeros((len(column), rank), np.int64)
    for row, item in enumerate(column):
        shapes[row] = getattr(item, "shape", 0)
    lists: Any = np.concatenate([array.ravel() for array in arrays] or [np.empty(0, np.uint8)])
    for axis in reversed(range(rank)):
        lists = unchecked_ragged(lists, splits_of(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))))
    return lists
