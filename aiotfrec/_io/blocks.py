"""Reading the blocks that a plan asks for, and holding them to what the index says."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from .._errors import DataLossError
from .._format.framing.records import Chunk, CorruptRange
from .._order.blocks import BlockRead
from .._ragged import splits_of
from .._storage.files import File
from .metrics import log_skip
from .records import RecordReader, RecordReaders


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


class BlockRecords:
    """Collects the records of some blocks. A lost record keeps its place."""

    def __init__(self) -> None:
        self.pieces: list[Chunk | CorruptRange] = []
        self.files: list[int] = []  # of each piece that is a `Chunk`
        self.size = 0  # of the blocks, in bytes
        self.count = 0
        self._partly_kept: list[
            tuple[int, int, Sequence[int]]
        ] = []  # a block's first row, its rows, and those

    @classmethod
    def of(cls, reads: Sequence[BlockRead], chunks: Sequence[Chunk]) -> "BlockRecords":
        """Return blocks that were read whole, each into one chunk."""
        blocks = cls()
        blocks.pieces, blocks.files = list(chunks), [read.file for read in reads]
        *firsts, blocks.count = accumulate([read.count_ for read in reads], initial=0)
        blocks.size = sum([read.end - read.offset for read in reads])
        pairs = zip(firsts, reads, strict=True)
        blocks._partly_kept = [
            (at, read.count_, read.keep) for at, read in pairs if len(read.keep) < read.count_
        ]
        return blocks

    def keep(self) -> NDArray[np.bool_] | None:
        """Return a mask of the records that the reads keep; None for all."""
        if not self._partly_kept:
            return None
        mask = np.ones(self.count, bool)
        for first, count, keep in self._partly_kept:
            rows = mask[first : first + count]
            rows[:] = False
            rows[slice(keep.start, keep.stop, keep.step) if isinstance(keep, range) else keep] = True
        return mask

    def copies(self) -> list[Chunk]:
        """Return each row that is kept in a buffer of its own. There must be no corrupt range."""
        chunks = [piece for piece in self.pieces if isinstance(piece, Chunk)]
        firsts = splits_of(list(map(len, chunks)))
        rows = np.arange(self.count) if (keep := self.keep()) is None else np.flatnonzero(keep)
        owners = firsts.searchsorted(rows, "right") - 1
        pairs = zip(owners.tolist(), (rows - firsts[owners]).tolist(), strict=True)
        return [chunks[owner].part(row, row + 1).compact() for owner, row in pairs]

    async def add(self, read: BlockRead, reader: RecordReader) -> None:
        """Read a block. If it raises, the rows before the damage have been added."""
        pieces: list[Chunk | CorruptRange] = []
        try:
            while await reader.next(read.offset):
                pass
            while piece := await reader.next(read.end):
                pieces.append(piece)
        except DataLossError:
            found = sum(map(len, pieces))
            if found <= read.keep[-1]:
                self._extend(read._replace(keep=[row for row in read.keep if row < found]), pieces)
                raise
        else:
            pieces = _fitted(read, pieces, reader)
        finally:
            if read.end >= read.run_end:
                reader.close()
        self._extend(read, pieces)

    def _extend(self, read: BlockRead, pieces: list[Chunk | CorruptRange]) -> None:
        row = 0
        for piece in pieces:
            if isinstance(piece, Chunk):
                self.files.append(read.file)
            elif row in read.keep:
                log_skip(piece)
            row += len(piece)
        if len(read.keep) < row:
            self._partly_kept.append((self.count, row, read.keep))
        self.count += row
        self.pieces += pieces
        self.size += read.end - read.offset


def _fitted(
    read: BlockRead, pieces: list[Chunk | CorruptRange], reader: RecordReader
) -> list[Chunk | CorruptRange]:
    """Damage that is newer than the index can hide several records, or split one. Even that out."""
    found = sum(map(len, pieces))
    if not reader.last_corrupt and found == read.count_:
        return pieces
    corrupt = [index for index, piece in enumerate(pieces) if isinstance(piece, CorruptRange)]
    if not reader.last_corrupt or found - len(corrupt) > read.count_:
        raise DataLossError(
            f"the index counts {read.count_} records in the block here, but there are {found}; the file was "
            "changed in place, so delete its sidecar or its entry in the cache folder",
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
