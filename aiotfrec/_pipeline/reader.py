"""Reading the records of one run, in order."""

from collections import deque

from crc32c import crc32c

from .._errors import DataLossError
from .._format.framer import Bounds, Framer
from .._format.rows import Chunk, Loss
from .._format.salvage import Salvager
from .._storage.files import File
from .content import Content
from .session import Session


class RunReader:
    """Gives a file's verified records from `offset` on. Making one starts the reading ahead.

    Bytes are read a second time before they are called damaged. Damage then raises, after
    the records before it; or, with `salvage`, comes as a `Loss`.
    """

    def __init__(
        self,
        session: Session,
        file: File,
        offset: int = 0,
        record: int = 0,
        stop: int | None = None,
        *,
        salvage: bool | None = None,
        check_payloads: bool = True,
        compact: bool = False,
    ) -> None:
        """With `compact`, chunks keep few other bytes alive, for those who hold many chunks."""
        self._session, self.file, self._stop = session, file, stop
        self._salvage = session.source.skip if salvage is None else salvage
        self._check_payloads, self._compact = check_payloads, compact
        self.offset, self.record = offset, record  # of the next piece
        self.last_loss: Loss | None = None
        self._content = Content(session, file, offset, stop, fresh=False)
        self._resume = offset, record  # where `_content` starts
        self._framer: Framer | Salvager | None = None
        self._ready: deque[Chunk | Loss] = deque()
        self._doubted = -1  # the offset that was last read again
        self._ended = False
        self._error: DataLossError | None = None
        # A whole file must show one valid record before any of it is skipped.
        self._unproven = offset == 0 and (stop is None or stop == file.size or file.compression != "none")

    async def next(self, limit: int | None = None) -> Chunk | Loss | None:
        """Return the next records whose headers start before `limit`, or None if there are none."""
        if limit is not None and self.offset >= limit:
            return None
        while (self._unproven or not self._ready) and not self._ended:
            await self._advance()
        if not self._ready or self._unproven:
            self._raise_any_error()
            return None
        piece = self._ready.popleft()
        if isinstance(piece, Loss):
            self.last_loss = piece
        elif limit is not None and piece.end > limit:
            count = int(piece.starts.searchsorted(limit - piece.base))
            if count < len(piece):
                self._ready.appendleft(piece.part(count, len(piece)))
                piece = piece.part(0, count)
        self.offset, self.record = piece.end, piece.record + len(piece)
        return piece

    def close(self) -> None:
        self._end()
        self._ready.clear()

    def _end(self, error: DataLossError | None = None) -> None:
        self._ended, self._error, self._framer = True, error, None
        self._content.close()

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error
        if self._ready:
            first = self._ready[0]
            assert isinstance(first, Loss)
            raise DataLossError(
                f"{first.problem}; and the file has no valid record to skip to", first.path, 0, 0
            )

    async def _advance(self) -> None:
        session, content = self._session, self._content
        data = await content.next()
        bounds = Bounds(self.file.path, content.end, session.limits.max_record_bytes)
        framer = self._framer = self._framer or Framer(
            bounds, *self._resume, session.buffers, self._check_payloads
        )
        with session.meter.waits["frame"]:
            pieces = framer.finish(content.problem) if data is None else framer.feed(*data)
        if isinstance(framer, Framer) and (fault := framer.fault):
            self._accept(pieces)
            if fault.offset != self._doubted:
                return self._read_again(fault)
            if not self._salvage:
                return self._end(fault.error())
            rest = framer.rest
            framer = self._framer = Salvager(bounds, fault.offset, fault.record)
            pieces = [piece for part in rest for piece in framer.feed(part)]
            if data is None:
                pieces += framer.finish(content.problem)
        for piece in pieces:
            if isinstance(piece, Loss) and not await self._confirmed(piece):
                return self._read_again(piece)
            self._accept([piece])
        fatal = framer.fatal if isinstance(framer, Salvager) else None
        if fatal or data is None:
            self._end(fatal)

    def _accept(self, pieces: list[Chunk | Loss]) -> None:
        for piece in pieces:
            if isinstance(piece, Chunk):
                self._unproven = False
                if self._compact and (piece.end - piece.offset) * 16 < len(piece.data) * 15:
                    piece = piece.compact()
            self._ready.append(piece)

    async def _confirmed(self, loss: Loss) -> bool:
        # Gzip would have to be inflated from its start for each loss; its first was confirmed.
        if loss.offset == self._doubted or loss.checksum is None or self._content.compression != "none":
            return True
        self._session.meter.retries += 1
        again = await self._session.storage.read(self.file, loss.offset, loss.end - loss.offset, fresh=True)
        return crc32c(again.data) == loss.checksum

    def _read_again(self, doubt: Loss) -> None:
        self._session.meter.retries += 1
        self._content.close()
        if doubt.offset == 0 and self._stop is None and self._session.source.compression == "auto":
            self.file.compression = None  # It was told from the same doubtful bytes.
        else:
            self.file.compression = self._content.compression
        self._content = Content(self._session, self.file, doubt.offset, self._stop, fresh=True)
        self._doubted, self._resume, self._framer = doubt.offset, (doubt.offset, doubt.record), None
