"""Reading the blocks that a plan asks for, and holding them to what the index says."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter, itemgetter

import numpy as np
from numpy.typing import NDArray

from .._errors import DataLossError
from .._format.framing.records import Chunk, CorruptRange
from .._order.blocks import BlockRead
from .._ragged import splits_of
from .._storage.files import File
from .metrics import log_skip
from .records import RecordReader, RecordReaders

Pieces = list[Chunk | CorruptRange]


def open_blocks(
    readers: RecordReaders, files: Sequence[File], skip: bool = False
) -> Callable[[BlockRead], RecordReader]:
    """Return a function that gives each read the reader of its run, opened when the run is first seen."""
    unfinished: dict[int, RecordReader] = {}

    def reader_for(read: BlockRead) -> RecordReader:
        reader = unfinished.pop(read.run, None) or readers.open(
            files[read.file], read.offset, read.record, read.run_end, skip=skip
        )
        if read.end < read.run_end:
            unfinished[read.run] = reader
        return reader

    return reader_for


def in_file_order(reads: Sequence[BlockRead]) -> tuple[list[int], list[BlockRead]]:
    """Sort a window's reads by run, with each run cut at the window's end. Return their places too."""
    places = sorted(range(len(reads)), key=lambda place: reads[place].run)
    runs = [list(run) for _, run in groupby((reads[place] for place in places), attrgetter("run"))]
    return places, [read._replace(run_end=run[-1].end) for run in runs for read in run]


class BlockRecords:
    """Collects the records of some blocks, in any order. A lost record keeps its place."""

    def __init__(self) -> None:
        self._blocks: list[tuple[int, BlockRead, Pieces]] = []  # with their places
        self.size = 0  # of the blocks, in bytes
        self.count = 0

    @classmethod
    def of(cls, reads: Sequence[BlockRead], chunks: Sequence[Chunk]) -> "BlockRecords":
        """Return blocks that were read whole, each into one chunk."""
        blocks = cls()
        blocks._blocks = [(0, read, [chunk]) for read, chunk in zip(reads, chunks, strict=True)]
        blocks.count = sum([read.count_ for read in reads])
        blocks.size = sum([read.end - read.offset for read in reads])
        return blocks

    def laid_out(self) -> tuple[Pieces, list[int], NDArray[np.bool_] | None]:
        """Return all pieces; the file of each that is a `Chunk`; and a mask of the rows to keep, or None."""
        blocks = sorted(self._blocks, key=itemgetter(0))
        pieces = [piece for _, _, own in blocks for piece in own]
        files = [read.file for _, read, own in blocks for piece in own if isinstance(piece, Chunk)]
        if sum([len(read.keep) for _, read, _ in blocks]) == self.count:
            return pieces, files, None
        mask, first = np.ones(self.count, bool), 0
        for _, read, _ in blocks:
            if len(keep := read.keep) < read.count_:
                rows = mask[first : first + read.count_]
                rows[:] = False
                rows[slice(keep.start, keep.stop, keep.step) if isinstance(keep, range) else keep] = True
            first += read.count_
        return pieces, files, mask

    def copies(self) -> list[Chunk]:
        """Return each row that is kept in a buffer of its own. There must be no corrupt range."""
        pieces, _, keep = self.laid_out()
        chunks = [piece for piece in pieces if isinstance(piece, Chunk)]
        firsts = splits_of(list(map(len, chunks)))
        rows = np.arange(self.count) if keep is None else np.flatnonzero(keep)
        owners = firsts.searchsorted(rows, "right") - 1
        pairs = zip(owners.tolist(), (rows - firsts[owners]).tolist(), strict=True)
        return [chunks[owner].part(row, row + 1).compact() for owner, row in pairs]

    async def add(self, read: BlockRead, reader: RecordReader, place: int = 0) -> Pieces:
        """Read a block. If it raises, the rows before the damage have been added."""
        pieces: Pieces = []
        try:
            while await reader.next(read.offset):
                pass
            while piece := await reader.next(read.end):
                pieces.append(piece)
        except DataLossError:
            found = sum(map(len, pieces))
            if found <= read.keep[-1]:
                self._extend(read._replace(keep=[row for row in read.keep if row < found]), pieces, place)
                raise
        else:
            pieces = _fitted(read, pieces, reader)
        finally:
            if read.end >= read.run_end:
                reader.close()
        self._extend(read, pieces, place)
        return pieces

    def _extend(self, read: BlockRead, pieces: Pieces, place: int) -> None:
        row = 0
        for piece in pieces:
            if isinstance(piece, CorruptRange) and row in read.keep:
                log_skip(piece)
            row += len(piece)
        self._blocks.append((place, read if row == read.count_ else read._replace(count_=row), pieces))
        self.count += row
        self.size += read.end - read.offset


def _fitted(read: BlockRead, pieces: Pieces, reader: RecordReader) -> Pieces:
    """Damage that is newer than the index can hide several records, or split one. Even that out."""
    found = sum(map(len, pieces))
    if not reader.last_corrupt and found == read.count_:
        return pieces
    corrupt = [index for index, piece in enumerate(pieces) if isinstance(piece, CorruptRange)]
    if not reader.last_corrupt or found - len(corrupt) > read.count_:
        raise DataLossError(
            f"the index counts {read.count_} records in the block here, but there are {found}; the file was "
            "changed in place, so delete its sidecar and its entry in the cache folder",
            reader.file.path,
            read.record,
            read.offset,
        )
    if found > read.count_:
        dropped = set(corrupt[read.count_ - found :])
        pieces = [piece for index, piece in enumerate(pieces) if index not in dropped]
    else:
        at = corrupt[0] + 1 if corrupt and pieces[0].offset == read.offset else 0
        cause = pieces[at - 1] if at else reader.last_corrupt
        hidden = CorruptRange(
            cause.path, 0, cause.offset, cause.offset, "the record was in the same damaged range"
        )
        pieces[at:at] = [hidden] * (read.count_ - found)
    numbers = np.cumsum([read.record, *map(len, pieces)]).tolist()
    return [replace(piece, record=number) for piece, number in zip(pieces, numbers, strict=False)]
