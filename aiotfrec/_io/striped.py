"""Read-ahead for the mounts of object stores, where parallelism must come from handles.

Such a mount keeps one download going for each handle, and starts anew at any other offset. So each
handle here makes one read at a time, in order. Files that are read side by side get a handle each.
Files that are read one by one are cut into long stripes, where the daemon allows it, and the next few
stripes or files download at once.
"""

import asyncio
from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace

from .._format.framing.frames import Buffer
from .._storage.files import File
from .context import IOContext

_MAX_STRIPES = 64


@dataclass(eq=False, slots=True)
class StripedRange:
    """A range of a file that is consumed from front to back, and read as one or more stripes."""

    file: File
    position: int  # of the first byte that is in no stripe yet
    stop: int
    bypass_cache: bool
    stripes: deque["_Stripe"] = field(default_factory=deque)


@dataclass(eq=False, slots=True)
class _Stripe:
    """Consecutive bytes that are read through one handle."""

    file: File  # an object of its own, and so a descriptor of its own
    position: int  # of the first byte not yet requested
    stop: int
    bypass_cache: bool
    reads: deque[tuple[int, asyncio.Task[Buffer | Exception]]] = field(default_factory=deque)  # with sizes

    @property
    def idle(self) -> bool:
        return not self.reads or self.reads[-1][1].done()


class StripedReadAhead:
    """Does the work of `ReadAhead` for files whose descriptors must be read in order.

    As there, a read that someone waits for is made whatever the budget says.
    """

    def __init__(self, io: IOContext, width: int) -> None:
        self._io, self._width = io, width
        self.read_bytes = io.memory.read_bytes(width, fast=False)
        # Both are ordered sets: the ranges with bytes that are in no stripe, and the stripes with a handle.
        self._upcoming: OrderedDict[StripedRange, None] = OrderedDict()
        self._open: dict[_Stripe, None] = {}
        self._lead_bytes = 0  # in stripes, and not yet consumed

    def schedule(self, file: File, start: int, stop: int, bypass_cache: bool = False) -> StripedRange:
        extent = StripedRange(file, start, stop, bypass_cache)
        if not self._upcoming:
            asyncio.get_running_loop().call_soon(self._fill)
        self._upcoming[extent] = None
        return extent

    async def next(self, extent: StripedRange) -> Buffer | None:
        """Return the range's next bytes, or None at its end."""
        if not extent.stripes:
            if extent.position >= extent.stop:
                return None
            self._open_stripe(extent)
        stripe = extent.stripes[0]
        if not stripe.reads:
            self._request(stripe)
        size, read = stripe.reads[0]
        if not read.done():
            with self._io.metrics.waits["read"]:
                await read
        stripe.reads.popleft()
        if not stripe.reads and stripe.position == stripe.stop:
            extent.stripes.popleft()
        self._lead_bytes -= size
        self._io.memory.reads.release(size)
        self._fill()
        if isinstance(result := read.result(), Exception):
            raise result
        return result

    def cancel(self, extent: StripedRange) -> None:
        extent.position = extent.stop
        self._upcoming.pop(extent, None)
        while extent.stripes:
            stripe = extent.stripes.pop()
            requested = sum(size for size, _ in stripe.reads)
            self._lead_bytes -= requested + stripe.stop - stripe.position
            self._io.memory.reads.release(requested)
            self._close_stripe(stripe)

    def close(self) -> None:
        self._upcoming.clear()
        for stripe in list(self._open):
            self._close_stripe(stripe)

    def _fill(self) -> None:
        if self._io.tasks.should_stop():
            return
        budget, allowed = self._io.memory.reads, self._io.memory.read_ahead_bytes(self._width)
        while self._upcoming and self._may_open(allowed):
            self._open_stripe(next(iter(self._upcoming)))
        # The earliest stripes come first. Files that are read side by side share evenly.
        most_reads = max(allowed // (self._width * self.read_bytes), 1)
        for stripe in list(self._open):
            if budget.used + self.read_bytes > allowed:
                break
            if stripe.idle and stripe.position < stripe.stop and len(stripe.reads) < most_reads:
                self._request(stripe)

    def _may_open(self, allowed: int) -> bool:
        if self._width > 1:
            return len(self._open) < self._width
        # Stripes start one after another, so on average they are half full.
        return self._lead_bytes < 2 * allowed and len(self._open) < _MAX_STRIPES

    def _open_stripe(self, extent: StripedRange) -> None:
        allowed, size = self._io.memory.read_ahead_bytes(self._width), extent.stop - extent.position
        if self._width == 1 and extent.file.mount and (shortest := extent.file.mount.stripe_bytes):
            usual = max(allowed // 8, shortest)
            size = usual if allowed >= 2 * usual and size > usual * 3 // 2 else size
        stripe = _Stripe(replace(extent.file), extent.position, extent.position + size, extent.bypass_cache)
        extent.stripes.append(stripe)
        extent.position += size
        if extent.position == extent.stop:
            self._upcoming.pop(extent, None)
        self._lead_bytes += size
        self._open[stripe] = None
        self._io.storage.hold(stripe.file)

    def _close_stripe(self, stripe: _Stripe) -> None:
        if stripe in self._open:
            del self._open[stripe]
            self._io.storage.release(stripe.file)

    def _request(self, stripe: _Stripe) -> None:
        offset, size = stripe.position, min(self.read_bytes, stripe.stop - stripe.position)
        stripe.position += size
        self._io.memory.reads.charge(size)
        read = self._io.tasks.spawn(self._read(stripe, offset, size), "reader")
        read.add_done_callback(lambda _: self._fill())
        stripe.reads.append((size, read))

    async def _read(self, stripe: _Stripe, offset: int, size: int) -> Buffer | Exception:
        (result,) = await self._io.storage.read_records([(stripe.file, offset, size)], stripe.bypass_cache)
        if offset + size == stripe.stop or isinstance(result, Exception):
            self._close_stripe(stripe)
        return result
