"""The transform stages. Calls overlap; their results keep their order."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from ..._io.context import IOContext
from ..._order.hashing import Purpose, key
from ..._spec.functions import UserFunction, noted
from ..._tasks.channel import Channel
from ..items import BatchGroup, OutputBatch
from .caller_loop import CallerLoop, Outcome

# A group of one batch, with the call that will give its new value; or an empty group.
Transforming: TypeAlias = tuple[BatchGroup, asyncio.Task[Outcome] | None]


class Transform:
    """How to call the `transform` option: on a thread, or on the caller's loop."""

    def __init__(self, function: UserFunction) -> None:
        self._function, self.takes_rng = function, function.takes_rng
        self.caller = CallerLoop()

    async def call(self, io: IOContext, batch: Any, seed: int | None) -> Outcome:
        if self._function.is_async:
            await self.caller.until_bound()
            return await self.caller.call(partial(self._function, batch, seed))
        result, error = await io.workers.transform.submit(_called, partial(self._function, batch, seed))
        if inspect.iscoroutine(result):  # from a lambda around a coroutine function
            await self.caller.until_bound()
            return await self.caller.call(lambda: result)
        return result, error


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
        place = batch.position
        own_seed = (
            key(Purpose.TRANSFORM, seed, place.epoch, rank, *place.entropy) if transform.takes_rng else None
        )
        return await transform.call(io, batch.value, own_seed)

    async for group in inbox:
        if not group.batches:
            await outbox.put((group, None))
        for number, batch in enumerate(group.batches, 1):
            leases = (await io.memory.transformed.lease(), *(group.leases * (number == len(group.batches))))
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
                raise noted(error, "transform", group.batches[0].position)
        await outbox.put(group)


def _called(function: Callable[[], Any]) -> Outcome:
    try:
        return function(), None
    except BaseException as error:  # Even SystemExit belongs to the caller, and not to our loop.
        return None, error
