"""Cutting a stream of bytes into verified records, up to the first damage."""

from dataclasses import dataclass

import numpy as np

from ..._buffers import BufferPool
from .frames import FRAME_BYTES, HEADER_BYTES, Scan, Stop, header_length, scan
from .records import Chunk, CorruptRange
from .sniff import not_a_tfrecord

BAD_LENGTH = "the checksum of the record's length does not match"
BAD_PAYLOAD = "the checksum of the record's data does not match"
_NO_FRAME = np.empty(0, np.uint8)


@dataclass(slots=True)
class Bounds:
    """The limits on a record's claimed length in one file: the file's end, and `max_record_bytes`."""

    path: str
    end: int  # no record reaches past this offset
    max_record_bytes: int

    def overruns(self, offset: int, length: int) -> bool:
        return offset + FRAME_BYTES + length > self.end

    def refusal(self, offset: int, length: int) -> str | None:
        """Say why a record of this length is not even read, if so."""
        excess = f"more than Limits.max_record_bytes ({self.max_record_bytes})"
        if self.overruns(offset, length):
            also = f", and {excess}" if length > self.max_record_bytes else ""
            return f"the file is truncated: the record claims {length} bytes, more than are left{also}"
        return f"the record claims {length} bytes, {excess}" if length > self.max_record_bytes else None


def truncation(rest: bytes | memoryview, present: int) -> str:
    """Describe a record of which the file has only `present` bytes, which begin with `rest`."""
    length = header_length(rest)
    whole = "its 12-byte header" if length is None else f"a record of {length + FRAME_BYTES} bytes"
    return f"the file is truncated: it ends {present} bytes into {whole}"


class Framer:
    """Splits bytes into verified records. Feed it from a record's start on, in pieces of any size.

    Records stay in the buffers that they came in; only one that straddles two is copied.
    At damage it sets `fault`, and `rest` to the bytes from there on, and takes no more.
    """

    def __init__(
        self, bounds: Bounds, offset: int, record: int, pool: BufferPool, check_payloads: bool
    ) -> None:
        self._bounds, self._pool, self._check_payloads = bounds, pool, check_payloads
        self.offset, self.record = offset, record  # of the next record
        self.fault: CorruptRange | None = None
        self.rest: list[memoryview] = []
        self._header = b""  # the start of a straddling record, until its length is known
        self._frame = _NO_FRAME  # then room for all of it
        self._filled = 0

    def feed(self, data: memoryview, ahead: Scan | None = None) -> list[Chunk | CorruptRange]:
        chunks: list[Chunk | CorruptRange] = []
        position = 0
        if self._header:
            position = HEADER_BYTES - len(self._header)
            self._header, header = b"", self._header + bytes(data[:position])
            self._scan(memoryview(header), 0, chunks)
        if len(self._frame):
            piece = data[position : position + len(self._frame) - self._filled]
            self._append(piece)
            position += len(piece)
            if self._filled == len(self._frame):
                whole, self._frame = self._frame.data, _NO_FRAME
                self._scan(whole, 0, chunks)
        if self.fault:
            self.rest.append(data[position:])
        elif position < len(data):
            if ahead and ahead[2] == Stop.BAD_PAYLOAD and not self._check_payloads:
                ahead = None
            self._scan(data, position, chunks, ahead if ahead and ahead[0][0] == position else None)
        return chunks

    def finish(self, problem: str | None = None) -> list[Chunk | CorruptRange]:
        """Note that the bytes have ended: as they should, or because of `problem`."""
        rest = self._frame.data[: self._filled] if len(self._frame) else memoryview(self._header)
        if problem:
            self._fail(problem, rest)
        elif len(rest):
            foreign = self.offset == 0 and self._header and not_a_tfrecord(self._header, sure=False)
            self._fail(foreign or truncation(rest, len(rest)), rest)
        return []

    def _scan(
        self, data: memoryview, position: int, chunks: list[Chunk | CorruptRange], known: Scan | None = None
    ) -> None:
        starts, end, stop = known or scan(data, position, self._bounds.max_record_bytes, self._check_payloads)
        if len(starts):
            chunks.append(Chunk(self._bounds.path, self.record, data, self.offset - position, starts, end))
            self.offset += end - position
            self.record += len(starts)
        if stop == Stop.END:
            return
        rest = data[end:]
        if stop == Stop.BAD_PAYLOAD:
            self._fail(BAD_PAYLOAD, rest)
        elif stop == Stop.BAD_LENGTH:
            self._fail((self.offset == 0 and not_a_tfrecord(bytes(rest[:512]))) or BAD_LENGTH, rest)
        elif (length := header_length(rest)) is None:
            self._header = bytes(rest)
        elif refusal := self._bounds.refusal(self.offset, length):
            self._fail(refusal, rest)
        else:
            self._frame, self._filled = self._pool.empty(length + FRAME_BYTES), 0
            self._append(rest)

    def _append(self, piece: memoryview) -> None:
        self._frame.data[self._filled : self._filled + len(piece)] = piece
        self._filled += len(piece)

    def _fail(self, problem: str, rest: memoryview) -> None:
        self.fault = CorruptRange(
            self._bounds.path, self.record, self.offset, self.offset + len(rest), problem
        )
        self.rest = [rest]
