"""The order stage with an index: it carries out the plan of each epoch."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from .._errors import logger
from .._format.rows import Loss, Rows
from .._order.blocks import BlockTable, Take
from .._order.plan import EpochPlan, Window
from .._order.schedule import RankEpoch
from .._order.state import Position
from .._storage.files import File
from .items import EpochEnd
from .ordering import Outbox, ahead, epoch_starts, window_rows
from .reader import RunReader
from .session import Session
from .settings import Settings
from .takes import Gathering, Readers

_PIECE_BYTES = 1 << 20  # In file order, blocks are passed on in groups of this size.


class _Read(NamedTuple):
    take: Take
    reader: RunReader
    window: Window


class BlockOrder:
    def __init__(
        self, session: Session, settings: Settings, files: Sequence[File], table: BlockTable, outbox: Outbox
    ) -> None:
        self._session, self._settings, self._files, self._table, self._outbox = (
            session,
            settings,
            files,
            table,
            outbox,
        )
        self._subset, self._schedule = settings.subset_of(table.records), settings.schedule(table.records)
        self._gathering = Gathering()
        self._row = 0  # of this rank's epoch; the next one to be sent on

    async def run(self, start: Position) -> None:
        settings, table = self._settings, self._table
        compressed = int((~table.seekable).sum())
        width = (
            min(settings.shuffle.interleave, len(table.seekable)) if settings.shuffle and compressed else 1
        )
        self._session.readahead.width = width
        if self._subset and not self._schedule.epoch(Position(0)).stop:
            logger.warning(
                "%d records make no batch for each of %d ranks", len(self._subset), settings.world_size
            )
        steps = ahead(self._steps(start), self._session)
        for share in steps:
            assert isinstance(share, RankEpoch)
            self._row = share.start
            while isinstance(step := next(steps), _Read):
                await self._read(step, share)
            await self._put(share, Rows.of([Loss("", 0, 0, 0, "")] * share.holes), 0, filler=True)
            assert isinstance(step, EpochEnd)
            await self._outbox.queue.enqueue(step)

    def _steps(self, start: Position) -> Iterator[RankEpoch | _Read | EpochEnd]:
        settings = self._settings
        for position in epoch_starts(settings, start):
            share = self._schedule.epoch(position, settings.batches)
            yield share
            plan = EpochPlan(self._table, self._subset, settings.shuffle, settings.even, position.epoch)
            for segment in share.segments:
                readers = Readers(self._session, self._files, compact=settings.shuffle is not None)
                for window in plan.windows(share.first_world_size, segment):
                    yield from (_Read(take, reader, window) for take, reader in readers.pair(window.takes))
            yield EpochEnd(position.epoch, position == Position(position.epoch) and settings.batches is None)

    async def _read(self, step: _Read, share: RankEpoch) -> None:
        take, reader, window = step
        if not self._gathering.pieces:
            await self._outbox.budget.room()
        try:
            await self._gathering.add(take, reader)
        except Exception:
            if window.seed is None:  # The batches before the trouble are good.
                await self._send(share, window)
            raise
        full = window.seed is None and self._gathering.size >= min(
            _PIECE_BYTES, self._outbox.budget.limit // 4
        )
        if full or take is window.takes[-1]:
            await self._send(share, window)

    async def _send(self, share: RankEpoch, window: Window) -> None:
        gathering, self._gathering = self._gathering, Gathering()
        if window.rows is None:
            rows = window_rows(gathering.pieces, gathering.keep, None, slice(None))
        else:
            which = slice(window.rows.start, window.rows.stop)
            rows = await self._session.decoders.submit(
                window_rows, gathering.pieces, gathering.keep, window.seed, which
            )
        size = gathering.size
        if window.rows is not None:
            size = size * len(rows) // sum(map(len, gathering.pieces))
        await self._put(share, rows, size)

    async def _put(self, share: RankEpoch, rows: Rows, size: int, filler: bool = False) -> None:
        if rows.holes and not filler:
            self._session.meter.skipped += int((rows.refs < 0).sum())
        first, self._row = self._row, self._row + len(rows)
        await self._outbox.put(share.epoch, rows, size, partial(_after_rows, share, first))


def _after_rows(share: RankEpoch, first: int, rows: int) -> Position:
    return share.position_at(first + rows)
