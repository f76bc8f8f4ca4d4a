"""Writing records, from plain code and from coroutines."""

import asyncio
import os
import threading
import time
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from ._format.encode.row_encoder import RowEncoder, row_count
from ._format.framing.frames import frame
from ._options import MIB
from ._paths import PathLike
from ._storage.urls import public
from ._tasks.notifier import running_loop
from ._tasks.threads import DaemonPool
from ._writing.outputs import Destination
from ._writing.record_file import OneFile, RecordFile
from ._writing.shard_set import ShardSet

T = TypeVar("T")

_BATCH_BYTES = MIB  # An executor call for each record would be slow.
_TURN_SECONDS = 0.002  # How long encoding may keep the caller's loop busy.


def _path(path: PathLike) -> str:
    return os.path.expanduser(os.fsdecode(path))


class TFRecordWriter:
    """Writes one file, which appears under its name only when it is closed without an error.

    It makes its folder. `path` may be a URL, with `storage_options` for its fsspec file system.
    `compression` is "none", "gzip", "zlib", or "auto" to go by the suffix (.gz, .zz, .zlib, .deflate).
    Threads may share it: each `write` either raises, or puts its record in the file.
    """

    def __init__(
        self, path: PathLike, compression: str = "auto", *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self.path = _path(path)
        self._encoder = RowEncoder(public(self.path))
        self._lock = threading.RLock()  # Reentrant, since a signal handler may close the writer.
        self._file: OneFile | None = OneFile(self.path, compression, storage_options)
        try:
            self._open()
        except BaseException:
            self._discard()
            raise

    def write(self, record: Any) -> None:
        """Add bytes, a protobuf message, or a mapping for `encode_example`."""
        with self._lock:
            self._open().add(frame(self._encoder.encode(record)))

    def flush(self) -> None:
        """Hand what was written to the system, or to the upload's next part. The file still has no name."""
        with self._lock:
            self._open().flush()

    def close(self) -> None:
        with self._lock:
            try:
                if self._file:
                    self._file.complete()
            finally:
                self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._discard()

    def _open(self) -> RecordFile:
        if self._file is None:
            raise ValueError(f"the writer of {public(self.path)} is closed")
        return self._file.get()

    def _discard(self) -> None:
        with self._lock:
            file, self._file = self._file, None
            if file:
                file.discard()


class LoopTurns:
    """Keeps a caller that writes without a pause from holding up its loop."""

    def __init__(self) -> None:
        self._due = 0.0

    async def give(self) -> None:
        if time.monotonic() > self._due:
            running_loop()
            await asyncio.sleep(0)
            self._due = time.monotonic() + _TURN_SECONDS


class _WritingThread:
    """Collects payloads on the caller's loop, and passes them to `sink`, in order, on one thread."""

    def __init__(
        self, encoder: RowEncoder, sink: Callable[[list[bytes]], None], destination: Destination
    ) -> None:
        self._encoder, self._sink, self._destination = encoder, sink, destination
        self._failures: list[Exception] = []
        self._pool = DaemonPool("write", 1)
        self._shut_down = weakref.finalize(self, self._pool.shutdown)
        self._payloads: list[bytes] = []
        self._size = 0
        self._turns = LoopTurns()
        self._lock = threading.RLock()  # The tasks may be on the loops of several threads.
        self._closed = False

    async def add(self, record: Any) -> None:
        with self._lock:
            self._check_open()
            self._payloads.append(self._encoder.encode(record))  # Now, as the caller may reuse its arrays.
            self._size += len(self._payloads[-1]) + 64
            written = self.then(lambda: None) if self._size >= _BATCH_BYTES else None
        await (written or self._turns.give())

    def then(self, function: Callable[[], T], last: bool = False) -> asyncio.Future[T]:
        """Write what was collected, then call `function`. Cancelling only ends the wait.

        The call is queued at once, so a task that stops the thread cannot get ahead of it.
        """
        sink, failures = self._sink, self._failures

        def run(payloads: list[bytes]) -> T:
            if failures:  # Records were lost with it, so the file must not be completed.
                raise failures[0]
            try:
                sink(payloads)
            except Exception as error:
                failures.append(error)
                raise
            return function()

        with self._lock:
            self._check_open()
            done = self._pool.submit(run, self._payloads)
            self._payloads, self._size, self._closed = [], 0, last
        return asyncio.shield(done)

    async def stop(self, last: Callable[[], object]) -> None:
        """Drop what was collected, call `last` for certain, and end the thread."""
        with self._lock:
            self._payloads, self._closed = [], True
        self._destination.interrupt()
        self._pool.post(last)
        idle = self._pool.submit(int)
        self._shut_down()
        await idle
        self._pool.join(time.monotonic() + 0.05)

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"the writer of {self._encoder.place} is closed")


