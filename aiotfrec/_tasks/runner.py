"""Tasks that keep a queue filled."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Generic, TypeVar

from .._errors import OutOfRangeError, QueueClosedError
from .._shown import shown
from .coordinator import Coordinator
from .queues import FIFOQueue

T = TypeVar("T")


class QueueRunner(Generic[T]):
    """Calls each producer again and again, and enqueues what it returns.

    A producer is an async function that ends by raising `OutOfRangeError`. When the last one
    has ended, the queue closes. After an error, consumers drain the queue and then get that error.
    """

    def __init__(self, queue: FIFOQueue[T], producers: Iterable[Callable[[], Awaitable[T]]]) -> None:
        self.queue = queue
        self.producers: list[Any] = [producers] if callable(producers) else list(producers)
        if not self.producers:
            raise ValueError("a QueueRunner needs at least one producer, or its queue would never fill")
        for producer in self.producers:
            if not callable(producer):
                raise TypeError(f"a producer must be an async function, not {shown(producer)}")
        self._running = 0

    def create_tasks(self, coordinator: Coordinator) -> list[asyncio.Task[None]]:
        """Start a task for each producer."""

        def abort() -> None:
            self.queue._abort(coordinator.error)

        def ended(_: object) -> None:
            self._running -= 1
            if coordinator.should_stop():
                abort()
            elif not self._running:
                undo()
                self.queue.close()

        undo = coordinator._call_on_stop(abort)
        tasks = []
        for number, producer in enumerate(self.producers):
            name = f"producer {number} ({getattr(producer, '__qualname__', type(producer).__name__)})"
            tasks.append(coordinator.spawn(self._run(producer), name))
            tasks[-1].add_done_callback(ended)
            self._running += 1
        return tasks

    async def _run(self, producer: Callable[[], Awaitable[T]]) -> None:
        while not self.queue.closed:
            try:
                item = await producer()
            except OutOfRangeError:
                return
            try:
                await self.queue.enqueue(item)
            except QueueClosedError:
                return
