"""The rows of a conversion as Arrow tables."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .. import arrow
from .._format.frame_batch import FrameBatch
from .._format.infer import TableInference
from .._format.records import Chunk, RecordRefs
from .._io.spec import FileSpec
from .._storage.files import File
from .._tables.encode import frame_table


class Rows:
    """One pass over record batches, which have `total` rows in all."""

    def __init__(self, schema: Any, batches: Iterable[Any], total: int) -> None:
        self.schema, self._batches, self.total = schema, batches, total
        self.done = 0

    def tables(self) -> Iterator[Any]:
        return (pa.Table.from_batches([batch]) for batch in self._counted())

    def frames(self) -> Iterator[FrameBatch]:
        try:
            slices = frame_table(pa.RecordBatchReader.from_batches(self.schema, self._counted()))
        except TypeError as error:  # Here the type of a column is the input's fault, not the program's.
            raise ValueError(str(error)) from None
        return (FrameBatch(memoryview(frames), offsets) for frames, offsets in slices)

    def _counted(self) -> Iterator[Any]:
        for batch in self._batches:
            self.done += batch.num_rows
            yield batch


@contextlib.contextmanager
def read_examples(
    spec: FileSpec, files: Sequence[File], chunks: Iterable[Chunk], text: Sequence[str]
) -> Iterator[Rows]:
    """Open the Examples in `files`. All their `chunks` decide the columns: a sample may lack one."""
    inference, total = TableInference(lenient=False), 0
    for chunk in chunks:
        inference.add(RecordRefs.of([chunk]))
        total += len(chunk)
    with arrow.read(
        [file.address for file in files],
        inference.schema(whole=True),
        text=text,
        storage_options=spec.storage_options,
        # Writing Parquet is the slow side, so more read-ahead would only take memory.
        limits=replace(spec.limits, buffer_bytes=spec.limits.buffer_bytes // 2, prefetch=2),
    ) as reader:
        yield Rows(reader.schema, reader, total)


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
