"""A `pyarrow.RecordBatchReader` over a `Stream` of record batches.

`RecordBatchReader.from_batches` would leave the stream running after `close`, and cannot be subclassed. The
reader of Arrow's IPC format can. Python gets the batches directly; native code, such as DuckDB, gets them
through that format, at the cost of one copy.
"""

from itertools import zip_longest
from typing import Any

import pyarrow as pa

from .._stream import Stream


class TableReader(pa.ipc.RecordBatchStreamReader):  # type: ignore[misc]
    """Stops its stream when it is closed or dropped. `first` is a batch that was taken from it already."""

    def __init__(self, schema: Any, stream: Stream, first: Any = None) -> None:
        self._batches = _Batches(schema, stream, first)
        super().__init__(pa.PythonFile(_Messages(schema, self._batches), "r"))

    def read_next_batch(self) -> Any:
        return next(self._batches)

    def read_all(self) -> Any:
        return pa.Table.from_batches(list(self), self.schema)

    def close(self) -> None:
        self._batches.close()


class _Batches:
    """A stream's batches, held to one schema: native code would misread any other."""

    def __init__(self, schema: Any, stream: Stream, first: Any) -> None:
        self._schema, self._stream = schema, stream
        self._first = [] if first is None else [first]

    def __next__(self) -> Any:
        batch = self._first.pop() if self._first else next(self._stream)
        if batch.schema == self._schema:
            return batch
        for found, known in zip_longest(batch.schema, self._schema):
            if found is None or known is None or found.name != known.name:
                raise ValueError(f"a batch has the columns {batch.schema.names}, not {self._schema.names}")
        return pa.record_batch(list(map(_fitted, batch.columns, self._schema)), self._schema)

    def close(self) -> None:
        self._first.clear()
        self._stream.close()


def _fitted(array: Any, field: Any) -> Any:
    """Lists that are all empty have only a guess for the type of their values."""
    if array.type == field.type:
        return array
    values = array
    while pa.types.is_list(values.type):
        values = values.flatten()
    if len(values):
        raise ValueError(
            f"column {field.name!r} is {array.type}, but in the first batch it is {field.type}; "
            "if that batch has no values there, pass a larger batch_size"
        )
    return pa.array(array.to_pylist(), field.type)


class _Messages:
    """The batches as a file in the IPC format. Arrow never reads across the end of a message."""

    closed = False

    def __init__(self, schema: Any, batches: _Batches) -> None:
        self._message, self._batches = memoryview(schema.serialize()), batches
        self._cut_names = [name for name in schema.names if "\0" in name]

    def read(self, size: int) -> memoryview:
        if size and not self._message and self._cut_names:
            raise ValueError(
                f"column {self._cut_names[0]!r}: Arrow's C interface would cut that name at the NUL; "
                "call read_all(), and rename the column"
            )
        if size and not self._message and (batch := next(self._batches, None)) is not None:
            self._message = memoryview(batch.serialize())
        data, self._message = self._message[:size], self._message[size:]
        return data

    def close(self) -> None:
        self._batches.close()
