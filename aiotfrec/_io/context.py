"""What all readers of one stream or job share, and how such a job is started."""

import contextlib
import copy
import math
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, Self, TypeVar

from .._listing.faults import find_faults
from .._listing.find import all_files, find_files
from .._options import MIB, Limits
from .._spec.files import FileSpec, KnownFile
from .._storage.files import File
from .._storage.storage import Storage
from .._storage.urls import found_path, public
from .._tasks.coordinator import Coordinator
from .._tasks.jobs import JobPool
from .._tasks.limiter import Limiter
from .._tasks.loop_thread import LoopThread
from .._tasks.threads import DaemonPool
from .memory import Memory
from .metrics import Metrics

T = TypeVar("T")

_READS_PER_SECOND = 4000  # of 256 KiB, which is what a source with a small share reads
_RECANCEL_SECONDS = 0.2
_JOB_READ_SECONDS = 1.0  # A job's read that takes longer is made again, by the readers that have timeouts.
_STUCK_SECONDS = 0.3  # A thread that has not ended by then is left behind.


class Workers(NamedTuple):
    """The thread pools for processor work. Each starts its threads as they are needed."""

    decode: DaemonPool
    serial: DaemonPool  # one thread, for decoding that holds the GIL
    inflate: DaemonPool
    transform: DaemonPool
    waiting: DaemonPool  # for a transform with `concurrency`, which is what limits these


