"""All reading goes through one `Storage`, which adds timeouts and retries to its backends."""

import asyncio
import contextlib
import os
import random
import shutil
import tempfile
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from .._buffers import BufferPool
from .._errors import logger
from .._format.frames import Bytes
from .._options import MIB, Limits
from .._tasks.parallel import map_parallel
from .._tasks.threads import DaemonPool
from . import failures
from .files import Backend, File, Request, is_url, public
from .http import UNKNOWN_SIZE, HTTPBackend, NoRangesError
from .local import LocalBackend, max_open_files, on_thread
from .remote import RemoteBackend, S3Backend, filesystem_class

T = TypeVar("T")

_FAST_SECONDS = 0.002  # Below this a request costs less than handing it to a thread of its own.
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.1, 15.0
_BACKENDS = {"http": HTTPBackend, "https": HTTPBackend, "s3": S3Backend, "s3a": S3Backend}


class Counters(Protocol):
    bytes: int
    retries: int


class Storage:
    def __init__(
        self, limits: Limits, options: Mapping[str, Any] | None, buffers: BufferPool, counters: Counters
    ) -> None:
        self._limits, self._options, self._counters = limits, options or {}, counters
        self._secrets = failures.secrets_in(options)
        self.threads = DaemonPool("io")  # Unbounded, so that stuck reads leave room for their retries.
        self._local = LocalBackend(self.threads, buffers, limits.max_record_bytes)
        self._backends: dict[str, Backend] = {"": self._local}
        self._slots = asyncio.Semaphore(min(limits.readers, max_open_files() // 2))
        self._holds: Counter[File] = Counter()
        self._latencies: deque[float] = deque(maxlen=15)
        self._jitter = random.Random()
        self._copies: dict[File, File] = {}
        self._copying: dict[File, asyncio.Lock] = {}
        self._copies_folder: str | None = None
        self.latency = 0.0  # the median of the recent requests, in seconds; a large one counts by the MiB

    @property
    def fast(self) -> bool:
        """Whether requests are so quick that several should share one trip to a thread."""
        return self.latency < _FAST_SECONDS and len(self._backends) == 1

    async def stat(self, paths: Sequence[str]) -> list[File | None]:
        """Look at many paths at once. A missing one gives None."""
        files: list[File | None] = []
        if len(paths) > 1 and not any(map(is_url, paths)):
            with contextlib.suppress(OSError):  # Which of them failed shows when they are taken singly.
                # Not asyncio.wait_for, which in Python 3.11 can swallow a cancellation.
                async with asyncio.timeout(self._limits.read_timeout):
                    files, seconds = await self._local.stat(paths)
                self._note_latency(seconds / len(files))
        return files + await map_parallel(self._stat, paths[len(files) :], self._limits.readers)

    async def children(self, folder: str) -> list[str]:
        backend = self._backend(folder)
        return await self._attempt(folder, lambda: backend.children(folder))

    async def glob(self, pattern: str) -> list[str]:
        backend = self._backend(pattern)
        try:
            return await self._attempt(pattern, lambda: backend.glob(pattern))
        except FileNotFoundError:
            return []

    async def read(self, file: File, offset: int, size: int, fresh: bool = False) -> Bytes:
        """Return exactly this range of the version that was listed."""
        self.hold(file)
        try:
            while True:
                source = self._copies.get(file, file)
                with contextlib.suppress(NoRangesError):
                    request = partial(self._read, [(source, offset, size)], fresh)
                    return (await self._attempt(file.address, request, source))[0]
                await self._copy(file)
        finally:
            self.release(file)

    async def read_many(self, requests: Sequence[Request], fresh: bool = False) -> list[Bytes | Exception]:
        """Read ranges of held files: in one trip while that is quick, the rest side by side.

        A failure takes the place of its range.
        """
        results: list[Bytes | Exception] = []
        if len(requests) > 1 and self.fast:
            try:
                async with self._slots, asyncio.timeout(self._limits.read_timeout):
                    results += await self._read(requests, fresh)
            except Exception as error:  # Which of them failed shows when they are read singly.
                self._counters.retries += failures.can_pass(error)

        async def read(request: Request) -> Bytes | Exception:
            try:
                return await self.read(*request, fresh)
            except Exception as error:
                return error

        return results + await map_parallel(read, requests[len(results) :], self._limits.readers)

    async def write(self, path: str, data: bytes) -> None:
        """Write a small file, all or nothing."""
        await self._attempt(path, partial(self._backend(path).write, path, data))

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
            source = self._copies.get(file, file)
            source.backend.forget(source)

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        """Make a blocking call on the local file system, with the timeout but without retries."""
        async with asyncio.timeout(self._limits.read_timeout):
            return await on_thread(self.threads, function, *args)

    async def aclose(self) -> None:
        try:
            for backend in self._backends.values():
                await backend.aclose()
        finally:
            if self._copies_folder:
                self.threads.post(shutil.rmtree, self._copies_folder, True)
            self.threads.shutdown()

    def _backend(self, path: str) -> Backend:
        if not is_url(path):
            return self._local
        protocol, _, rest = path.partition("://")
        # Where a URL names a host or an archive, a file system is tied to it.
        tied = "" if protocol in _BACKENDS else rest.partition("::")[2] or rest.partition("/")[0]
        key = f"{protocol}://{tied}"
        if key not in self._backends:
            filesystem_class(path)
            kind = _BACKENDS.get(protocol, RemoteBackend)
            self._backends[key] = kind(path, self._options, self._limits, self.threads)
        return self._backends[key]

    async def _stat(self, path: str) -> File | None:
        (file,), seconds = await self._attempt(path, partial(self._backend(path).stat, [path]))
        self._note_latency(seconds)
        if file and file.size == UNKNOWN_SIZE and not file.is_folder:
            await self._copy(file)
        return file

    async def _read(self, requests: Sequence[Request], fresh: bool) -> list[Bytes]:
        buffers, seconds = await requests[0][0].backend.read(requests, fresh)
        size = sum(len(buffer.data) for buffer in buffers)
        if not self._counters.bytes:  # A mount may answer `stat` from a cache, so that was only a guess.
            self._latencies.clear()
        self._counters.bytes += size
        self._note_latency(seconds / max(len(buffers), size / MIB))
        return buffers

    def _note_latency(self, seconds: float) -> None:
        self._latencies.append(seconds)
        self.latency = sorted(self._latencies)[len(self._latencies) // 2]

    async def _attempt(
        self, path: str, request: Callable[[], Awaitable[T]], file: File | None = None, timed: bool = True
    ) -> T:
        """Make a request until it succeeds, fails for good, or has used up its retries."""
        seconds = self._limits.read_timeout
        attempts = 0
        while True:
            attempts += 1
            try:
                async with self._slots, asyncio.timeout(seconds if timed else None):
                    return await request()
            except (NoRangesError, MemoryError, ImportError):
                raise
            except Exception as error:
                failure = error
            if isinstance(failure, TimeoutError) and not str(failure):
                failure = TimeoutError(f"timed out: no answer within Limits.read_timeout ({seconds} s)")
            if file:
                file.backend.forget(file)  # A stale handle is only cured by opening the file again.
            if attempts > self._limits.retries or not failures.can_pass(failure):
                raise failures.final_error(failure, path, attempts, self._secrets)
            self._counters.retries += 1
            logger.info("%s: %s; trying again", public(path), failures.describe(failure, path, self._secrets))
            delay = min(_FIRST_DELAY_SECONDS * 3.0 ** min(attempts - 1, 9), _LONGEST_DELAY_SECONDS)
            await asyncio.sleep(delay * self._jitter.uniform(0.75, 1.25))

    async def _copy(self, file: File) -> None:
        """Download a file whose server knows no ranges, once, and read it from the disk."""
        async with self._copying.setdefault(file, asyncio.Lock()):
            if file in self._copies:
                return
            if not self._copies_folder:
                self._copies_folder = tempfile.mkdtemp(prefix="aiotfrec-")
                logger.info("%s: the server ignores Range, so its files are copied to the disk", file.path)
            target = os.path.join(self._copies_folder, str(id(file)))
            await self._attempt(file.address, partial(self._download, file, target), timed=False)
            copy = (await self._local.stat([target]))[0][0]
            assert copy
            file.size = copy.size if file.size == UNKNOWN_SIZE else file.size
            self._copies[file] = copy

    async def _download(self, file: File, target: str) -> None:
        assert isinstance(file.backend, HTTPBackend)
        await self.blocking(_write, target, "wb", b"")
        async with contextlib.aclosing(file.backend.download(file)) as pieces:
            async for piece in pieces:
                await self.blocking(_write, target, "ab", piece)


def _write(path: str, mode: str, data: bytes) -> None:
    with open(path, mode) as file:
        file.write(data)
