"""A file's bytes after inflating. Compressed files are inflated ahead, several at a time."""

import asyncio
from itertools import islice

from .._format.frames import Bytes
from .._format.inflate import MAX_RATIO, Inflater
from .._format.sniff import detect_compression
from .._storage.files import File
from .._tasks.queues import FIFOQueue
from .session import Session

_HEAD_BYTES = 4096
_QUEUED_PIECES = 4096  # The budget in bytes is what really bounds the queue.


async def detect(session: Session, file: File) -> str:
    """Find a file's compression with a read of its own."""
    if file.compression is None:
        head = (await session.storage.read(file, 0, min(file.size, _HEAD_BYTES))).data if file.size else b""
        file.compression = detect_compression(bytes(head))
    return file.compression


class Content:
    """The bytes from `start` on. Unless that is 0, the file's compression must be known.

    `stop` only limits uncompressed files. A `fresh` content is a second, careful look.
    """

    def __init__(self, session: Session, file: File, start: int, stop: int | None, fresh: bool) -> None:
        self._session, self._file, self._start, self._fresh = session, file, start, fresh
        self.compression = file.compression
        self.problem: str | None = None  # why the bytes ended early
        plain = self.compression == "none"
        self._span = session.readahead.announce(
            file, start * plain, stop if plain and stop else file.size, fresh
        )
        self._head: Bytes | None = None  # read to find the compression
        self._opened = False
        self._task: asyncio.Task[None] | None = None
        self._inflated: FIFOQueue[Bytes | Exception | None] | None = None
        self._queued_bytes = 0
        session.unopened[self] = None

    @property
    def end(self) -> int:
        """No byte lies past this offset."""
        return self._span.stop if self.compression == "none" else self._file.size * MAX_RATIO

    async def next(self) -> Bytes | None:
        if not self._opened:
            await self._open()
        if self._inflated is None:
            return await self._next_stored()
        with self._session.meter.waits["inflate"]:
            item = await self._inflated.dequeue()
        if isinstance(item, Exception):
            raise item
        self._release(len(item.data) if item else 0)
        return item

    def close(self) -> None:
        self._session.unopened.pop(self, None)
        self._session.readahead.close(self._span)
        if self._task:
            self._task.cancel()
            self._release(self._queued_bytes)
        self._task = self._inflated = self._head = None

    async def _open(self) -> None:
        self._opened = True
        session = self._session
        session.unopened.pop(self, None)
        if self._task is None:
            await self._detect()
        if self.compression != "none":
            session.readahead.inflating = True
            self._release(0)  # Its inflater no longer has to wait for the budget.
            for content in (self, *islice(session.unopened, session.limits.decoders)):
                content._inflate_ahead()

    async def _detect(self) -> None:
        if self.compression is None:
            self._head = await self._session.readahead.next(self._span)
            self.compression = self._file.compression = detect_compression(
                bytes(self._head.data[:_HEAD_BYTES]) if self._head else b""
            )

    async def _next_stored(self) -> Bytes | None:
        head, self._head = self._head, None
        return head or await self._session.readahead.next(self._span)

    def _inflate_ahead(self) -> None:
        if self._task is None and self.compression != "none":
            self._inflated = FIFOQueue(_QUEUED_PIECES)
            self._task = self._session.tasks.spawn(self._run(self._inflated), "inflater")

    def _release(self, size: int) -> None:
        self._queued_bytes -= size
        self._session.inflated.release(size)

    async def _run(self, outbox: FIFOQueue[Bytes | Exception | None]) -> None:
        try:
            await self._detect()
            await self._inflate(outbox)
        except Exception as error:  # It must wait its turn behind the records that come before it.
            await outbox.enqueue(error)
        else:
            await outbox.enqueue(None)

    async def _inflate(self, outbox: FIFOQueue[Bytes | Exception | None]) -> None:
        session, budget = self._session, self._session.inflated
        assert self.compression
        # A file can turn out to be uncompressed only after this task was started for it.
        inflater = None if self.compression == "none" else Inflater(self.compression, careful=self._fresh)
        to_skip = self._start
        while not (inflater and inflater.problem):
            size = session.readahead.read_bytes
            # A file that is being read may always have one step ready, or others could starve it.
            while not budget.has_room and (self._queued_bytes or not self._opened):
                await budget.change()
            if inflater is None or inflater.needs_input:
                if (stored := await self._next_stored()) is None:
                    break
                pieces = [stored.data]
                if inflater:
                    inflater.feed(stored.data)
            if inflater:
                pieces = await session.inflaters.submit(inflater.inflate, size)
            for piece in pieces:
                piece, to_skip = piece[to_skip:], max(to_skip - len(piece), 0)
                if piece:
                    self._queued_bytes += len(piece)
                    budget.charge(len(piece))
                    await outbox.enqueue(Bytes(piece))
        if inflater:
            inflater.finish()
            self.problem = inflater.problem or (
                f"the file ends before byte {self._start}" if to_skip else None
            )
