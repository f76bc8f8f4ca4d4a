"""Daemon threads for blocking calls. A `ThreadPoolExecutor` thread stuck in a read would hang the exit."""

import asyncio
import contextlib
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from .notifier import call_soon, running_loop

T = TypeVar("T")

_Call = tuple["asyncio.Future[Any] | None", Callable[..., Any], tuple[Any, ...]]
_Order = _Call | Callable[[], None] | None  # a call, a wake-up, or the end
_WAKE_SECONDS = 0.02


class DaemonPool:
    """A pool of daemon threads, started as they are needed, up to `max_threads`. Use it from one loop.

    It serves as the executor of `loop.run_in_executor`, and so of aiofiles. Its futures
    are already asyncio's, which saves wrapping a second future around each call.
    A thread calls `prepare` before each call of `submit`.
    """

    def __init__(
        self, name: str, max_threads: int | None = None, prepare: Callable[[], None] | None = None
    ) -> None:
        self._prepare = prepare
        self._name, self._max_threads = f"aiotfrec-{name}", max_threads
        self._calls: queue.SimpleQueue[_Order] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle: deque[None] = deque()  # a counter that needs no lock

    def submit(self, function: Callable[..., T], /, *args: Any) -> asyncio.Future[T]:
        """Call `function` on a thread. Cancelling the future skips the call if it has not begun."""
        future = running_loop().create_future()
        self._put(
            (future, _prepared, (self._prepare, function, args))
            if self._prepare
            else (future, function, args)
        )
        return future

    def post(self, function: Callable[..., object], /, *args: Any) -> None:
        """Call `function` on a thread, for certain, and ignore how it ends."""
        self._put((None, function, args))

    async def wake_idle(self) -> None:
        """Have each idle thread run for a moment. They still count as idle, so no thread is started."""
        if not (idle := min(len(self._idle), len(self._threads))):
            return
        future = running_loop().create_future()
        everyone = threading.Barrier(idle, timeout=_WAKE_SECONDS)  # Or one thread could answer for all.

        def answer() -> None:
            with contextlib.suppress(threading.BrokenBarrierError):
                everyone.wait()
            call_soon(future.get_loop(), _settle, future, None, None)

        for _ in range(idle):
            self._calls.put(answer)
        await future

    def shutdown(self) -> None:
        """Have the threads end after the calls that were already made."""
        for _ in self._threads:
            self._calls.put(None)

    def join(self, deadline: float) -> None:
        """Wait for the threads until `time.monotonic()` reaches `deadline`; leave stuck ones behind."""
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _put(self, call: _Call) -> None:
        self._calls.put(call)
        if self._idle:
            self._idle.pop()
        elif len(self._threads) != self._max_threads:
            thread = threading.Thread(
                target=_work, args=(self._calls, self._idle), name=self._name, daemon=True
            )
            thread.start()
            self._threads.append(thread)


class FanOutExecutor:
    """An executor that makes a call `size` times at once, and answers when the last has returned.

    It wakes the loop only once. What the calls return or raise is dropped.
    """

    def __init__(self, pool: DaemonPool, size: int) -> None:
        self._pool, self._size = pool, size

    def submit(self, function: Callable[[], object], /) -> asyncio.Future[None]:
        future = running_loop().create_future()
        returned = itertools.count(1)

        def member() -> None:
            try:
                if not future.cancelled():
                    function()
            finally:
                if next(returned) == self._size:
                    call_soon(future.get_loop(), _settle, future, None, None)

        for _ in range(self._size):
            self._pool.post(member)
        return future


def _prepared(prepare: Callable[[], None], function: Callable[..., T], args: tuple[Any, ...]) -> T:
    prepare()
    return function(*args)


def _work(calls: "queue.SimpleQueue[_Order]", idle: deque[None]) -> None:
    while _run(calls.get(), idle):  # In a function, so that no buffer outlives its call.
        pass


def _run(call: _Order, idle: deque[None]) -> bool:
    if call is None:
        return False
    if callable(call):
        call()
        return True
    future, function, args = call
    result = error = None
    try:
        if not (future and future.cancelled()):
            result = function(*args)
    except BaseException as raised:
        error = raised
    idle.append(None)
    if future:
        call_soon(future.get_loop(), _settle, future, result, error)
    del call, future, result, error  # An error's traceback keeps this frame, which must not keep the error.
    return True


def _settle(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
        return
    if isinstance(error, StopIteration):  # A future refuses to hold it.
        cause, error = error, RuntimeError("the call raised StopIteration")
        error.__cause__ = cause
    future.set_exception(error)
    future.exception()  # A shutdown may come before anyone looks, and that is no cause to warn.
