"""A coroutine on an event loop and thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeVar

from .notifier import running_future, running_loop, settled

T = TypeVar("T")
R = TypeVar("R")

_EXIT_SECONDS = 0.8  # How long a caller waits for the thread to wind down.

_started: "weakref.WeakSet[LoopThread[Any]]" = weakref.WeakSet()


def _mark_inherited() -> None:
    for thread in _started:
        thread.inherited = True


os.register_at_fork(after_in_child=_mark_inherited)


class LoopThread(Generic[T]):
    """Runs `main()` on a uvloop in a daemon thread. `done` gets the outcome after the loop has closed."""

    def __init__(self, main: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self.done: concurrent.futures.Future[T] = running_future()
        self._unclaimed = [main]
        self._threads: list[threading.Thread] = []
        self.inherited = False  # whether it was started before a fork, and so stayed in the parent
        self._task: asyncio.Task[Any] | None = None
        self._uncancelled = {"main": True}  # Of callers that race, only one can pop this.

    def start(self) -> Self:
        """Start, unless that is done.

        Callers that race, or that try again after a KeyboardInterrupt, may each start a thread.
        Only the first of those gets `main`, and the others end at once.
        """
        if not self._threads:
            import uvloop

            _started.add(self)
            thread = threading.Thread(
                target=self._run, args=(uvloop.new_event_loop,), name="aiotfrec-loop", daemon=True
            )
            thread.start()
            self._threads.append(thread)
        return self

    def cancel(self) -> None:
        """Cancel `main`, once. This takes no lock, so a finalizer may call it on any thread."""
        first = self._uncancelled.pop("main", False)
        if (task := self._task) and first and not self.inherited:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel, context=contextvars.Context())

    def cancel_with(self, owner: object) -> None:
        """Cancel when `owner` is collected, or the interpreter exits.

        The finalizer's reference is weak: an error that is kept here leads, through its traceback, to
        the owner, which a strong one would then keep alive for ever.
        """
        reference = weakref.ref(self)

        def cancel() -> None:
            if thread := reference():
                thread.cancel()

        weakref.finalize(owner, cancel)

    def stop(self) -> None:
        """Cancel, and wait briefly for the thread."""
        self.cancel()
        if not self.inherited:
            self._join(_EXIT_SECONDS)

    async def astop(self) -> None:
        """Like `stop`, but the caller's loop runs meanwhile."""
        self.cancel()
        running_loop()
        if self._threads and not self.inherited:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_SECONDS):
                    await settled(self.done)
                self._join(0.05)  # The thread has only to return.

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

    def _join(self, seconds: float) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(seconds)

    def _run(self, new_loop: Callable[[], Any]) -> None:
        try:
            main = self._unclaimed.pop()
        except IndexError:
            return

        async def run() -> T:
            self._task = asyncio.current_task()
            if not self._uncancelled:
                raise asyncio.CancelledError
            return await main()

        try:
            # `python -X dev` is for the caller's loops. Here it would report each wait for the GIL.
            with asyncio.Runner(debug=False, loop_factory=new_loop) as runner:
                result = runner.run(run())
        except BaseException as error:
            self.done.set_exception(error)
        else:
            self.done.set_result(result)
