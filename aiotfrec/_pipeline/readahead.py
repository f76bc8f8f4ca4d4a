"""The readers: ranged reads, kept in flight ahead of need."""

import asyncio
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import islice

from .._format.frames import Bytes
from .._options import KIB, MIB, Limits
from .._storage.files import File
from .._storage.storage import Storage
from .._tasks.coordinator import Coordinator
from .stats import Meter

_FAST_READ_BYTES = 8 * MIB
_SLOW_READ_BYTES = 2 * MIB  # Less costs processor time. Some mounts serve the parts of more in turn.
_TRIP_BYTES = 8 * MIB  # Smaller reads share a trip, up to this.
_MIN_CHARGE_BYTES = 32 * KIB  # Tiny files cost more than their size.
_FILES_OPENED_AHEAD = 16
_TARGET_BYTES_PER_SECOND = 4e9  # Times the latency, this is how far ahead to read.


@dataclass(eq=False, slots=True)
class Span:
    """A range of a file that is read from front to back."""

    file: File
    position: int  # of the first byte not yet asked for
    stop: int
    fresh: bool
    reads: deque["_Read"] = field(default_factory=deque)
    held: bool = False  # whether it keeps its file open


@dataclass(slots=True)
class _Read:
    file: File
    offset: int
    size: int
    result: asyncio.Future[Bytes | Exception]

    @property
    def charge(self) -> int:
        return max(self.size, _MIN_CHARGE_BYTES)


