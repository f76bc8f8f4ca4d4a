"""A coroutine on an event loop and thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_EXIT_SECONDS = 0.8  # How long a caller waits for the thread to wind down.


def running_future() -> concurrent.futures.Future[Any]:
    """Return a future that those who wait for it cannot cancel."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()
    return future


class LoopThread(Generic[T]):
    """Runs `main()`. `done` gets its outcome after the loop has closed."""

    def __init__(self, main: Callable[[], Coroutine[Any, Any, T]]) -> None:
        import uvloop

        self.done: concurrent.futures.Future[T] = running_future()
        self._pid = os.getpid()
        self._task: asyncio.Task[Any] | None = None
        self._cancelled = False
        self._thread = threading.Thread(
            target=self._run, args=(main, uvloop.new_event_loop), name="aiotfrec-loop", daemon=True
        )

    def start(self) -> Self:
        self._thread.start()
        return self

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, where the thread does not exist."""
        return os.getpid() != self._pid

    def cancel(self) -> None:
        """Cancel `main`, once. It takes no lock, so a finalizer may call it on any thread."""
        already, self._cancelled = self._cancelled, True
        if (task := self._task) and not already and not self.inherited:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel, context=contextvars.Context())

    def stop(self) -> None:
        """Cancel, and wait briefly for the thread."""
        self.cancel()
        if not self.inherited and threading.current_thread() is not self._thread:
            self._thread.join(_EXIT_SECONDS)

    async def astop(self) -> None:
        """Like `stop`, but the caller's loop runs meanwhile."""
        self.cancel()
        if self.inherited:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                await settled(self.done)
            self._thread.join(0.05)  # It has only to return.

    def wait_for(self, future: concurrent.futures.Future[R], if_stopped: str) -> R:
        """Block for something that `main` is to provide. If `main` ends first, raise why."""
        both: list[concurrent.futures.Future[Any]] = [future, self.done]
        if not future.done():
            concurrent.futures.wait(both, return_when=concurrent.futures.FIRST_COMPLETED)
        if future.done() and not future.cancelled():
            return future.result()
        error = self.done.exception() if self.done.done() else None
        raise error if isinstance(error, Exception) else RuntimeError(if_stopped)

    def result(self) -> T:
        try:
            return self.done.result()
        finally:
            self.stop()

    async def aresult(self) -> T:
        try:
            await settled(self.done)
        finally:
            await self.astop()
        return self.done.result()

    def _run(self, main: Callable[[], Coroutine[Any, Any, T]], new_loop: Callable[[], Any]) -> None:
        async def run() -> T:
            self._task = asyncio.current_task()
            if self._cancelled:
                raise asyncio.CancelledError
            return await main()

        try:
            with asyncio.Runner(loop_factory=new_loop) as runner:
                result = runner.run(run())
        except BaseException as error:
            self.done.set_exception(error)
        else:
            self.done.set_result(result)


def waker() -> tuple[asyncio.Future[None], Callable[..., None]]:
    """Return a future on the running loop, and a function that resolves it from any thread."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    def wake(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(resolve)

    return future, wake


async def settled(*futures: concurrent.futures.Future[Any]) -> None:
    """Wait until one of the futures has an outcome."""
    if not any(future.done() for future in futures):
        woken, wake = waker()
        for future in futures:
            future.add_done_callback(wake)
        await woken
