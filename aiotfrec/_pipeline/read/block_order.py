"""The source stage with an index: it reads the blocks that each epoch's plan asks for."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ..._errors import logger
from ..._format.framing.records import HOLE, RecordRefs
from ..._io.blocks import BlockRecords, open_blocks
from ..._io.context import IOContext
from ..._io.memory import footprint
from ..._io.records import RecordReader, RecordReaders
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
from .ordering import look_ahead, send, shuffled_window, window_item

_ADVICE_SECONDS = 5.0  # of the caller's waiting
_UNSHUFFLED_BYTES = 1 << 20  # In file order, blocks are sent on in groups of this size.


class _Block(NamedTuple):
    """A block to read, with its open reader and the window that it belongs to."""

    read: BlockRead
    reader: RecordReader
    window: Window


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


async def read_blocks(outbox: Channel[Raw], io: IOContext, plan: SourcePlan) -> None:
    """Send this rank's share of each epoch, each followed by an `EpochEnd`."""
    start = plan.start.records
    shares = _legs(plan, start) if isinstance(start, Backlog) else _epochs(plan, start)
    await _read_shares(outbox, io, plan, shares)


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


async def _read_shares(
    outbox: Channel[Raw],
    io: IOContext,
    plan: SourcePlan,
    shares: Iterator[tuple[_Share, EpochEnd]],
) -> None:
    table, shuffle = plan.table, plan.shuffle
    assert table
    subset = Subset(table.records, plan.source.subset)
    width = 1  # Runs of a single block are read one after another.
    if shuffle and shuffle.run_bytes:
        width = max(min(shuffle.interleave, len(table.run_starts(False, shuffle.run_bytes)) - 1), 1)
    elif shuffle and not table.seekable.all():
        width = min(shuffle.interleave, len(plan.files))

    single_blocks = bool(
        shuffle and not shuffle.run_bytes and (table.seekable & (np.diff(table.file_starts) > 1)).any()
    )

    def steps(readers: RecordReaders) -> Iterator[_Share | _Block | EpochEnd]:
        for share, end in shares:
            yield share
            epoch = None  # Where ranks take turns at a few records, most shares are empty.
            for segment in share.segments:
                epoch = epoch or EpochPlan(table, subset, shuffle, plan.spec.even, share.epoch)
                windows = epoch.windows(share.first_world_size, segment)
                reader_for = open_blocks(readers, plan.files, plan.source.files.skip)
                yield from (
                    _Block(read, reader_for(read), window) for window in windows for read in window.reads
                )
            yield end

    with RecordReaders(io, width, compact=shuffle is not None) as readers:
        upcoming = look_ahead(steps(readers), io, width, lambda step: isinstance(step, EpochEnd))
        for share in upcoming:
            assert isinstance(share, RankEpoch | _LegShare)
            sender = _EpochSender(outbox, io, share)
            while isinstance(step := next(upcoming), _Block):
                await sender.add(step)
                single_blocks = single_blocks and not _advise_run_bytes(io)
            await sender.add_holes()
            assert isinstance(step, EpochEnd)
            await outbox.put(step)


def _advise_run_bytes(io: IOContext) -> bool:
    """If reading single blocks keeps the caller waiting, say what to set, and return True."""
    if io.storage.fast or io.metrics.waits["deliver"].seconds < _ADVICE_SECONDS:
        return False
    if io.metrics.bottleneck() != "storage":
        return False
    logger.warning(
        "this shuffle reads single blocks of 256 KiB, which is slow on this storage; "
        "Shuffle(run_bytes=64 << 20) reads 64 MiB in a row, but gives another order"
    )
    return True


class _EpochSender:
    """Collects one epoch's blocks into windows or groups, and sends each on with its position."""

    def __init__(self, outbox: Channel[Raw], io: IOContext, share: _Share) -> None:
        self._outbox, self._io, self._share = outbox, io, share
        self._row = share.start  # the next one to be sent
        self._blocks, self._lease = BlockRecords(), Lease(io.memory.records, 0)

    async def add(self, block: _Block) -> None:
        read, reader, window = block
        await self._lease.room()
        before = len(self._blocks.pieces)
        try:
            await self._blocks.add(read, reader)
        except Exception:
            if window.seed is None:  # The batches before the trouble are good.
                await self._send(window)
            raise
        self._lease.grow(sum(map(footprint, self._blocks.pieces[before:])))
        enough = min(_UNSHUFFLED_BYTES, self._io.memory.records.limit // 4)
        if read is window.reads[-1] or (window.seed is None and self._blocks.size >= enough):
            await self._send(window)

    async def add_holes(self) -> None:
        """Make up for the row that this rank may have less than the others."""
        refs = RecordRefs.holes_only(self._share.holes)
        await send(
            self._outbox, RecordBatch(self._share.epoch, refs, [], 0, self._advance(refs), self._lease)
        )

    async def _send(self, window: Window) -> None:
        io, epoch, blocks, lease = self._io, self._share.epoch, self._blocks, self._lease
        self._blocks, self._lease = BlockRecords(), Lease(io.memory.records, 0)
        keep, record_bytes = blocks.keep(), blocks.size / (blocks.count or 1)
        if window.seed is None or window.rows is None:
            refs = RecordRefs.of(blocks.pieces) if keep is None else RecordRefs.of(blocks.pieces)[keep]
            records = RecordBatch(epoch, refs, blocks.files, record_bytes, self._advance(refs), lease)
        else:
            wanted = slice(window.rows.start, window.rows.stop)
            refs = await shuffled_window(io, blocks.pieces, keep, window.seed, wanted)
            first = self._row == self._share.start
            records = window_item(
                io, epoch, refs, blocks.files, record_bytes, self._advance(refs), lease, first
            )
        if refs.holes:
            io.metrics.skipped += int((refs.refs == HOLE).sum())
        await send(self._outbox, records)

    def _advance(self, refs: RecordRefs) -> "partial[RecordPosition]":
        first, self._row = self._row, self._row + len(refs)
        return partial(_after_rows, self._share, first)


def _after_rows(share: _Share, first: int, rows: int) -> RecordPosition:
    return share.position_at(first + rows)