class AsyncTFRecordWriter:
    """A `TFRecordWriter` that asyncio tasks may share. It checksums, compresses and writes on a thread."""

    def __init__(
        self, path: PathLike, compression: str = "auto", *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self.path = _path(path)
        self._file = file = OneFile(self.path, compression, storage_options)
        self._thread = _WritingThread(RowEncoder(public(self.path)), file.add, file.destination)
        self._ending = threading.Lock()  # The first to end the writer takes it, for good.
        self._ended: Future[None] = Future()

    async def write(self, record: Any) -> None:
        await self._thread.add(record)

    async def flush(self) -> None:
        await self._thread.then(lambda: self._file.get().flush())

    async def close(self) -> None:
        await self._end(self._file.complete)

    aclose = close

    async def __aenter__(self) -> Self:
        try:
            await self._thread.then(self._file.get)
        except BaseException:
            await self._end(None)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await (self.close() if kind is None else self._end(None))

    async def _end(self, complete: Callable[[], None] | None) -> None:
        if not self._ending.acquire(blocking=False):
            # A second `close` must not return before the file is there.
            return await asyncio.shield(asyncio.wrap_future(self._ended))
        try:
            if complete:
                await self._thread.then(complete, last=True)
        finally:
            try:
                await self._thread.stop(self._file.discard)
            finally:
                self._ended.set_result(None)


def write_shards(
    prefix: PathLike,
    rows: Iterable[Any],
    num_shards: int | None = None,
    max_bytes: int | None = None,
    index: bool = False,
    *,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write rows, in order, as `prefix-00000-of-00008.tfrecord` and so on. Return the paths.

    Give `num_shards` for equal numbers of rows, or `max_bytes` (before compression; 256 MiB
    if neither is given). A suffix on `prefix`, such as ".tfrecord.gz", moves to the end.
    `index` adds sidecars. No shard appears until all are complete, and they replace the prefix's older set.
    `prefix` may be a URL, with `storage_options` for its fsspec file system.
    """
    count = row_count(rows)
    with ShardSet(prefix, num_shards, max_bytes, index, compression, storage_options, count) as shards:
        shards.add(map(RowEncoder(public(shards.prefix), rows).encode, rows))
        return shards.close()


async def awrite_shards(
    prefix: PathLike,
    rows: Iterable[Any] | AsyncIterable[Any],
    num_shards: int | None = None,
    max_bytes: int | None = None,
    index: bool = False,
    *,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write shards as `write_shards` does, from a coroutine. `rows` may also be an async iterable."""
    shards = ShardSet(prefix, num_shards, max_bytes, index, compression, storage_options, row_count(rows))
    thread = _WritingThread(RowEncoder(public(shards.prefix), rows), shards.add, shards.destination)
    try:
        await thread.then(shards.begin)
        async for row in rows if isinstance(rows, AsyncIterable) else _each(rows):
            await thread.add(row)
        return await thread.then(shards.close)
    finally:
        await thread.stop(shards.discard)


async def _each(rows: Iterable[T]) -> AsyncIterator[T]:
    for row in rows:
        yield row
