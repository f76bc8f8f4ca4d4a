"""The source stage without an index: whole files, one after another or interleaved into windows.

Plain files on a fast disk are left to jobs, and all others are read here. One way hands over to the other
with a position, as a resume does.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from typing import cast

import numpy as np
from numpy.typing import NDArray

from ..._format.framing.records import RecordRefs
from ..._io.context import IOContext
from ..._io.memory import footprint
from ..._io.ranges import FileRange
from ..._io.records import RecordReader, RecordReaders
from ..._order.backlog import Backlog, RecordPosition
from ..._order.blocks import Ints
from ..._order.fingerprint import check_content
from ..._order.position import Cursor, Position
from ..._storage.files import File
from ..._tasks.channel import Channel
from ..items import EpochEnd, Raw, RecordBatch
from ..planning import SourcePlan
from ..positions import RangeRecords
from .file_shares import Run, Share, begun, first_share, next_chunk, open_runs, partly_read, shares_from
from .ordering import RangeSender, job_policy, look_ahead, send
from .windows import WindowSender


async def read_files(outbox: Channel[Raw], io: IOContext, plan: SourcePlan) -> None:
    """Send the records of this rank's files, epoch after epoch, each followed by an `EpochEnd`."""
    source = _FileSource(outbox, io, plan, await partly_read(io, plan))
    left: RecordPosition | None = plan.start.records
    while left is not None:
        left = await source.by_jobs(left)
        left = None if left is None else await source.by_readers(left)


class _FileSource:
    """Each way of reading goes on from `left`, and returns where the other should, or None at the end."""

    def __init__(
        self, outbox: Channel[Raw], io: IOContext, plan: SourcePlan, resumed: Mapping[int, File]
    ) -> None:
        self._outbox, self._io, self._plan, self._resumed = outbox, io, plan, resumed
        self._skip, self._policy = plan.source.files.skip, job_policy(io, plan)
        self._ranges = RangeSender(outbox, io, plan, self._policy)
        for file in resumed.values():
            self._policy.note_read(0, file.compression)

    async def by_jobs(self, left: RecordPosition) -> RecordPosition | None:
        for share in shares_from(self._plan, left):
            if self._plan.shuffle:
                stopped = await self._windows(share).by_jobs(share.files(self._plan))
            else:
                stopped = await self._send_ranges(share)
            if stopped:
                return share.position_at(stopped)
            await self._end(share)
        return None

    async def by_readers(self, left: RecordPosition) -> RecordPosition | None:
        io, plan, shuffle = self._io, self._plan, self._plan.shuffle
        files = plan.files if isinstance(left, Backlog) else first_share(plan, left).files(plan)
        width = max(min(shuffle.interleave, len(files)), 1) if shuffle else 1
        with RecordReaders(io, width, compact=shuffle is not None) as readers:
            opened = look_ahead(
                open_runs(readers, plan, left, self._resumed), io, width, lambda run: run is None
            )
            for share in shares_from(plan, left):
                runs = (run for run in takewhile(bool, opened) if run)
                if stopped := await (
                    self._windows(share).by_readers(runs) if shuffle else self._send_files(share, runs)
                ):
                    return share.position_at(stopped)
                await self._end(share)
                if self._ranges.ready:
                    return share.following()
        return None

    def _windows(self, share: Share) -> WindowSender:
        assert self._plan.shuffle
        return WindowSender(
            self._outbox, self._io, self._plan.shuffle, share, self._policy, self._plan.source
        )

    async def _end(self, share: Share) -> None:
        epoch, start = share.start.epoch, self._plan.start.records
        resumed_within = isinstance(start, Position) and start.epoch == epoch and start != Position(epoch)
        await self._outbox.put(EpochEnd(epoch, not (resumed_within or share.inherited), share.following()))

    async def _send_files(self, share: Share, runs: Iterator[Run]) -> Position | None:
        for run, reader in runs:
            before = reader.offset
            while await _send_chunk(self._outbox, self._io, share, run, reader, None, self._skip):
                self._policy.note_read(reader.offset - before, reader.compression)
                if self._ranges.ready and reader.offset < reader.file.size:
                    return _at(share, Cursor(run, reader.offset, reader.record))
                before = reader.offset
            if self._ranges.ready:
                return Position(share.start.epoch, next_run=run + 1)
        return None

    async def _send_ranges(self, share: Share) -> Position | None:
        start, files, sender = share.start, share.files(self._plan), self._ranges
        if start.rows or not sender.ready:  # A reader must look at the record that was consumed last.
            return start
        sender.begin(start.epoch, partial(_after_ranges, share), partial(_reread, share, self._skip))
        fresh = (Cursor(run, 0, 0) for run in range(start.next_run, len(files)))
        for run, offset, first in chain(start.cursors, fresh):
            file, record = files[run], cast(int | None, first)
            while record is not None or offset < file.size:
                if not sender.ready:
                    end = await sender.settle()
                    offset, record = end if record is None else (offset, record)
                    return (
                        _at(share, Cursor(run, offset, record))
                        if offset <= file.size
                        else Position(start.epoch, next_run=run + 1)
                    )
                stop = min(offset + sender.room_bytes, file.size)
                # The count of a file's records is checked at an item's end.
                await sender.add(
                    FileRange(file, offset, stop, record, place=run),
                    stop < file.size or file.records is not None,
                )
                offset, record = stop, None
        await sender.flush()
        return None


