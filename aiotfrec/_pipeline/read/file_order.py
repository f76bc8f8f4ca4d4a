"""The source stage without an index: whole files, one after another or interleaved into windows."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from ..._format.framing.records import Chunk, CorruptRange, RecordRefs
from ..._io.context import IOContext
from ..._io.decompress import with_compression
from ..._io.memory import footprint
from ..._io.metrics import log_skip
from ..._io.records import RecordReader, RecordReaders
from ..._options import BLOCK_BYTES, Shuffle
from ..._order.backlog import Backlog, RecordPosition, Shares
from ..._order.blocks import Ints
from ..._order.fingerprint import check_content
from ..._order.plan import window_seed
from ..._order.position import Cursor, Position, check_window
from ..._order.shares import files_of_rank, rank_in_turn
from ..._storage.files import File
from ..._tasks.channel import Channel
from ..items import EpochEnd, Raw, RecordBatch
from ..planning import SourcePlan
from .ordering import look_ahead, send, shuffled_window, window_item

Run: TypeAlias = tuple[int, RecordReader]  # a file's place in this rank's epoch, and its reader


class _Share(NamedTuple):
    """The files that some rank was dealt in one epoch, from `start` on."""

    start: Position
    rank: int
    world_size: int
    inherited: Backlog | None  # that it is the first of, if it is another rank's

    def position_at(self, position: Position) -> RecordPosition:
        if not self.inherited:
            return position
        first, *rest = self.inherited.legs
        moved = cast(Shares, first)._replace(start=position, group=None)
        return replace(self.inherited, legs=(moved, *rest))

    def following(self) -> RecordPosition:
        if not self.inherited:
            return Position(self.start.epoch + 1)
        first, *rest = cast(tuple[Shares, ...], self.inherited.legs)
        legs = (*first.between(first.epoch + 1, first.end), *rest)
        return replace(self.inherited, legs=legs) if legs else Position(self.inherited.next_epoch)

    def files(self, plan: SourcePlan) -> list[File]:
        count, epoch, rank = len(plan.files), self.start.epoch, self.rank
        if plan.spec.is_row_stream:
            rank = rank_in_turn(count, self.world_size, rank, epoch)
        seed = plan.seed if plan.shuffle else None
        return [plan.files[i] for i in files_of_rank(count, self.world_size, rank, seed, epoch)]


async def read_files(outbox: Channel[Raw], io: IOContext, plan: SourcePlan) -> None:
    """Send the records of this rank's files, epoch after epoch, each followed by an `EpochEnd`."""
    shuffle, partly_read = plan.shuffle, await _partly_read(io, plan)
    files = (
        len(plan.files)
        if isinstance(plan.start.records, Backlog)
        else len(_first_share(plan, plan.start.records).files(plan))
    )
    width = max(min(shuffle.interleave, files), 1) if shuffle else 1
    with RecordReaders(io, width, compact=shuffle is not None) as readers:
        opened = look_ahead(_open_runs(readers, plan, partly_read), io, width, lambda run: run is None)
        for share in _shares(plan):
            runs, start = (run for run in takewhile(bool, opened) if run), share.start
            if shuffle:
                await _send_windows(outbox, io, shuffle, share, runs, plan.source.files.skip)
            else:
                for run, reader in runs:
                    await _send_file(outbox, io, share, run, reader, plan.source.files.skip)
            whole = start == Position(start.epoch) and not share.inherited
            await outbox.put(EpochEnd(start.epoch, whole, share.following()))


def _first_share(plan: SourcePlan, left: RecordPosition) -> _Share:
    if isinstance(left, Position):
        return _Share(left, plan.spec.rank, plan.spec.world_size, None)
    first = cast(Shares, left.legs[0])
    return _Share(first.start, first.rank, first.world_size, left)


def _shares(plan: SourcePlan) -> Iterator[_Share]:
    left, end = plan.start.records, plan.spec.epochs_end
    while end is None or left.epoch < end:
        yield (share := _first_share(plan, left))
        left = share.following()


async def _partly_read(io: IOContext, plan: SourcePlan) -> dict[int, File]:
    """Return the files that have a cursor, by their places. Their compression cannot be told from there."""
    start, found = plan.start.records, []
    for left in (
        [replace(start, legs=(leg,)) for leg in start.legs] if isinstance(start, Backlog) else [start]
    ):
        share = _first_share(plan, left)
        files = share.files(plan) if share.start.cursors else []
        if any(cursor.run >= len(files) for cursor in share.start.cursors):
            raise ValueError("the state is damaged: it has a cursor in a file that does not exist")
        found += [files[cursor.run] for cursor in share.start.cursors]
    return {file.place: file for file in await with_compression(io, found)}


