"""Reading and writing Parquet through this library's storage, so with its URLs, retries and atomic files."""

import contextlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from .._errors import DataLossError, StorageError
from .._io.blocking import BlockingIO
from .._options import MIB
from .._storage.files import File, public
from .._storage.outputs import Destination, Output

_BATCH_BYTES, _ROW_GROUP_BYTES = 4 * MIB, 32 * MIB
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
            try:
                if self.schema is not None and self.schema != schema:
                    schema = pa.unify_schemas([self.schema, schema], promote_options="permissive")
                    schema = pa.schema(field.with_nullable(True) for field in schema)
            except pa.ArrowException as error:
                raise ValueError(f"{file.path} does not fit the files before it: {error}") from None
            self.schema = schema
        for name, values in self._partitions.items():
            if name not in schema.names:
                self.schema = schema = schema.append(pa.field(name, values.type))

    def __iter__(self) -> Iterator[Any]:
        for number, file in enumerate(self._files):
            for batch in self._batches(file):
                if batch.schema != self.schema:
                    batch = pa.record_batch(
                        [self._column(batch, f, number) for f in self.schema], self.schema
                    )
                yield batch

    def _batches(self, file: File) -> Iterator[Any]:
        with self._open(file) as opened:
            # Arrow's own threads would call back into Python, which hangs an interpreter that is exiting.
            read = partial(opened.iter_batches, use_threads=False)
            # The footer gives sizes after dictionary encoding, which may be far below those in memory.
            probe = next(read(_PROBE_ROWS), None) if opened.metadata.num_rows else None
            probed_bytes = probe.nbytes // probe.num_rows if probe else 0
            for number in range(opened.num_row_groups):
                group = opened.metadata.row_group(number)
                row_bytes = max(group.total_byte_size // max(group.num_rows, 1), probed_bytes, 1)
                yield from read(min(1 + _BATCH_BYTES // row_bytes, _MAX_BATCH_ROWS), [number])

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


def _partitions(files: Sequence[File], patterns: Sequence[str]) -> dict[str, Any]:
    """Return each partition column, with a value for each file."""
    named = set.intersection(*(set(public(pattern).split("/")) for pattern in patterns))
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
        with pq.ParquetWriter(_Sink(output), schema, compression=codec, write_page_checksum=True) as writer:
            group, size = [], 0
            for table in tables:
                group.append(table)
                size += table.nbytes
                if size >= _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(group))
                    group, size = [], 0
            if group:
                writer.write_table(pa.concat_tables(group))
        output.finish()
        output.publish()
    except BaseException:
        output.discard()
        raise


class _Input(io.RawIOBase):
    """A listed file, as the file object that pyarrow reads."""

    def __init__(self, storage: BlockingIO, file: File) -> None:
        self._storage, self._file, self._position = storage, file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self._file.size - self._position), 0)
        if size:
            buffer[:size] = self._storage.read(self._file, self._position, size)
        self._position += size
        return size


class _Sink(io.RawIOBase):
    """An `Output`, as the file object that pyarrow writes."""

    def __init__(self, output: Output) -> None:
        self._output = output

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._output.write(bytes(data))
        return len(data)