class ReadAhead:
    """Reads spans in the order of their announcement, `width` of them side by side.

    A read that someone waits for is made whatever the budget says, so a wrong guess
    about the order costs time, and never deadlocks.
    """

    def __init__(self, storage: Storage, limits: Limits, tasks: Coordinator, meter: Meter) -> None:
        self._storage, self._limits, self._tasks = storage, limits, tasks
        self._waiting = meter.waits["read"]
        self.width = 1
        self._upcoming: OrderedDict[Span, None] = (
            OrderedDict()
        )  # Both are ordered sets of spans with bytes left to ask for.
        self._current: dict[Span, None] = {}
        self._charged = 0  # for reads that were made but not taken
        self.inflating = False  # whether any file has turned out to be compressed
        self._in_flight = 0
        self._fill_is_due = False
        meter.fills["read"] = lambda: self._charged / max(self._budget, 1)

    @property
    def _budget(self) -> int:
        """Half of the buffer, and the quarter that inflating or interleaving would need, if they don't."""
        return self._limits.buffer_bytes * (2 if self.inflating or self.width > 1 else 3) // 4

    @property
    def read_bytes(self) -> int:
        buffer_bytes = self._limits.buffer_bytes
        usual = _FAST_READ_BYTES if self._storage.fast else _SLOW_READ_BYTES
        shared = max(buffer_bytes // (8 * self.width), 64 * KIB)  # Each open span holds on to a few.
        return max(min(usual, buffer_bytes // 16, shared), 4 * KIB)

    def announce(self, file: File, start: int, stop: int, fresh: bool = False) -> Span:
        span = Span(file, start, stop, fresh)
        if start < stop:
            self._upcoming[span] = None
            self._fill_soon()
        return span

    async def next(self, span: Span) -> Bytes | None:
        """Return the span's next bytes, or None at its end."""
        if not span.reads:
            if span.position >= span.stop:
                return None
            self._start([self._ask(span, self.read_bytes)], span.fresh)
        read = span.reads[0]
        if not read.result.done():
            with self._waiting:
                await read.result
        span.reads.popleft()
        self._charged -= read.charge
        self._fill()
        result = read.result.result()
        if isinstance(result, Exception):
            raise result
        return result

    def close(self, span: Span) -> None:
        span.position = span.stop
        self._retire(span)
        if span.reads:
            self._charged -= sum(read.charge for read in span.reads)
            span.reads.clear()
            self._fill_soon()

    def clear(self) -> None:
        for span in [*self._upcoming, *self._current]:
            self.close(span)

    def _fill_soon(self) -> None:
        if not self._fill_is_due:
            self._fill_is_due = True
            asyncio.get_running_loop().call_soon(self._fill)

    def _fill(self) -> None:
        self._fill_is_due = False
        storage, limits = self._storage, self._limits
        crew = 1 if storage.fast else storage.crew_size
        if not (self._upcoming or self._current) or self._in_flight + crew > limits.readers:
            return
        size = self.read_bytes
        # On fast storage, reading further ahead would only push the data out of the processor's cache.
        wanted = max(
            (self.width + max(limits.decoders, 2)) * size, int(storage.latency * _TARGET_BYTES_PER_SECOND)
        )
        allowed = min(wanted, self._budget)
        most_bytes = max(size, min(_TRIP_BYTES, allowed // 4))
        # A trip waits for room for all of it, or trips would shrink to single reads, and stay so.
        room = most_bytes if crew > 1 else size
        while self._charged + room <= allowed and self._in_flight + crew <= limits.readers:
            span = self._neediest()
            if span is None or self._tasks.should_stop():
                return
            self._start(self._trip(span, size, room, most_bytes, None if storage.fast else crew), span.fresh)

    def _trip(
        self, first: Span, size: int, enough_bytes: int, most_bytes: int, most_reads: int | None
    ) -> list[_Read]:
        """Ask for a read of `first`, and for the next ones that can share its trip."""
        reads = [self._ask(first, size)]
        total = reads[0].charge
        while total < enough_bytes and len(reads) != most_reads and (span := self._neediest()):
            if span.fresh != first.fresh or total + min(span.stop - span.position, size) > most_bytes:
                break
            reads.append(self._ask(span, size))
            total += reads[-1].charge
        return reads

    def _neediest(self) -> Span | None:
        while self._upcoming and len(self._current) < self.width:
            span = next(iter(self._upcoming))
            self._current[span] = self._upcoming.pop(span)
            if not self._storage.fast:
                self._open_ahead()
        for span in self._current:
            if not span.reads:
                return span
        return min(self._current, key=lambda span: len(span.reads), default=None)

    def _open_ahead(self) -> None:
        """Open the next files that need several reads, as far as another budget's worth of bytes."""
        distance = 0
        for span in islice(self._upcoming, _FILES_OPENED_AHEAD):
            size = span.stop - span.position
            if size <= 2 * self.read_bytes or distance > self._budget:
                return
            distance += size
            if not span.held:
                span.held = True
                self._storage.hold(span.file)
                self._storage.open_ahead(span.file)

    def _ask(self, span: Span, size: int) -> _Read:
        left = span.stop - span.position
        size = left if left <= size + size // 4 else size  # Leave no sliver.
        read = _Read(span.file, span.position, size, asyncio.get_running_loop().create_future())
        span.position += size
        span.reads.append(read)
        self._charged += read.charge
        self._storage.hold(span.file)
        if span.position == span.stop:
            self._retire(span)
        elif not span.held:
            span.held = True
            self._storage.hold(span.file)
        return read

    def _retire(self, span: Span) -> None:
        self._upcoming.pop(span, None)
        self._current.pop(span, None)
        if span.held:
            span.held = False
            self._storage.release(span.file)

    def _start(self, reads: list[_Read], fresh: bool) -> None:
        at_once = 1 if self._storage.fast else len(reads)
        self._in_flight += at_once
        self._tasks.spawn(self._read(reads, fresh, at_once), "reader")

    async def _read(self, reads: list[_Read], fresh: bool, at_once: int) -> None:
        results = await self._storage.read_many(
            [(read.file, read.offset, read.size) for read in reads], fresh
        )
        for read, result in zip(reads, results, strict=True):
            self._storage.release(read.file)
            if not read.result.done():
                read.result.set_result(result)
        self._in_flight -= at_once
        self._fill()
