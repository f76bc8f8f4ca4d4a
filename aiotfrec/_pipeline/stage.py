"""Starting a stage: a coroutine between two bounded queues."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from .._io.context import IOContext
from .._tasks.channel import Channel

A = TypeVar("A")
B = TypeVar("B")
P = ParamSpec("P")

_RAW_QUEUE_ITEMS = 64  # Enough for small files to fill a decode task. `Memory.records` bounds the bytes.


def start(
    io: IOContext,
    stage: Callable[Concatenate[A, Channel[B], P], Awaitable[None]],
    inbox: A,
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> Channel[B]:
    """Make a stage's bounded queue, and start the stage."""
    outbox: Channel[B] = Channel(io.limits.prefetch)
    io.tasks.spawn(_run(partial(stage, inbox, outbox, *args, **kwargs), outbox), stage.__name__)
    return outbox


def start_reader(
    io: IOContext, read: Callable[[Channel[B], IOContext], Awaitable[None]], capacity: int = _RAW_QUEUE_ITEMS
) -> Channel[B]:
    """Likewise for a first stage, which has no inbox, or another whose queue is long."""
    outbox: Channel[B] = Channel(capacity)
    io.tasks.spawn(_run(partial(read, outbox, io), outbox), "source")
    return outbox


async def _run(stage: Callable[[], Awaitable[None]], outbox: Channel[Any]) -> None:
    """Run a stage, and tell the next one how it ended."""
    try:
        await stage()
    except asyncio.CancelledError:
        outbox.close(RuntimeError("the stream was stopped"))
        raise
    except BaseException as error:  # Even a transform's SystemExit belongs to the caller, not to our loop.
        outbox.close(error)
    else:
        outbox.close()