class IOContext:
    """The resources of one stream or job: its tasks, memory, storage and threads. Lives on a loop thread."""

    def __init__(self, spec: FileSpec, metrics: Metrics, window_bytes: int) -> None:
        self.limits, self.metrics = spec.limits, metrics
        self.tasks = Coordinator()
        self.memory = Memory(self.limits, window_bytes)
        self.storage = Storage(
            self.limits, spec.storage_options, self.memory.buffers, metrics, DaemonPool("io"), spec.cache
        )
        self._storages = [((spec.storage_options, spec.cache), self.storage)]
        self.look_ahead = max(2 * self.limits.readers, 256)  # files or blocks opened before their turn
        self.read_turn: Callable[[int], AbstractAsyncContextManager[Any]] = contextlib.nullcontext
        self._shared_turns = Limiter(partial(_reads_at_once, self.limits, self._storages))
        threads = self.limits.decoders
        self.jobs = JobPool(threads, min(self.limits.read_timeout or math.inf, _JOB_READ_SECONDS))
        self.workers = Workers(
            DaemonPool("decode", threads, self.jobs.follow),
            DaemonPool("decode", 1),
            DaemonPool("inflate", threads + 1, self.jobs.follow),  # One is often between two steps.
            DaemonPool("transform", threads),
            DaemonPool("transform"),
        )

    async def free_dropped(self) -> None:
        """Without the GIL, what one thread made and another dropped is freed only when the first next runs.

        A window's references are made by a decoder, and lead to buffers made by the other threads.
        """
        if "t" in sys.abiflags:
            for pool in (self.workers.decode, self.workers.inflate, self.storage.threads):
                await pool.wake_idle()

    def with_storage(self, spec: FileSpec) -> Self:
        """Return this context with the clients for other `storage_options`, or another `cache`."""
        part, key = copy.copy(self), (spec.storage_options, spec.cache)
        if not (storage := next((storage for known, storage in self._storages if known == key), None)):
            buffers, threads = self.memory.buffers, self.storage.threads
            storage = Storage(self.limits, spec.storage_options, buffers, self.metrics, threads, spec.cache)
            self._storages.append((key, storage))
        part.storage = storage
        return part

    def share(self, fraction: float, window_bytes: int, metrics: Metrics | None = None) -> Self:
        """Return the context of one source: the same threads and clients, and a part of the memory.

        A source waits until its rows are wanted, so with a common budget it could starve the others.
        """
        part, limits = copy.copy(self), self.limits
        part.limits = replace(
            limits,
            buffer_bytes=int(limits.buffer_bytes * fraction) or 1,
            prefetch=max(math.ceil(limits.prefetch * fraction), min(limits.prefetch, 2)),
        )
        part.memory, part.metrics = Memory(part.limits, window_bytes, self.memory), metrics or self.metrics
        part.look_ahead = math.ceil(self.look_ahead * fraction) or 1
        if fraction < 1:  # Each reads ahead by itself, and together they would take a thread for every read.
            part.read_turn = self._shared_turns.hold
        return part

    def files_at_once(self, files: Sequence[File]) -> int:
        """Return how many of these files a job should walk side by side."""
        if self.storage.fast and not any(file.mount for file in files):
            width = 2 * self.limits.decoders
        else:
            read_bytes = min(max((file.size for file in files), default=0), MIB)
            width = min(self.memory.records.limit // max(read_bytes, 1), self.storage.max_requests)
        return max(min(width, len(files)), 1)

    async def aclose(self) -> None:
        """Free everything. This blocks the loop briefly, for the threads."""
        for pool in self.workers:
            pool.shutdown()
        try:
            async with contextlib.AsyncExitStack() as stack:
                stack.callback(self.storage.threads.shutdown)
                for _, storage in self._storages:
                    stack.push_async_callback(storage.aclose)
        finally:
            deadline = time.monotonic() + _STUCK_SECONDS
            self.jobs.close(deadline)
            self.memory.close()
            for pool in (*self.workers, self.storage.threads):
                pool.join(deadline)


def _reads_at_once(limits: Limits, storages: list[tuple[Any, Storage]]) -> int:
    """Return how many reads the sources of a mix make at once: about as many as one stream would."""
    slow = [storage.latency for _, storage in storages if not storage.fast]
    return limits.decoders + 1 + int(max(slow, default=0) * _READS_PER_SECOND)


async def list_files(io: IOContext, spec: FileSpec, whole: bool = True) -> list[File]:
    """Return the files in order. If `whole`, each folder and glob must be one whole data set."""
    with io.metrics.waits["read"]:
        if io.storage.cache:
            await io.storage.cache.open()
        found = await find_files(io.storage, spec.patterns)
        files = all_files(found)
        if whole and (faults := await find_faults(io.storage, found)):
            way_out = "A list of files is read as it is given; in Python, this error's .files is that list"
            raise faults.error(files, way_out)
    if spec.compression != "auto":
        files = [file.with_compression(spec.compression) for file in files]
    if spec.known is None:
        return files
    for pattern, file in zip_longest(spec.patterns, files, fillvalue=None):
        if pattern is None or file is None or file.path != found_path(pattern):
            raise ValueError(
                f"{public(pattern or spec.patterns[-1])} is a folder or a pattern, not one file's name"
            )
    return list(map(_held_to, spec.known, files))


def _held_to(known: KnownFile, file: File) -> File:
    if known.size not in (None, file.size):
        raise ValueError(
            f"the size of {file.name} was {known.size} when it was listed, but is {file.size} now"
        )
    return replace(file, records=known.records, compression="none" if known.extent else file.compression)


def io_thread(
    spec: FileSpec,
    main: Callable[[IOContext], Awaitable[T]],
    metrics: Metrics | None = None,
    window_bytes: int = 0,
) -> LoopThread[T]:
    """Return a loop thread, not yet started, that runs `main` in a new `IOContext`."""

    async def call(io: IOContext) -> T:
        return await main(io)

    async def run() -> T:
        io = IOContext(spec, metrics or Metrics(), window_bytes)
        async with contextlib.aclosing(io), io.tasks:
            try:
                task = io.tasks.spawn(call(io), "main")
                task.add_done_callback(lambda _: io.tasks.request_stop())
                await io.tasks.wait_for_stop()
            finally:  # A storage library may swallow a cancellation.
                io.tasks._keep_cancelling(_RECANCEL_SECONDS)
        return task.result()

    return LoopThread(run)


def start_job(spec: FileSpec, job: Callable[[IOContext, list[File]], Awaitable[T]]) -> LoopThread[T]:
    """List the files, and run `job` on them, on a loop thread. Take `result()` or `aresult()`."""

    async def main(io: IOContext) -> T:
        return await job(io, await list_files(io, spec))

    return io_thread(spec, main).start()
