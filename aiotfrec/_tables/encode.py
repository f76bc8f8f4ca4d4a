"""From anything with `__arrow_c_stream__` to framed Examples."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import logger
from .._format.encode.columns import FlatColumn, frame_rows
from .._format.framing.frames import FRAME_BYTES
from .._options import GIB, MIB
from .._ragged import Array, splits_of

_SLICE_BYTES = 4 * MIB  # of frames
_FIRST_SLICE_ROWS, _MAX_SLICE_ROWS = 8, 1 << 16
_PLAIN_EXTENSIONS = ("arrow.json", "arrow.uuid", "arrow.bool8")  # Their storage means what they mean.
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view(), pa.string(), pa.large_string(), pa.string_view())


def frame_table(table: Any) -> Iterator[tuple[bytes, Array]]:
    """Yield the rows as framed Examples, a few MiB at a time, with the offsets of the frames and the end.

    The columns' types are checked at once, and their values as they come.
    """
    reader = _open(table)
    for name, count in Counter(reader.schema.names).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}; a feature needs a name of its own")
    encoders = [_ColumnEncoder(field) for field in reader.schema if not _is_row_label(field)]
    return _frames(reader, [encoder for encoder in encoders if encoder.kind or encoder.is_list])


def _open(table: Any) -> Any:
    if isinstance(table, pa.RecordBatchReader):
        return table  # Its errors would lose their types in the C interface.
    if not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(
            f"expected a table with __arrow_c_stream__, as of pyarrow, pandas, Polars or DuckDB, not "
            f"{type(table).__name__}; pyarrow.table() takes a dict of columns, and write_shards takes rows"
        )
    if type(table).__module__.partition(".")[0] == "pandas" and table.ndim == 2:
        # pandas exports no values for an index that is a range, even one that was a column before.
        named = [name for name in table.index.names if name is not None and name not in table.columns]
        table = table.reset_index(named) if named else table
    try:
        return pa.RecordBatchReader.from_stream(table)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError) as error:
        raise ValueError(f"this {type(table).__name__} is no table of Arrow columns: {error}") from None


def _is_row_label(field: Any) -> bool:
    """Recognize the row numbers that pandas adds as a column once a frame was filtered or sorted."""
    return bool(re.fullmatch(r"__index_level_\d+__", field.name)) and pa.types.is_integer(field.type)


def _frames(reader: Any, encoders: list["_ColumnEncoder"]) -> Iterator[tuple[bytes, Array]]:
    # A batch may be the whole table, and a dictionary hides its size. So each slice is sized by the last.
    done, rows = 0, _FIRST_SLICE_ROWS
    for batch in reader:
        while batch.num_rows:
            part, batch = batch.slice(0, rows), batch.slice(min(rows, batch.num_rows))
            columns = [encoder.flatten(part.column(encoder.name), done) for encoder in encoders]
            frames, offsets = frame_rows(columns, part.num_rows)
            if (too_large := np.diff(offsets) - FRAME_BYTES >= 2 * GIB).any():
                raise ValueError(f"row {done + too_large.argmax()} is too large; an Example ends at 2 GiB")
            yield frames, offsets
            done += part.num_rows
            rows = min(max(_SLICE_BYTES * part.num_rows // len(frames), 1), 8 * rows, _MAX_SLICE_ROWS)


class _ColumnEncoder:
    """Reduces the slices of one column to flat values, and refuses what would not come back."""

    def __init__(self, field: Any) -> None:
        self.name = field.name
        outer = _plain_type(field.type)
        self.is_list = isinstance(outer, _LISTS)
        inner = _plain_type(outer.value_type) if self.is_list else outer
        self.kind: str | None = None  # for Arrow's null type
        if pa.types.is_integer(inner) or pa.types.is_boolean(inner):
            self.kind = "int64_list"
        elif pa.types.is_floating(inner):
            self.kind = "float_list"
        elif inner in _BYTES or pa.types.is_fixed_size_binary(inner):
            self.kind = "bytes_list"
        elif not pa.types.is_null(inner):
            cure = "flatten it" if pa.types.is_nested(inner) else "cast it to a number or a string"
            raise TypeError(f"column {self.name!r}: an Example cannot hold {field.type}; {cure}, or drop it")
        self._watching = True  # for whole numbers that are rounded

    def flatten(self, array: Any, first_row: int) -> FlatColumn:
        array = _plain(array)
        present = np.ones(len(array), bool)
        if array.null_count:
            present = array.is_valid().to_numpy(zero_copy_only=False)
        if self.is_list:
            splits = splits_of(pc.list_value_length(array).fill_null(0).to_numpy())
            values = _plain(array.flatten())
        elif array.null_count:
            splits, values = splits_of(present), array.drop_null()
        else:
            splits, values = np.arange(len(array) + 1), array

        def refuse(bad: Array, problem: str) -> None:
            if bad.any():
                index = int(bad.argmax())
                row = first_row + splits.searchsorted(index, "right") - 1
                raise ValueError(f"column {self.name!r}, row {row}: {values[index].as_py()} {problem}")

        if values.null_count:
            nulls = values.is_null().to_numpy(zero_copy_only=False)
            refuse(nulls, "is inside a list, where an Example has no null; fill or drop it")
        if self.kind is None:  # Empty lists of no type are missing, as they are for `encode_example`.
            return FlatColumn(self.name, "int64_list", np.zeros_like(present), splits, np.empty(0, np.int64))
        if self.kind == "bytes_list":
            return FlatColumn(self.name, self.kind, present, splits, *_bytes_and_splits(values))
        numbers = values.to_numpy(zero_copy_only=False)
        with np.errstate(all="ignore"):
            stored = numbers.astype(np.int64 if self.kind == "int64_list" else np.float32, copy=False)
        if numbers.dtype == np.uint64:
            refuse(stored < 0, "does not fit an Example's int64; cast the column to a string")
        elif numbers.dtype == np.float64:
            overflow = np.isinf(stored) & np.isfinite(numbers)
            refuse(overflow, "does not fit an Example's float32; scale the column, or cast it to a string")
            self._warn_of_rounded_integers(numbers, stored)
        return FlatColumn(self.name, self.kind, present, splits, stored)

    def _warn_of_rounded_integers(self, numbers: Array, stored: Array) -> None:
        """pandas makes floats of integers that have gaps, and a rounded id is another id."""
        if not self._watching or not np.array_equal(numbers, np.rint(numbers), equal_nan=True):
            self._watching = False  # A column with fractions holds no ids.
        elif not np.array_equal(numbers, stored, equal_nan=True):
            self._watching = False
            logger.warning(
                "column %r holds whole numbers as float64, and an Example's float32 rounds them; "
                "to keep them exact, cast the column to an integer type (in pandas, 'Int64')",
                self.name,
            )


def _plain_type(kind: Any) -> Any:
    """Return the type of what `_plain` gives, but for views."""
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return _plain_type(kind.value_type)
    return kind.storage_type if getattr(kind, "extension_name", None) in _PLAIN_EXTENSIONS else kind


def _plain(array: Any) -> Any:
    """Undo the encodings that only save space."""
    if isinstance(array, pa.DictionaryArray):
        return _plain(array.dictionary).take(array.indices)
    if isinstance(array, pa.RunEndEncodedArray):
        return _plain(pc.run_end_decode(array))
    if isinstance(array, pa.ExtensionArray):
        return _plain(array.storage)
    is_view = isinstance(array, pa.StringViewArray | pa.BinaryViewArray)
    return array.cast(pa.large_binary()) if is_view else array  # Few of Arrow's functions take views.


def _bytes_and_splits(values: Any) -> tuple[Array, Array]:
    if not len(values):  # It need not have buffers.
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    # Concatenating drops a slice's offset, up to which a cast would otherwise allocate.
    values = (pa.concat_arrays([values]) if values.offset else values).cast(pa.large_binary())
    _, splits, data = values.buffers()
    return np.frombuffer(data, np.uint8), np.frombuffer(splits, np.int64, len(values) + 1)
