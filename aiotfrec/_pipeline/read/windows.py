"""Without an index: shuffle windows, which take a block of each of some files in turn.

Readers fill one block by block. Jobs fill the same window at once, and are told in advance what it will need.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from ..._format.framing.records import Chunk, CorruptRange
from ..._io.context import IOContext
from ..._io.memory import expected_footprint, footprint
from ..._io.ranges import FileRange, JobPolicy, read_chunks
from ..._io.records import RecordReader
from ..._options import BLOCK_BYTES, GIB, Shuffle
from ..._order.backlog import RecordPosition
from ..._order.fingerprint import check_content
from ..._order.plan import window_seed
from ..._order.position import Cursor, Position, check_window
from ..._spec.source_spec import SourceSpec
from ..._storage.files import File
from ..._tasks.channel import Channel
from ..._tasks.limiter import Lease
from ..items import Raw, RecordBatch
from .file_shares import Run, Share, next_chunk
from .ordering import send, shuffled_window, window_item

_MOST_RECORD_BYTES = 4 * BLOCK_BYTES  # With larger ones, what a window needs of each file is hard to foresee.


@dataclass
class _Window:
    """The records of a window that begins at `start`, in the order in which they were taken."""

    start: Position
    names: list[str]  # of the cursors' files
    lease: Lease
    chunks: list[Chunk | CorruptRange] = field(default_factory=list)
    files: list[int] = field(default_factory=list)  # of each chunk
    lost: list[str] = field(default_factory=list)
    size: int = 0

    def __post_init__(self) -> None:
        self.checksums: dict[tuple[int, int], int | None] = dict.fromkeys(c[:2] for c in self.start.cursors)

    def note_checksum(self, run: int, chunk: Chunk) -> None:
        if (run, chunk.offset) in self.checksums:
            self.checksums[run, chunk.offset] = chunk.part(0, 1).checksums().item()


@dataclass
class WindowSender:
    """Sends the windows of one share. Each way of reading ends where the other should go on, if anywhere."""

    outbox: Channel[Raw]
    io: IOContext
    shuffle: Shuffle
    share: Share
    policy: JobPolicy
    source: SourceSpec

    async def by_readers(self, runs: Iterator[Run]) -> Position | None:
        start, active = self.share.start, deque(islice(runs, self.shuffle.interleave))
        next_run = max([start.next_run, *(run + 1 for run, _ in active)])
        while active:
            cursors = tuple(Cursor(run, reader.offset, reader.record) for run, reader in active)
            start = replace(start, cursors=cursors, next_run=next_run)
            if start.window > self.share.start.window and self.policy.ready:
                return start
            names = [reader.file.name for _, reader in active]
            window = _Window(start, names, await self.io.memory.records.lease(0))
            while active and window.size < self.shuffle.window_bytes:
                await window.lease.room()
                run, reader = active.popleft()
                if await self._add_block(window, run, reader):
                    active.append((run, reader))
                elif following := next(runs, None):
                    active.append(following)
                    next_run = following[0] + 1
            await send(self.outbox, await self._item(window, roomy=False))
            start = Position(start.epoch, window=start.window + 1)
            del window  # Or its buffers would live on while the next is awaited.
        return None

    async def by_jobs(self, files: list[File]) -> Position | None:
        start = self.share.start
        fresh = range(start.next_run, len(files))[: self.shuffle.interleave - len(start.cursors)]
        cursors = (*start.cursors, *(Cursor(run, 0, 0) for run in fresh))
        start = replace(start, cursors=cursors, next_run=start.next_run + len(fresh))
        while start.cursors:
            if not self.policy.ready:
                return start
            if not (following := await self._send_whole(start, files)):
                self.policy.note_given_back()
                return start
            start = following
        return None

    async def _add_block(self, window: _Window, run: int, reader: RecordReader) -> bool:
        before = reader.offset
        end = (before // BLOCK_BYTES + 1) * BLOCK_BYTES
        while reader.offset < end and (chunk := await next_chunk(self.io, reader, end, window.lost)):
            window.note_checksum(run, chunk)
            window.chunks.append(chunk)
            window.files.append(reader.file.place)
            window.lease.grow(footprint(chunk))
        window.size += reader.offset - before
        self.policy.note_read(reader.offset - before, reader.compression)
        return reader.offset > before

    async def _send_whole(self, start: Position, files: list[File]) -> Position | None:
        """Send one window, and return where the next begins. None if the jobs have given it back."""
        lanes: dict[int, _Lane] = {}
        turns = _take_turns(start, files, lanes, self.shuffle, self.policy.record_bytes)
        budget = self.io.memory.records
        lease = await budget.lease_whole(expected_footprint(turns.size, self.policy.record_bytes))
        while wanted := [lane for lane in lanes.values() if lane.wanted > lane.loaded]:
            chunks = await read_chunks(self.io, [lane.rest() for lane in wanted], _MOST_RECORD_BYTES)
            if chunks is None or not all(map(_Lane.add, wanted, chunks)):
                lease.release()
                return None
            self.policy.note_taken(sum(c.end - c.offset for c in chunks), sum(map(len, chunks)))
            turns = _take_turns(start, files, lanes, self.shuffle, self.policy.record_bytes)
        if any(not lane.file.size and lane.file.records for lane in lanes.values()):
            lease.release()
            return None
        lease.grow(sum(footprint(chunk) for lane in lanes.values() for chunk in lane.chunks) - lease.amount)
        window = _Window(start, [files[run].name for run, _, _ in start.cursors], lease, size=turns.size)
        window.chunks, window.files = list(turns.chunks), turns.files
        for run, _, _ in start.cursors:
            if lanes[run].turns:
                window.note_checksum(run, lanes[run].chunks[0])
        await send(self.outbox, await self._item(window, roomy=True))
        return Position(start.epoch, window=start.window + 1, cursors=turns.cursors, next_run=turns.next_run)

    async def _item(self, window: _Window, roomy: bool) -> RecordBatch:
        count, checksums = sum(map(len, window.chunks)), tuple(window.checksums.values())
        check_content(
            zip(window.names, window.start.checksums, checksums, strict=False), self.source.files.skip
        )
        damage = window.lost[0] if window.lost else None
        start = check_window(replace(window.start, checksums=checksums), count, damage, self.source.replays)
        seed = window_seed(self.shuffle, start.epoch, self.share.rank, start.window)
        refs = await shuffled_window(self.io, window.chunks, None, seed, slice(start.rows, None))
        after, record_bytes = partial(_after_rows, self.share, start), window.size / (count or 1)
        item = RecordBatch(start.epoch, refs, window.files, record_bytes, after, window.lease, True, roomy)
        return window_item(self.io, item, first=start.window == 0)


def _after_rows(share: Share, start: Position, rows: int) -> RecordPosition:
    return share.position_at(replace(start, rows=start.rows + rows))


class _Lane:
    """What jobs have read of one file for a window, and how far the window's turns have come in it."""

    def __init__(self, file: File, cursor: Cursor) -> None:
        self.file, self._cursor = file, cursor
        self.chunks: list[Chunk] = []
        _, self.loaded, self._next_record = cursor
        self.rewind()

    def rewind(self) -> None:
        self.run, self.offset, self.record = self._cursor
        self.wanted = self.turns = self._chunk = self._row = 0

    def rest(self) -> FileRange:
        return FileRange(self.file, self.loaded, min(self.wanted, self.loaded + GIB), self._next_record)

    def add(self, chunk: Chunk) -> bool:
        """False if the file has ended with other than the records that its metadata says."""
        self.chunks.append(chunk)
        self.loaded, self._next_record = chunk.end, chunk.record + len(chunk)
        return self.loaded < self.file.size or self.file.records in (None, self._next_record)

    def take(self, end: int, into: list[Chunk]) -> None:
        """Take the records that start before `end`, which must have been loaded."""
        while self.offset < end:
            chunk, first = self.chunks[self._chunk], self._row
            last = bisect_left(chunk.starts.data, end - chunk.base, first)
            into.append(part := chunk.part(first, last))
            self.offset, self.record = part.base + part.stop, self.record + last - first
            self._chunk, self._row = (self._chunk + 1, 0) if part.stop == chunk.stop else (self._chunk, last)
        self.turns += 1


