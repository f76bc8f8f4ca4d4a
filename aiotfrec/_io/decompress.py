"""A file's bytes after decompression. Compressed files are inflated ahead of need, several at a time."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from .._format.framing.frames import Buffer, scan_ahead
from .._format.framing.inflate import MAX_RATIO, Inflater
from .._format.framing.sniff import detect_compression
from .._storage.files import File
from .._tasks.channel import Channel
from .._tasks.parallel import map_parallel
from .context import IOContext
from .readahead import RangeReader, ReadAhead
from .striped import StripedReadAhead

_HEAD_BYTES = 4096
_QUEUED_BUFFERS = 4096  # The budget in bytes is what really bounds the queue.


async def with_compression(io: IOContext, files: Sequence[File]) -> list[File]:
    """Return the files with "auto" resolved, which takes a small read of each."""

    async def detect(file: File) -> File:
        if file.compression != "auto":
            return file
        head = await io.storage.read_range(file, 0, _HEAD_BYTES)
        return file.with_compression(detect_compression(head))

    return await map_parallel(detect, files, 4 if io.storage.fast else io.limits.readers)


class DecompressedStream:
    """One file's bytes from `start` on. Unless `start` is 0, the file's compression must be known.

    `stop` only limits uncompressed files. `reread` is for a second look at bytes that seemed damaged: it
    bypasses caches, and saves all that can be inflated before the damage. `unread` is an ordered set that
    all streams of a `RecordReaders` share; from it, each learns which files come next, to inflate them early.
    """

    def __init__(
        self,
        io: IOContext,
        readahead: ReadAhead,
        striped: StripedReadAhead,
        unread: "OrderedDict[DecompressedStream, None]",
        file: File,
        start: int,
        stop: int | None,
        reread: bool,
    ) -> None:
        self._io, self._unread = io, unread
        self._file, self._start, self._reread = file, start, reread
        self.compression = file.compression  # never "auto" once `next` has returned
        self.problem: str | None = None  # why the bytes ended early
        plain = self.compression == "none"
        first, last = start * plain, stop if plain and stop else file.size
        self._readahead: RangeReader[Any] = readahead
        if file.mount and last - first > striped.read_bytes:
            self._readahead = striped
        elif file.mount:
            file = replace(file)  # for a descriptor that no other range of the file shares
        self._range, self._stored_end = self._readahead.schedule(file, first, last, reread), last
        self._head: Buffer | None = None  # read to find the compression
        self._task: asyncio.Task[None] | None = None
        self._inflated: Channel[Buffer] | None = None
        self._queued_bytes = 0
        unread[self] = None

    @property
    def end(self) -> int:
        """No byte lies past this offset."""
        return self._stored_end if self.compression == "none" else self._file.size * MAX_RATIO

    async def next(self) -> Buffer | None:
        if self in self._unread:
            await self._open()
        if self._inflated is None:
            return await self._next_stored()
        with self._io.metrics.waits["inflate"]:
            buffer = await anext(self._inflated, None)
        self._release(len(buffer.data) if buffer else 0)
        return buffer

    def close(self) -> None:
        self._unread.pop(self, None)
        self._readahead.cancel(self._range)
        if self._task:
            self._task.cancel()
            self._release(self._queued_bytes)
        self._task = self._inflated = self._head = None

    async def _open(self) -> None:
        del self._unread[self]
        if self._task is None:
            await self._detect()
        if self.compression != "none":
            self._release(0)  # Wakes this file's inflater, which no longer has to wait for the budget.
            for stream in (self, *islice(self._unread, self._io.memory.files_inflated_ahead)):
                stream._inflate_ahead()

    async def _detect(self) -> None:
        if self.compression == "auto":
            self._head = await self._readahead.next(self._range)
            self.compression = detect_compression(bytes(self._head.data[:_HEAD_BYTES]) if self._head else b"")

    async def _next_stored(self) -> Buffer | None:
        head, self._head = self._head, None
        return head or await self._readahead.next(self._range)

    def _inflate_ahead(self) -> None:
        if self._task is None and self.compression != "none":
            self._inflated = Channel(_QUEUED_BUFFERS)
            self._task = self._io.tasks.spawn(self._run(self._inflated), "inflater")

    def _release(self, size: int) -> None:
        self._queued_bytes -= size
        self._io.memory.inflated.release(size)

    async def _run(self, outbox: Channel[Buffer]) -> None:
        try:
            await self._detect()
            await self._inflate(outbox)
        except Exception as error:  # It must wait its turn behind the records that come before it.
            outbox.close(error)
        else:
            outbox.close()

    async def _inflate(self, outbox: Channel[Buffer]) -> None:
        budget = self._io.memory.inflated
        # A file can turn out to be uncompressed only after this task was started for it.
        inflater = None if self.compression == "none" else Inflater(self.compression, careful=self._reread)
        to_skip = self._start
        while not (inflater and inflater.problem):
            size = self._readahead.read_bytes
            # A file that is being read may always have one step ready, or others could starve it.
            while not budget.has_room and (self._queued_bytes or self in self._unread):
                await budget.next_release()
            if inflater is None or inflater.needs_input:
                if (stored := await self._next_stored()) is None:
                    break
                pieces = [stored]
                if inflater:
                    inflater.feed(stored.data)
            if inflater:
                most = self._io.limits.max_record_bytes
                pieces = await self._io.workers.inflate.submit(_inflate_and_scan, inflater, size, most)
            for piece in pieces:
                if to_skip:
                    piece, to_skip = Buffer(piece.data[to_skip:]), max(to_skip - len(piece.data), 0)
                if piece.data:
                    self._queued_bytes += len(piece.data)
                    budget.charge(len(piece.data))
                    await outbox.put(piece)
        if inflater:
            inflater.finish()
            self.problem = inflater.problem or (
                f"the file ends before byte {self._start}" if to_skip else None
            )


def _inflate_and_scan(inflater: Inflater, max_bytes: int, max_record_bytes: int) -> list[Buffer]:
    return [scan_ahead(piece, max_record_bytes) for piece in inflater.inflate(max_bytes)]
