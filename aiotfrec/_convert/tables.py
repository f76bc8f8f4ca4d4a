"""The rows of a conversion as Arrow tables."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .. import arrow
from .._format.decode.infer import TableInference
from .._format.framing.frame_batch import FrameBatch
from .._format.framing.records import Chunk, RecordRefs
from .._options import MIB
from .._spec.files import FileSpec
from .._storage.files import File
from .._tables.encode import frame_table

_BATCH_BYTES, _RELEASE_BYTES = 4 * MIB, 16 * MIB
_BATCH_SIZES = [1 << 2 * power for power in range(9)]


class Rows:
    """One pass over record batches, which have `total` rows in all."""

    def __init__(self, schema: Any, batches: Iterable[Any], total: int) -> None:
        self.schema, self._batches, self.total = schema, batches, total
        self.done = 0

    def tables(self) -> Iterator[Any]:
        return (pa.Table.from_batches([batch]) for batch in self._counted())

    def frames(self, float32: Sequence[str]) -> Iterator[FrameBatch]:
        try:
            slices = frame_table(pa.RecordBatchReader.from_batches(self.schema, self._counted()), float32)
        except TypeError as error:  # Here the type of a column is the input's fault, not the program's.
            raise ValueError(str(error)) from None
        return (FrameBatch(memoryview(frames), offsets) for frames, offsets in slices)

    def _counted(self) -> Iterator[Any]:
        for batch in releasing(self._batches):
            self.done += batch.num_rows
            yield batch


def releasing(batches: Iterable[Any]) -> Iterator[Any]:
    """Pass batches on. Now and then, make Arrow's allocator give back the freed memory that it keeps."""
    size = 0
    for batch in batches:
        size += batch.nbytes
        if size >= _RELEASE_BYTES:
            pa.default_memory_pool().release_unused()
            size = 0
        yield batch


class _BatchSizer:
    """Finds a number of rows with which no batch is large, however unevenly the records' sizes are spread."""

    def __init__(self) -> None:
        self.records = 0
        self._open_bytes = dict.fromkeys(_BATCH_SIZES, 0)  # of the unfinished batch, by batch size
        self._peak_bytes = dict.fromkeys(_BATCH_SIZES, 0)

    def add(self, chunk: Chunk) -> None:
        offsets = FrameBatch.of(chunk).offsets
        for size, begun in self._open_bytes.items():
            ends = offsets[size - self.records % size :: size]
            batches = np.diff(ends, prepend=offsets[0] - begun, append=offsets[-1])
            self._open_bytes[size] = int(batches[-1])
            self._peak_bytes[size] = max(self._peak_bytes[size], int(batches.max()))
        self.records += len(chunk)

    @property
    def largest_record(self) -> int:
        return self._peak_bytes[1]

    def batch_size(self) -> int:
        limit = self.largest_record + _BATCH_BYTES
        return max(size for size, peak in self._peak_bytes.items() if peak <= limit)


@contextlib.contextmanager
def read_examples(
    spec: FileSpec, files: Sequence[File], chunks: Iterable[Chunk], text: Sequence[str]
) -> Iterator[Rows]:
    """Open the Examples in `files`. All their `chunks` decide the columns: a sample may lack one."""
    inference, sizer = TableInference(lenient=False), _BatchSizer()
    for chunk in chunks:
        inference.add(RecordRefs.of([chunk]))
        sizer.add(chunk)
    prefetch = 1 if sizer.largest_record > _BATCH_BYTES else 2
    with arrow.read(
        [file.address for file in files],
        inference.schema(whole=True),
        text=text,
        batch_size=sizer.batch_size(),
        storage_options=spec.storage_options,
        # Writing Parquet is the slow side, so more read-ahead would only take memory.
        limits=replace(spec.limits, buffer_bytes=spec.limits.buffer_bytes // 2, prefetch=prefetch),
    ) as reader:
        yield Rows(reader.schema, reader, sizer.records)


class TableRows:
    """How a shuffle handles Arrow tables; see `_dataset.shuffle.RowFormat`."""

    def count(self, batch: Any) -> int:
        return int(batch.num_rows)

    def size(self, batch: Any) -> int:
        return int(batch.nbytes) + 512 * int(batch.num_columns)  # Arrow's objects outweigh a few rows.

    def join(self, batches: Sequence[Any]) -> Any:
        return pa.concat_tables(batches).combine_chunks()

    def take(self, batch: Any, rows: NDArray[np.int64]) -> Any:
        try:
            return batch.take(rows)
        except pa.ArrowNotImplementedError as error:
            raise ValueError(f"pyarrow cannot shuffle a column of this table: {error}") from None

    def dump(self, batch: Any) -> list[memoryview]:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_table(batch)
        return [memoryview(sink.getvalue())]

    def load(self, data: memoryview, count: int) -> Any:
        return pa.ipc.open_stream(pa.py_buffer(data)).read_all()
