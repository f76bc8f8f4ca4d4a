"""A `pyarrow.RecordBatchReader` over a `Stream` of record batches.

`RecordBatchReader.from_batches` would leave the stream running after `close`, and cannot be subclassed. The
reader of Arrow's IPC format can. Python gets the batches directly; native code, such as DuckDB, gets them
through that format, at the cost of one copy.
"""

from typing import Any

import pyarrow as pa

from .._stream import Stream


class TableReader(pa.ipc.RecordBatchStreamReader):  # type: ignore[misc]
    """Stops its stream when it is closed or dropped."""

    def __init__(self, schema: Any, batches: Stream) -> None:
        super().__init__(pa.PythonFile(_Messages(schema, batches), "r"))
        self._batches = batches

    def read_next_batch(self) -> Any:
        return next(self._batches)

    def read_all(self) -> Any:
        return pa.Table.from_batches(list(self), self.schema)

    def close(self) -> None:
        self._batches.close()


class _Messages:
    """The batches as a file in the IPC format. Arrow never reads across the end of a message."""

    closed = False

    def __init__(self, schema: Any, batches: Stream) -> None:
        self._message, self._batches = memoryview(schema.serialize()), batches

    def read(self, size: int) -> memoryview:
        if size and not self._message and (batch := next(self._batches, None)) is not None:
            self._message = memoryview(batch.serialize())
        data, self._message = self._message[:size], self._message[size:]
        return data

    def close(self) -> None:
        self._batches.close()
