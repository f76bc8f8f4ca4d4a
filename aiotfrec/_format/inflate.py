"""Streaming gzip and zlib that notice truncation and read every member."""

import importlib
import zlib
from typing import Any

try:
    _fast = importlib.import_module("isal.isal_zlib")
except ImportError:  # isal has no wheel for this platform.
    _fast = zlib

MAX_RATIO = 1032  # Deflate cannot shrink data further than this.
WINDOW_BITS = {"gzip": 31, "zlib": 15}

# Each call waits for the GIL, but also copies the input that it leaves over, as at a member's end.
_LEAST_INPUT_BYTES, _MOST_INPUT_BYTES = 16 * 1024, 1024 * 1024


class Inflater:
    """A streaming gzip or zlib decompressor that reports truncation and damage in `problem`.

    Call `feed`, then `inflate` until `needs_input`; at the end of the file, `finish`. A library call
    that meets damage drops its output, so a `careful` inflater goes back and takes that stretch byte by
    byte, to save all that came before.
    """

    def __init__(self, compression: str, careful: bool) -> None:
        self._compression, self._careful = compression, careful
        self._library: Any = zlib if careful else _fast
        self._member: Any = None
        self._members = 0
        self._padding = False
        self._input = memoryview(b"")
        self._step_bytes = _LEAST_INPUT_BYTES if careful else _MOST_INPUT_BYTES
        self._draining = False
        self.problem: str | None = None

    @property
    def needs_input(self) -> bool:
        return not (self._input or self._draining or self.problem)

    def feed(self, data: memoryview) -> None:
        self._input = data

    def inflate(self, max_bytes: int) -> list[memoryview]:
        """Return output until it adds up to `max_bytes`, or the input is used up."""
        pieces = []
        while max_bytes > 0 and not self.needs_input and not self.problem:
            if (self._member or self._start_member()) and (piece := self._step(max_bytes)):
                pieces.append(memoryview(piece))
                max_bytes -= len(piece)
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
        self._member = self._library.decompressobj(WINDOW_BITS[self._compression])
        self._members += 1
        return True

    def _step(self, max_bytes: int) -> bytes:
        data = self._input[: self._step_bytes]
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
        if len(left) <= len(data):
            self._input = self._input[len(data) - len(left) :]
        else:  # isal reads a few bytes ahead, and may return some that an earlier call took.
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
