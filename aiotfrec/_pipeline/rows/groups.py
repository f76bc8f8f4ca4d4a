"""The group stages: rows are gathered into a group, which is put in order while the next one fills."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..._cores import check_fits_memory
from ..._io.context import IOContext
from ..._options import Pack
from ..._order.backlog import OpenGroup
from ..._order.blocks import Ints
from ..._order.groups import CARRIED_ROWS, ROW_BYTES, GroupSize, records_that_close, running_sizes
from ..._order.hashing import Purpose, key, permutation
from ..._order.row_state import RowPosition
from ..._rows.bucketed import BucketedGroup
from ..._rows.columns import Columns, PadValues, part_of
from ..._rows.packed import PackedGroup, tokens_of, widths_of
from ..._rows.shuffled import ShuffledGroup
from ..._tasks.channel import Channel
from ..._tasks.limiter import Lease
from ..items import EpochEnd, RowBatch, Rows, release
from ..planning import SourcePlan

# A group waits for tokens for at most so many records, or so many epochs beyond a round of turns.
_IDLE_RECORDS = _IDLE_EPOCHS = 1000


@dataclass(slots=True)
class Group:
    """The rows of consecutive records. Only in an endless stream can they be of several epochs."""

    epoch: int
    start: RowPosition  # on resume, with the counts that the group had
    lease: Lease  # of `Memory.row_groups`
    pads: PadValues = field(default_factory=dict)
    parts: list[Columns] = field(default_factory=list)
    paths: dict[int, list[str]] = field(default_factory=dict)
    records: int = 0
    size: GroupSize = GroupSize(0, 0, 0)  # noqa: RUF009
    origin: tuple[int, ...] = ()  # of its first row, which seeds its order
    last_epoch: int = 0
    digest: int = 0  # see `OpenGroup`
    tokens: Ints | int = 0  # of each column, if it is to be packed
    idle: int = 0  # records since the last that gave a token

    def add(
        self, item: RowBatch, totals: Ints, first: int, limit: GroupSize, pack: Pack | None
    ) -> int | None:
        """Take an item's records from `first` on. If that closes the group, return where they ended."""
        assert item.by_record
        if saved := self.start.group:  # It keeps its end, whatever closed it.
            left = saved.records - self.records
            end = first + left if first + left <= item.records else None
        else:
            end = records_that_close(self.size, limit, totals, first)
        last = end or item.records
        self.size = GroupSize(*(totals[:, last] - totals[:, first] + self.size).tolist())
        self.records, self.idle = self.records + last - first, self.idle + last - first
        self.last_epoch = max(self.last_epoch, item.epoch)
        start, stop = totals[0, [first, last]].tolist()
        if start < stop:
            self.origin, self.pads = self.origin or item.by_record.origin_of(start), item.pads
            checksums = filter(None, item.by_record.after_rows(stop).records.checksums)
            self.digest = key(item.epoch, *item.by_record.origin_of(stop - 1), *checksums) >> 32
            self.paths |= item.paths
            self.parts.append(part := part_of(item.columns, start, stop))
            if pack and (tokens := tokens_of(pack, part)).any():
                self.tokens, self.idle = self.tokens + tokens, 0
        return end

    def outlasts(self, following: RowPosition, pack: Pack | None, world_size: int) -> bool:
        """Say whether it goes on past the end of an epoch. `pack` is that of an endless stream."""
        if following.group:
            return False
        if saved := self.start.group:
            return saved.digest is not None
        if not (pack and np.any(self.tokens) and self.idle < _IDLE_RECORDS):
            return False
        if following.records.epoch > self.last_epoch + world_size + _IDLE_EPOCHS:
            return False  # This rank's files are empty.
        return bool((self.tokens < CARRIED_ROWS * widths_of(pack, self.parts[0])).all())


Gathered = tuple[Group, RowPosition] | EpochEnd  # a group comes with the position after it
Draining = tuple[Rows, asyncio.Future[Columns] | None]  # rows come with their columns, which are on their way


async def gather_groups(
    inbox: Channel[Rows], outbox: Channel[Gathered], io: IOContext, plan: SourcePlan
) -> None:
    """Close a group after the record that brings it to its size, and at each epoch's end."""
    assert plan.group_size
    group, start, pack = (
        None,
        plan.start,
        plan.spec.pack if plan.spec.epochs is None and not plan.source.follow else None,
    )
    async for item in inbox:
        if isinstance(item, EpochEnd):
            assert item.following
            start = RowPosition.at(item.following)
            if group and group.outlasts(start, pack, plan.spec.world_size):
                release(item.leases)
                continue
            if group:
                await outbox.put((group, start))
            await outbox.put(item)
            group = None
            continue
        assert item.by_record and item.by_record.bytes_before is not None
        first, totals = 0, running_sizes(item.by_record.rows_before, item.by_record.bytes_before)
        while first < item.records:
            group = group or Group(item.epoch, start, await io.memory.row_groups.lease())
            if (end := group.add(item, totals, first, plan.group_size, pack)) is None:
                break
            start, first = item.by_record.after_records(end), end
            await outbox.put((group, start))
            group = None
        release(item.leases)
    if group:  # A resumed one, which has not found all of its records.
        await outbox.put((group, start))


