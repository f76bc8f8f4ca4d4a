"""The source stage without an index: whole files, one after another or interleaved into windows."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..._format.framing.records import Chunk, CorruptRange, RecordRefs
from ..._io.context import IOContext
from ..._io.decompress import with_compression
from ..._io.memory import footprint
from ..._io.metrics import log_skip
from ..._io.records import RecordReader, RecordReaders
from ..._options import BLOCK_BYTES, Shuffle
from ..._order.plan import window_seed
from ..._order.shares import files_of_rank, rank_in_turn
from ..._order.state import Cursor, Position, check_window
from ..._storage.files import File
from ..._tasks.channel import Channel
from ..items import EpochEnd, Raw, RecordBatch
from ..planning import SourcePlan
from .ordering import epoch_starts, look_ahead, send, shuffled_window, window_item

Run: TypeAlias = tuple[int, RecordReader]  # a file's place in this rank's epoch, and its reader


async def read_files(outbox: Channel[Raw], io: IOContext, plan: SourcePlan) -> None:
    """Send the records of this rank's files, epoch after epoch."""
    spec, start, shuffle = plan.spec, plan.start.records, plan.shuffle
    assert isinstance(start, Position)
    files = _files_of_epoch(plan, start.epoch)
    if any(cursor.run >= len(files) for cursor in start.cursors):
        raise ValueError("the state is damaged: it has a cursor in a file that does not exist")
    partly_read = await with_compression(io, [files[cursor.run] for cursor in start.cursors])
    width = max(min(shuffle.interleave, len(files)), 1) if shuffle else 1
    with RecordReaders(io, width, compact=shuffle is not None) as readers:
        opened = look_ahead(_open_runs(readers, plan, start, partly_read), io, width)
        for position in epoch_starts(spec, start):
            runs = (run for run in takewhile(bool, opened) if run)
            if shuffle:
                await _send_windows(outbox, io, shuffle, spec.rank, position, runs)
            else:
                # The cursor is at the last record that was consumed. Go by its offset, not by a count,
                # since that record may have been damaged and so skipped.
                consumed = {cursor.run: cursor.offset for cursor in position.cursors if position.rows}
                for run, reader in runs:
                    await _send_file(outbox, io, position.epoch, run, reader, consumed.get(run, -1))
            await outbox.put(
                EpochEnd(position.epoch, position == Position(position.epoch), Position(position.epoch + 1))
            )


async def _send_file(
    outbox: Channel[Raw], io: IOContext, epoch: int, run: int, reader: RecordReader, consumed_offset: int
) -> None:
    """Send a reader's records in order, except one that starts at `consumed_offset`."""

    async def next_batch() -> RecordBatch | None:
        lease = await io.memory.records.lease(0)
        if (chunk := await _next_chunk(io, reader)) is None:
            return None
        lease.grow(footprint(chunk))
        first = int(chunk.offset == consumed_offset)
        after = partial(_after_record, epoch, run, chunk.base, chunk.starts[first:], chunk.record + first)
        refs = RecordRefs.of([chunk])
        size = (chunk.end - chunk.offset) / len(chunk)
        return RecordBatch(epoch, refs[first:] if first else refs, [reader.file.place], size, after, lease)

    while records := await next_batch():
        await send(outbox, records)
        del records  # Or its buffer would live on while the next is awaited.


def _files_of_epoch(plan: SourcePlan, epoch: int) -> list[File]:
    spec, count, seed = plan.spec, len(plan.files), plan.seed if plan.shuffle else None
    rank = rank_in_turn(count, spec.world_size, spec.rank, epoch) if spec.is_row_stream else spec.rank
    return [plan.files[i] for i in files_of_rank(count, spec.world_size, rank, seed, epoch)]


def _open_runs(
    readers: RecordReaders, plan: SourcePlan, start: Position, partly_read: Sequence[File]
) -> Iterator[Run | None]:
    """Yield each epoch's runs, then None."""
    open_file, known = partial(readers.open, skip=plan.source.files.skip), plan.source.files.known
    for position in epoch_starts(plan.spec, start):
        for (run, offset, record), file in zip(position.cursors, partly_read, strict=False):
            yield run, open_file(file, offset, record)
        files = _files_of_epoch(plan, position.epoch)
        for run in range(position.next_run, len(files)):
            extent = known and known[files[run].place].extent
            yield run, open_file(files[run], *extent or ())
        yield None


async def _next_chunk(
    io: IOContext, reader: RecordReader, limit: int | None = None, lost: list[CorruptRange] | None = None
) -> Chunk | None:
    while isinstance(piece := await reader.next(limit), CorruptRange):
        log_skip(piece)
        io.metrics.skipped += 1
        if lost is not None:
            lost.append(piece)
    return piece


async def _send_windows(
    outbox: Channel[Raw], io: IOContext, shuffle: Shuffle, rank: int, start: Position, runs: Iterator[Run]
) -> None:
    active = deque(islice(runs, shuffle.interleave))
    next_run = max([start.next_run, *(run + 1 for run, _ in active)])

    async def next_window(position: Position) -> RecordBatch:
        nonlocal next_run
        lease = await io.memory.records.lease(0)
        cursors = tuple(Cursor(run, reader.offset, reader.record) for run, reader in active)
        position = replace(position, cursors=cursors, next_run=next_run)
        chunks: list[Chunk | CorruptRange] = []
        lost: list[CorruptRange] = []
        size, files = 0, []
        while active and size < shuffle.window_bytes:
            await lease.room()
            run, reader = active.popleft()
            before = reader.offset
            end = (before // BLOCK_BYTES + 1) * BLOCK_BYTES
            while reader.offset < end and (chunk := await _next_chunk(io, reader, end, lost)) is not None:
                chunks.append(chunk)
                files.append(reader.file.place)
                lease.grow(footprint(chunk))
            size += reader.offset - before
            if reader.offset > before:
                active.append((run, reader))
            elif following := next(runs, None):
                active.append(following)
                next_run = following[0] + 1
        count = sum(map(len, chunks))
        position = check_window(position, count, str(lost[0].error()) if lost else None)
        seed = window_seed(shuffle, position.epoch, rank, position.window)
        refs = await shuffled_window(io, chunks, None, seed, slice(position.rows, None))
        after, first = partial(_after_rows, position), position.window == 0
        return window_item(io, position.epoch, refs, files, size / (count or 1), after, lease, first)

    while active:
        await send(outbox, await next_window(start))
        start = Position(start.epoch, window=start.window + 1)


def _after_record(
    epoch: int, run: int, base: int, starts: NDArray[np.int64], record: int, rows: int
) -> Position:
    """In file order, the window is the last record alone. So the state ignores the size of reads."""
    cursor = Cursor(run, base + int(starts[rows - 1]), record + rows - 1)
    return Position(epoch, cursors=(cursor,), next_run=run + 1, rows=1)


def _after_rows(start: Position, rows: int) -> Position:
    return replace(start, rows=start.rows + rows)
