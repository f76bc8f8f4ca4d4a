"""The source stage with an index: it reads the blocks that each epoch's plan asks for."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias, cast

from ..._errors import logger
from ..._format.framing.records import HOLE, RecordRefs
from ..._io.blocks import BlockRecords, in_file_order, open_blocks
from ..._io.context import IOContext
from ..._io.memory import expected_footprint, footprint
from ..._io.ranges import FileRange, read_chunks
from ..._io.records import RecordReader, RecordReaders
from ..._options import GIB
from ..._order.backlog import Backlog, Leg, RecordPosition
from ..._order.blocks import BlockRead
from ..._order.plan import EpochPlan, Window
from ..._order.position import Position
from ..._order.schedule import RankEpoch
from ..._order.shares import Segment
from ..._order.subset import Subset
from ..._tasks.channel import Channel
from ..._tasks.limiter import Lease
from ..items import EpochEnd, Raw, RecordBatch
from ..planning import SourcePlan
from ..positions import RangeRecords
from .ordering import RangeSender, job_policy, look_ahead, send, shuffled_window, window_item

_MANY_BLOCKS = 256
_UNSHUFFLED_BYTES = 1 << 20  # In file order, blocks are sent on in groups of this size.


class _Block(NamedTuple):
    """A block to read, with its open reader and the window that it belongs to."""

    read: BlockRead
    reader: RecordReader
    window: Window
    place: int  # among the window's blocks, which may be read in another order
    is_last: bool  # of those to be read


class _LegShare(NamedTuple):
    """The first leg of a backlog, as the `RankEpoch` that it stands for in a row stream."""

    backlog: Backlog
    start: int = 0
    holes: int = 0

    @property
    def epoch(self) -> int:
        return self.backlog.epoch

    @property
    def first_world_size(self) -> int:
        return self.backlog.front.world_size

    @property
    def segments(self) -> Sequence[Segment]:
        return self.backlog.front.segments

    def position_at(self, row: int) -> Backlog:
        return self.backlog.after(row)


_Share: TypeAlias = RankEpoch | _LegShare
_Step: TypeAlias = _Share | Window | EpochEnd


async def read_blocks(outbox: Channel[Raw], io: IOContext, plan: SourcePlan) -> None:
    """Send this rank's share of each epoch, each followed by an `EpochEnd`."""
    start = plan.start.records
    shares = _legs(plan, start) if isinstance(start, Backlog) else _epochs(plan, start)
    source = _BlockSource(outbox, io, plan, shares)
    while await source.by_jobs() and await source.by_readers():
        pass


def _epochs(plan: SourcePlan, start: Position) -> Iterator[tuple[_Share, EpochEnd]]:
    assert plan.table
    spec = plan.spec
    schedule = spec.schedule(plan.table.records)
    if schedule.total and not schedule.epoch(Position(0)).stop:
        problem = f"{schedule.total} records make no batch for each of {spec.world_size} ranks"
        if not spec.drop_remainder:
            raise ValueError(
                f"{problem}, if all must get as many; pass Shard(even=False) and pad_remainder=True"
            )
        logger.warning("%s, since drop_remainder leaves out short ones", problem)
    while spec.epochs_end is None or start.epoch < spec.epochs_end:
        whole = start == Position(start.epoch) and spec.batches is None
        yield schedule.epoch(start, spec.batches), EpochEnd(start.epoch, whole)
        start = Position(start.epoch + 1)


def _legs(plan: SourcePlan, left: Backlog) -> Iterator[tuple[_Share, EpochEnd]]:
    """In a row stream, each leg ends as an epoch does."""
    assert plan.table
    spec, total = plan.spec, len(Subset(plan.table.records, plan.source.subset))
    for leg in left.legs:
        if isinstance(leg, Leg):
            leg.check(total)
    while spec.epochs_end is None or left.epoch < spec.epochs_end:
        current = left.with_front(total, spec.rank, spec.world_size)
        whole, left = not left.legs, current.after(current.front.records)
        yield _LegShare(current), EpochEnd(current.epoch, whole, left)


def _steps(plan: SourcePlan, shares: Iterator[tuple[_Share, EpochEnd]]) -> Iterator[_Step]:
    assert plan.table
    subset = Subset(plan.table.records, plan.source.subset)
    for share, end in shares:
        yield share
        epoch = None  # Where ranks take turns at a few records, most shares are empty.
        for segment in share.segments:
            epoch = epoch or EpochPlan(plan.table, subset, plan.shuffle, plan.spec.even, share.epoch)
            yield from epoch.windows(share.first_world_size, segment)
        yield end


