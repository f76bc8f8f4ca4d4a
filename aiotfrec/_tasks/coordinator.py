"""One owner for a group of tasks."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine
from types import TracebackType
from typing import Any, Self, TypeVar

from .._errors import OutOfRangeError, QueueClosedError, logger
from .._shown import shown

T = TypeVar("T")

_GRACE_SECONDS = 10.0
_current: contextvars.ContextVar["Coordinator | None"] = contextvars.ContextVar("coordinator", default=None)


def current_coordinator() -> "Coordinator | None":
    """Return the coordinator whose task, or `async with` block, is running."""
    coordinator = _current.get()
    return coordinator if coordinator and not coordinator._left else None


class Coordinator:
    """Owns tasks, and stops them all, by cancellation, at the first error or on request.

    Leaving `async with` stops the tasks, waits for them, and raises the first error as
    itself. The block is never cancelled; but once a stop is requested, a wait on one of
    our queues raises that error instead of hanging. `OutOfRangeError` is a clean end.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._stopped = asyncio.Event()
        self._changed = asyncio.Event()
        self._stop_callbacks: set[Callable[[], object]] = set()
        self._exit_callbacks: set[Callable[[], Awaitable[None]]] = set()
        self._error: BaseException | None = None
        self._outer: Coordinator | None = None
        self._left = False

    @property
    def error(self) -> BaseException | None:
        """The first error, if there was one."""
        return self._error

    def spawn(self, coroutine: Coroutine[Any, Any, T], name: str | None = None) -> asyncio.Task[T]:
        """Run a coroutine as a task of this coordinator. After a stop it is cancelled at once."""
        if not asyncio.iscoroutine(coroutine):
            raise TypeError(f"spawn needs a coroutine, such as work(), not {shown(coroutine)}")
        context = contextvars.copy_context()
        context.run(_current.set, self)
        name = name or getattr(coroutine, "__qualname__", None)
        task = asyncio.get_running_loop().create_task(coroutine, name=name, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        if self.should_stop():
            task.cancel()
        return task

    def request_stop(self, error: BaseException | None = None) -> None:
        """Cancel all tasks. The first `error` is the one that `join` raises."""
        # After a stop, a closed queue is a consequence and not a fault.
        harmless = (OutOfRangeError, QueueClosedError) if self.should_stop() else OutOfRangeError
        if error is not None and not isinstance(error, harmless):
            if self._error is None:
                self._error = error
            elif error is not self._error:
                logger.debug("a further error followed the first: %r", error)
        if self.should_stop():
            return
        self._stopped.set()
        self._changed.set()
        for task in self._tasks:
            if task is asyncio.current_task(task.get_loop()):
                task.get_loop().call_soon(task.cancel)  # Let it return if it is about to.
            else:
                task.cancel()
        for callback in list(self._stop_callbacks):
            callback()
        self._stop_callbacks.clear()

    def should_stop(self) -> bool:
        return self._stopped.is_set()

    async def wait_for_stop(self) -> None:
        await self._stopped.wait()

    async def join(self, stop_grace_period: float = _GRACE_SECONDS) -> None:
        """Wait until all tasks have ended, then raise the first error.

        Tasks that still run `stop_grace_period` seconds after a stop are named in a `RuntimeError`.
        """
        me = {asyncio.current_task()}
        while self._tasks - me and not self.should_stop():
            self._changed.clear()
            await self._changed.wait()
        if self._tasks - me:
            await asyncio.wait(self._tasks - me, timeout=stop_grace_period)
        while self._exit_callbacks:
            await self._exit_callbacks.pop()()
        if late := sorted(task.get_name() for task in self._tasks - me if not task.done()):
            complaint = f"these tasks still run {stop_grace_period} s after the stop: {', '.join(late)}"
            if self._error is None:
                raise RuntimeError(complaint)
            self._error.add_note(complaint)
        if self._error is not None:
            raise self._error

    async def __aenter__(self) -> Self:
        self._outer = _current.get()
        _current.set(self)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        interrupted = error is not None and not isinstance(error, Exception)
        self.request_stop(None if interrupted else error)
        try:
            await self.join()
        except Exception as first:
            if interrupted:  # Cancellation and Ctrl-C must get through.
                logger.warning("a task had failed before its coordinator was interrupted: %r", first)
            elif first is not error:
                raise
        finally:
            self._left = True
            _current.set(self._outer)

    def _call_on_stop(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Have `callback` called at the stop, and return what undoes that."""
        self._stop_callbacks.add(callback)
        return lambda: self._stop_callbacks.discard(callback)

    def _call_on_exit(self, callback: Callable[[], Awaitable[None]]) -> Callable[[], None]:
        """Have `join` await `callback` after the tasks, and return what undoes that."""
        self._exit_callbacks.add(callback)
        return lambda: self._exit_callbacks.discard(callback)

    def _keep_cancelling(self, seconds: float) -> None:
        """Cancel again, at this interval, the tasks that have outlived a stop."""

        def again() -> None:
            for task in self._tasks:
                task.cancel()
            self._keep_cancelling(seconds)

        if self._tasks:
            asyncio.get_running_loop().call_later(seconds, again)

    def _task_ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        self._changed.set()
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, OutOfRangeError):
            self.request_stop(error)
