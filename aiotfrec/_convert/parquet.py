"""Reading and writing Parquet through this library's storage, so with its URLs, retries and atomic files."""

import contextlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .._errors import DataLossError, StorageError
from .._io.blocking import BlockingIO
from .._options import MIB
from .._storage.files import File
from .._storage.urls import found_path
from .._tables.intake import named_range, with_index_column
from .._writing.outputs import Destination, Output

_BATCH_BYTES, _ROW_GROUP_BYTES, _PAGE_BYTES = 4 * MIB, 32 * MIB, MIB
_LONG_VALUE_BYTES = 4096  # Parquet stores no longer minimum or maximum.
_PAGE_CHECK_VALUES = 1024  # Arrow's default
_PROBE_ROWS, _MAX_BATCH_ROWS = 16, 8192
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetFiles:
    """Parquet files as one table, in which a column that some of them lack is null there.

    Folders such as `label=3` add a column, as in Spark, unless all `patterns` spell that folder out.
    """

    def __init__(self, storage: BlockingIO, files: Sequence[File], patterns: Sequence[str]) -> None:
        self._storage, self._files = storage, files
        self._partitions = _partitions(files, patterns)
        self.rows = 0
        self.schema: Any = None
        for file in files:
            with self._open(file) as opened:
                self.rows += opened.metadata.num_rows
                schema = opened.schema_arrow
                if index := named_range(schema, opened.metadata.num_rows):
                    schema = with_index_column(schema, index[0])
                elif named_range(schema, None):  # Rows were added or removed since, so pandas ignores it too.
                    schema = schema.remove_metadata()
            with _fitting(file):
                self.schema = schema = schema if self.schema is None else _merged(self.schema, schema)
        for name, values in self._partitions.items():
            if name not in schema.names:
                self.schema = schema = schema.append(pa.field(name, values.type))

    def __iter__(self) -> Iterator[Any]:
        for number, file in enumerate(self._files):
            for batch in self._batches(file):
                if batch.schema != self.schema:
                    with _fitting(file):
                        columns = [self._column(batch, field, number) for field in self.schema]
                    batch = pa.record_batch(columns, self.schema)
                yield batch

    def _batches(self, file: File) -> Iterator[Any]:
        with self._open(file) as opened:
            # Arrow's own threads would call back into Python, which hangs an interpreter that is exiting.
            read = partial(opened.iter_batches, use_threads=False)
            probed_bytes = _row_bytes(read(1)) if opened.metadata.num_rows else 0
            index, done = named_range(opened.schema_arrow, opened.metadata.num_rows), 0
            for number in range(opened.num_row_groups):
                group = opened.metadata.row_group(number)
                row_bytes = max(group.total_byte_size // max(group.num_rows, 1), probed_bytes, 1)
                for batch in read(min(1 + _BATCH_BYTES // row_bytes, _MAX_BATCH_ROWS), [number]):
                    start, done = done, done + batch.num_rows
                    if index:
                        yield batch.append_column(index[0], pa.array(index[1][start:done], pa.int64()))
                    else:
                        yield batch

    def _column(self, batch: Any, field: Any, file_number: int) -> Any:
        if field.name in batch.schema.names:
            return batch.column(field.name).cast(field.type)
        if field.name in self._partitions:
            return pa.repeat(self._partitions[field.name][file_number], batch.num_rows).cast(field.type)
        return pa.nulls(batch.num_rows, field.type)

    @contextlib.contextmanager
    def _open(self, file: File) -> Iterator[Any]:
        source = _Input(self._storage, file)
        try:
            with pq.ParquetFile(
                source, buffer_size=MIB, pre_buffer=False, page_checksum_verification=True
            ) as opened:
                yield opened
        except (pa.ArrowInvalid, OSError) as error:
            if isinstance(error, StorageError) or getattr(error, "errno", None):
                raise
            raise DataLossError(f"damaged, or not Parquet: {str(error).strip()}", file.path) from None


@contextlib.contextmanager
def _fitting(file: File) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise ValueError(f"{file.path} does not fit the other files: {error}") from None


def _merged(known: Any, other: Any) -> Any:
    """Return a schema that holds both. A column whose encodings differ loses them."""
    known, other = _with_wide_codes(known), _with_wide_codes(other)
    if known == other:
        return known
    types = dict(zip(other.names, other.types, strict=True))
    differing = {field.name for field in known if types.get(field.name, field.type) != field.type}
    schemas = [
        pa.schema(
            field.with_type(_decoded(field.type)) if field.name in differing else field for field in schema
        )
        for schema in (known, other)
    ]
    return pa.schema(
        field.with_nullable(True) for field in pa.unify_schemas(schemas, promote_options="permissive")
    )


def _with_wide_codes(schema: Any) -> Any:
    """pandas takes codes that just fit one file's categories, but a row group may join those of many."""
    for number, field in enumerate(schema):
        if pa.types.is_dictionary(kind := field.type):
            wide = pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
            schema = schema.set(number, field.with_type(wide))
    return schema


def _decoded(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return _decoded(kind.value_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_decoded(kind.value_type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_decoded(kind.value_type), kind.list_size)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _row_bytes(rows: Iterable[Any]) -> int:
    """Measure the first rows. The footer gives sizes after dictionary encoding, which may be far smaller."""
    sizes = []
    for row in islice(rows, _PROBE_ROWS):
        sizes.append(int(row.nbytes))
        if sum(sizes) >= _BATCH_BYTES:
            break
    return sum(sizes) // max(len(sizes), 1)


def _partitions(files: Sequence[File], patterns: Sequence[str]) -> dict[str, Any]:
    """Return each partition column, with a value for each file."""
    named = set.intersection(*(set(found_path(pattern).split("/")) for pattern in patterns))
    found = []
    for file in files:
        folders = (part.partition("=") for part in file.path.split("/")[:-1] if part not in named)
        found.append({unquote(name): unquote(text) for name, equals, text in folders if equals})
    columns = {}
    for name in dict.fromkeys(name for pairs in found for name in pairs):
        texts = [None if pairs.get(name) == _NULL_PARTITION else pairs.get(name) for pairs in found]
        integers = all(text is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) for text in texts)
        columns[name] = pa.array(texts, pa.string()).cast(pa.int64() if integers else pa.string())
    return columns


def write_parquet(
    destination: Destination, path: str, compression: str, schema: Any, tables: Iterable[Any]
) -> None:
    """Write one file, which appears only when it is whole."""
    output = destination.create(path)
    try:
        codec = "snappy" if compression == "auto" else compression
        groups = _row_groups(tables)
        group = next(groups, None)
        options = {} if group is None else _options_for(group)
        with pq.ParquetWriter(
            _Sink(output), schema, compression=codec, write_page_checksum=True, **options
        ) as writer:
            while group is not None:
                writer.write_table(group)
                del group  # Or it would stay while the next one is gathered.
                group = next(groups, None)
        output.finish()
        output.publish()
    except BaseException:
        output.discard()
        raise


def _row_groups(tables: Iterable[Any]) -> Iterator[Any]:
    group: list[Any] = []
    size = 0
    for table in tables:
        group.append(table)
        size += table.nbytes
        if size + table.nbytes > _ROW_GROUP_BYTES:  # Another like it would not fit.
            yield pa.concat_tables(group)
            group, size = [], 0
    if group:
        yield pa.concat_tables(group)


def _options_for(group: Any) -> dict[str, Any]:
    """Choose the writer's options from the first row group.

    Statistics and dictionaries are of no use for long values, and keep several copies of them. A page ends
    only after a multiple of `write_batch_size` values, and is copied a few times when written and read.
    """
    short, longest = [], 1
    for name, column in zip(group.column_names, group.columns, strict=True):
        value_bytes = column.nbytes // max(_count_values(column), 1)
        longest = max(longest, value_bytes)
        if value_bytes <= _LONG_VALUE_BYTES:
            short += _leaf_paths(pa.field(name, column.type))
    batch = min(max(_PAGE_BYTES // longest, 1), _PAGE_CHECK_VALUES)
    return {"use_dictionary": short, "write_statistics": short, "write_batch_size": batch}


def _count_values(column: Any) -> int:
    while isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        column = pc.list_flatten(column)
    return len(column)


def _leaf_paths(field: Any) -> list[str]:
    """Return Parquet's names for the parts of a column, such as `tags.list.element`."""
    sink = pa.BufferOutputStream()
    pq.write_metadata(pa.schema([field]), sink)
    return [leaf.path for leaf in pq.read_metadata(pa.BufferReader(sink.getvalue())).schema]


class _Input(io.RawIOBase):
    """A listed file, as the file object that pyarrow reads."""

    def __init__(self, storage: BlockingIO, file: File) -> None:
        self._storage, self._file, self._position = storage, file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        """Return a view, since `bytes` would be one more copy of a page."""
        left = max(self._file.size - self._position, 0)
        size = left if size < 0 else min(size, left)
        data = self._storage.read(self._file, self._position, size) if size else b""
        self._position += size
        return data


class _Sink(io.RawIOBase):
    """An `Output`, as the file object that pyarrow writes."""

    def __init__(self, output: Output) -> None:
        self._output = output

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _PAGE_BYTES):
            self._output.write(bytes(view[start : start + _PAGE_BYTES]))
        return len(data)
