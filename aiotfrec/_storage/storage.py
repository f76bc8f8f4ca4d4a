"""The one way in to all back ends."""

import asyncio
import contextlib
import os
import pkgutil
import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from .._buffers import BufferPool
from .._errors import StorageError
from .._format.framing.frames import Buffer
from .._options import MIB, Cache, Limits
from .._tasks.parallel import map_parallel
from .._tasks.threads import DaemonPool
from . import failures
from .cache import ReadCache
from .files import Backend, Entry, File, Page, Request
from .hedging import Hedger
from .local.backend import LocalBackend
from .local.batched_calls import on_thread
from .remote.base import RemoteBackend, filesystem_class
from .remote.download_cache import DownloadCache
from .remote.web import UNKNOWN_SIZE, NoRangesError
from .retry import Counters, RetryPolicy
from .urls import check_login, found_path, is_url, public, scheme_of, split_url

T = TypeVar("T")

_FAST_SECONDS = 0.002  # Below this a request costs less than handing it to a thread of its own.
_MIN_FILES_TO_LIST = 4
_FILES_PER_PAGE = 100  # A page of 1,000 names costs about as much as asking for this many files.
_NOT_AS_LISTED = re.compile(r"[?#]|[^:]//|/$")  # a version, or another spelling


class Storage:
    """Reads and lists files on any back end, with timeouts and retries, and measures the latency.

    Small local requests are batched into one executor call: made one after another while the storage
    is `fast`, and otherwise side by side, each on a thread of its own.
    """

    def __init__(
        self,
        limits: Limits,
        options: Mapping[str, Any] | None,
        buffers: BufferPool,
        counters: Counters,
        threads: DaemonPool,
        cache: Cache | None = None,
    ) -> None:
        self._limits, self._options, self._counters = limits, options or {}, counters
        self.threads = threads  # Unbounded, so that stuck reads leave room for their retries.
        self._local = LocalBackend(self.threads, buffers, limits.max_record_bytes)
        self._remote: dict[str, Backend] = {}
        self._retry = RetryPolicy(limits, options, counters)
        self._downloads = DownloadCache(self._local, self._retry, self.threads)
        self._hedger = Hedger(counters)
        self.cache = ReadCache(cache, limits, buffers, counters, threads) if cache else None
        self.taps: dict[str, Callable[[int, memoryview], None]] = {}  # by address: each sees what `read` gets
        self._holds: Counter[File] = Counter()
        self._latencies: deque[float] = deque(maxlen=15)
        self._on_object_store = False  # Its daemon answers many requests from memory, but never all.
        self.latency = 0.0  # the median of the recent requests, in seconds; a large one counts by the MiB

    @property
    def fast(self) -> bool:
        """Whether requests are so quick that one thread should make several in turn."""
        return self.latency < _FAST_SECONDS and not (self._remote or self._on_object_store)

    @property
    def fan_out(self) -> int:
        """How many slow requests should share one executor call, each on a thread of its own."""
        return 1 if self._remote else self._retry.fan_out

    @property
    def max_requests(self) -> int:
        return self._retry.max_requests()

    async def stat(self, paths: Sequence[str]) -> list[File | None]:
        """Look at many paths at once. A missing one gives None."""
        outcomes: list[File | Exception | None] = []
        if len(paths) > 1 and not any(map(is_url, paths)):
            with contextlib.suppress(OSError):  # Which of them failed shows when they are taken apart.
                files, seconds = await self._retry.once(partial(self._local.stat, paths))
                self._note_latency(seconds / len(files))
                outcomes += files
            outcomes += await self._retry.fan_out_once(self._stat_at_once, paths[len(outcomes) :])
            return await self._retry.retry_rest(self._stat, paths, outcomes)
        known: dict[str, File | None] = {**await self._stat_by_listing(paths)}
        rest = [path for path in paths if path not in known]
        known.update(zip(rest, await self._retry.retry_rest(self._stat, rest, []), strict=True))
        return [(file := known[path]) and replace(file) for path in paths]  # A path may be given twice.

    async def entries(self, folder: str, prefix: str = "") -> list[Entry]:
        """List a folder, or at least its names that start with `prefix`."""
        found = [entry async for page in self._pages(folder, prefix) for entry in page]
        return list({(entry.path, entry.is_folder): entry for entry in found}.values())  # Pages may overlap.

    def refresh(self) -> None:
        for backend in self._remote.values():
            backend.refresh()

    def deleted(self, path: str, size: int) -> File:
        """Stand in for a file that was once listed, and is gone. Any read of it says so."""
        return File(
            found_path(path), path, "", self._local, size, "0", identity=(0, 0, 0), compression="none"
        )

    async def read_range(self, file: File, offset: int, size: int) -> bytes:
        """Return up to `size` bytes: fewer at the end of the file."""
        size = min(size, file.size - offset)
        return bytes((await self.read(file, offset, size)).data) if size > 0 else b""

    async def read(
        self, file: File, offset: int, size: int, bypass_cache: bool = False, failure: Exception | None = None
    ) -> Buffer:
        """Return exactly this range of the version that was listed. `failure` is that of a first attempt."""
        self.hold(file)
        try:
            while True:
                source = self._downloads.source(file)
                with contextlib.suppress(NoRangesError):
                    request = partial(self._read, [(source, offset, size)], bypass_cache)
                    if source.backend.may_hedge:
                        request = partial(
                            self._hedger.read, request, lambda: self.latency * max(size / MIB, 1)
                        )
                    async with source.backend.turn:
                        (buffer,) = await self._retry.until_done(file.address, request, source, True, failure)
                    if tap := self.taps.get(file.address):
                        tap(offset, buffer.data)
                    return buffer
                await self._downloads.fetch(file)
        finally:
            self.release(file)

    async def read_records(self, requests: Sequence[Request], bypass_cache: bool) -> list[Buffer | Exception]:
        """Do `read_many` through the `Cache`, for a reader that comes back with `bypass_cache` at damage."""
        if self.cache and any(self.cache.takes(file) for file, _, _ in requests):
            return await self.cache.read(requests, bypass_cache, self.read_many)
        return await self.read_many(requests, bypass_cache)

    async def read_many(
        self, requests: Sequence[Request], bypass_cache: bool = False
    ) -> list[Buffer | Exception]:
        """Read ranges of held files: on one thread while that is quick, the rest side by side.

        A failure takes the place of its range.
        """
        outcomes: list[Buffer | Exception] = []
        if len(requests) > 1 and self.fast:
            try:
                outcomes += await self._retry.once(partial(self._read, requests, bypass_cache))
            except Exception as error:  # Which of them failed shows when they are read apart.
                self._counters.retries += failures.is_transient(error)
        if len(left := requests[len(outcomes) :]) > 1 and not self._remote:
            outcomes += await self._retry.fan_out_once(partial(self._read_at_once, bypass_cache), left)

        async def read(request: Request, failure: Exception | None) -> Buffer | Exception:
            try:
                return await self.read(*request, bypass_cache, failure)
            except Exception as error:
                return error

        return await self._retry.retry_rest(read, requests, outcomes)

    def note_read(self, size: int, requests: int, seconds: float) -> None:
        """Count reads that were made one after another."""
        if not self._counters.bytes:  # A mount may answer `stat` from a cache, so that was only a guess.
            self._latencies.clear()
        self._counters.bytes += size
        self._note_latency(seconds / max(requests, size / MIB))

    def hold(self, file: File) -> None:
        """Keep a file open between its reads, until `release`."""
        self._holds[file] += 1
        self._on_object_store |= file.mount is not None

    def open_ahead(self, file: File) -> None:
        """Start opening a held file. On a mount, all its reads would wait several round trips for that."""
        if file.backend is self._local and not (self.cache and self.cache.is_serving):
            self._local.open_ahead(file)

    def release(self, file: File) -> None:
        self._holds[file] -= 1
        if not self._holds[file]:
            del self._holds[file]
            source = self._downloads.source(file)
            source.backend.forget(source)

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        """Make a blocking call on the local file system, with the timeout but without retries."""
        async with asyncio.timeout(self._limits.read_timeout):
            return await on_thread(self.threads, function, *args)

    async def retried(self, path: str, function: Callable[..., T], *args: Any) -> T:
        """Like `blocking`, for a call that may be repeated. An error names `path`."""
        return await self._retry.until_done(path, partial(on_thread, self.threads, function, *args))

    async def aclose(self) -> None:
        try:
            for backend in (self._local, *self._remote.values()):
                await backend.aclose()
        finally:
            self._retry.close()
            self._downloads.remove()

    def _backend(self, path: str) -> Backend:
        if not is_url(path):
            return self._local
        check_login(path)
        kind: type[RemoteBackend] = pkgutil.resolve_name(f"{__package__}.remote.{scheme_of(path).backend}")
        (protocol, _, rest), tied = path.partition("://"), ""
        if kind.per_host:
            tail = split_url(path)[2]
            tied = tail if tail.startswith("::") else rest.partition("/")[0]
        key = f"{protocol}://{tied}"
        if key not in self._remote:
            filesystem_class(path)
            self._remote[key] = kind(path, self._options, self._limits, self.threads)
        return self._remote[key]

    async def _pages(self, folder: str, prefix: str) -> AsyncGenerator[list[Entry], None]:
        """Each page is a request, with a timeout and retries of its own."""
        tokens: list[str | None] = [None]
        while True:
            page = await self._retry.until_done(folder, partial(self._list_page, folder, prefix, tokens[-1]))
            yield page.entries
            if not page.token:
                return
            if page.token in tokens:
                raise StorageError("the server's listing goes round in a circle", public(folder))
            tokens.append(page.token)

    async def _list_page(self, folder: str, prefix: str, token: str | None) -> Page:
        backend, start = self._backend(folder), time.perf_counter()
        page = await backend.list_page(folder, prefix, token)
        if backend.lists_files and not self._latencies:  # No `stat` will follow to give a first guess.
            self._note_latency(time.perf_counter() - start)
        return page

    async def _stat_by_listing(self, paths: Sequence[str]) -> dict[str, File]:
        """Find URLs that share a folder in its listing, as far as that is allowed and cheaper than asking."""
        folders: dict[str, set[str]] = defaultdict(set)
        for path in filter(is_url, paths):
            if not _NOT_AS_LISTED.search(path):
                folders[path.rpartition("/")[0] + "/"].add(path)
        found: dict[str, File] = {}

        async def look(folder: str) -> None:
            wanted = folders[folder]
            if len(wanted) < _MIN_FILES_TO_LIST or not self._backend(min(wanted)).lists_files:
                return
            prefix = os.path.commonprefix(list(wanted)).removeprefix(folder)  # noqa: RUF071
            pages_left = 1 + len(wanted) // _FILES_PER_PAGE
            with contextlib.suppress(OSError):
                async with contextlib.aclosing(self._pages(folder, prefix)) as pages:
                    while wanted and pages_left and (page := await anext(pages, None)) is not None:
                        pages_left -= 1
                        for _, path, _, file in page:
                            if path in wanted and file and file.size:  # An empty one may mark a folder.
                                found[path] = file
                            wanted.discard(path)

        await map_parallel(look, list(folders), 16)
        return found

    async def _stat(self, path: str, failure: Exception | None) -> File | None:
        request = partial(self._backend(path).stat, [path])
        (file,), seconds = await self._retry.until_done(path, request, failure=failure)
        self._note_latency(seconds)
        if file and file.size == UNKNOWN_SIZE and not file.is_folder:
            return replace(file, size=(await self._downloads.fetch(file)).size)
        return file

    async def _stat_at_once(
        self, paths: Sequence[str], timeout_seconds: float | None
    ) -> list[File | Exception | None]:
        outcomes, seconds = await self._local.stat_at_once(paths, timeout_seconds)
        if answered := sum(not isinstance(outcome, Exception) for outcome in outcomes):
            self._note_latency(seconds / answered)
        return outcomes

    async def _read(self, requests: Sequence[Request], bypass_cache: bool) -> list[Buffer]:
        buffers, seconds = await requests[0][0].backend.read(requests, bypass_cache)
        self.note_read(sum(len(buffer.data) for buffer in buffers), len(buffers), seconds)
        return buffers

    async def _read_at_once(
        self, bypass_cache: bool, requests: Sequence[Request], timeout_seconds: float | None
    ) -> list[Buffer | Exception]:
        outcomes, seconds = await self._local.read_at_once(requests, bypass_cache, timeout_seconds)
        if buffers := [outcome for outcome in outcomes if isinstance(outcome, Buffer)]:
            self.note_read(sum(len(buffer.data) for buffer in buffers), len(buffers), seconds)
        return outcomes

    def _note_latency(self, seconds: float) -> None:
        self._latencies.append(seconds)
        self.latency = sorted(self._latencies)[len(self._latencies) // 2]