def _open_runs(
    readers: RecordReaders, plan: SourcePlan, partly_read: dict[int, File]
) -> Iterator[Run | None]:
    """Yield each share's runs, then None."""
    open_file, known = partial(readers.open, skip=plan.source.files.skip), plan.source.files.known
    for share in _shares(plan):
        files = share.files(plan)
        for run, offset, record in share.start.cursors:
            yield run, open_file(partly_read[files[run].place], offset, record)
        for run in range(share.start.next_run, len(files)):
            extent = known and known[files[run].place].extent
            yield run, open_file(files[run], *extent or ())
        yield None


async def _send_file(
    outbox: Channel[Raw], io: IOContext, share: _Share, run: int, reader: RecordReader, skip: bool
) -> None:
    """Send a reader's records in order."""
    # A cursor is at the last record that was consumed. Go by its offset, not by a count, since that record
    # may have been damaged and so skipped.
    start = share.start
    consumed = next((cursor.offset for cursor in start.cursors if cursor.run == run and start.rows), None)

    async def next_batch() -> RecordBatch | None:
        lease = await io.memory.records.lease(0)
        if (chunk := await _next_chunk(io, reader)) is None:
            return None
        lease.grow(footprint(chunk))
        checksums, first = chunk.checksums(), int(chunk.offset == consumed)
        if first:
            check_content(zip([reader.file.name], start.checksums, [checksums.item(0)], strict=False), skip)
        after = partial(_after_record, share, run, chunk.base, chunk.starts, checksums, chunk.record, first)
        refs, size = RecordRefs.of([chunk]), (chunk.end - chunk.offset) / len(chunk)
        return RecordBatch(
            start.epoch, refs[first:] if first else refs, [reader.file.place], size, after, lease
        )

    while records := await next_batch():
        await send(outbox, records)
        del records  # Or its buffer would live on while the next is awaited.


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
    outbox: Channel[Raw], io: IOContext, shuffle: Shuffle, share: _Share, runs: Iterator[Run], skip: bool
) -> None:
    start = share.start
    active = deque(islice(runs, shuffle.interleave))
    next_run = max([start.next_run, *(run + 1 for run, _ in active)])

    async def next_window(position: Position) -> RecordBatch:
        nonlocal next_run
        lease = await io.memory.records.lease(0)
        cursors = tuple(Cursor(run, reader.offset, reader.record) for run, reader in active)
        position = replace(position, cursors=cursors, next_run=next_run)
        names, checksums = (
            [reader.file.name for _, reader in active],
            dict.fromkeys(cursor[:2] for cursor in cursors),
        )
        chunks: list[Chunk | CorruptRange] = []
        lost: list[CorruptRange] = []
        size, files = 0, []
        while active and size < shuffle.window_bytes:
            await lease.room()
            run, reader = active.popleft()
            before = reader.offset
            end = (before // BLOCK_BYTES + 1) * BLOCK_BYTES
            while reader.offset < end and (chunk := await _next_chunk(io, reader, end, lost)) is not None:
                if (run, chunk.offset) in checksums:
                    checksums[run, chunk.offset] = chunk.part(0, 1).checksums().item()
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
        check_content(zip(names, position.checksums, checksums.values(), strict=False), skip)
        position = replace(position, checksums=tuple(checksums.values()))
        position = check_window(position, count, str(lost[0].error()) if lost else None)
        seed = window_seed(shuffle, position.epoch, share.rank, position.window)
        refs = await shuffled_window(io, chunks, None, seed, slice(position.rows, None))
        after, first = partial(_after_rows, share, position), position.window == 0
        return window_item(io, position.epoch, refs, files, size / (count or 1), after, lease, first)

    while active:
        await send(outbox, await next_window(start))
        start = Position(start.epoch, window=start.window + 1)


def _after_record(
    share: _Share,
    run: int,
    base: int,
    starts: Ints,
    checksums: NDArray[np.uint32],
    record: int,
    first: int,
    rows: int,
) -> RecordPosition:
    """In file order, the window is the last record alone. So the state ignores the size of reads."""
    last = first + rows - 1
    cursors = (Cursor(run, base + starts.item(last), record + last),)
    return share.position_at(
        Position(
            share.start.epoch, cursors=cursors, next_run=run + 1, rows=1, checksums=(checksums.item(last),)
        )
    )


def _after_rows(share: _Share, start: Position, rows: int) -> RecordPosition:
    return share.position_at(replace(start, rows=start.rows + rows))
