"""The pipeline of one stream, on one screen.

    read ─▶ order ─▶ decode ─▶ skip ─▶ [rows ─▶ groups]           once for each source
    ─▶ [mix] ─▶ batch ─▶ [ranks] ─▶ pad ─▶ transform ─▶ caller

Only a row stream has the stages in brackets. `rows` runs filter, map and flat_map; `groups` permutes, packs
or buckets; `ranks` evens out an evaluation.
Each stage is a task of `io.tasks`. When the pipeline returns or is cancelled, all are cancelled with it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from .._io.context import IOContext
from .._io.metrics import Metrics
from .._order.mixing import shares_of
from .._order.row_state import RowState
from .._rows.columns import Columns, PadValues
from .._spec.stream_spec import StreamSpec
from .._tasks.channel import Channel
from .._tasks.coordinator import Coordinator
from .decode.origin import OriginCutter, add_origins
from .decode.skip import end_epoch_before_error, raise_failures, skip_failures
from .decode.tasks import collect_decodes, submit_decodes
from .finish.batch import cut_batches
from .finish.pad import pad_batches
from .finish.ranks import refuse_rows_left, take_turns
from .finish.row_batch import blank_of, cut_row_batches, unwrap_batches
from .finish.transform import Transform, collect_transforms, submit_transforms
from .items import BatchGroup, Decoded, Raw, Rows
from .output import OutputQueue, deliver
from .planning import SourcePlan, plan_records, plan_rows
from .read.block_order import read_blocks
from .read.file_order import read_files
from .rows.feed import Feed, SharedColumns
from .rows.groups import collect_drained, drain_groups, gather_groups
from .rows.maker import RowMaker
from .rows.mix import mix_rows
from .rows.stages import RowPool, collect_rows, submit_rows

A = TypeVar("A")
B = TypeVar("B")
P = ParamSpec("P")
# The contexts of the sources, the batches, and how to find out what makes a batch of no rows.
_Batches: TypeAlias = tuple[list[IOContext], Channel[BatchGroup], Callable[[], Awaitable[Callable[[], Any]]]]

_COLUMNS_PER_ROW = 16
_RAW_QUEUE_ITEMS = 64  # Enough for small files to fill a decode task. `Memory.records` bounds the bytes.


async def run_stream(
    io: IOContext, spec: StreamSpec, transform: Transform | None, output: OutputQueue
) -> None:
    """Plan the sources, start the stages, and hand their batches to `output`."""
    if isinstance(spec.start, RowState):
        plans, state = await plan_rows(io, spec.as_one_rank() if spec.by_turns else spec, spec.start)
        output.begin(state)
        sources, batches, blank = _row_batches(io, spec, plans, state)
    else:
        plan = await plan_records(io, spec, spec.start, output.begin)
        sources, batches, blank = _record_batches(io, plan)
    if spec.pad_remainder:
        batches = _start(io, pad_batches, batches, io, spec, output.state, blank)
    if transform:
        transforming = _start(io, submit_transforms, batches, io, transform, spec.seed, spec.rank)
        batches = _start(io, collect_transforms, transforming, io)
    with io.metrics.watching(_gauges(io, sources, output)):
        await deliver(batches, output)


def _record_batches(io: IOContext, plan: SourcePlan) -> _Batches:
    """... ─▶ batch, where each record is one row"""
    spec = plan.spec
    columns = _decoded(io, plan, spec.batch_size)
    cutter = OriginCutter(plan.decoder) if spec.origin else plan.decoder
    if spec.origin:
        columns = _start(io, add_origins, columns, plan.files)
    batches = _start(io, cut_batches, columns, io, spec, cutter, spec.start.batches)

    async def blank() -> Callable[[], Any]:
        return cutter.blank

    return [io], batches, blank


def _row_batches(io: IOContext, spec: StreamSpec, plans: dict[str, SourcePlan], state: RowState) -> _Batches:
    """... ─▶ mix ─▶ batch. The sources share the threads, and divide the memory by weight."""
    weights = {name: source.weight for name, source in state.position.items() if source.weight}
    parts, feeds, shared = [], {}, SharedColumns()
    for name, share in zip(weights, shares_of(list(weights.values())), strict=True):
        plan = plans[name]
        window_bytes = plan.shuffle.window_bytes if plan.shuffle else 0
        parts.append(io.with_storage(plan.source.files).share(float(share), window_bytes))
        feeds[name] = Feed(_rows(parts[-1], plan), plan, shared, partial(_has_a_row, io, plan))
    mixed = _start(
        io, mix_rows, feeds, io, spec.as_one_rank() if spec.by_turns else spec, state.position, shared
    )
    steps = spec.steps + spec.gives_every_row if spec.steps is not None else None  # One more shows rows left.
    if spec.bucket:
        batches = _start(io, unwrap_batches, mixed, spec, state.batches, steps)
    else:
        batches = _start(io, cut_row_batches, mixed, io, spec, state.batches, steps)
    if spec.by_turns:
        batches = _start(io, take_turns, batches, spec.rank, spec.world_size, state.batches)
    elif spec.gives_every_row and spec.steps is not None:
        batches = _start(io, refuse_rows_left, batches, spec.steps)
    return parts, batches, partial(_blank_rows, io, plans)


def _decoded(io: IOContext, plan: SourcePlan, batch_size: int) -> Channel[Decoded]:
    """read ─▶ order ─▶ decode ─▶ skip"""
    records: Channel[Raw] = Channel(_RAW_QUEUE_ITEMS)
    read = read_blocks if plan.table else read_files
    io.tasks.spawn(_run(partial(read, records, io, plan), records), "source")
    as_rows = plan.spec.is_row_stream
    identify = as_rows or plan.spec.origin
    decoding = _start(io, submit_decodes, records, io, plan.decoder, batch_size, as_rows, identify, plan.seed)
    columns = _start(io, collect_decodes, decoding, io)
    columns = _start(io, raise_failures, columns, plan.source.files.skip)
    if plan.source.files.skip:
        columns = _start(io, skip_failures, columns, io.metrics, resumed=plan.spec.start.batches > 0)
    return _start(io, end_epoch_before_error, columns) if plan.spec.one_by_one else columns


def _rows(io: IOContext, plan: SourcePlan) -> Channel[Rows]:
    """... ─▶ rows ─▶ groups"""
    pool = RowPool(io, RowMaker(plan))
    # Each column costs every stage some Python, however few its rows. So very wide records go by the batch.
    least = (
        1 if pool.maker.expands else min(len(plan.decoder.fields) // _COLUMNS_PER_ROW, plan.spec.batch_size)
    )
    making = _start(io, submit_rows, _decoded(io, plan, least or 1), pool)
    rows = _start(io, collect_rows, making, io, pool)
    if plan.group_size:
        groups = _start(io, gather_groups, rows, io, plan)
        draining = _start(io, drain_groups, groups, io, plan)
        rows = _start(io, collect_drained, draining, io)
    return rows


def _gauges(io: IOContext, sources: list[IOContext], output: OutputQueue) -> dict[str, Callable[[], float]]:
    """Return how to tell the fill of each stage, for `stats`."""

    def fill(budget: str) -> float:
        return sum(getattr(source.memory, budget).fill() for source in sources) / (len(sources) or 1)

    budgets = {"read": "reads", "inflate": "inflated", "frame": "records", "decode": "groups"}
    return {
        **{stage: partial(fill, budget) for stage, budget in budgets.items()},
        "transform": io.memory.transformed.fill,
        "deliver": lambda: output.groups() / io.limits.prefetch,
    }


async def _blank_rows(io: IOContext, plans: dict[str, SourcePlan]) -> Callable[[], Any]:
    """Return what makes a batch of no rows, for a rank that got none, from the first row of all."""
    for plan in plans.values():
        if first := await _first_row(io, plan):
            return blank_of(*first, plan.spec)
    raise ValueError("no record gives a row, so pad_remainder cannot know the columns of its masked batches")


async def _has_a_row(io: IOContext, plan: SourcePlan) -> bool:
    return await _first_row(io, plan) is not None


async def _first_row(io: IOContext, plan: SourcePlan) -> tuple[Columns, PadValues] | None:
    """Read a source from its start, with stages of their own, until it gives a row."""
    part, plan = io.with_storage(plan.source.files).share(0, 0, Metrics()), plan.from_the_start()
    async with Coordinator() as part.tasks:
        feed = Feed(_rows(part, plan), plan, shared := SharedColumns(), None)
        await feed.fill(1)
    if feed.error and not feed.ready:
        raise feed.error
    return (feed.take(1)[0][0], shared.pads) if feed.ready else None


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