@dataclass
class _Turns:
    chunks: list[Chunk]
    files: list[int]
    size: int
    cursors: tuple[Cursor, ...]
    next_run: int


def _take_turns(
    start: Position, files: list[File], lanes: dict[int, _Lane], shuffle: Shuffle, record_bytes: float
) -> _Turns:
    """Go through a window as `by_readers` would. Past what is loaded, it sets `wanted` by a forecast."""

    def lane_at(cursor: Cursor) -> _Lane:
        return lanes.get(cursor.run) or lanes.setdefault(cursor.run, _Lane(files[cursor.run], cursor))

    for lane in lanes.values():
        lane.rewind()
    active, next_run, size, least = deque(map(lane_at, start.cursors)), start.next_run, 0, int(record_bytes)
    chunks, places = list[Chunk](), list[int]()
    while active and size < shuffle.window_bytes:
        lane = active.popleft()
        before, file = lane.offset, lane.file
        if before >= file.size:
            if next_run < len(files):
                active.append(lane_at(Cursor(next_run, 0, 0)))
                next_run += 1
            continue
        end = min((before // BLOCK_BYTES + 1) * BLOCK_BYTES, file.size)
        if end <= lane.loaded:
            lane.take(end, chunks)
            places += [file.place] * (len(chunks) - len(places))
        else:
            lane.wanted, lane.offset = end, min(max(end, before + least), file.size)
        size += lane.offset - before
        active.append(lane)
    cursors = tuple(Cursor(lane.run, lane.offset, lane.record) for lane in active)
    return _Turns(chunks, places, size, cursors, next_run)
