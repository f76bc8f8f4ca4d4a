"""Streaming gzip and zlib that notice truncation and read every member."""

import importlib
import zlib
from typing import Any

try:
    _isal: Any = importlib.import_module("isal.igzip_lib")
except ImportError:  # isal has no wheel for this platform.
    _isal = None

MAX_RATIO = 1032  # Deflate cannot shrink data further than this.
WINDOW_BITS = {"gzip": 31, "zlib": 15}

# Each call waits for the GIL, but also copies the input that it leaves over, as at a member's end.
_LEAST_INPUT_BYTES, _MOST_INPUT_BYTES = 16 * 1024, 2 * 1024 * 1024


class _IsalMember:
    """isal's decompressor, used like zlib's. Its `decompressobj` takes the GIL as the output doubles."""

    def __init__(self, compression: str) -> None:
        self._inner = _isal.IgzipDecompressor(
            _isal.DECOMP_GZIP if compression == "gzip" else _isal.DECOMP_ZLIB
        )
        self.eof, self.unused_data, self.unconsumed_tail = False, b"", memoryview(b"")

    def decompress(self, data: memoryview, max_length: int) -> bytes:
        """`max_length` bytes are allocated at once."""
        taken = len(data) * self._inner.needs_input  # It keeps what it has left over.
        output: bytes = self._inner.decompress(data[:taken], max_length)
        self.eof, self.unconsumed_tail = self._inner.eof, data[taken:]
        if self.eof:
            self.unused_data = self._inner.unused_data + self.unconsumed_tail
        return output


class Inflater:
    """A streaming gzip or zlib decompressor that reports truncation and damage in `problem`.

    Call `feed`, then `inflate` until `needs_input`; at the end of the file, `finish`. A library call
    that meets damage drops its output, so a `careful` inflater goes back and takes that stretch byte by
    byte, to save all that came before.
    """

    def __init__(self, compression: str, careful: bool) -> None:
        self._compression, self._careful = compression, careful
        self._library: Any = zlib if careful or not _isal else _isal
        self._member: Any = None
        self._members = 0
        self._padding = False
        self._input = memoryview(b"")
        self._step_bytes = _LEAST_INPUT_BYTES if careful else _MOST_INPUT_BYTES
        self._draining = False
        self._bytes_in, self._bytes_out = 1, 3  # Their ratio sizes the steps.
        self.problem: str | None = None

    @property
    def needs_input(self) -> bool:
        return not (self._input or self._draining or self.problem)

    def feed(self, data: memoryview) -> None:
        self._input = data

    def inflate(self, max_bytes: int) -> list[memoryview]:
        """Return output until it adds up to nearly `max_bytes`, or the input is used up."""
        pieces, room = [], max_bytes
        while room > max_bytes // 3 and not self.needs_input and not self.problem:
            if (self._member or self._start_member()) and (piece := self._step(room)):
                pieces.append(memoryview(piece))
                room -= len(piece)
        return pieces

    def finish(self) -> None:
        if self._member and not self.problem:
            self.problem = f"the file is truncated: its {self._compression} stream ends early"

    def _start_member(self) -> bool:
        if self._members and (self._padding or self._input[0] == 0):
            self._padding = True  # Tapes and some tools pad with zeros.
            if bytes(self._input).strip(b"\0"):
                self.problem = f"other data follows the {self._compression} stream"
            self._input = memoryview(b"")
            return False
        kind = self._compression
        self._member = zlib.decompressobj(WINDOW_BITS[kind]) if self._library is zlib else _IsalMember(kind)
        self._members += 1
        return True

    def _step(self, room: int) -> bytes:
        """Inflate as much input as will probably fit the room, so that none is left over and copied."""
        ratio = 1.125 * max(self._bytes_out / self._bytes_in, 1)
        data = self._input[: min(self._step_bytes, max(int(room / ratio), _LEAST_INPUT_BYTES))]
        max_bytes = room if self._draining else min(room, int(ratio * max(len(data), _LEAST_INPUT_BYTES)))
        before = self._member.copy() if self._careful else None
        try:
            output: bytes = self._member.decompress(data, max_bytes)
        except self._library.error as error:
            reason = str(error).rpartition(": ")[2]
            self.problem = (
                f"the {self._compression} data is damaged, or is not {self._compression} ({reason})"
            )
            return self._bytewise(before, data) if before else b""
        left = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
        self._bytes_in += len(data) - len(left)
        self._bytes_out += len(output)
        if len(left) <= len(data):
            self._input = self._input[len(data) - len(left) :]
        else:  # isal may return bytes that an earlier call took.
            self._input = memoryview(left + self._input[len(data) :])
        self._draining = len(output) == max_bytes and not self._member.eof
        if self._member.eof:
            self._member, self._step_bytes = None, _LEAST_INPUT_BYTES
        elif not self._careful:
            self._step_bytes = min(2 * self._step_bytes, _MOST_INPUT_BYTES)
        return output

    @staticmethod
    def _bytewise(member: Any, data: memoryview) -> bytes:
        output = bytearray()
        try:
            output += member.decompress(b"")
            for position in range(len(data)):
                output += member.decompress(data[position : position + 1])
        except zlib.error:
            pass  # It is the error that the caller has just seen.
        return bytes(output)
