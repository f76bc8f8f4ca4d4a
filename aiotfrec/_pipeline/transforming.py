"""The transform stage. Calls overlap; their results keep their order."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np

from .._order.hashing import Purpose, key
from .._tasks.loop_thread import running_future, settled
from .._tasks.queues import FIFOQueue
from .batching import Sink
from .handoff import from_any_thread
from .items import Delivery
from .session import Session
from .settings import Settings

_Outcome = tuple[Any, BaseException | None]


class CallerLoop:
    """Runs coroutine transforms on the loop that iterates the stream or, under plain `for`, on ours."""

    def __init__(self) -> None:
        self._bound: concurrent.futures.Future[None] = running_future()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._context = contextvars.Context()
        self._tasks: set[asyncio.Task[None]] = set()
        self._used = self._stopped = False

    def bind(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Say, before each batch, where the caller is."""
        if loop is not self._loop or not self._bound.done():
            if self._used and self._loop:
                raise RuntimeError(
                    "a stream with a coroutine transform must stay on the loop that it started on"
                )
            self._loop, self._context = loop, contextvars.copy_context()
            if not self._bound.done():
                self._bound.set_result(None)

    async def call(self, function: Callable[[], Awaitable[Any]]) -> _Outcome:
        await settled(self._bound)
        self._used = True
        if (loop := self._loop) is None:
            return await _awaited(function)
        outcome = running_future()

        async def run() -> None:
            outcome.set_result(await _awaited(function))

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not outcome.done():
                outcome.set_result((None, RuntimeError("the transform's task was cancelled")))

        def start() -> None:
            if not self._stopped:
                task = loop.create_task(run(), name="aiotfrec transform")
                self._tasks.add(task)
                task.add_done_callback(ended)

        loop.call_soon_threadsafe(start, context=self._context.copy())
        await settled(outcome)
        result: _Outcome = outcome.result()
        return result

    def cancel(self) -> None:
        """Cancel the calls that run. Any thread may call this."""

        def cancel_all() -> None:
            for task in self._tasks:
                task.cancel()

        already, self._stopped = self._stopped, True
        if self._used and self._loop and not already:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(cancel_all)

    async def wait(self) -> None:
        """Give the cancelled calls a moment to end."""
        if self._tasks and self._loop is asyncio.get_running_loop():
            await asyncio.wait(self._tasks, timeout=0.2)


async def _awaited(function: Callable[[], Awaitable[Any]]) -> _Outcome:
    try:
        return await function(), None
    except Exception as error:
        return None, error
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return None, RuntimeError("the transform raised CancelledError")


def _called(function: Callable[[], Any]) -> _Outcome:
    try:
        return function(), None
    except BaseException as error:  # Even SystemExit belongs to the caller, and not to our loop.
        return None, error


def takes_rng(transform: Callable[..., Any]) -> bool:
    try:
        parameter = inspect.signature(transform).parameters.get("rng")
    except (TypeError, ValueError):  # Some built-ins have no signature.
        return False
    return parameter is not None and not (isinstance(transform, partial) and "rng" in transform.keywords)


def is_async(transform: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(transform) or inspect.iscoroutinefunction(type(transform).__call__)


class TransformStage:
    def __init__(self, session: Session, settings: Settings, caller: CallerLoop, sink: Sink) -> None:
        assert settings.transform
        self._session, self._settings, self._caller, self._sink = session, settings, caller, sink
        self._transform = settings.transform
        self._takes_rng, self._is_async = takes_rng(self._transform), is_async(self._transform)
        self._slots = asyncio.Semaphore(session.limits.prefetch)
        self._free_slot = from_any_thread(self._slots.release)
        self._running: FIFOQueue[tuple[Delivery, asyncio.Task[_Outcome]]] = FIFOQueue(session.limits.prefetch)
        self._error: BaseException | None = None
        session.meter.fills["transform"] = lambda: self._running.size() / self._running.maxsize

    async def put(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            await self._slots.acquire()
            await self._running.enqueue(
                (delivery, self._session.tasks.spawn(self._apply(delivery), "transform"))
            )

    async def finish(self, error: BaseException | None) -> None:
        self._error = error
        self._running.close()

    async def run(self) -> None:
        while item := await anext(self._running, None):
            delivery, task = item
            with self._session.meter.waits["transform"]:
                delivery.batch, error = await task
            if error:
                return await self._sink.finish(_reportable(error))
            delivery.taken = partial(_call_all, self._free_slot, delivery.taken)
            await self._sink.put([delivery])
            del item, delivery, task
        await self._sink.finish(self._error)

    async def _apply(self, delivery: Delivery) -> _Outcome:
        call = partial(self._transform, delivery.batch)
        if self._takes_rng:
            shuffle = self._settings.shuffle
            place = shuffle.seed if shuffle else 0, delivery.epoch, self._settings.rank
            seed = key(Purpose.TRANSFORM, *place, *delivery.trail.position(delivery.end).numbers)
            call = partial(call, rng=np.random.Generator(np.random.PCG64(seed)))
        if self._is_async:
            return await self._caller.call(call)
        result, error = await self._session.transformers.submit(_called, call)
        if inspect.iscoroutine(result):  # from a lambda around a coroutine function
            return await self._caller.call(lambda: result)
        return result, error


def _call_all(*functions: Callable[[], None] | None) -> None:
    for function in functions:
        if function:
            function()


def _reportable(error: BaseException) -> BaseException:
    """These would pass for the end of the stream, or for a cancellation of the caller."""
    if not isinstance(error, StopIteration | StopAsyncIteration | asyncio.CancelledError):
        return error
    wrapper = RuntimeError(f"the transform raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper
