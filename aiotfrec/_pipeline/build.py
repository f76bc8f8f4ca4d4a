"""The pipeline of one stream, on one screen.

    names ─▶ read ─▶ order ─▶ decode ─▶ skip ─▶ batch ─▶ transform ─▶ caller

Each stage is a task of `io.tasks`. When `run_stages` returns or is cancelled, all are cancelled with it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from .._io.context import IOContext, list_files
from .._io.spec import FileSpec
from .._storage.files import File
from .._tasks.channel import Channel
from .batch import cut_batches
from .decode import AnyDecoder, collect_decodes, submit_decodes
from .items import Decoded, Raw
from .output import OutputQueue, deliver
from .plan import Plan
from .settings import Settings
from .skip import raise_failures, skip_failures
from .source import read_records
from .transform import Transform, collect_transforms, submit_transforms

A = TypeVar("A")
B = TypeVar("B")
P = ParamSpec("P")

_RAW_QUEUE_ITEMS = 64  # Enough for small files to fill a decode task. `Memory.records` bounds the bytes.


@dataclass(frozen=True)
class Stages:
    """The steps that an adapter may replace, or add to."""

    list_files: Callable[[IOContext, FileSpec], Awaitable[list[File]]] = list_files
    source: Callable[[Channel[Raw], IOContext, Settings, Plan], Awaitable[None]] = read_records
    before_batching: Sequence[Callable[[Channel[Decoded], Channel[Decoded]], Awaitable[None]]] = ()


async def run_stages(
    io: IOContext,
    settings: Settings,
    stages: Stages,
    plan: Plan,
    decoder: AnyDecoder,
    transform: Transform | None,
    output: OutputQueue,
) -> None:
    """Make the queues, start the stages, and pass their batches to `output` until they end."""

    def start(
        stage: Callable[Concatenate[Channel[A], Channel[B], P], Awaitable[None]],
        inbox: Channel[A],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Channel[B]:
        outbox: Channel[B] = Channel(io.limits.prefetch)
        io.tasks.spawn(_run(partial(stage, inbox, outbox, *args, **kwargs), outbox), stage.__name__)
        return outbox

    records: Channel[Raw] = Channel(_RAW_QUEUE_ITEMS)
    io.tasks.spawn(_run(partial(stages.source, records, io, settings, plan), records), "source")
    decoding = start(submit_decodes, records, io, decoder, settings.batch_size)
    columns = start(collect_decodes, decoding, io)
    if settings.spec.skip:
        columns = start(skip_failures, columns, io.metrics, resumed=plan.state.batches > 0)
    else:
        columns = start(raise_failures, columns)
    for stage in stages.before_batching:
        columns = start(stage, columns)
    batches = start(cut_batches, columns, io, settings, decoder, plan.state.batches)
    if transform:
        transforming = start(submit_transforms, batches, io, transform, settings.seed, settings.rank)
        batches = start(collect_transforms, transforming, io)

    gauges = {
        "read": io.memory.reads.fill,
        "inflate": io.memory.inflated.fill,
        "frame": io.memory.records.fill,
        "decode": io.memory.groups.fill,
        "transform": io.memory.transformed.fill,
        "deliver": lambda: output.groups() / io.limits.prefetch,
    }
    with io.metrics.watching(gauges):
        await deliver(batches, output)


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
