"""The pipeline of one stream, on one screen.

    read ─▶ order ─▶ decode ─▶ skip ─▶ [rows ─▶ groups] ─▶ [mix] ─▶ batch ─▶ pad ─▶ transform ─▶ caller
    └───────────────── once for each source ──────────┘

Only a row stream has the stages in brackets. `rows` runs filter and flat_map; `groups` permutes and packs.
Each stage is a task of `io.tasks`. When the pipeline returns or is cancelled, all are cancelled with it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from .._io.context import IOContext
from .._io.metrics import Metrics
from .._order.mixing import shares_of
from .._order.row_state import RowState
from .._order.state import State
from .._rows.columns import batches_of
from .._spec.start import RowSettings
from .._spec.stream_spec import RunSettings
from .._tasks.channel import Channel
from .decode.origin import OriginCutter, add_origins
from .decode.skip import raise_failures, skip_failures
from .decode.tasks import collect_decodes, submit_decodes
from .finish.batch import cut_batches
from .finish.pad import pad_batches
from .finish.row_batch import cut_row_batches
from .finish.transform import Transform, collect_transforms, submit_transforms
from .items import BatchGroup, Decoded, Raw, Rows
from .output import OutputQueue, deliver
from .planning import Branch
from .row_branch import RowBranch
from .rows.feed import Feed, SharedColumns
from .rows.groups import collect_drained, drain_groups, gather_groups
from .rows.mix import mix_rows
from .rows.stages import RowPool, collect_rows, submit_rows

A = TypeVar("A")
B = TypeVar("B")
P = ParamSpec("P")

_RAW_QUEUE_ITEMS = 64  # Enough for small files to fill a decode task. `Memory.records` bounds the bytes.


async def run_records(
    io: IOContext, branch: Branch, transform: Transform | None, output: OutputQueue
) -> None:
    """Run a stream in which each record is one row."""
    settings, state = branch.settings, branch.plan.state
    columns = _decoded(io, branch, settings.batch_size, settings.origin, settings.seed)
    cutter = OriginCutter(branch.decoder) if settings.origin else branch.decoder
    if settings.origin:
        columns = _start(io, add_origins, columns, branch.plan.files)
    batches = _start(io, cut_batches, columns, io, settings, cutter, state.batches)
    blank = partial(io.workers.decode.submit, cutter.blank)
    await _finish(io, [io], batches, settings, state, blank, transform, output)


async def run_rows(
    io: IOContext,
    settings: RowSettings,
    branches: dict[str, RowBranch],
    state: RowState,
    transform: Transform | None,
    output: OutputQueue,
) -> None:
    """Run a row stream. Its sources share the threads, and divide the memory by weight."""
    weights = {name: source.weight for name, source in state.position.items() if source.weight}
    parts, rows = [], {}
    for name, share in zip(weights, shares_of(list(weights.values())), strict=True):
        reading = branches[name].records.settings
        parts.append(io.with_storage(reading.spec).share(float(share), reading.window_bytes))
        rows[name] = _rows(parts[-1], branches[name], settings)
    mixed = _start(io, mix_rows, rows, io, settings, state.position)
    batches = _start(io, cut_row_batches, mixed, io, settings, state.batches)
    blank = partial(_blank_rows, io, settings, branches)
    await _finish(io, parts, batches, settings, state, blank, transform, output)


def _decoded(
    io: IOContext, branch: Branch, batch_size: int | None, identify: bool, seed: int
) -> Channel[Decoded]:
    """read ─▶ order ─▶ decode ─▶ skip"""
    records: Channel[Raw] = Channel(_RAW_QUEUE_ITEMS)
    io.tasks.spawn(
        _run(partial(branch.stages.source, records, io, branch.settings, branch.plan), records), "source"
    )
    decoding = _start(io, submit_decodes, records, io, branch.decoder, batch_size, identify, seed)
    columns = _start(io, collect_decodes, decoding, io)
    if branch.settings.spec.skip:
        columns = _start(io, skip_failures, columns, io.metrics, resumed=branch.plan.state.batches > 0)
    else:
        columns = _start(io, raise_failures, columns)
    for stage in branch.stages.before_batching:
        columns = _start(io, stage, columns)
    return columns


def _rows(io: IOContext, branch: RowBranch, settings: RowSettings) -> Channel[Rows]:
    """... ─▶ rows ─▶ groups"""
    pool = RowPool(io, branch.maker)
    making = _start(
        io, submit_rows, _decoded(io, branch.records, None, identify=True, seed=branch.maker.seed), pool
    )
    rows = _start(io, collect_rows, making, io, pool)
    if branch.group_size:
        groups = _start(io, gather_groups, rows, io, branch.group_size, branch.start)
        draining = _start(io, drain_groups, groups, io, settings, branch.maker.seed)
        rows = _start(io, collect_drained, draining, io)
    return rows


async def _finish(
    io: IOContext,
    sources: list[IOContext],
    batches: Channel[BatchGroup],
    settings: RunSettings,
    state: State | RowState,
    blank: Callable[[], Awaitable[Any]],
    transform: Transform | None,
    output: OutputQueue,
) -> None:
    """pad ─▶ transform ─▶ caller"""
    if settings.pad_remainder:
        batches = _start(io, pad_batches, batches, io, settings, state, blank)
    if transform:
        transforming = _start(io, submit_transforms, batches, io, transform, settings.seed, settings.rank)
        batches = _start(io, collect_transforms, transforming, io)

    def fill(budget: str) -> float:
        return sum(getattr(source.memory, budget).fill() for source in sources) / (len(sources) or 1)

    budgets = {"read": "reads", "inflate": "inflated", "frame": "records", "decode": "groups"}
    gauges: dict[str, Callable[[], float]] = {
        stage: partial(fill, budget) for stage, budget in budgets.items()
    }
    gauges |= {
        "transform": io.memory.transformed.fill,
        "deliver": lambda: output.groups() / io.limits.prefetch,
    }
    with io.metrics.watching(gauges):
        await deliver(batches, output)


async def _blank_rows(io: IOContext, settings: RowSettings, branches: dict[str, RowBranch]) -> Any:
    """Return a batch of no rows, for a rank that got none, with the columns of the first row of all."""
    for name, branch in branches.items():
        part = io.with_storage(branch.records.settings.spec).share(0, 0, Metrics())
        feed = Feed(_rows(part, branch.from_the_start(), settings), settings, name, shared := SharedColumns())
        await feed.fill(1)
        if feed.ready:
            return batches_of(feed.take(1)[0][0], shared.pads, [slice(0, 0)])[0]
        if feed.error:
            raise feed.error
    raise ValueError("no record gives a row, so pad_remainder cannot know the columns of its masked batches")


def _start(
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
