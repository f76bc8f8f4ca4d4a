"""From anything with `__arrow_c_stream__` to framed Examples or SequenceExamples."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._format.encode.columns import FlatColumn, frame_rows
from .._format.encode.float32 import first_changed
from .._format.framing.frames import FRAME_BYTES
from .._options import GIB, MIB
from .._ragged import Array, splits_of
from .._shown import shown, visible
from .intake import is_row_label, open_batches
from .sequences import StepsColumn, frame_sequences

_SLICE_BYTES = 4 * MIB  # of frames
_FIRST_SLICE_ROWS, _MAX_SLICE_ROWS = 8, 1 << 16
# Arrow's, Ray's and those of Hugging Face's datasets, by how their names start. All are stored as lists.
_TENSORS = ("arrow.fixed_shape_tensor", "ray.data.arrow_tensor", "datasets.features.features.Array")
# Their storage means what they mean.
_PLAIN_EXTENSIONS = ("arrow.json", "arrow.uuid", "arrow.bool8", *_TENSORS)
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view(), pa.string(), pa.large_string(), pa.string_view())


def frame_table(table: Any, float32: Collection[str] = ()) -> Iterator[tuple[bytes, Array]]:
    """Yield the rows as framed records, a few MiB at a time, with the offsets of the frames and the end.

    The columns' types are checked at once, and their values as they come. Those in `float32` are cast.
    """
    reader = open_batches(table)
    fields = [field for field in reader.schema if not is_row_label(field)]
    names = [field.name for field in fields]
    for name in set(float32) - set(names):
        raise ValueError(f"--float32 names {shown(name)}, but the columns are {names}")
    encoders = [_ColumnEncoder(field, field.name in float32) for field in fields]
    return _frames(reader, [encoder for encoder in encoders if encoder.kind or encoder.depth])


def _frames(reader: Any, encoders: list["_ColumnEncoder"]) -> Iterator[tuple[bytes, Array]]:
    frame = frame_sequences if any(encoder.has_steps for encoder in encoders) else frame_rows
    # A batch may be the whole table, and a dictionary hides its size. So each slice is sized by the last.
    done, rows = 0, _FIRST_SLICE_ROWS
    for batch in reader:
        while batch.num_rows:
            part, batch = batch.slice(0, rows), batch.slice(min(rows, batch.num_rows))
            columns: list[Any] = [encoder.flatten(part.column(encoder.name), done) for encoder in encoders]
            frames, offsets = frame(columns, part.num_rows)
            if (too_large := np.diff(offsets) - FRAME_BYTES >= 2 * GIB).any():
                raise ValueError(f"row {done + too_large.argmax()} is too large; an Example ends at 2 GiB")
            yield frames, offsets
            done += part.num_rows
            rows = min(max(_SLICE_BYTES * part.num_rows // len(frames), 1), 8 * rows, _MAX_SLICE_ROWS)


class _ColumnEncoder:
    """Reduces the slices of one column to flat values, and refuses what would not come back.

    A tensor is stored flat, as are fixed sizes inside a list. A list of other lists is a feature list.
    """

    def __init__(self, field: Any, to_float32: bool) -> None:
        self.name, self._to_float32 = field.name, to_float32
        # An extension that this process has not registered is known only by the field's metadata.
        extension = (field.metadata or {}).get(b"ARROW:extension:name", b"")
        in_tensor = extension.decode(errors="replace").startswith(_TENSORS)
        inner, self.depth, free = field.type, 0, []
        while isinstance(plain := _plain_type(inner), _LISTS):
            in_tensor |= getattr(inner, "extension_name", "").startswith(_TENSORS)
            _check_permutation(self.name, inner)
            if self.depth and not (in_tensor or isinstance(plain, pa.FixedSizeListType)):
                free.append(self.depth)
            inner, self.depth = plain.value_type, self.depth + 1
        self.has_steps = free == [1]
        is_number = pa.types.is_integer(plain) or pa.types.is_boolean(plain)
        self.kind: str | None = None  # for Arrow's null type
        if pa.types.is_floating(plain) or (to_float32 and (is_number or pa.types.is_decimal(plain))):
            self.kind = "float_list"
        elif is_number:
            self.kind = "int64_list"
        elif plain in _BYTES or pa.types.is_fixed_size_binary(plain):
            self.kind = "bytes_list"
        if (free and not self.has_steps) or not (self.kind or pa.types.is_null(plain)):
            is_nested = self.kind or pa.types.is_nested(getattr(plain, "storage_type", plain))
            cure = "flatten it" if is_nested else "cast it to a number or a string"
            raise TypeError(
                f"column {self.name!r}: an Example cannot hold {visible(str(field.type))}; {cure}, or drop it"
            )
        if to_float32 and self.kind == "bytes_list":
            raise ValueError(f"--float32 names {self.name!r}, which holds no numbers")

    def flatten(self, array: Any, first_row: int) -> FlatColumn | StepsColumn:
        values = _plain(array)
        present = np.ones(len(values), bool)
        if values.null_count:
            present = values.is_valid().to_numpy(zero_copy_only=False)
        splits = np.arange(len(values) + 1)  # where each row starts in `values`
        if values.null_count and not self.depth:
            splits, values = splits_of(present), values.drop_null()

        def refuse(index: int | None, problem: str) -> None:
            if index is not None:
                row = first_row + splits.searchsorted(index, "right") - 1
                raise ValueError(f"column {self.name!r}, row {row}: {values[index].as_py()} {problem}")

        levels = []
        for _ in range(self.depth):
            levels.append(splits_of(pc.list_value_length(values).fill_null(0).to_numpy()))
            splits, values = levels[-1][splits], _plain(values.flatten())
            if values.null_count:
                nulls = values.is_null().to_numpy(zero_copy_only=False)
                refuse(_first(nulls), "is inside a list, where an Example has no null; fill or drop it")
        if self.kind == "bytes_list":
            stored = _bytes_and_splits(values)
        else:
            stored = self._numbers(values, refuse), np.zeros(1, np.int64)
        # Empty lists of no type are missing, as they are for `encode_example`.
        kind, typed = self.kind or "int64_list", bool(self.kind)
        if not self.has_steps:
            return FlatColumn(self.name, kind, present & typed, splits, *stored)
        steps = levels[1]
        for level in levels[2:]:
            steps = level[steps]
        flat = FlatColumn(self.name, kind, np.full(len(steps) - 1, typed), steps, *stored)
        return StepsColumn(present, levels[0], flat)

    def _numbers(self, values: Any, refuse: Callable[[int | None, str], None]) -> Array:
        if pa.types.is_decimal(values.type):
            values = values.cast(pa.float64())
        numbers: Array = values.to_numpy(zero_copy_only=False)
        with np.errstate(all="ignore"):
            stored: Array = numbers.astype(np.float32 if self.kind == "float_list" else np.int64, copy=False)
        if numbers.dtype == np.uint64:
            refuse(_first(stored < 0), "does not fit an Example's int64; cast the column to a string")
        elif numbers.dtype == np.float64:
            overflow = _first(np.isinf(stored) & np.isfinite(numbers))
            refuse(overflow, "does not fit an Example's float32; scale the column, or cast it to a string")
            refuse(None if self._to_float32 else first_changed(numbers), _WOULD_MERGE)
        return stored


_WOULD_MERGE = (
    "would be rounded by an Example's float32, which merges ids and times; give the column an integer type "
    "(in pandas, 'Int64'), or if rounding is meant, cast it to float32 (for convert, --float32 COLUMN)"
)


def _first(mask: Array) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def _plain_type(kind: Any) -> Any:
    """Return the type of what `_plain` gives, but for views."""
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return _plain_type(kind.value_type)
    return kind.storage_type if getattr(kind, "extension_name", "").startswith(_PLAIN_EXTENSIONS) else kind


def _plain(array: Any) -> Any:
    """Undo the encodings that only save space or copies."""
    if isinstance(array, pa.DictionaryArray):
        return _plain(array.dictionary).take(array.indices)
    if isinstance(array, pa.RunEndEncodedArray):
        return _plain(pc.run_end_decode(array))
    if isinstance(array.type, pa.FixedShapeTensorType) and array.type.permutation:
        return _in_logical_order(array)
    if isinstance(array, pa.ExtensionArray):
        return _plain(array.storage)
    is_view = isinstance(array, pa.StringViewArray | pa.BinaryViewArray)
    return array.cast(pa.large_binary()) if is_view else array  # Few of Arrow's functions take views.


def _check_permutation(name: str, kind: Any) -> None:
    """pyarrow's `from_numpy_ndarray` stores the inverse of what Arrow's format says, so both must agree."""
    order = getattr(kind, "permutation", None) or []
    if any(order[axis] != place for place, axis in enumerate(order)):
        raise TypeError(
            f"column {name!r}: the permutation {order} is ambiguous, since pyarrow and Arrow's format read "
            "it in opposite ways; make the tensors from numpy.ascontiguousarray(values), or write the storage"
        )


def _in_logical_order(tensors: Any) -> Any:
    """Return the storage that the tensors would have without their permutation."""
    shape, storage = tensors.type.shape, tensors.storage
    size = math.prod(shape)
    order = np.arange(size).reshape(shape).transpose(tensors.type.permutation).ravel()
    starts = (storage.offset + np.arange(len(storage))) * size  # `values` ignores the offset.
    values = storage.values.take((starts[:, None] + order).ravel())
    return pa.FixedSizeListArray.from_arrays(values, size, mask=storage.is_null())


def _bytes_and_splits(values: Any) -> tuple[Array, Array]:
    if not len(values):  # It need not have buffers.
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    # Concatenating drops a slice's offset, up to which a cast would otherwise allocate.
    values = (pa.concat_arrays([values]) if values.offset else values).cast(pa.large_binary())
    _, splits, data = values.buffers()
    return np.frombuffer(data, np.uint8), np.frombuffer(splits, np.int64, len(values) + 1)