class _BlockSource:
    """Each way of reading takes steps until the other should go on, and says whether any may be left."""

    _sender: "_EpochSender"

    def __init__(
        self, outbox: Channel[Raw], io: IOContext, plan: SourcePlan, shares: Iterator[tuple[_Share, EpochEnd]]
    ) -> None:
        assert plan.table
        self._outbox, self._io, self._plan, self._table = outbox, io, plan, plan.table
        self._steps, self._planned = (
            _steps(plan, shares),
            deque[_Step](),
        )  # the next ones, once they were made
        self._policy = job_policy(io, plan)
        is_strided = Subset(plan.table.records, plan.source.subset).step > 1 and not plan.shuffle
        self._policy.allowed &= bool(plan.table.seekable.all()) and not is_strided
        self._ranges = RangeSender(outbox, io, plan, self._policy)

    async def by_jobs(self) -> bool:
        while step := self._planned.popleft() if self._planned else await self._plan_next():
            if not isinstance(step, Window):
                await self._turn_epoch(step)
            elif left := await (self._send_ranges(step) if step.seed is None else self._send_window(step)):
                await self._ranges.settle()
                self._planned.appendleft(left)
                return True
        return False

    async def by_readers(self) -> bool:
        io, table, shuffle = self._io, self._table, self._plan.shuffle
        # Only a handle on an object store's mount, and an inflater, must last from one window to the next.
        by_windows = bool(table.seekable.all()) and not any(file.mount for file in self._plan.files)
        width = 1
        if shuffle and not by_windows and (shuffle.run_bytes or not table.seekable.all()):
            runs = (
                len(table.run_starts(False, shuffle.run_bytes)) - 1
                if shuffle.run_bytes
                else len(table.seekable)
            )
            width = max(min(shuffle.interleave, runs), 1)
        with RecordReaders(io, width, compact=shuffle is not None) as readers:
            for step in look_ahead(
                self._opened(readers, by_windows), io, width, lambda step: isinstance(step, EpochEnd)
            ):
                if not isinstance(step, _Block):
                    await self._turn_epoch(cast(_Share | EpochEnd, self._planned.popleft()))
                    continue
                await self._sender.add(step)
                self._policy.note_read(step.read.end - step.read.offset)
                if step.is_last:
                    self._planned.popleft()
                    if self._ranges.ready:
                        return True
        return False

    def _opened(self, readers: RecordReaders, by_windows: bool) -> Iterator[_Share | _Block | EpochEnd]:
        """Open the blocks of the steps to come. Those stay in `_planned` until they have been taken."""
        reader_for = open_blocks(readers, self._plan.files, self._plan.source.files.skip)
        waiting = deque(self._planned)
        while step := waiting.popleft() if waiting else self._plan_another():
            if isinstance(step, Window):
                places, reads = (
                    in_file_order(step.reads)
                    if by_windows and step.seed is not None
                    else (range(len(step.reads)), step.reads)
                )
                for place, read in zip(places, reads, strict=True):
                    yield _Block(read, reader_for(read), step, place, read is reads[-1])
            else:
                yield step

    async def _plan_next(self) -> _Step | None:
        """Beside a busy caller, each of numpy's calls on a long array would hold the loop up for the GIL."""
        if len(self._table.offsets) < _MANY_BLOCKS:
            return next(self._steps, None)
        return await self._io.workers.serial.submit(next, self._steps, None)

    def _plan_another(self) -> _Step | None:
        if step := next(self._steps, None):
            self._planned.append(step)
        return step

    async def _turn_epoch(self, step: _Share | EpochEnd) -> None:
        if isinstance(step, EpochEnd):
            await self._ranges.flush()
            await self._sender.add_holes()
            await self._outbox.put(step)
        else:
            self._sender = _EpochSender(self._outbox, self._io, step, step.start)
            self._ranges.begin(step.epoch, partial(_after_ranges, step), partial(_reread, self._plan, step))

    async def _send_ranges(self, window: Window) -> Window | None:
        """Leave blocks in file order to jobs. Return those that readers should take instead."""
        files, sender = self._plan.files, self._sender
        for number, read in enumerate(window.reads):
            if not self._ranges.ready:
                return Window(window.reads[number:])
            if len(read.keep) == read.count_ and read.end - read.offset < GIB:
                part = FileRange(
                    files[read.file], read.offset, read.end, read.record, read.count_, sender.row
                )
                sender.row += read.count_
                await self._ranges.add(part)
            else:  # The share begins or ends in it.
                await self._ranges.settle()
                await sender.add_now(self._plan, [read])
        return None

    async def _send_window(self, window: Window) -> Window | None:
        """Have jobs fill a shuffle window. Return it if readers should instead."""
        io, files, policy = self._io, self._plan.files, self._policy
        sizes = [read.end - read.offset for read in window.reads]
        if not policy.ready or max(sizes) >= GIB:
            return window
        records = sum([read.count_ for read in window.reads])
        lease = await io.memory.records.lease_whole(expected_footprint(sum(sizes), sum(sizes) / records))
        ranges = [
            FileRange(files[file], start, end, record, count)
            for file, start, end, record, count, *_ in window.reads
        ]
        if (chunks := await read_chunks(io, ranges, GIB)) is None:
            lease.release()
            policy.note_given_back()
            return window
        policy.note_taken(sum(sizes), records)
        await self._sender.send(window, BlockRecords.of(window.reads, chunks), lease, roomy=True)
        return None


