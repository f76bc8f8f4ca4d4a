"""The transform stages. Calls overlap; their results keep their order."""

import asyncio
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from .._io.context import IOContext
from .._order.hashing import Purpose, key
from .._tasks.channel import Channel
from .caller_loop import CallerLoop, Outcome
from .items import BatchGroup, OutputBatch

# A group of one batch, with the call that will give its new value; or an empty group.
Transforming: TypeAlias = tuple[BatchGroup, asyncio.Task[Outcome] | None]


class UserFunction:
    """Holds a function of the caller's. The `Stream` owns this, and the pipeline refers to it weakly.

    The function may be a method of whatever holds the stream. A strong reference from the pipeline's
    thread would then keep both alive for ever.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


class Transform:
    """How to call the `transform` option: on a thread, or on the caller's loop; with `rng`, or without."""

    def __init__(self, held: UserFunction) -> None:
        self._held = weakref.ref(held)
        self._is_async = _is_async(held.function)
        self.takes_rng = _takes_rng(held.function)
        self.caller = CallerLoop()

    async def call(self, io: IOContext, batch: Any, keywords: dict[str, Any]) -> Outcome:
        if self._is_async:
            await self.caller.until_bound()
            return await self.caller.call(partial(self._invoke, batch, keywords))
        result, error = await io.workers.transform.submit(_called, partial(self._invoke, batch, keywords))
        if inspect.iscoroutine(result):  # from a lambda around a coroutine function
            await self.caller.until_bound()
            return await self.caller.call(lambda: result)
        return result, error

    def _invoke(self, batch: Any, keywords: dict[str, Any]) -> Any:
        if (held := self._held()) is None:
            raise RuntimeError("the stream is gone")
        return held.function(batch, **keywords)


async def submit_transforms(
    inbox: Channel[BatchGroup],
    outbox: Channel[Transforming],
    io: IOContext,
    transform: Transform,
    seed: int,
    rank: int,
) -> None:
    """Start a call for each batch. Results can be of any size, so each takes a lease of its own."""

    async def apply(batch: OutputBatch) -> Outcome:
        keywords = {}
        if transform.takes_rng:
            place = seed, batch.position.epoch, rank, *batch.position.after().numbers
            keywords["rng"] = np.random.Generator(np.random.PCG64(key(Purpose.TRANSFORM, *place)))
        return await transform.call(io, batch.value, keywords)

    async for group in inbox:
        if not group.batches:
            await outbox.put((group, None))
        for batch in group.batches:
            leases = (await io.memory.transformed.lease(), *(group.leases * (batch is group.batches[-1])))
            single = BatchGroup([OutputBatch(None, batch.position)], leases)
            await outbox.put((single, io.tasks.spawn(apply(batch), "transform")))


async def collect_transforms(
    inbox: Channel[Transforming], outbox: Channel[BatchGroup], io: IOContext
) -> None:
    """Pass on the results in order. An error comes out as itself, with a note that names its batch."""
    async for group, call in inbox:
        if call:
            with io.metrics.waits["transform"]:
                group.batches[0].value, error = await call
            if error:
                error = _reportable(error)
                error.add_note(f"aiotfrec: the transform raised this on {group.batches[0].position}")
                raise error
        await outbox.put(group)


def _called(function: Callable[[], Any]) -> Outcome:
    try:
        return function(), None
    except BaseException as error:  # Even SystemExit belongs to the caller, and not to our loop.
        return None, error


def _takes_rng(function: Callable[..., Any]) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get("rng")
    except (TypeError, ValueError):  # Some built-ins have no signature.
        return False
    return parameter is not None and not (isinstance(function, partial) and "rng" in function.keywords)


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _reportable(error: BaseException) -> BaseException:
    """Wrap the errors that would pass for the end of the stream, or for a cancellation of the caller."""
    if not isinstance(error, StopIteration | StopAsyncIteration | asyncio.CancelledError):
        return error
    wrapper = RuntimeError(f"the transform raised {type(error).__name__}")
    wrapper.__cause__ = error
    return wrapper
