"""The stages that turn records into rows. Calls of the caller's functions overlap, and keep their order.

What `map` or `flat_map` makes of a record cannot be told in advance. So a task gets as many records as the
last one suggests, and ends early once it has made too much; the rest of its records follow as a further task.
"""

import asyncio
from dataclasses import dataclass, replace

from ..._io.context import IOContext
from ..._rows.layout import Layout, MismatchError
from ..._tasks.channel import Channel
from ..items import ColumnBatch, Decoded, EpochEnd, Rows
from .maker import Made, RowMaker

_TASK_SECONDS = 0.02  # in those two: short enough to share a slow function among the threads
_BULK_TASK_SECONDS = 0.25  # A tokenizer has threads of its own, and is slow with only a few records a call.
_GROWTH = 4


@dataclass(slots=True)
class RowTask:
    """The making of the rows of an item's places `[start, stop)`."""

    item: ColumnBatch
    start: int
    stop: int
    result: asyncio.Future[Made]


class RowPool:
    """Runs a `RowMaker` on threads, and sizes its tasks by what the last one took."""

    def __init__(self, io: IOContext, maker: RowMaker) -> None:
        self._io, self.maker = io, maker
        self.task_records = 1 if maker.expands else 1 << 62

    def submit(self, item: ColumnBatch, start: int, stop: int) -> RowTask:
        if self.maker.calls_functions:
            return RowTask(
                item, start, stop, self._io.workers.transform.submit(self._make, item, start, stop)
            )
        result = asyncio.get_running_loop().create_future()  # The work is less than handing it to a thread.
        result.set_result(self._make(item, start, stop))
        return RowTask(item, start, stop, result)

    def _make(self, item: ColumnBatch, start: int, stop: int) -> Made:
        group_bytes, stopped = self._io.memory.group_bytes, self._io.tasks.should_stop
        made = self.maker.make(item, start, stop, lambda size: size > 2 * group_bytes or stopped())
        if self.maker.expands and made.rows.records:
            seconds = _BULK_TASK_SECONDS if self.maker.in_bulk else _TASK_SECONDS
            load = max(made.rows.value_bytes / max(group_bytes, 1), made.seconds / seconds, 1e-9)
            self.task_records = max(min(int(made.rows.records / load), self.task_records * _GROWTH), 1)
        return made


async def submit_rows(inbox: Channel[Decoded], outbox: Channel[RowTask | EpochEnd], pool: RowPool) -> None:
    """Start tasks for each item. The outbox's size limits how far they run ahead."""
    async for item in inbox:
        if isinstance(item, EpochEnd):
            await outbox.put(item)
            continue
        stop = None
        while stop != item.places:  # An item with no place still carries leases.
            start, stop = stop or 0, min((stop or 0) + pool.task_records, item.places)
            await outbox.put(pool.submit(item, start, stop))


async def collect_rows(
    inbox: Channel[RowTask | EpochEnd], outbox: Channel[Rows], io: IOContext, pool: RowPool
) -> None:
    """Pass on the rows in order, once their columns agree with the earlier ones'."""
    layout = Layout()
    async for task in inbox:
        while isinstance(task, RowTask):
            with io.metrics.waits["transform"]:
                rows, error, _ = await task.result
            done = task.start + rows.records
            try:
                columns = layout.fit(rows.columns) if rows.rows and pool.maker.expands else rows.columns
            except MismatchError as problem:
                assert rows.by_record
                raise pool.maker.mismatch(problem, task.item.positions, rows.by_record.place_of(0)) from None
            leases = task.item.leases if done == task.item.places else ()
            await outbox.put(replace(rows, columns=columns, leases=leases))
            if error:
                raise error
            if done == task.stop:
                break
            task = pool.submit(task.item, done, task.stop)
        else:
            await outbox.put(task)