async def _reread(
    plan: SourcePlan, share: _Share, ranges: list[FileRange], outbox: Channel[Raw], io: IOContext
) -> tuple[int, int]:
    reads = [
        BlockRead(
            part.file.place, part.start, part.stop, part.record or 0, part.count_, range(part.count_), 0, 0
        )
        for part in ranges
    ]
    await _EpochSender(outbox, io, share, ranges[0].place).add_now(plan, reads)
    return 0, 0  # With an index, no range goes on from another.


def _after_ranges(share: _Share, records: RangeRecords, rows: int) -> RecordPosition:
    return share.position_at(records.ranges[0].place + rows)


class _EpochSender:
    """Collects one epoch's blocks into windows or groups, and sends each on with its position."""

    def __init__(self, outbox: Channel[Raw], io: IOContext, share: _Share, row: int) -> None:
        self._outbox, self._io, self._share = outbox, io, share
        self.row = row  # the next one to be sent
        self._blocks, self._lease = BlockRecords(), Lease(io.memory.records, 0)

    async def add(self, block: _Block) -> None:
        read, reader, window, place, is_last = block
        await self._lease.room()
        try:
            pieces = await self._blocks.add(read, reader, place)
        except Exception:
            if window.seed is None:  # The batches before the trouble are good.
                await self._send(window)
            raise
        self._lease.grow(sum(map(footprint, pieces)))
        enough = min(_UNSHUFFLED_BYTES, self._io.memory.records.limit // 4)
        if is_last or (window.seed is None and self._blocks.size >= enough):
            await self._send(window)

    async def add_holes(self) -> None:
        """Make up for the row that this rank may have less than the others."""
        refs = RecordRefs.holes_only(self._share.holes)
        await send(
            self._outbox, RecordBatch(self._share.epoch, refs, [], 0, self._advance(refs), self._lease)
        )

    async def add_now(self, plan: SourcePlan, reads: list[BlockRead]) -> None:
        """Read blocks of plain files that nobody has opened, in this order."""
        window = Window([read._replace(run=run, run_end=read.end) for run, read in enumerate(reads)])
        with RecordReaders(self._io) as readers:
            reader_for = open_blocks(readers, plan.files, plan.source.files.skip)
            opened = [(read, reader_for(read)) for read in window.reads]
            for place, (read, reader) in enumerate(opened):
                await self.add(_Block(read, reader, window, place, read is window.reads[-1]))

    async def _send(self, window: Window) -> None:
        blocks, lease = self._blocks, self._lease
        self._blocks, self._lease = BlockRecords(), Lease(self._io.memory.records, 0)
        await self.send(window, blocks, lease)

    async def send(self, window: Window, blocks: BlockRecords, lease: Lease, roomy: bool = False) -> None:
        io, epoch = self._io, self._share.epoch
        (pieces, files, keep), record_bytes = blocks.laid_out(), blocks.size / (blocks.count or 1)
        if window.seed is None or window.rows is None:
            refs = RecordRefs.of(pieces) if keep is None else RecordRefs.of(pieces)[keep]
            records = RecordBatch(epoch, refs, files, record_bytes, self._advance(refs), lease)
        else:
            wanted = slice(window.rows.start, window.rows.stop)
            refs = await shuffled_window(io, pieces, keep, window.seed, wanted)
            first = self.row == self._share.start
            records = RecordBatch(epoch, refs, files, record_bytes, self._advance(refs), lease, True, roomy)
            records = window_item(io, records, first)
        if refs.holes:
            io.metrics.skipped += int((refs.refs == HOLE).sum())
        await send(self._outbox, records)

    def _advance(self, refs: RecordRefs) -> "partial[RecordPosition]":
        first, self.row = self.row, self.row + len(refs)
        return partial(_after_rows, self._share, first)


def _after_rows(share: _Share, first: int, rows: int) -> RecordPosition:
    return share.position_at(first + rows)