async def drain_groups(
    inbox: Channel[Gathered], outbox: Channel[Draining], io: IOContext, plan: SourcePlan
) -> None:
    """Start gathering each group's rows in their final order, a few MiB at a time."""
    spec, sent = plan.spec, 0
    batch_size = 1 if spec.bucket else spec.batch_size
    async for item in inbox:
        if isinstance(item, EpochEnd):
            await outbox.put((item, None))
            continue
        group, end = item
        with io.metrics.waits["decode"]:
            rows = await io.workers.decode.submit(_arrange, group, plan)
        digest = None if _is_from_version_2(group) else group.digest
        counts = OpenGroup(group.records, group.size.rows, len(rows or ()), 0, group.last_epoch, digest)
        start, total = _consumed(group.start.group, counts, plan.source.replays), counts.packed_rows
        after = partial(_after_rows, group.start, end, counts)
        if not rows or start == total:
            empty = RowBatch(group.epoch, {}, {}, 0, 0, group.records, partial(after, start), (group.lease,))
            await outbox.put((replace(empty, empty_rows=group.size.rows * (not rows)), None))
            continue
        io.metrics.truncated += rows.truncated
        row_bytes = max(rows.row_bytes, (int(group.size.bytes) - ROW_BYTES * group.size.rows) // total, 1)
        check_fits_memory(
            rows.row_bytes * min(batch_size, total), f"{spec.pack or spec.bucket or 'the batch_size'}"
        )
        while start < total:
            count = max(2 * io.memory.group_bytes // row_bytes, 1)
            if count >= batch_size:  # End with a batch, or the batcher would copy that one.
                count -= (sent + count) % batch_size
            stop = min(start + count, total)
            count, leases = stop - start, (group.lease,) * (stop == total)
            io.metrics.count_packed(*rows.cells(start, stop))
            batch = RowBatch(group.epoch, {}, {}, count, count * row_bytes, 0, partial(after, start), leases)
            batch.paths = group.paths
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


def _consumed(saved: OpenGroup | None, rebuilt: OpenGroup, may_drop: bool) -> int:
    """Return the rows that were consumed before a resume, if the group is as it was then."""
    if saved and saved._replace(consumed=0) != rebuilt:
        if may_drop:
            return rebuilt.packed_rows
        raise ValueError(
            f"the state is in a group of {saved.records} records that gave {saved.rows} rows "
            f"({saved.packed_rows} in the end), but it now has {rebuilt.records}, which give "
            f"{rebuilt.rows} ({rebuilt.packed_rows}); filter, map or flat_map has changed or is not pure, "
            "the files were deleted, damaged or written anew, or epochs ends within the group"
        )
    return saved.consumed if saved else 0


def _is_from_version_2(group: Group) -> bool:
    return bool(group.start.group and group.start.group.digest is None)


def _arrange(group: Group, plan: SourcePlan) -> PackedGroup | BucketedGroup | ShuffledGroup | None:
    """It takes the values out of the group. Unless the stream is shuffled, the rows keep their order."""

    def seed_for(purpose: Purpose) -> int | None:
        return key(purpose, plan.seed, group.epoch, *group.origin) if plan.shuffle else None

    spec, parts, group.parts = plan.spec, group.parts, []
    if not parts:
        return None
    rows_seed, seed = seed_for(Purpose.GROUP), seed_for(Purpose.PACKED)
    order = np.arange(group.size.rows) if rows_seed is None else permutation(group.size.rows, rows_seed)
    if spec.pack:
        return PackedGroup(parts, spec.pack, order, seed, _is_from_version_2(group))
    if spec.bucket:
        return BucketedGroup(parts, group.pads, spec.bucket, order, seed, spec.pad_remainder)
    return ShuffledGroup(parts, order)


def _after_rows(
    start: RowPosition, end: RowPosition, counts: OpenGroup, first: int, rows: int
) -> RowPosition:
    if first + rows == counts.packed_rows:
        return end
    return RowPosition(start.records, counts._replace(consumed=first + rows))
