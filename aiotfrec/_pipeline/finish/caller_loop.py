"""Running the caller's coroutines on the caller's event loop."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from ..._tasks.notifier import Notifier, call_soon, running_future, settled

Outcome: TypeAlias = tuple[Any, BaseException | None]  # a result, or an error


class CallerLoop:
    """Runs coroutine transforms on the loop that iterates the stream or, under plain `for`, on ours."""

    def __init__(self) -> None:
        self._caller: tuple[asyncio.AbstractEventLoop | None, contextvars.Context] | None = None
        self._bound = Notifier()
        self._tasks: set[asyncio.Task[None]] = set()  # on the caller's loop
        self._used = False

    def bind(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Say, before each batch, where the caller is."""
        if self._caller is None or loop is not self._caller[0]:
            if self._used and self._caller and self._caller[0]:
                raise RuntimeError(
                    "a stream with a coroutine transform must stay on the loop that it started on"
                )
            self._caller = loop, contextvars.copy_context()
        self._bound.notify()

    async def until_bound(self) -> None:
        await self._bound.until(lambda: self._caller)

    async def call(self, function: Callable[[], Awaitable[Any]]) -> Outcome:
        """Await `function()` where the caller is. Cancelling this cancels that."""
        assert self._caller
        self._used = True
        loop, context = self._caller
        if loop is None:
            return await _awaited(function)
        outcome, started = running_future(), list[asyncio.Task[None]]()

        async def run() -> None:
            outcome.set_result(await _awaited(function))

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not outcome.done():
                outcome.set_result((None, RuntimeError("the transform's task was cancelled")))

        def start() -> None:
            started.append(task := loop.create_task(run(), name="aiotfrec transform"))
            self._tasks.add(task)
            task.add_done_callback(ended)

        loop.call_soon_threadsafe(start, context=context.copy())
        try:
            await settled(outcome)
        except asyncio.CancelledError:
            call_soon(loop, lambda: started.pop().cancel())
            raise
        result: Outcome = outcome.result()
        return result

    async def wait_for_cancelled(self) -> None:
        """On the caller's loop, give the calls that were cancelled a moment to end."""
        if self._tasks and self._caller and self._caller[0] is asyncio.get_running_loop():
            await asyncio.wait(self._tasks, timeout=0.2)


async def _awaited(function: Callable[[], Awaitable[Any]]) -> Outcome:
    try:
        return await function(), None
    except Exception as error:
        return None, error
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return None, RuntimeError("the transform raised CancelledError")
