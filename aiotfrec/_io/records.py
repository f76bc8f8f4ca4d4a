"""Reading the verified records of files."""

import copy
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Self

from crc32c import crc32c

from .._errors import DataLossError, DeletedError, logger, out_of_memory
from .._format.framing.framer import Bounds, Framer
from .._format.framing.records import Chunk, CorruptRange
from .._format.framing.resync import ResyncingParser
from .._storage.files import File
from .context import IOContext
from .decompress import DecompressedStream
from .readahead import ReadAhead
from .striped import StripedReadAhead


def check_count(file: File, found: int, skip: bool) -> None:
    """Hold a file to its metadata. A file that was cut between two records shows no other sign of it."""
    if file.records not in (None, found):
        problem = f"the file has {found} records, but the data set's metadata says {file.records}"
        if not skip:
            raise DataLossError(problem, file.path)
        logger.warning("%s: %s", file.path, problem)


class RecordReaders:
    """Opens readers that share one read-ahead, for a caller who reads `width` of them side by side.

    With `compact`, chunks keep few other bytes alive, which matters to those who hold many chunks.
    """

    def __init__(self, io: IOContext, width: int = 1, *, compact: bool = False) -> None:
        self._io, self._compact = io, compact
        self._readahead, self._striped = ReadAhead(io, width), StripedReadAhead(io, width)
        self._unread: OrderedDict[DecompressedStream, None] = OrderedDict()
        self._open_stream = partial(DecompressedStream, io, self._readahead, self._striped, self._unread)

    def open(
        self,
        file: File,
        offset: int = 0,
        record: int = 0,
        stop: int | None = None,
        *,
        skip: bool = False,
        check_payloads: bool = True,
    ) -> "RecordReader":
        """Start reading ahead from `offset`, where record number `record` begins, up to `stop`."""
        return RecordReader(
            self._io, self._open_stream, file, offset, record, stop, skip, check_payloads, self._compact
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for stream in list(self._unread):
            stream.close()
        self._readahead.close()
        self._striped.close()


class RecordReader:
    """Gives one file's verified records, in order, a chunk at a time.

    Bytes are read a second time before they are called damaged. Damage then raises, after
    the records before it; or, with `skip`, comes as a `CorruptRange`.
    """

    def __init__(
        self,
        io: IOContext,
        open_stream: Callable[[File, int, int | None, bool], DecompressedStream],
        file: File,
        offset: int,
        record: int,
        stop: int | None,
        skip: bool,
        check_payloads: bool,
        compact: bool,
    ) -> None:
        self._io, self._open_stream, self.file, self._stop = io, open_stream, file, stop
        self._skip, self._check_payloads, self._compact = skip, check_payloads, compact
        self.offset, self.record = offset, record  # of the next piece
        self.last_corrupt: CorruptRange | None = None
        self.deleted = False  # whether that has ended it
        self._stream = open_stream(file, offset, stop, False)
        self._resume = offset, record  # where `_stream` starts
        self._framer: Framer | ResyncingParser | None = None
        self._ready: deque[Chunk | CorruptRange] = deque()
        self._reread_offset = -1
        self._ended = False
        self._error: DataLossError | None = None
        # A whole file must show one valid record before any of it is skipped.
        self._needs_valid_record = offset == 0 and (stop in (None, file.size) or file.compression != "none")

    @property
    def compression(self) -> str:
        """The file's compression, which is known once `next` has returned."""
        return self._stream.compression

    async def next(self, limit: int | None = None) -> Chunk | CorruptRange | None:
        """Return the next records whose headers start before `limit`, or None if there are none."""
        if limit is not None and self.offset >= limit:
            return None
        while (self._needs_valid_record or not self._ready) and not self._ended:
            try:
                await self._advance()
            except MemoryError as error:
                raise out_of_memory(error, f"{self.file.path}, from byte {self.offset}") from None
            except DeletedError as error:
                if not self.file.if_deleted:
                    raise
                self.file.if_deleted(error)
                self.close()
                self.deleted = True
        if not self._ready or self._needs_valid_record:
            self._raise_any_error()
            if self._stop is None:
                check_count(self.file, self.record, self._skip)
            return None
        piece = self._ready.popleft()
        if isinstance(piece, CorruptRange):
            self.last_corrupt = piece
        elif limit is not None and piece.end > limit:
            count = bisect_left(piece.starts.data, limit - piece.base)  # `searchsorted` gives up the GIL.
            if count < (total := len(piece.starts)):
                self._ready.appendleft(piece.part(count, total))
                piece = piece.part(0, count)
        self.offset, self.record = piece.end, piece.record + len(piece)
        return piece

    def close(self) -> None:
        self._end()
        self._ready.clear()

    def _end(self, error: DataLossError | None = None) -> None:
        self._ended, self._error, self._framer = True, error, None
        self._stream.close()

    def _raise_any_error(self) -> None:
        if self._error:
            raise copy.copy(self._error)  # Or the reader would keep the traceback, and its frames, alive.
        if self._ready:
            first = self._ready[0]
            assert isinstance(first, CorruptRange)
            raise DataLossError(
                f"{first.problem}; and the file has no valid record to skip to", first.path, 0, 0
            )

    async def _advance(self) -> None:
        io, stream = self._io, self._stream
        data = await stream.next()
        bounds = Bounds(self.file.path, stream.end, io.limits.max_record_bytes)
        framer = self._framer = self._framer or Framer(
            bounds, *self._resume, io.memory.buffers, self._check_payloads
        )
        with io.metrics.waits["frame"]:
            pieces = framer.finish(stream.problem) if data is None else framer.feed(*data)
        if isinstance(framer, Framer) and (fault := framer.fault):
            self._accept(pieces)
            if fault.offset != self._reread_offset:
                return self._read_again(fault)
            if not self._skip:
                return self._end(fault.error())
            rest = framer.rest
            framer = self._framer = ResyncingParser(bounds, fault.offset, fault.record)
            pieces = [piece for part in rest for piece in framer.feed(part)]
            if data is None:
                pieces += framer.finish(stream.problem)
        for piece in pieces:
            if isinstance(piece, CorruptRange) and not await self._confirmed(piece):
                return self._read_again(piece)
            self._accept([piece])
        fatal = framer.fatal if isinstance(framer, ResyncingParser) else None
        if fatal or data is None or (isinstance(framer, Framer) and framer.offset == bounds.end):
            self._end(fatal)

    def _accept(self, pieces: list[Chunk | CorruptRange]) -> None:
        for piece in pieces:
            if isinstance(piece, Chunk):
                self._needs_valid_record = False
                if self._compact and (piece.end - piece.offset) * 8 < len(piece.data) * 7:
                    piece = piece.compact()
            self._ready.append(piece)

    async def _confirmed(self, corrupt: CorruptRange) -> bool:
        # Gzip would have to be inflated from its start for each corrupt range; its first was confirmed.
        if (
            corrupt.offset == self._reread_offset
            or corrupt.checksum is None
            or self._stream.compression != "none"
        ):
            return True
        self._io.metrics.retries += 1
        again = await self._io.storage.read(
            self.file, corrupt.offset, corrupt.end - corrupt.offset, bypass_cache=True
        )
        return crc32c(again.data) == corrupt.checksum

    def _read_again(self, doubt: CorruptRange) -> None:
        self._io.metrics.retries += 1
        self._stream.close()
        # At offset 0 the compression was detected from the same doubtful bytes, so that is done again.
        file = self.file.with_compression(self.compression) if doubt.offset else self.file
        self._stream = self._open_stream(file, doubt.offset, self._stop, True)
        self._reread_offset, self._resume, self._framer = doubt.offset, (doubt.offset, doubt.record), None
