"""Without an index: which files a rank reads in each epoch, and opening them ahead of need."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias, cast

from ..._format.framing.records import Chunk, CorruptRange
from ..._io.context import IOContext
from ..._io.decompress import with_compression
from ..._io.metrics import log_skip
from ..._io.records import RecordReader, RecordReaders
from ..._order.backlog import Backlog, RecordPosition, Shares
from ..._order.position import Position
from ..._order.shares import files_of_rank, rank_in_turn
from ..._storage.files import File
from ..planning import SourcePlan

Run: TypeAlias = tuple[int, RecordReader]  # a file's place in this rank's epoch, and its reader


class Share(NamedTuple):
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
        return (
            replace(self.inherited, legs=legs)
            if legs or self.inherited.taken
            else Position(self.inherited.next_epoch)
        )

    def files(self, plan: SourcePlan) -> list[File]:
        if plan.source.follow:
            return plan.files
        count, epoch, rank = len(plan.files), self.start.epoch, self.rank
        if plan.spec.is_row_stream:
            rank = rank_in_turn(count, self.world_size, rank, epoch)
        seed = plan.seed if plan.shuffle else None
        return [plan.files[i] for i in files_of_rank(count, self.world_size, rank, seed, epoch)]


def first_share(plan: SourcePlan, left: RecordPosition) -> Share:
    if isinstance(left, Position):
        return Share(left, plan.spec.rank, plan.spec.world_size, None)
    first = cast(Shares, left.legs[0])
    return Share(first.start, first.rank, first.world_size, left)


def shares_from(plan: SourcePlan, left: RecordPosition) -> Iterator[Share]:
    while _is_planned(plan, left):
        yield (share := first_share(plan, left))
        left = share.following()


def _is_planned(plan: SourcePlan, left: RecordPosition) -> bool:
    """Say whether a plan reaches the first share of `left`. That of a `Follow` has only one round."""
    if isinstance(start := plan.start.records, Backlog) and start.taken:
        return isinstance(left, Backlog) and len(left.legs) == len(start.legs)
    return plan.spec.epochs_end is None or left.epoch < plan.spec.epochs_end


async def partly_read(io: IOContext, plan: SourcePlan) -> dict[int, File]:
    """Return the files that have a cursor, by their places. Their compression cannot be told from there."""
    start, found = plan.start.records, []
    legs = start.legs if isinstance(start, Backlog) and not start.taken else ()
    for left in [Backlog((leg,), 0) for leg in legs] if legs else [start]:
        share = first_share(plan, left)
        files = share.files(plan) if share.start.cursors else []
        if any(cursor.run >= len(files) for cursor in share.start.cursors):
            raise ValueError("the state is damaged: it has a cursor in a file that does not exist")
        found += [files[cursor.run] for cursor in share.start.cursors]
    return {file.place: file for file in await with_compression(io, found)}


def open_runs(
    readers: RecordReaders, plan: SourcePlan, left: RecordPosition, resumed: Mapping[int, File]
) -> Iterator[Run | None]:
    """Yield each share's runs, then None. A file with a cursor is in `resumed`, or a job has begun it."""
    open_file, known = partial(readers.open, skip=plan.source.files.skip), plan.source.files.known
    for share in shares_from(plan, left):
        files = share.files(plan)
        for run, offset, record in share.start.cursors:
            yield run, open_file(resumed.get(files[run].place) or begun(files[run], offset), offset, record)
        for run in range(share.start.next_run, len(files)):
            extent = known and known[files[run].place].extent
            yield run, open_file(files[run], *extent or ())
        yield None


def begun(file: File, offset: int) -> File:
    """Return a file of which a job has taken the records before `offset`. Only a plain one has any."""
    return file.with_compression("none") if offset else file


async def next_chunk(
    io: IOContext, reader: RecordReader, limit: int | None = None, lost: list[str] | None = None
) -> Chunk | None:
    while isinstance(piece := await reader.next(limit), CorruptRange):
        log_skip(piece)
        io.metrics.skipped += 1
        if lost is not None:
            lost.append(str(piece.error()))
    if reader.deleted and lost is not None:
        lost.append(f"{reader.file.path} was deleted")
    return piece
