"""The order stage without an index: whole files, in turn or interleaved."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, takewhile

import numpy as np
from numpy.typing import NDArray

from .._format.rows import Chunk, Loss, Rows
from .._options import BLOCK_BYTES, Shuffle
from .._order.plan import window_seed
from .._order.shares import files_of_rank
from .._order.state import Cursor, Position
from .._storage.files import File
from .._tasks.parallel import map_parallel
from .content import detect
from .items import EpochEnd
from .ordering import Outbox, ahead, epoch_starts, window_rows
from .reader import RunReader
from .session import Session
from .settings import Settings
from .stats import log_skip

Run = tuple[int, RunReader]


class FileOrder:
    def __init__(self, session: Session, settings: Settings, files: Sequence[File], outbox: Outbox) -> None:
        self._session, self._settings, self._files, self._outbox = session, settings, files, outbox

    async def run(self, start: Position) -> None:
        session, shuffle = self._session, self._settings.shuffle
        files = self._files_of(start.epoch)
        if any(cursor.run >= len(files) for cursor in start.cursors):
            raise ValueError("the state is damaged: it has a cursor in a file that does not exist")
        await map_parallel(partial(detect, session), [files[cursor.run] for cursor in start.cursors], 64)
        session.readahead.width = max(min(shuffle.interleave, len(files)), 1) if shuffle else 1
        planned = ahead(self._runs(start), session)
        for position in epoch_starts(self._settings, start):
            runs = (run for run in takewhile(bool, planned) if run)
            await (self._shuffled(position, runs, shuffle) if shuffle else self._in_turn(position, runs))
            await self._outbox.queue.enqueue(EpochEnd(position.epoch, position == Position(position.epoch)))

    def _files_of(self, epoch: int) -> list[File]:
        settings = self._settings
        seed = settings.shuffle.seed if settings.shuffle else None
        return [
            self._files[i]
            for i in files_of_rank(len(self._files), settings.world_size, settings.rank, seed, epoch)
        ]

    def _runs(self, start: Position) -> Iterator[Run | None]:
        """Yield each epoch's readers, then None."""
        reader = partial(RunReader, self._session, compact=self._settings.shuffle is not None)
        for position in epoch_starts(self._settings, start):
            files = self._files_of(position.epoch)
            for run, offset, record in position.cursors:
                yield run, reader(files[run], offset, record)
            for run in range(position.next_run, len(files)):
                yield run, reader(files[run], *(self._settings.span or ()))
            yield None

    async def _next_chunk(self, reader: RunReader, limit: int | None = None) -> Chunk | None:
        while isinstance(piece := await reader.next(limit), Loss):
            log_skip(piece)
            self._session.meter.skipped += 1
        return piece

    async def _in_turn(self, position: Position, runs: Iterator[Run]) -> None:
        epoch, consumed = position.epoch, position.rows
        for run, reader in runs:
            while await self._pass_on(epoch, run, reader, consumed):
                consumed = 0

    async def _pass_on(self, epoch: int, run: int, reader: RunReader, consumed: int) -> bool:
        await self._outbox.budget.room()
        if not (chunk := await self._next_chunk(reader)):
            return False
        mark = partial(
            _after_record, epoch, run, chunk.base, chunk.starts[consumed:], chunk.record + consumed
        )
        rows = Rows.of([chunk])
        await self._outbox.put(epoch, rows[consumed:] if consumed else rows, chunk.end - chunk.offset, mark)
        return True

    async def _shuffled(self, position: Position, runs: Iterator[Run], shuffle: Shuffle) -> None:
        active = deque(islice(runs, shuffle.interleave))
        number, consumed, next_run = position.window, position.rows, position.next_run
        while active:
            await self._outbox.budget.room()
            next_run = max(next_run, *(run + 1 for run, _ in active))
            cursors = tuple(Cursor(run, reader.offset, reader.record) for run, reader in active)
            start = Position(position.epoch, window=number, cursors=cursors, next_run=next_run, rows=consumed)
            next_run = await self._fill_window(start, active, runs, shuffle)
            number, consumed = number + 1, 0

    async def _fill_window(
        self, start: Position, active: deque[Run], runs: Iterator[Run], shuffle: Shuffle
    ) -> int:
        """Send one window on, and return the next run that has not been opened."""
        chunks: list[Chunk | Loss] = []
        size, next_run = 0, start.next_run
        while active and size < shuffle.window_bytes:
            run, reader = active.popleft()
            before = reader.offset
            while chunk := await self._next_chunk(reader, (before // BLOCK_BYTES + 1) * BLOCK_BYTES):
                chunks.append(chunk)
            size += reader.offset - before
            if reader.offset > before:
                active.append((run, reader))
            elif following := next(runs, None):
                active.append(following)
                next_run = following[0] + 1
        seed = window_seed(shuffle, start.epoch, self._settings.rank, start.window)
        rows = await self._session.decoders.submit(window_rows, chunks, None, seed, slice(start.rows, None))
        await self._outbox.put(
            start.epoch, rows, size * len(rows) // (len(rows) + start.rows or 1), partial(_after_rows, start)
        )
        return next_run


def _after_record(
    epoch: int, run: int, base: int, starts: NDArray[np.int64], record: int, rows: int
) -> Position:
    """In file order, the window is the last record alone. So the state ignores the size of reads."""
    return Position(
        epoch,
        cursors=(Cursor(run, base + int(starts[rows - 1]), record + rows - 1),),
        next_run=run + 1,
        rows=1,
    )


def _after_rows(start: Position, rows: int) -> Position:
    return dataclasses.replace(start, rows=start.rows + rows)
