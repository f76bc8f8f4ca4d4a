"""What all readers of one job share."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

from .._buffers import BufferPool
from .._options import MIB
from .._storage.files import File
from .._storage.listing import find_files
from .._storage.storage import Storage
from .._tasks.budget import Budget
from .._tasks.coordinator import Coordinator
from .._tasks.loop_thread import LoopThread
from .._tasks.threads import DaemonPool
from .readahead import ReadAhead
from .settings import Source
from .stats import Meter

T = TypeVar("T")

_INSIST_SECONDS = 0.2
_STUCK_SECONDS = 0.3  # A thread that has not ended by then is left behind.


class Session:
    def __init__(self, source: Source, meter: Meter, turnover_bytes: int) -> None:
        self.source, self.limits, self.meter = source, source.limits, meter
        self.tasks = Coordinator()
        self.buffers = BufferPool(
            turnover_bytes + self.limits.buffer_bytes // 4
        )  # for bytes as they were read
        self.arrays = BufferPool()  # for batches
        self.storage = Storage(self.limits, source.storage_options, self.buffers, meter)
        self.readahead = ReadAhead(self.storage, self.limits, self.tasks, meter)
        self.decoders = DaemonPool("decode", self.limits.decoders)
        self.lone_decoder = DaemonPool("decode", 1)  # for work that holds the GIL
        self.inflaters = DaemonPool("inflate", self.limits.decoders + 1)  # One is often between steps.
        self.transformers = DaemonPool("transform", self.limits.decoders)
        self.inflated = Budget(self.limits.buffer_bytes // 4)
        self.unopened: OrderedDict[Any, None] = OrderedDict()  # announced contents, in order
        meter.fills["inflate"] = self.inflated.fill

    async def find_files(self, warn: bool = True) -> list[File]:
        with self.meter.waits["read"]:
            files = await find_files(self.storage, self.source.patterns, warn)
        for file in files:
            file.compression = None if self.source.compression == "auto" else self.source.compression
        return files

    def files_at_once(self, files: Sequence[File]) -> int:
        """Say how many of these files to walk side by side."""
        if self.storage.fast:
            return 2 * self.limits.decoders
        read_bytes = min(max((file.size for file in files), default=0), MIB)
        return min(max(self.limits.buffer_bytes // 4 // max(read_bytes, 1), 1), self.limits.readers)

    async def aclose(self) -> None:
        pools = [self.decoders, self.lone_decoder, self.inflaters, self.transformers]
        for pool in pools:
            pool.shutdown()
        self.meter.fills.clear()
        self.unopened.clear()
        self.readahead.clear()
        try:
            await self.storage.aclose()
        finally:
            self.buffers.close()
            self.arrays.close()
            deadline = time.monotonic() + _STUCK_SECONDS
            for pool in (*pools, self.storage.threads):
                pool.join(deadline)


@contextlib.asynccontextmanager
async def open_session(
    source: Source, meter: Meter | None = None, turnover_bytes: int = 0
) -> AsyncIterator[Session]:
    """Use it on a loop thread only: leaving it waits, and blocks, for the threads."""
    session = Session(source, meter or Meter(), turnover_bytes)
    async with contextlib.aclosing(session), session.tasks:
        try:
            yield session
        finally:  # A storage library may swallow a cancellation.
            session.tasks._keep_cancelling(_INSIST_SECONDS)


def start_job(
    source: Source, job: Callable[[Session], Awaitable[T]], meter: Meter | None = None
) -> LoopThread[T]:
    """Run `job` in a session on a loop thread. Take its `result()`, or await `aresult()`."""

    async def main() -> T:
        async with open_session(source, meter) as session:
            task = session.tasks.spawn(_awaited(job, session))
            return await task

    return LoopThread(main).start()


async def _awaited(job: Callable[[Session], Awaitable[T]], session: Session) -> T:
    return await job(session)