def _at(share: Share, cursor: Cursor) -> Position:
    return Position(share.start.epoch, cursors=(cursor,), next_run=cursor.run + 1)


async def _send_chunk(
    outbox: Channel[Raw],
    io: IOContext,
    share: Share,
    run: int,
    reader: RecordReader,
    limit: int | None,
    skip: bool,
) -> bool:
    """Send a reader's next records, if there are any."""
    # A cursor is at the last record that was consumed. Go by its offset, not by a count, since that record
    # may have been damaged and so skipped.
    start = share.start
    consumed = next((cursor.offset for cursor in start.cursors if cursor.run == run and start.rows), None)
    lease = await io.memory.records.lease(0)
    if (chunk := await next_chunk(io, reader, limit)) is None:
        return False
    lease.grow(footprint(chunk))
    checksums, first = chunk.checksums(), int(chunk.offset == consumed)
    if first:
        check_content(zip([reader.file.name], start.checksums, [checksums.item(0)], strict=False), skip)
    after = partial(_after_chunk, share, run, chunk.base, chunk.starts, checksums, chunk.record, first)
    refs, size = RecordRefs.of([chunk]), (chunk.end - chunk.offset) / len(chunk)
    await send(
        outbox,
        RecordBatch(start.epoch, refs[first:] if first else refs, [reader.file.place], size, after, lease),
    )
    return True


async def _reread(
    share: Share, skip: bool, ranges: list[FileRange], outbox: Channel[Raw], io: IOContext
) -> tuple[int, int]:
    with RecordReaders(io) as readers:
        opened = (
            readers.open(begun(part.file, part.start), part.start, part.record or 0, skip=skip)
            for part in ranges
        )
        for part, reader in zip(ranges, look_ahead(opened, io, 1, lambda _: False), strict=True):
            limit = part.stop if part.stop < part.file.size else None
            while await _send_chunk(outbox, io, share, part.place, reader, limit, skip):
                limit = limit if reader.compression == "none" else None
        # A compressed or deleted file has been read to its end, which is past all of its other ranges.
        return (
            reader.offset if reader.compression == "none" and not reader.deleted else part.file.size + 1,
            reader.record,
        )


def _after_record(share: Share, cursor: Cursor, checksum: int) -> RecordPosition:
    """In file order, the window is the last record alone. So the state ignores the size of reads."""
    return share.position_at(replace(_at(share, cursor), rows=1, checksums=(checksum,)))


def _after_chunk(
    share: Share,
    run: int,
    base: int,
    starts: Ints,
    checksums: NDArray[np.uint32],
    record: int,
    first: int,
    rows: int,
) -> RecordPosition:
    last = first + rows - 1
    return _after_record(share, Cursor(run, base + starts.item(last), record + last), checksums.item(last))


def _after_ranges(share: Share, records: RangeRecords, rows: int) -> RecordPosition:
    part, offset, record, checksum = records.locate(rows - 1)
    return _after_record(share, Cursor(part.place, offset, record), checksum)
