"""All reading goes through one `Storage`, which picks the backend, and how requests travel to it."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from .._buffers import BufferPool
from .._format.frames import Bytes
from .._options import MIB, Limits
from .._tasks.threads import DaemonPool
from . import failures
from .attempts import Attempts, Counters
from .copies import Copies
from .files import Backend, File, Request, is_url
from .http import UNKNOWN_SIZE, HTTPBackend, NoRangesError
from .local import LocalBackend
from .remote import RemoteBackend, S3Backend, filesystem_class
from .trips import on_thread

T = TypeVar("T")

_FAST_SECONDS = 0.002  # Below this a request costs less than handing it to a thread of its own.
_BACKENDS = {"http": HTTPBackend, "https": HTTPBackend, "s3": S3Backend, "s3a": S3Backend}


class Storage:
    def __init__(
        self, limits: Limits, options: Mapping[str, Any] | None, buffers: BufferPool, counters: Counters
    ) -> None:
        self._limits, self._options, self._counters = limits, options or {}, counters
        self.threads = DaemonPool("io")  # Unbounded, so that stuck reads leave room for their retries.
        self._local = LocalBackend(self.threads, buffers, limits.max_record_bytes)
        self._remote: dict[str, Backend] = {}
        self._attempts = Attempts(limits, options, counters)
        self._copies = Copies(self._local, self._attempts, self.blocking)
        self._holds: Counter[File] = Counter()
        self._latencies: deque[float] = deque(maxlen=15)
        self.latency = 0.0  # the median of the recent requests, in seconds; a large one counts by the MiB

    @property
    def fast(self) -> bool:
        """Whether requests are so quick that one thread should make several in turn."""
        return self.latency < _FAST_SECONDS and not self._remote

    @property
    def crew_size(self) -> int:
        """How many slow requests should share one trip, each on a thread of its own."""
        return 1 if self._remote else self._attempts.crew_size

    async def stat(self, paths: Sequence[str]) -> list[File | None]:
        """Look at many paths at once. A missing one gives None."""
        outcomes: list[File | Exception | None] = []
        if len(paths) > 1 and not any(map(is_url, paths)):
            with contextlib.suppress(OSError):  # Which of them failed shows when they are taken apart.
                files, seconds = await self._attempts.once(partial(self._local.stat, paths))
                self._note_latency(seconds / len(files))
                outcomes += files
            outcomes += await self._attempts.in_crews(self._stat_at_once, paths[len(outcomes) :])
        return await self._attempts.the_rest(self._stat, paths, outcomes)

    async def children(self, folder: str) -> list[str]:
        return await self._attempts.until_done(folder, partial(self._backend(folder).children, folder))

    async def glob(self, pattern: str) -> list[str]:
        request = partial(self._backend(pattern).glob, pattern)
        try:
            return await self._attempts.until_done(pattern, request)
        except FileNotFoundError:
            return []

    async def read(
        self, file: File, offset: int, size: int, fresh: bool = False, failure: Exception | None = None
    ) -> Bytes:
        """Return exactly this range of the version that was listed. `failure` is that of a first attempt."""
        self.hold(file)
        try:
            while True:
                source = self._copies.source(file)
                with contextlib.suppress(NoRangesError):
                    request = partial(self._read, [(source, offset, size)], fresh)
                    return (await self._attempts.until_done(file.address, request, source, True, failure))[0]
                await self._copies.make(file)
        finally:
            self.release(file)

    async def read_many(self, requests: Sequence[Request], fresh: bool = False) -> list[Bytes | Exception]:
        """Read ranges of held files: on one thread while that is quick, the rest side by side.

        A failure takes the place of its range.
        """
        outcomes: list[Bytes | Exception] = []
        if len(requests) > 1 and self.fast:
            try:
                outcomes += await self._attempts.once(partial(self._read, requests, fresh))
            except Exception as error:  # Which of them failed shows when they are read apart.
                self._counters.retries += failures.can_pass(error)
        if len(left := requests[len(outcomes) :]) > 1 and not self._remote:
            outcomes += await self._attempts.in_crews(partial(self._read_at_once, fresh), left)

        async def read(request: Request, failure: Exception | None) -> Bytes | Exception:
            try:
                return await self.read(*request, fresh, failure)
            except Exception as error:
                return error

        return await self._attempts.the_rest(read, requests, outcomes)

    async def write(self, path: str, data: bytes) -> None:
        """Write a small file, all or nothing."""
        await self._attempts.until_done(path, partial(self._backend(path).write, path, data))

    def hold(self, file: File) -> None:
        """Keep a file open between its reads, until `release`."""
        self._holds[file] += 1

    def open_ahead(self, file: File) -> None:
        """Start opening a held file. On a mount, all its reads would wait several round trips for that."""
        if file.backend is self._local:
            self._local.open_ahead(file)

    def release(self, file: File) -> None:
        self._holds[file] -= 1
        if not self._holds[file]:
            del self._holds[file]
            source = self._copies.source(file)
            source.backend.forget(source)

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        """Make a blocking call on the local file system, with the timeout but without retries."""
        async with asyncio.timeout(self._limits.read_timeout):
            return await on_thread(self.threads, function, *args)

    async def aclose(self) -> None:
        try:
            for backend in (self._local, *self._remote.values()):
                await backend.aclose()
        finally:
            self._copies.remove(self.threads)
            self.threads.shutdown()

    def _backend(self, path: str) -> Backend:
        if not is_url(path):
            return self._local
        protocol, _, rest = path.partition("://")
        # Where a URL names a host or an archive, a file system is tied to it.
        tied = "" if protocol in _BACKENDS else rest.partition("::")[2] or rest.partition("/")[0]
        key = f"{protocol}://{tied}"
        if key not in self._remote:
            filesystem_class(path)
            kind = _BACKENDS.get(protocol, RemoteBackend)
            self._remote[key] = kind(path, self._options, self._limits, self.threads)
        return self._remote[key]

    async def _stat(self, path: str, failure: Exception | None) -> File | None:
        request = partial(self._backend(path).stat, [path])
        (file,), seconds = await self._attempts.until_done(path, request, failure=failure)
        self._note_latency(seconds)
        if file and file.size == UNKNOWN_SIZE and not file.is_folder:
            await self._copies.make(file)
        return file

    async def _stat_at_once(
        self, paths: Sequence[str], timeout_seconds: float | None
    ) -> list[File | Exception | None]:
        outcomes, seconds = await self._local.stat_at_once(paths, timeout_seconds)
        if answered := sum(not isinstance(outcome, Exception) for outcome in outcomes):
            self._note_latency(seconds / answered)
        return outcomes

    async def _read(self, requests: Sequence[Request], fresh: bool) -> list[Bytes]:
        buffers, seconds = await requests[0][0].backend.read(requests, fresh)
        self._note_read(buffers, seconds)
        return buffers

    async def _read_at_once(
        self, fresh: bool, requests: Sequence[Request], timeout_seconds: float | None
    ) -> list[Bytes | Exception]:
        outcomes, seconds = await self._local.read_at_once(requests, fresh, timeout_seconds)
        if buffers := [outcome for outcome in outcomes if isinstance(outcome, Bytes)]:
            self._note_read(buffers, seconds)
        return outcomes

    def _note_read(self, buffers: list[Bytes], seconds: float) -> None:
        size = sum(len(buffer.data) for buffer in buffers)
        if not self._counters.bytes:  # A mount may answer `stat` from a cache, so that was only a guess.
            self._latencies.clear()
        self._counters.bytes += size
        self._note_latency(seconds / max(len(buffers), size / MIB))

    def _note_latency(self, seconds: float) -> None:
        self._latencies.append(seconds)
        self.latency = sorted(self._latencies)[len(self._latencies) // 2]
