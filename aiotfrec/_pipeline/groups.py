"""The group stages: rows are gathered into a group, which is permuted or packed while the next one fills."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from .._io.context import IOContext
from .._options import Pack
from .._order.backlog import OpenGroup
from .._order.groups import GroupSize, records_that_close
from .._order.hashing import Purpose, key, permutation
from .._order.row_state import RowPosition
from .._rows.columns import Columns, part_of
from .._rows.packed import PackedGroup
from .._rows.shuffled import ShuffledGroup
from .._tasks.channel import Channel
from .._tasks.limiter import Lease
from .items import EpochEnd, RowBatch, Rows, release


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
    inbox: Channel[Gathered], outbox: Channel[Rows], io: IOContext, pack: Pack | None, seed: int | None
) -> None:
    """Send each group's rows in their final order, a few MiB at a time. With no `seed` they keep theirs."""
    async for item in inbox:
        if isinstance(item, EpochEnd):
            await outbox.put(item)
            continue
        await _drain(*item, outbox, io, pack, seed)
        item[0].parts.clear()
        item[0].lease.release()


async def _drain(
    group: Group, end: RowPosition, outbox: Channel[Rows], io: IOContext, pack: Pack | None, seed: int | None
) -> None:
    with io.metrics.waits["decode"]:
        rows = await io.workers.decode.submit(_arrange, group, pack, seed) if group.parts else None
    counts = OpenGroup(group.records, group.size.rows, len(rows or ()), 0)
    if (saved := group.start.group) and saved[:3] != counts[:3]:
        raise ValueError(
            f"the state is in a group of {saved.records} records that gave {saved.rows} rows "
            f"({saved.packed_rows} in the end), but it now has {counts.records} that give {counts.rows} "
            f"({counts.packed_rows}); "
            "filter or flat_map has changed or is not pure, or records have been damaged"
        )
    after = partial(_after_rows, group.start, end, counts)
    if not rows:
        return await outbox.put(RowBatch(group.epoch, {}, {}, 0, 0, group.records, partial(after, 0)))
    io.metrics.truncated += rows.truncated
    row_bytes = max(rows.row_bytes, int(group.size.value_bytes) // len(rows), 1)
    step = max(io.memory.group_bytes // row_bytes, 1)
    for start in range(saved.consumed if saved else 0, len(rows), step):
        stop = min(start + step, len(rows))
        with io.metrics.waits["decode"]:
            columns = await io.workers.decode.submit(rows.take, start, stop, io.memory.arrays.empty)
        io.metrics.count_packed(*rows.cells(start, stop))
        count = stop - start
        await outbox.put(
            RowBatch(group.epoch, columns, {}, count, count * row_bytes, 0, partial(after, start))
        )
    return None


def _arrange(group: Group, pack: Pack | None, seed: int | None) -> PackedGroup | ShuffledGroup:
    def seed_for(purpose: Purpose) -> int | None:
        return None if seed is None else key(purpose, seed, group.epoch, *group.origin)

    rows_seed = seed_for(Purpose.GROUP)
    order = np.arange(group.size.rows) if rows_seed is None else permutation(group.size.rows, rows_seed)
    if pack:
        return PackedGroup(group.parts, pack, order, seed_for(Purpose.PACKED))
    return ShuffledGroup(group.parts, order)


def _after_rows(
    start: RowPosition, end: RowPosition, counts: OpenGroup, first: int, rows: int
) -> RowPosition:
    if first + rows == counts.packed_rows:
        return end
    return RowPosition(start.records, counts._replace(consumed=first + rows))
