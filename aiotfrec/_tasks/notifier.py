"""Waiting for another thread."""

import asyncio
import concurrent.futures
import contextlib
import queue
from collections.abc import Callable
from functools import partial
from typing import Any


def running_loop() -> asyncio.AbstractEventLoop:
    """Return the caller's event loop, or say what to do under another async library."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise RuntimeError(
            "aiotfrec's async calls need an asyncio event loop. Under trio, make the plain calls on a "
            "thread, such as `await trio.to_thread.run_sync(next, batches, None)`"
        ) from None


def call_soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: Any) -> None:
    """Schedule a call from any thread. If the loop has closed, nobody is waiting for it."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *args)


class Notifier:
    """A condition variable for threads and for coroutines on any loop.

    It holds no lock, so a KeyboardInterrupt at any point of a wait cannot block the notifying thread.
    Waiters are only woken, and handed nothing, so a cancelled wait loses nothing.
    """

    def __init__(self) -> None:
        self._waiters: set[Callable[[None], None]] = set()

    def notify(self) -> None:
        for wake in self._waiters.copy():
            wake(None)

    def block_until(self, ready: Callable[[], object]) -> None:
        wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiters.add(wake_ups.put)
        try:
            while not ready():
                wake_ups.get()
        finally:
            self._waiters.discard(wake_ups.put)

    async def until(self, ready: Callable[[], object]) -> None:
        loop = running_loop()
        while not ready():
            woken = loop.create_future()
            self._waiters.add(wake := partial(call_soon, loop, _resolve, woken))
            try:
                if not ready():
                    await woken
            finally:
                self._waiters.discard(wake)


def _resolve(future: asyncio.Future[None], result: None) -> None:
    if not future.done():
        future.set_result(result)


def running_future() -> concurrent.futures.Future[Any]:
    """Return a future that those who wait for it cannot cancel."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    return future


async def settled(*futures: concurrent.futures.Future[Any]) -> None:
    """Wait until one of the futures has an outcome."""
    if not any(future.done() for future in futures):
        changed = Notifier()
        for future in futures:
            future.add_done_callback(lambda _: changed.notify())
        await changed.until(lambda: any(future.done() for future in futures))
