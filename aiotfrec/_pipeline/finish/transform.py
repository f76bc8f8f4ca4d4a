"""The transform stages. Calls overlap. Their results keep their order, unless `ordered` is false."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from ..._io.context import IOContext
from ..._order.hashing import Purpose, key
from ..._spec.functions import UserFunction, noted
from ..._spec.stream_spec import StreamSpec
from ..._tasks.channel import Channel
from ..._tasks.threads import DaemonPool
from ..items import BatchGroup, OutputBatch, release
from .caller_loop import CallerLoop, Outcome
from .in_flight import FlightLog

# A group of one batch, with the call that will give its new value; or an empty group.
Transforming: TypeAlias = tuple[BatchGroup, asyncio.Task[Outcome] | None]


class Transform:
    """How to call the `transform` option: on a thread, or on the caller's loop."""

    def __init__(self, function: UserFunction) -> None:
        self._function, self.takes_rng = function, function.takes_rng
        self.caller = CallerLoop()

    async def call(self, threads: DaemonPool, batch: Any, seed: int | None) -> Outcome:
        if self._function.is_async:
            await self.caller.until_bound()
            return await self.caller.call(partial(self._function, batch, seed))
        result, error = await threads.submit(_called, partial(self._function, batch, seed))
        if inspect.iscoroutine(result):  # from a lambda around a coroutine function
            await self.caller.until_bound()
            return await self.caller.call(lambda: result)
        return result, error


async def submit_transforms(
    outbox: Channel[Transforming],
    io: IOContext,
    inbox: Channel[BatchGroup],
    spec: StreamSpec,
    transform: Transform | None,
    log: FlightLog | None,
) -> None:
    """Start a call for each batch. Results can be of any size, so each takes a lease of its own."""
    threads = io.workers.waiting if spec.concurrency else io.workers.transform
    slots, running = asyncio.Semaphore(spec.concurrency or io.limits.prefetch), set[asyncio.Task[Outcome]]()
    # Otherwise a slow call would hold up its group, and few groups fit the budget.
    frees_groups = bool(spec.concurrency or log)

    async def apply(batch: OutputBatch) -> Outcome:
        if not transform:
            return batch.value, None
        place, seed = batch.position, None
        if transform.takes_rng:
            seed = key(Purpose.TRANSFORM, spec.seed, place.epoch, spec.rank, *place.entropy)
        return await transform.call(threads, batch.value, seed)

    def ended(single: BatchGroup, call: asyncio.Task[Outcome]) -> None:
        running.remove(call)
        slots.release()
        if not spec.ordered:
            outbox.put_nowait((single, call))

    async def submit(group: BatchGroup) -> None:
        for number, batch in enumerate(group.batches, 1):
            if log and not log.begin(batch.position):
                continue
            with io.metrics.waits["transform"] if spec.concurrency else contextlib.nullcontext():
                await slots.acquire()
            passed_on = group.leases * (number == len(group.batches) and not frees_groups)
            single = BatchGroup(
                [OutputBatch(None, batch.position)], (await io.memory.transformed.lease(), *passed_on)
            )
            running.add(call := io.tasks.spawn(apply(batch), "transform"))
            call.add_done_callback(partial(ended, single))
            if spec.ordered:
                await outbox.put((single, call))

    try:
        async for group in inbox:
            await submit(group)
            if frees_groups:
                release(group.leases)
            elif not group.batches:
                await outbox.put((group, None))
    finally:  # The end, or an error, comes after the results of the batches before it.
        while running and not (spec.ordered or io.tasks.should_stop()):
            await asyncio.wait(running)


async def collect_transforms(
    inbox: Channel[Transforming], outbox: Channel[BatchGroup], io: IOContext, log: FlightLog | None
) -> None:
    """Pass on the results. An error comes out as itself, with a note that names its batch."""
    async for group, call in inbox:
        if call:
            (batch,) = group.batches
            with io.metrics.waits["transform"]:
                batch.value, error = await call
            if error:
                raise noted(error, "transform", batch.position)
            if log:
                batch.position = log.land(batch.position)
        await outbox.put(group)


def _called(function: Callable[[], Any]) -> Outcome:
    try:
        return function(), None
    except BaseException as error:  # Even SystemExit belongs to the caller, and not to our loop.
        return None, error
