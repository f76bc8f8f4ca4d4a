"""Reading from plain code, for a job whose own steps block."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from .._format.framing.records import Chunk
from .._spec.files import FileSpec
from .._storage.files import File
from .._tasks.notifier import running_future
from .context import IOContext, io_thread
from .metrics import Metrics
from .records import RecordReaders

T = TypeVar("T")

_STOPPED = "the reading has stopped"
_TICK_SECONDS = 0.1


class BlockingIO:
    """An `IOContext` on a loop thread, which goes on reading ahead between calls. Close it."""

    def __init__(self, spec: FileSpec) -> None:
        self.metrics = Metrics()
        ready: concurrent.futures.Future[tuple[IOContext, asyncio.AbstractEventLoop]] = running_future()

        async def serve(io: IOContext) -> None:
            ready.set_result((io, asyncio.get_running_loop()))
            await io.tasks.wait_for_stop()

        self._thread = io_thread(spec, serve, self.metrics).start()
        self._io, self._loop = self._thread.wait_for(ready, _STOPPED)

    def call(
        self, job: Callable[[IOContext], Coroutine[Any, Any, T]], tick: Callable[[], None] | None = None
    ) -> T:
        """Run `job` on the loop, and return its result. Meanwhile call `tick` ten times a second."""
        future = asyncio.run_coroutine_threadsafe(job(self._io), self._loop)
        try:
            while tick and not (
                concurrent.futures.wait([future], _TICK_SECONDS).done or self._thread.done.done()
            ):
                tick()
            return self._thread.wait_for(future, _STOPPED)
        finally:
            future.cancel()

    def read(self, file: File, offset: int, size: int) -> memoryview:
        return self.call(lambda io: io.storage.read(file, offset, size)).data

    def chunks(self, files: Sequence[File]) -> Iterator[Chunk]:
        """Yield the files' verified records, in order. Damage raises."""
        queue: asyncio.Queue[Chunk | Exception | None] = asyncio.Queue(1)

        async def start(io: IOContext) -> None:
            io.tasks.spawn(_read_chunks(io, files, queue), "read")

        self.call(start)
        while (item := self.call(lambda _: queue.get())) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    def close(self) -> None:
        self._thread.stop()


async def _read_chunks(
    io: IOContext, files: Sequence[File], outbox: asyncio.Queue[Chunk | Exception | None]
) -> None:
    try:
        with RecordReaders(io, compact=True) as readers:
            for start in range(0, len(files), io.limits.readers):
                for reader in [readers.open(file) for file in files[start : start + io.limits.readers]]:
                    with contextlib.closing(reader):
                        while chunk := await reader.next():
                            assert isinstance(chunk, Chunk)  # Nothing is skipped.
                            await outbox.put(chunk)
    except Exception as error:
        await outbox.put(error)
    else:
        await outbox.put(None)
