"""The last step: from the pipeline's loop to the caller's thread."""

import asyncio
import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable

from .._tasks.loop_thread import waker
from .items import Delivery


def from_any_thread(function: Callable[[], None]) -> Callable[[], None]:
    """Return a function that has `function` called on the running loop."""
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()

    def call() -> None:
        with contextlib.suppress(RuntimeError):  # The pipeline has ended.
            loop.call_soon_threadsafe(function, context=context)

    return call


class Handoff:
    """Batches that wait for the caller. The prefetch slots bound them.

    A waiter is only woken, and takes its batch itself, so cancelling it loses nothing.
    """

    def __init__(self) -> None:
        self.deliveries: deque[Delivery] = deque()
        self.ended = False  # Nothing is added after this.
        self.error: BaseException | None = None
        self._waiters: set[Callable[[], None]] = set()

    def add(self, deliveries: list[Delivery]) -> None:
        if not self.ended:
            self.deliveries.extend(deliveries)
            self._wake()

    def end(self, error: BaseException | None = None) -> None:
        if not self.ended:
            self.error, self.ended = error, True
            self._wake()

    def wait(self) -> None:
        woken = threading.Event()
        self._waiters.add(woken.set)
        try:
            if not (self.deliveries or self.ended):
                woken.wait()
        finally:
            self._waiters.discard(woken.set)

    async def await_(self) -> None:
        woken, wake = waker()
        self._waiters.add(wake)
        try:
            if not (self.deliveries or self.ended):
                await woken
        finally:
            self._waiters.discard(wake)

    def _wake(self) -> None:
        for wake in self._waiters.copy():
            wake()
