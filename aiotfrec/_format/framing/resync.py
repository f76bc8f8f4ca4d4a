"""Finding the intact records after damage, in one pass.

A bad record whose own header and the next one are valid is stepped over whole. After any
other, the walk goes on at the next valid header. What it finds there may be frames nested in
the bad record's payload. That shows only later, when they are followed by the checksum of all
since the bad header; so records are held back while such a *suspect* is open.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..._errors import DataLossError
from .checksummed import ChecksummedBuffer
from .framer import BAD_LENGTH, BAD_PAYLOAD, Bounds, truncation
from .frames import FRAME_BYTES, HEADER_BYTES, Scan, find_header, header_length, mask, scan
from .records import Chunk, CorruptRange
from .sniff import not_a_tfrecord

# A suspect is dropped after this many bytes, or later suspects. These bound memory and time.
_HORIZON_BYTES = 64 * 1024 * 1024
_MAX_SUSPECTS = 16
# Longer records are checked through the buffer's marks, or false headers with long claims
# would have the same bytes checksummed again and again.
_SCAN_RECORD_BYTES = 64 * 1024


@dataclass(slots=True)
class _Extent:
    """A range of the file that has been classified: good records, or damage with its `problem`."""

    start: int
    end: int
    starts: NDArray[np.int64] | None = None  # of good records, from `start`
    problem: str = ""


class ResyncingParser:
    """A `Framer` that reports damage as a `CorruptRange` and finds the next record. It copies all bytes."""

    def __init__(self, bounds: Bounds, offset: int, record: int) -> None:
        self._bounds, self._record = bounds, record
        self._buffer = ChecksummedBuffer(offset)
        self._position = offset
        self._searching: _Extent | None = None  # the corrupt range whose end is being looked for
        self._suspects: deque[_Extent] = deque(maxlen=_MAX_SUSPECTS)
        self._held: deque[_Extent] = deque()
        self._ended = False
        self._too_large: str | None = None
        self.fatal: DataLossError | None = None  # what skipping must not hide; it ends the walk

    def feed(self, data: memoryview, ahead: Scan | None = None) -> list[Chunk | CorruptRange]:
        self._buffer.append(data)
        while self._step():
            pass
        return self._release()

    def finish(self, problem: str | None = None) -> list[Chunk | CorruptRange]:
        """Note that the bytes have ended: as they should, or because of `problem`."""
        self._ended = True
        pieces = self.feed(memoryview(b""))
        if problem and not self.fatal:
            if not (pieces and isinstance(pieces[-1], CorruptRange)):
                pieces.append(
                    CorruptRange(self._bounds.path, self._record, self._position, self._position, "")
                )
            assert isinstance(pieces[-1], CorruptRange)
            pieces[-1].problem = f"{problem}; nothing after this can be read"
        return pieces

    def _step(self) -> bool:
        """Move on, and say whether more can be done without more bytes."""
        if self._searching:
            return self._search(self._searching)
        buffer, start = self._buffer, self._position
        starts, end, _ = scan(
            memoryview(buffer.data),
            start - buffer.base,
            min(_SCAN_RECORD_BYTES, self._bounds.max_record_bytes),
        )
        if len(starts):
            self._hold(_Extent(start, buffer.base + end, starts - starts[0]))
        return self._position < buffer.end and self._examine(self._position)

    def _examine(self, start: int) -> bool:
        """Deal with one record that is long, incomplete or bad."""
        if not self._has(start + HEADER_BYTES):
            return False
        header = bytes(self._buffer.slice(start, start + HEADER_BYTES))
        length = header_length(header)
        present = self._buffer.end - start
        if length is None:
            problem = BAD_LENGTH if len(header) == HEADER_BYTES else truncation(header, present)
            if start == 0:
                problem = (
                    not_a_tfrecord(bytes(self._buffer.slice(0, 512)), sure=len(header) == HEADER_BYTES)
                    or problem
                )
            return self._mark_corrupt(start, problem)
        if refusal := self._bounds.refusal(start, length):
            if self._bounds.overruns(start, length):
                return self._mark_corrupt(start, refusal)
            self._too_large = refusal
            return False
        end = start + FRAME_BYTES + length
        if not self._has(end):
            return False
        if end > self._buffer.end:
            return self._mark_corrupt(start, truncation(header, present))
        if self._payload_matches(start, end):
            self._hold(_Extent(start, end, np.zeros(1, np.int64)))
        elif not self._has(end + HEADER_BYTES):
            return False
        elif end == self._buffer.end or header_length(self._buffer.data, end - self._buffer.base) is not None:
            self._hold(_Extent(start, end, problem=BAD_PAYLOAD))
        else:
            return self._mark_corrupt(start, BAD_PAYLOAD)
        return True

    def _has(self, offset: int) -> bool:
        return self._ended or offset <= self._buffer.end

    def _payload_matches(self, start: int, end: int) -> bool:
        stored = int.from_bytes(self._buffer.slice(end - 4, end), "little")
        return mask(self._buffer.crc(start + HEADER_BYTES, end - 4)) == stored

    def _hold(self, extent: _Extent) -> None:
        self._held.append(extent)
        self._position = extent.end

    def _mark_corrupt(self, start: int, problem: str) -> bool:
        if not self._close_suspect(start + 4):  # These four bytes may be a suspect's footer.
            self._searching = _Extent(start, start, problem=problem)
            self._held.append(self._searching)
            self._suspects.append(self._searching)
            self._position = start + 1
        return True

    def _search(self, corrupt: _Extent) -> bool:
        buffer = self._buffer
        found = find_header(memoryview(buffer.data), self._position - buffer.base)
        if found < 0 and not self._ended:
            self._position = max(self._position, buffer.end - HEADER_BYTES + 1)
            return False
        self._position = corrupt.end = buffer.end if found < 0 else buffer.base + found
        self._searching = None
        self._close_suspect(corrupt.end)
        return True

    def _close_suspect(self, end: int) -> bool:
        """If a suspect's record ends here, make all since its header one corrupt range."""
        for suspect in self._suspects:
            in_reach = FRAME_BYTES <= end - suspect.start <= _HORIZON_BYTES and end <= self._buffer.end
            if in_reach and self._payload_matches(suspect.start, end):
                while self._held[-1] is not suspect:
                    self._held.pop()
                while self._suspects.pop() is not suspect:
                    pass
                self._position = suspect.end = end
                return True
        return False

    def _release(self) -> list[Chunk | CorruptRange]:
        suspects, held, buffer = self._suspects, self._held, self._buffer
        done = self._ended or self._too_large
        while suspects and (done or self._position - suspects[0].start > _HORIZON_BYTES):
            suspects.popleft()
        undecided = suspects[0] if suspects else self._searching
        pieces: list[Chunk | CorruptRange] = []
        path = self._bounds.path
        while held and held[0] is not undecided:
            item = held.popleft()
            if item.starts is None:
                checksum = buffer.crc(item.start, item.end) if item.start >= buffer.base else None
                pieces.append(CorruptRange(path, self._record, item.start, item.end, item.problem, checksum))
            else:
                data = memoryview(buffer.slice(item.start, item.end))
                pieces.append(Chunk(path, self._record, data, item.start, item.starts, len(data)))
            self._record += len(pieces[-1])
        buffer.forget_before(suspects[0].start if suspects else self._position)
        if self._too_large:
            self.fatal = DataLossError(self._too_large, path, self._record, self._position)
        return pieces
