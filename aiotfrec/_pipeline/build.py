"""The pipeline of one stream, on one screen.

    read ─▶ order ─▶ decode ─▶ skip ─▶ [rows ─▶ groups]           once for each source
    ─▶ [mix] ─▶ batch ─▶ [ranks] ─▶ pad ─▶ transform ─▶ caller

Only a row stream has the stages in brackets. `rows` runs filter, map and flat_map; `groups` permutes, packs
or buckets; `ranks` evens out an evaluation.
Each stage is a task of `io.tasks`. When the pipeline returns or is cancelled, all are cancelled with it.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

from .._io.context import IOContext
from .._io.metrics import Metrics
from .._order.mixing import shares_of
from .._order.row_state import RowState
from .._rows.columns import Columns, PadValues
from .._spec.stream_spec import StreamSpec
from .._tasks.channel import Channel
from .._tasks.coordinator import Coordinator
from .decode.origin import OriginCutter, add_origins
from .decode.pool import DecoderPool
from .decode.skip import end_epoch_before_error, skip_failures
from .decode.stages import collect_decodes, submit_decodes
from .finish.batch import cut_batches
from .finish.in_flight import AnyState, FlightLog, rerun_batches
from .finish.pad import pad_batches
from .finish.ranks import refuse_rows_left, take_turns
from .finish.row_batch import blank_of, cut_row_batches, unwrap_batches
from .finish.transform import Transform, collect_transforms, submit_transforms
from .items import BatchGroup, Decoded, Rows
from .output import Delivery, OutputQueue
from .planning import SourcePlan, plan_records, plan_rows
from .read.block_order import read_blocks
from .read.file_order import read_files
from .read.rounds import read_rounds
from .rows.feed import Feed, SharedColumns
from .rows.groups import collect_drained, drain_groups, gather_groups
from .rows.maker import RowMaker
from .rows.mix import mix_rows
from .rows.stages import RowPool, collect_rows, submit_rows
from .stage import start, start_reader

# The contexts of the sources, the batches, and how to find out what makes a batch of no rows.
_Batches: TypeAlias = tuple[list[IOContext], Channel[BatchGroup], Callable[[], Awaitable[Callable[[], Any]]]]

_COLUMNS_PER_ROW = 16


async def run_stream(
    io: IOContext, spec: StreamSpec, transform: Transform | None, output: OutputQueue
) -> None:
    """Plan the sources, start the stages, and hand their batches to `output`."""
    start_batches, sources = await _planned(io, spec, output.begin), list[IOContext]()
    if spec.flight:
        batches = start(
            io,
            rerun_batches,
            spec.flight.reruns,
            partial(_batches_from, io, spec),
            partial(start_batches, sources),
        )
    else:
        batches = start_batches(sources)
    log = None if spec.flight is None else FlightLog(output.state, spec.flight)
    if transform or log:
        io.memory.transformed.limit += spec.concurrency or 0
        submit = partial(submit_transforms, inbox=batches, spec=spec, transform=transform, log=log)
        batches = start(
            io, collect_transforms, start_reader(io, submit, io.memory.transformed.limit), io, log
        )
    with io.metrics.watching(_gauges(io, sources, output)):
        await batches.drain_into(Delivery(io, output).put)


async def _planned(
    io: IOContext, spec: StreamSpec, begin: Callable[[AnyState], None]
) -> Callable[[list[IOContext]], Channel[BatchGroup]]:
    """Plan the sources, and return what starts the stages up to pad. That lists the sources' contexts."""
    if isinstance(state := spec.start, RowState):
        plans, state = await plan_rows(io, spec.as_one_rank() if spec.by_turns else spec, state)
        begin(state)
        stages = partial(_row_batches, io, spec, plans, state)
    else:
        stages = partial(_record_batches, io, await plan_records(io, spec, state, begin))

    def start_batches(contexts: list[IOContext]) -> Channel[BatchGroup]:
        contexts[:], batches, blank = stages()
        return start(io, pad_batches, batches, io, spec, state, blank) if spec.pad_remainder else batches

    return start_batches


@contextlib.asynccontextmanager
async def _batches_from(
    io: IOContext, spec: StreamSpec, state: AnyState
) -> AsyncIterator[Channel[BatchGroup]]:
    """Run those stages from an earlier state, with tasks and budgets of their own."""
    part = io.share(1, spec.shuffle.window_bytes if spec.shuffle else 0, Metrics())
    async with Coordinator() as part.tasks:
        yield (await _planned(part, spec.starting_at(state), lambda _: None))([])


def _record_batches(io: IOContext, plan: SourcePlan) -> _Batches:
    """... ─▶ batch, where each record is one row"""
    spec = plan.spec
    columns = _decoded(io, plan, spec.batch_size)
    cutter = OriginCutter(plan.decoder) if spec.origin else plan.decoder
    if spec.origin:
        columns = start(io, add_origins, columns)
    batches = start(io, cut_batches, columns, io, spec, cutter, spec.start.batches)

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
    mixed = start(
        io, mix_rows, feeds, io, spec.as_one_rank() if spec.by_turns else spec, state.position, shared
    )
    steps = spec.steps + spec.gives_every_row if spec.steps is not None else None  # One more shows rows left.
    if spec.bucket:
        batches = start(io, unwrap_batches, mixed, spec, state.batches, steps)
    else:
        batches = start(io, cut_row_batches, mixed, io, spec, state.batches, steps)
    if spec.by_turns:
        batches = start(io, take_turns, batches, spec.rank, spec.world_size, state.batches)
    elif spec.gives_every_row and spec.steps is not None:
        batches = start(io, refuse_rows_left, batches, spec.steps)
    return parts, batches, partial(_blank_rows, io, plans)


def _decoded(io: IOContext, plan: SourcePlan, batch_size: int) -> Channel[Decoded]:
    """read ─▶ order ─▶ decode ─▶ skip"""
    read = read_rounds if plan.source.follow else read_blocks if plan.table else read_files
    records = start_reader(io, partial(read, plan=plan))
    decoding = start(io, submit_decodes, records, pool := DecoderPool(io, plan, batch_size))
    columns = start(io, collect_decodes, decoding, pool)
    if plan.source.files.skip:
        columns = start(io, skip_failures, columns, io.metrics, resumed=plan.spec.start.batches > 0)
    return start(io, end_epoch_before_error, columns) if plan.spec.one_by_one else columns


def _rows(io: IOContext, plan: SourcePlan) -> Channel[Rows]:
    """... ─▶ rows ─▶ groups"""
    pool = RowPool(io, RowMaker(plan))
    # Each column costs every stage some Python, however few its rows. So very wide records go by the batch.
    least = (
        1 if pool.maker.expands else min(len(plan.decoder.fields) // _COLUMNS_PER_ROW, plan.spec.batch_size)
    )
    making = start(io, submit_rows, _decoded(io, plan, least or 1), pool)
    rows = start(io, collect_rows, making, io, pool)
    if plan.group_size:
        groups = start(io, gather_groups, rows, io, plan)
        draining = start(io, drain_groups, groups, io, plan)
        rows = start(io, collect_drained, draining, io)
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
