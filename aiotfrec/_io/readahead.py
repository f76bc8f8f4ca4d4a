"""Read-ahead: ranged reads, kept in flight ahead of need."""

import asyncio
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol, TypeVar

from .._format.framing.frames import Buffer
from .._options import KIB, MIB
from .._storage.files import File
from .context import IOContext

_BATCH_BYTES = 8 * MIB  # An executor call costs about 100 µs, so small reads are batched, up to this.
_BATCH_SECONDS = 0.004  # Reads that are made in turn wait for more company only while it takes no longer.
_MIN_CHARGE_BYTES = 32 * KIB  # Tiny files cost more than their size.
_FILES_OPENED_AHEAD = 16
_TARGET_BYTES_PER_SECOND = 4e9  # Times the latency, this is how far ahead to read.


R = TypeVar("R")


class RangeReader(Protocol[R]):
    """A read-ahead strategy. `schedule` returns an `R`, by which the other methods know the range."""

    @property
    def read_bytes(self) -> int: ...

    def schedule(self, file: File, start: int, stop: int, bypass_cache: bool = False) -> R: ...

    async def next(self, extent: R) -> Buffer | None: ...

    def cancel(self, extent: R) -> None: ...


@dataclass(eq=False, slots=True)
class ReadRange:
    """A range of a file that is read from front to back."""

    file: File
    position: int  # of the first byte not yet asked for
    stop: int
    bypass_cache: bool
    reads: deque["_Read"] = field(default_factory=deque)
    held: bool = False  # whether it keeps its file open


@dataclass(slots=True)
class _Read:
    """One request to storage, which may still be in flight."""

    file: File
    offset: int
    size: int
    charge: int  # against the budget
    result: asyncio.Future[Buffer | Exception]


