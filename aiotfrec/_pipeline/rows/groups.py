"""The group stages: rows are gathered into a group, which is permuted or packed while the next one fills."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..._io.context import IOContext
from ..._options import Pack
from ..._order.backlog import OpenGroup
from ..._order.groups import GroupSize, records_that_close
from ..._order.hashing import Purpose, key, permutation
from ..._order.row_state import RowPosition
from ..._rows.columns import Columns, part_of
from ..._rows.packed import PackedGroup
from ..._rows.shuffled import ShuffledGroup
from ..._spec.stream_spec import StreamSpec
from ..._tasks.channel import Channel
from ..._tasks.limiter import Lease
from ..items import EpochEnd, RowBatch, Rows, release


@dataclass(slots=True)
class Group:
    """The rows of consecutive records of one epoch."""

    epoch: int
    start: RowPosition  # on resume, with the counts that the group had
    lease: Lease  # of `Memory.row_groups`
    parts: list[Columns] = field(default_factory=list)
    records: int = 0
    size: GroupSize = GroupSize(0, 0)  # noqa: RUF009
    origin: tuple[int, ...] = ()  # of its first row, which seeds its order

    def add(self, item: RowBatch, limit: GroupSize, first: int) -> int | None:
        """Take an item's records from `first` on. If that closes the group, return where they ended."""
        by_record, (rows, size) = item.by_record, self.size
        assert by_record and by_record.bytes_before is not None
        room = GroupSize(limit.rows - rows, limit.value_bytes - size)
        end = records_that_close(room, by_record.rows_before, by_record.bytes_before, first)
        edges = [first, end or item.records]
        (start, stop), (low, high) = (
            by_record.rows_before[edges].tolist(),
            by_record.bytes_before[edges].tolist(),
        )
        if start < stop:
            self.origin = self.origin or by_record.origin_of(start)
            self.parts.append(part_of(item.columns, start, stop))
        self.records += edges[1] - first
        self.size = GroupSize(rows + stop - start, size + high - low)
        return end


Gathered = tuple[Group, RowPosition] | EpochEnd  # a group comes with the position after it
Draining = tuple[Rows, asyncio.Future[Columns] | None]  # rows come with their columns, which are on their way


async def gather_groups(
    inbox: Channel[Rows], outbox: Channel[Gathered], io: IOContext, limit: GroupSize, start: RowPosition
) -> None:
    """Close a group after the record that brings it to `limit`, and at each epoch's end."""
    group = None
    async for item in inbox:
        if isinstance(item, EpochEnd):
            assert item.following
            start = RowPosition.at(item.following)
            if group:
                await outbox.put((group, start))
            await outbox.put(item)
            group = None
            continue
        first = 0
        while first < item.records:
            group = group or Group(item.epoch, start, await io.memory.row_groups.lease())
            if (end := group.add(item, limit, first)) is None:
                break
            assert item.by_record
            start, first = item.by_record.after_records(end), end
            await outbox.put((group, start))
            group = None
        release(item.leases)


async def drain_groups(
    inbox: Channel[Gathered], outbox: Channel[Draining], io: IOContext, spec: StreamSpec, seed: int
) -> None:
    """Start gathering each group's rows in their final order, a few MiB at a time."""
    sent = 0
    async for item in inbox:
        if isinstance(item, EpochEnd):
            await outbox.put((item, None))
            continue
        group, end = item
        with io.metrics.waits["decode"]:
            rows = await io.workers.decode.submit(_arrange, group, spec.pack, seed if spec.shuffle else None)
        counts = OpenGroup(group.records, group.size.rows, len(rows or ()), 0)
        start, total = _consumed(group.start.group, counts), counts.packed_rows
        after = partial(_after_rows, group.start, end, counts)
        if not rows:
            empty = RowBatch(group.epoch, {}, {}, 0, 0, group.records, partial(after, 0), (group.lease,))
            await outbox.put((empty, None))
            continue
        io.metrics.truncated += rows.truncated
        row_bytes = max(rows.row_bytes, int(group.size.value_bytes) // total, 1)
        while start < total:
            count = max(2 * io.memory.group_bytes // row_bytes, 1)
            if count >= spec.batch_size:  # End with a batch, or the batcher would copy that one.
                count -= (sent + count) % spec.batch_size
            stop = min(start + count, total)
            count, leases = stop - start, (group.lease,) * (stop == total)
            io.metrics.count_packed(*rows.cells(start, stop))
            batch = RowBatch(group.epoch, {}, {}, count, count * row_bytes, 0, partial(after, start), leases)
            await outbox.put(
                (batch, io.workers.decode.submit(rows.take, start, stop, io.memory.arrays.empty))
            )
            start, sent = stop, sent + count
        del rows  # Or it would be a third group in memory.


async def collect_drained(inbox: Channel[Draining], outbox: Channel[Rows], io: IOContext) -> None:
    """Pass on the rows in order. Once a group's last have been gathered, the group after next may fill."""
    async for item, columns in inbox:
        if isinstance(item, RowBatch):
            with io.metrics.waits["decode"]:
                found = await columns if columns else {}
            release(item.leases)
            item = replace(item, columns=found, leases=())
        await outbox.put(item)


def _consumed(saved: OpenGroup | None, rebuilt: OpenGroup) -> int:
    """Return the rows that were consumed before a resume, if the group is as it was then."""
    if saved and saved[:3] != rebuilt[:3]:
        raise ValueError(
            f"the state is in a group of {saved.records} records that gave {saved.rows} rows "
            f"({saved.packed_rows} in the end), but it now has {rebuilt.records} that give {rebuilt.rows} "
            f"({rebuilt.packed_rows}); filter or flat_map has changed or is not pure, or records were damaged"
        )
    return saved.consumed if saved else 0


def _arrange(group: Group, pack: Pack | None, seed: int | None) -> PackedGroup | ShuffledGroup | None:
    """It takes the values out of the group. With no `seed`, the rows keep their order."""

    def seed_for(purpose: Purpose) -> int | None:
        return None if seed is None else key(purpose, seed, group.epoch, *group.origin)

    parts, group.parts = group.parts, []
    if not parts:
        return None
    rows_seed = seed_for(Purpose.GROUP)
    order = np.arange(group.size.rows) if rows_seed is None else permutation(group.size.rows, rows_seed)
    if pack:
        return PackedGroup(parts, pack, order, seed_for(Purpose.PACKED))
    return ShuffledGroup(parts, order)


def _after_rows(
    start: RowPosition, end: RowPosition, counts: OpenGroup, first: int, rows: int
) -> RowPosition:
    if first + rows == counts.packed_rows:
        return end
    return RowPosition(start.records, counts._replace(consumed=first + rows))
