"""The decode stages: one starts a task for each group of batches, and the next passes on their results."""

from collections import deque
from dataclasses import replace

from ..._io.context import IOContext
from ..._io.ranges import FileRange
from ..._io.records import check_count
from ..._tasks.channel import Channel
from ..._tasks.coordinator import Coordinator
from ..._tasks.limiter import Lease
from ..items import ColumnBatch, Decoded, EpochEnd, RangeBatch, Raw
from ..stage import start, start_reader
from .pending import PendingRecords
from .pool import DecoderPool, DecodeTask
from .ranges import RangeTask
from .skip import put_or_raise

Decoding = DecodeTask | RangeTask | EpochEnd


async def submit_decodes(inbox: Channel[Raw], outbox: Channel[Decoding], pool: DecoderPool) -> None:
    """Start the tasks. `Memory.groups` limits how far decoding runs ahead."""
    memory, pending = pool.io.memory, PendingRecords(pool.batch_size)
    ranged: deque[RangeBatch] = deque()  # of this epoch, until their records have been counted

    async def submit(flush: bool) -> None:
        # A small task waits for more records, but only for those that are already in the inbox.
        while (flush or inbox.empty() or pool.fills_a_task(pending)) and pool.task_rows(pending, flush):
            lease = await memory.groups.lease()
            await outbox.put(pool.submit(pending.take(pool.task_rows(pending, flush)), lease))

    try:
        async for item in inbox:
            while ranged and ranged[0].end.done():
                pending.begun = (pending.begun + ranged.popleft().places) % pool.batch_size
            if isinstance(item, EpochEnd):
                await submit(flush=True)
                pending, ranged = PendingRecords(pool.batch_size), deque()
                await outbox.put(replace(item, leases=(await pool.lease_for_short_batch(),)))
            elif isinstance(item, RangeBatch):
                await submit(flush=True)
                await outbox.put(RangeTask(pool, item, item.ranges, await memory.groups.lease()))
                item.lease.release()
                ranged.append(item)
            else:
                pending.add(item)
                # Holding on to most of the budget for the rest of a batch could starve the readers.
                flush = item.is_window or pending.leased_bytes * 4 >= memory.records.limit * 3
                del item  # Or a window would outlive its last task.
                await submit(flush)
    except Exception:  # The records before an error are good.
        await submit(flush=True)
        raise
    await submit(flush=True)


async def collect_decodes(inbox: Channel[Decoding], outbox: Channel[Decoded], pool: DecoderPool) -> None:
    """Pass on the tasks' results in order. What a task had no room for follows as a further one."""
    io, end = pool.io, (0, 0)
    async for task in inbox:
        if isinstance(task, RangeTask):
            end = await _collect_ranges(task, outbox, pool, end)
            continue
        while isinstance(task, DecodeTask):
            with io.metrics.waits["decode"]:
                columns, spent = await pool.result(task)
            if sum(lease.amount for lease in spent) * 2 >= io.memory.records.limit:  # as a window does
                await io.free_dropped()
            for lease in spent:
                lease.release()
            await put_or_raise(columns, outbox, pool.skip)
            if not task.records.rows:
                break
            task = pool.submit(task.records, await _next_lease(pool))
        else:
            await outbox.put(task)


async def _collect_ranges(
    task: RangeTask, outbox: Channel[Decoded], pool: DecoderPool, end: tuple[int, int]
) -> tuple[int, int]:
    """See an item through. `end`, and the result, are the offset and the number of the next record."""
    item, last = task.item, task.item.ranges[-1]
    while True:
        columns, left, end, given_back = await task.result(end)
        if columns:
            item.places += columns.places
            await outbox.put(columns)
        if not left or given_back:
            break
        task = RangeTask(pool, item, left, await _next_lease(pool))
    if left:
        item.policy.note_given_back()
        end = await _reread(item, left, outbox, pool.beside())
    elif last.stop == last.file.size and last.count_ < 0 and end[0] <= last.file.size:
        check_count(last.file, end[1], pool.skip)
    item.end.set_result(end)
    return end


async def _reread(
    item: RangeBatch, left: list[FileRange], outbox: Channel[Decoded], pool: DecoderPool
) -> tuple[int, int]:
    """Have the ordinary reader take over what a job has given back, with stages of its own."""
    ends = []

    async def read(records: Channel[Raw], io: IOContext) -> None:
        ends.append(await item.reread(left, records, io))

    # The coordinator outlives this call, so it must not see the error; see `OutputQueue.take_error`.
    failures = []
    async with Coordinator() as pool.io.tasks:
        try:
            decoding = start(pool.io, submit_decodes, start_reader(pool.io, read), pool)
            async for columns in start(pool.io, collect_decodes, decoding, pool):
                item.places += columns.places if isinstance(columns, ColumnBatch) else 0
                await outbox.put(columns)
        except Exception as error:
            failures.append(error)
    if failures:
        raise failures.pop()
    return ends[0]


async def _next_lease(pool: DecoderPool) -> Lease:
    """Later tasks may hold all of the budget, and they cannot go on before this one."""
    return await pool.io.memory.groups.lease(overdraft=1)