class ReadAhead:
    """Reads ranges in the order in which they were scheduled, `width` of them side by side.

    A read that someone waits for is made whatever the budget says, so a wrong guess
    about the order costs time, and never deadlocks.
    """

    def __init__(self, io: IOContext, width: int) -> None:
        self._storage, self._memory, self._limits, self._tasks = io.storage, io.memory, io.limits, io.tasks
        self._waiting = io.metrics.waits["read"]
        self._width, self._turn, self._loop = width, io.read_turn, asyncio.get_running_loop()
        # Both are ordered sets of the ranges that have bytes left to request.
        self._upcoming: OrderedDict[ReadRange, None] = OrderedDict()
        self._current: dict[ReadRange, None] = {}
        self._in_flight = 0
        self._fill_is_due = False

    @property
    def read_bytes(self) -> int:
        return self._memory.read_bytes(self._width, self._storage.fast)

    def schedule(self, file: File, start: int, stop: int, bypass_cache: bool = False) -> ReadRange:
        extent = ReadRange(file, start, stop, bypass_cache)
        if start < stop:
            self._upcoming[extent] = None
            self._fill_soon()
        return extent

    async def next(self, extent: ReadRange) -> Buffer | None:
        """Return the range's next bytes, or None at its end."""
        if not extent.reads:
            if extent.position >= extent.stop:
                return None
            self._start([self._request(extent, self.read_bytes)], extent.bypass_cache)
        read = extent.reads[0]
        if not read.result.done():
            with self._waiting:
                await read.result
        extent.reads.popleft()
        self._memory.reads.release(read.charge)
        self._fill()
        result = read.result.result()
        if isinstance(result, Exception):
            raise result
        return result

    def cancel(self, extent: ReadRange) -> None:
        extent.position = extent.stop
        self._retire(extent)
        if extent.reads:
            self._memory.reads.release(sum(read.charge for read in extent.reads))
            extent.reads.clear()
            self._fill_soon()

    def close(self) -> None:
        for extent in [*self._upcoming, *self._current]:
            self.cancel(extent)

    def _fill_soon(self) -> None:
        if not self._fill_is_due:
            self._fill_is_due = True
            self._loop.call_soon(self._fill)

    def _fill(self) -> None:
        self._fill_is_due = False
        storage, limits = self._storage, self._limits
        fan_out = 1 if storage.fast else storage.fan_out
        if not (self._upcoming or self._current) or self._in_flight + fan_out > limits.readers:
            return
        size = self.read_bytes
        # On fast storage, reading further ahead would only push the data out of the processor's cache.
        near = self._width * size + max(limits.decoders, 2) * max(size, _BATCH_BYTES * storage.fast)
        wanted = max(near, int(storage.latency * _TARGET_BYTES_PER_SECOND))
        allowed = min(wanted, self._memory.read_ahead_bytes(self._width))
        # A batch waits for room for all of it, or batches would shrink to single reads, and stay so.
        room = most_bytes = max(size, min(_BATCH_BYTES, allowed // 4))
        if fan_out == 1:
            quick_bytes = min(size, MIB) * _BATCH_SECONDS / (storage.latency or 1) * storage.fast
            room = max(size, min(most_bytes, int(quick_bytes)))
        while self._memory.reads.used + room <= allowed and self._in_flight + fan_out <= limits.readers:
            extent = self._neediest()
            if extent is None or self._tasks.should_stop():
                return
            self._start(
                self._batched_read(extent, size, room, most_bytes, None if storage.fast else fan_out),
                extent.bypass_cache,
            )

    def _batched_read(
        self, first: ReadRange, size: int, enough_bytes: int, most_bytes: int, most_reads: int | None
    ) -> list[_Read]:
        """Request a read of `first`, and the next ones that fit in the same batch."""
        reads = [self._request(first, size)]
        total = reads[0].charge
        while total < enough_bytes and len(reads) != most_reads and (extent := self._neediest()):
            if (
                extent.bypass_cache != first.bypass_cache
                or total + min(extent.stop - extent.position, size) > most_bytes
            ):
                break
            reads.append(self._request(extent, size))
            total += reads[-1].charge
        return reads

    def _neediest(self) -> ReadRange | None:
        while self._upcoming and len(self._current) < self._width:
            extent = next(iter(self._upcoming))
            self._current[extent] = self._upcoming.pop(extent)
            if not self._storage.fast:
                self._open_ahead()
        for extent in self._current:
            if not extent.reads:
                return extent
        return min(self._current, key=lambda extent: len(extent.reads), default=None)

    def _open_ahead(self) -> None:
        """Open the next files that need several reads, as far as another budget's worth of bytes."""
        distance = 0
        for extent in islice(self._upcoming, _FILES_OPENED_AHEAD):
            size = extent.stop - extent.position
            if size <= 2 * self.read_bytes or distance > self._memory.read_ahead_bytes(self._width):
                return
            distance += size
            if not extent.held:
                extent.held = True
                self._storage.hold(extent.file)
                self._storage.open_ahead(extent.file)

    def _request(self, extent: ReadRange, size: int) -> _Read:
        left = extent.stop - extent.position
        size = left if left <= size + size // 4 else size  # Leave no sliver.
        charge = max(size, _MIN_CHARGE_BYTES)
        read = _Read(extent.file, extent.position, size, charge, self._loop.create_future())
        extent.position += size
        extent.reads.append(read)
        self._memory.reads.charge(read.charge)
        self._storage.hold(extent.file)
        if extent.position == extent.stop:
            self._retire(extent)
        elif not extent.held:
            extent.held = True
            self._storage.hold(extent.file)
        return read

    def _retire(self, extent: ReadRange) -> None:
        self._upcoming.pop(extent, None)
        self._current.pop(extent, None)
        if extent.held:
            extent.held = False
            self._storage.release(extent.file)

    def _start(self, reads: list[_Read], bypass_cache: bool) -> None:
        at_once = 1 if self._storage.fast else len(reads)
        self._in_flight += at_once
        self._tasks.spawn(self._read(reads, bypass_cache, at_once), "reader")

    async def _read(self, reads: list[_Read], bypass_cache: bool, at_once: int) -> None:
        async with self._turn(at_once):
            requests = [(read.file, read.offset, read.size) for read in reads]
            results = await self._storage.read_records(requests, bypass_cache)
        for read, result in zip(reads, results, strict=True):
            self._storage.release(read.file)
            if not read.result.done():
                read.result.set_result(result)
        self._in_flight -= at_once
        self._fill()
