"""Reading through a `Cache`, which keeps the bytes of URLs and mounts on a local disk as they are read."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from .._buffers import BufferPool
from .._errors import logger
from .._format.framing.frames import Buffer, scan_ahead
from .._options import Cache, Limits
from .._tasks.threads import DaemonPool
from .files import File, Request
from .local.batched_calls import on_thread
from .pieces import PieceFolder
from .retry import Counters

Fetch: TypeAlias = Callable[[Sequence[Request], bool], Awaitable[list[Buffer | Exception]]]
_Found: TypeAlias = tuple[Buffer | None, range]  # what the cache has of a read, and the part to fetch


class ReadCache:
    """Serves what it has of each read, and fetches and stores the rest. A failing disk costs only time.

    It is only for readers that check the records' checksums, and read again with `bypass` if one fails.
    """

    def __init__(
        self, cache: Cache, limits: Limits, buffers: BufferPool, counters: Counters, threads: DaemonPool
    ) -> None:
        self._cache, self._limits, self._buffers = cache, limits, buffers
        self._counters, self._threads = counters, threads
        self.folder = PieceFolder(cache)
        self._device: int | None = None  # of the folder; None while that cannot be used
        self._stores, self._hangs, self._has_warned = True, False, False
        self._streak_bytes = 0  # served since the last read that it lacked
        self._in_flight: dict[str, list[tuple[range, asyncio.Event]]] = defaultdict(list)  # by address

    async def open(self) -> None:
        if self._device is None:
            self._device = await self._try(self.folder.open)

    @property
    def is_serving(self) -> bool:
        """Whether it has had all that was asked for a while."""
        return self._streak_bytes >= self._limits.buffer_bytes // 4

    def takes(self, file: File) -> bool:
        return self._device not in (None, file.device) and bool(file.stamp)

    async def read(self, requests: Sequence[Request], bypass: bool, fetch: Fetch) -> list[Buffer | Exception]:
        """Read ranges. Each first waits for earlier reads of its bytes, so that none is fetched twice."""
        done, earlier, mine = asyncio.Event(), set[asyncio.Event](), list[Request]()
        for file, offset, size in requests:
            others = self._in_flight[file.address]
            overlapping = {event for span, event in others if span.start - size < offset < span.stop}
            if done in overlapping:
                break
            earlier |= overlapping
            others.append((range(offset, offset + size), done))
            mine.append((file, offset, size))
        try:
            for event in earlier:
                await event.wait()
            results = await self._read(mine, bypass, fetch)
        finally:
            done.set()
            for address in {file.address for file, _, _ in mine}:
                if others := [each for each in self._in_flight.pop(address) if each[1] is not done]:
                    self._in_flight[address] = others
        rest = requests[len(mine) :]
        return results + await self.read(rest, bypass, fetch) if rest else results

    async def keep(self, reads: Sequence[tuple[Request, Buffer]], replace: bool = False) -> None:
        """Store what has come from storage."""
        reads = [read for read in reads if self.takes(read[0][0])]
        if reads and (self._stores or replace):
            self._stores = bool(await self._try(self._store, reads, replace))

    async def _read(self, requests: list[Request], bypass: bool, fetch: Fetch) -> list[Buffer | Exception]:
        found: list[_Found] | None = None if bypass else await self._try(self._load, requests)
        found = found or [(None, range(offset, offset + size)) for _, offset, size in requests]
        self._counters.cached_bytes += sum(len(part.data) - len(gap) for part, gap in found if part)
        gaps = [
            (file, gap.start, len(gap)) for (file, *_), (_, gap) in zip(requests, found, strict=True) if gap
        ]
        self._streak_bytes = 0 if gaps else self._streak_bytes + sum(size for _, _, size in requests)
        fetched = await fetch(gaps, bypass) if gaps else []
        await self.keep(
            [(gap, got) for gap, got in zip(gaps, fetched, strict=True) if isinstance(got, Buffer)], bypass
        )
        results, rest = [], iter(fetched)
        for (_, offset, _), (part, gap) in zip(requests, found, strict=True):
            result = next(rest) if gap or not part else part
            if gap and part and isinstance(result, Buffer):
                part.data[gap.start - offset : gap.stop - offset] = result.data
                result = part
            results.append(result)
        return results

    def _load(self, requests: list[Request]) -> list[_Found]:
        found: list[_Found] = []
        for file, offset, size in requests:
            data, gap = self._buffers.empty(size).data, range(offset, offset + size)
            if self.takes(file):
                gap = self.folder.load(file, offset, data)
            whole = None if gap else scan_ahead(data, min(self._limits.max_record_bytes, 1 << 62))
            found.append((whole or (Buffer(data) if len(gap) < size else None), gap))
        return found

    def _store(self, reads: list[tuple[Request, Buffer]], replace: bool) -> bool:
        fitted = [self.folder.store(file, offset, got.data, replace) for (file, offset, _), got in reads]
        return all(fitted)

    async def _try(self, function: Callable[..., Any], *args: Any) -> Any:
        """Return None if the disk fails. One that hangs is not asked again."""
        if self._hangs:
            return None
        try:
            async with asyncio.timeout(self._limits.read_timeout):
                return await on_thread(self._threads, function, *args)
        except OSError as error:
            self._hangs |= isinstance(error, TimeoutError)
            if not self._has_warned:
                self._has_warned = True
                cause = error.strerror or "no answer within Limits.read_timeout"
                logger.warning(
                    "the cache in %s cannot grow, so reads pass through: %s", self._cache.folder, cause
                )
            return None
