"""Writing records, from plain code and from coroutines."""

import asyncio
import os
import time
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping, Sized
from typing import Any, Self, TypeVar

from ._format.encode import as_payload
from ._format.frames import frame
from ._options import MIB
from ._storage.batched_calls import on_thread
from ._storage.listing import PathLike
from ._storage.record_file import RecordFile, ShardSet, writing_compression
from ._tasks.notifier import running_loop
from ._tasks.threads import DaemonPool

T = TypeVar("T")

_BATCH_BYTES = MIB  # An executor call for each record would be slow.
_TURN_SECONDS = 0.002  # How long encoding may keep the caller's loop busy.


def _path(path: PathLike) -> str:
    return os.path.expanduser(os.fsdecode(path))


class TFRecordWriter:
    """Writes one file, which appears under its name only when it is closed without an error.

    `compression` is "none", "gzip", "zlib", or "auto" to go by the suffix (.gz, .zz, .zlib).
    """

    def __init__(self, path: PathLike, compression: str = "auto") -> None:
        self.path = _path(path)
        self._file: RecordFile | None = RecordFile(self.path, writing_compression(self.path, compression))

    def write(self, record: Any) -> None:
        """Add bytes, a protobuf message, or a mapping for `encode_example`."""
        self._open().add(frame(as_payload(record)))

    def flush(self) -> None:
        """Hand what was written to the system. The file still has no name."""
        self._open().flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            try:
                file.finish()
                file.publish()
            except BaseException:
                file.discard()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self._file:
            self._file.discard()
            self._file = None

    def _open(self) -> RecordFile:
        if self._file is None:
            raise ValueError(f"the writer of {self.path} is closed")
        return self._file


class _WritingThread:
    """Collects payloads on the caller's loop, and passes them to `sink`, in order, on one thread."""

    def __init__(self, sink: Callable[[list[bytes]], None]) -> None:
        self._sink = sink
        self._pool = DaemonPool("write", 1)
        self._shut_down = weakref.finalize(self, self._pool.shutdown)
        self._payloads: list[bytes] = []
        self._size = 0
        self._turn_ends = 0.0

    async def add(self, record: Any) -> None:
        self._payloads.append(as_payload(record))  # Now, since the caller may reuse its arrays.
        self._size += len(self._payloads[-1]) + 64
        if self._size >= _BATCH_BYTES:
            await self.then(lambda: None)
        elif time.monotonic() > self._turn_ends:
            running_loop()
            await asyncio.sleep(0)
            self._turn_ends = time.monotonic() + _TURN_SECONDS

    async def then(self, function: Callable[[], T]) -> T:
        """Write what was collected, then call `function`. Cancelling only ends the wait."""
        payloads, self._payloads, self._size = self._payloads, [], 0
        sink, loop = self._sink, running_loop()

        def run() -> T:
            sink(payloads)
            return function()

        task = asyncio.ensure_future(on_thread(self._pool, run), loop=loop)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Nobody may be left to look.
        return await asyncio.shield(task)

    async def stop(self, last: Callable[[], object]) -> None:
        """Drop what was collected, call `last` for certain, and end the thread."""
        self._pool.post(last)
        idle = self._pool.submit(int)
        self._shut_down()
        await idle
        self._pool.join(time.monotonic() + 0.05)


class _LazyWriter:
    """A `TFRecordWriter` that is opened by the thread that first uses it."""

    def __init__(self, path: str, compression: str) -> None:
        self._arguments = path, writing_compression(path, compression)
        self._writer: TFRecordWriter | None = None
        self._error: BaseException | None = None

    def get(self) -> TFRecordWriter:
        if self._error:  # Records were lost with it, so the file must not be completed.
            raise self._error
        self._writer = self._writer or TFRecordWriter(*self._arguments)
        return self._writer

    def write(self, payloads: list[bytes]) -> None:
        try:
            writer = self.get()
            for payload in payloads:
                writer.write(payload)
        except Exception as error:
            self._error = error
            raise

    def discard(self) -> None:
        self._error = self._error or ValueError("the writer is closed")
        if self._writer:
            self._writer.__exit__(Exception)


class AsyncTFRecordWriter:
    """`TFRecordWriter`, awaited. It checksums, compresses and writes on a thread."""

    def __init__(self, path: PathLike, compression: str = "auto") -> None:
        self.path = _path(path)
        self._writer = _LazyWriter(self.path, compression)
        self._thread: _WritingThread | None = _WritingThread(self._writer.write)

    async def write(self, record: Any) -> None:
        await self._open().add(record)

    async def flush(self) -> None:
        await self._open().then(lambda: self._writer.get().flush())

    async def close(self) -> None:
        await self._end(lambda: self._writer.get().close())

    aclose = close

    async def __aenter__(self) -> Self:
        try:
            await self._open().then(self._writer.get)
        except BaseException:
            await self._end(None)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await (self.close() if kind is None else self._end(None))

    def _open(self) -> _WritingThread:
        if self._thread is None:
            raise ValueError(f"the writer of {self.path} is closed")
        return self._thread

    async def _end(self, complete: Callable[[], None] | None) -> None:
        thread, self._thread = self._thread, None
        if thread:
            try:
                if complete:
                    await thread.then(complete)
            finally:
                await thread.stop(self._writer.discard)


def _shard_set(prefix: PathLike, rows: Any, *options: Any) -> ShardSet:
    if isinstance(rows, Mapping | bytes | str):
        raise TypeError(f"rows must be an iterable of records, not one {type(rows).__name__}")
    try:
        count = len(rows) if isinstance(rows, Sized) else None
    except TypeError:  # A progress bar around a generator, say.
        count = None
    num_shards, max_bytes, index, compression = options
    return ShardSet(_path(prefix), num_shards, max_bytes, index, compression, count)


def write_shards(
    prefix: PathLike,
    rows: Iterable[Any],
    num_shards: int | None = None,
    max_bytes: int | None = None,
    index: bool = False,
    *,
    compression: str = "auto",
) -> list[str]:
    """Write rows, in order, as `prefix-00000-of-00008.tfrecord` and so on. Return the paths.

    Give `num_shards` for equal numbers of rows, or `max_bytes` (before compression; 256 MiB
    if neither is given). A suffix on `prefix`, such as ".tfrecord.gz", moves to the end.
    `index` adds sidecars. No shard appears until all are complete.
    """
    shards = _shard_set(prefix, rows, num_shards, max_bytes, index, compression)
    try:
        shards.add(map(as_payload, rows))
        return shards.close()
    finally:
        shards.discard()


async def awrite_shards(
    prefix: PathLike,
    rows: Iterable[Any] | AsyncIterable[Any],
    num_shards: int | None = None,
    max_bytes: int | None = None,
    index: bool = False,
    *,
    compression: str = "auto",
) -> list[str]:
    """`write_shards`, awaited. `rows` may also be an async iterable."""
    shards = _shard_set(prefix, rows, num_shards, max_bytes, index, compression)
    thread = _WritingThread(shards.add)
    try:
        async for row in rows if isinstance(rows, AsyncIterable) else _each(rows):
            await thread.add(row)
        return await thread.then(shards.close)
    finally:
        await thread.stop(shards.discard)


async def _each(rows: Iterable[T]) -> AsyncIterator[T]:
    for row in rows:
        yield row
