"""Verified records, left in the buffers that they were read into."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..._errors import DataLossError
from ..._native import backend, kernels
from .frames import payload_at

HOLE = -1  # The ref of a lost record that keeps its place.
_ONE_HOLE = np.array([HOLE], np.int64)


class Place(NamedTuple):
    """Where a record is: its file, its number there, and the offset of its header."""

    path: str
    record: int
    offset: int


@dataclass(slots=True)
class Chunk:
    """Consecutive records of one file, in one buffer."""

    path: str
    record: int  # the number of the first
    data: memoryview
    base: int  # the file offset of data[0]
    starts: NDArray[np.int64]  # where the headers are in data; never empty
    stop: int  # where the last record ends in data

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def offset(self) -> int:
        return self.base + self.starts.item(0)

    @property
    def end(self) -> int:
        return self.base + self.stop

    def part(self, first: int, last: int) -> "Chunk":
        """Return the records from `first` up to, and without, `last`."""
        stop = self.starts.item(last) if last < len(self.starts) else self.stop
        return Chunk(self.path, self.record + first, self.data, self.base, self.starts[first:last], stop)

    def checksums(self) -> NDArray[np.uint32]:
        """Return the checksum that is stored after each record's payload."""
        words = np.ndarray((self.stop - 3,), "<u4", self.data, strides=(1,))
        return np.asarray(words[np.append(self.starts[1:], self.stop) - 4])

    def compact(self) -> "Chunk":
        """Return the records in a buffer of their own, so that they keep no other bytes alive."""
        first = int(self.starts[0])
        data = memoryview(bytes(self.data[first : self.stop]))
        return Chunk(self.path, self.record, data, self.base + first, self.starts - first, len(data))


@dataclass(slots=True)
class CorruptRange:
    """A range of a file that holds no valid record. It counts as one record."""

    path: str
    record: int
    offset: int
    end: int
    problem: str
    checksum: int | None = None  # of the bytes as they were read, to compare a second read with

    def __len__(self) -> int:
        return 1

    def error(self) -> DataLossError:
        return DataLossError(self.problem, self.path, self.record, self.offset)


@dataclass(slots=True)
class RecordRefs:
    """Records in any order. A ref is a chunk's index << 32 | a header's position in its buffer."""

    chunks: list[Chunk]
    buffers: list[memoryview]  # of each chunk, as are the paths
    paths: list[str]
    refs: NDArray[np.int64]
    holes: bool  # whether any ref may be a HOLE

    @classmethod
    def of(cls, pieces: Sequence[Chunk | CorruptRange]) -> Self:
        """Return the pieces' records in order, with a hole for each corrupt range."""
        chunks = [piece for piece in pieces if isinstance(piece, Chunk)]
        if len(pieces) == len(chunks) == 1:
            refs = chunks[0].starts
        else:
            starts = [piece.starts if isinstance(piece, Chunk) else _ONE_HOLE for piece in pieces]
            is_chunk = np.array([part is not _ONE_HOLE for part in starts], bool)
            # `np.concatenate` would give up the GIL for each part.
            refs = np.frombuffer(bytearray().join([part.data for part in starts]), np.int64)
            refs += np.repeat((is_chunk.cumsum() - 1 << 32) * is_chunk, list(map(len, starts)) or 0)
        buffers, paths = [chunk.data for chunk in chunks], [chunk.path for chunk in chunks]
        return cls(chunks, buffers, paths, refs, len(chunks) < len(pieces))

    @classmethod
    def holes_only(cls, count: int) -> Self:
        return cls([], [], [], np.full(count, HOLE, np.int64), True)

    def __len__(self) -> int:
        return len(self.refs)

    def __getitem__(self, which: slice | NDArray[np.int64] | NDArray[np.bool_]) -> "RecordRefs":
        return self.with_refs(self.refs[which])

    def with_refs(self, refs: NDArray[np.int64]) -> "RecordRefs":
        """Return other records of the same chunks."""
        return RecordRefs(self.chunks, self.buffers, self.paths, refs, self.holes)

    def place(self, row: int) -> Place:
        index, position = divmod(int(self.refs[row]), 1 << 32)
        chunk = self.chunks[index]
        return Place(
            chunk.path, chunk.record + int(chunk.starts.searchsorted(position)), chunk.base + position
        )


def paths_of(paths: list[str], refs: NDArray[np.int64]) -> list[str]:
    """Return the paths of the chunks that some refs point into."""
    return [paths[index] for index in np.unique(refs[refs != HOLE] >> 32).tolist()]


def place_in(parts: Sequence[RecordRefs], row: int) -> Place:
    """Say where a record came from, counting through all the parts."""
    for part in parts:
        if row < len(part):
            return part.place(row)
        row -= len(part)
    raise IndexError(row)


def payloads(parts: Sequence[RecordRefs]) -> list[bytes]:
    """Copy out the payloads of rows that have no holes."""
    if backend == "native":
        return kernels.payloads([(part.buffers, part.refs) for part in parts])
    return list(map(bytes, payload_views(parts)))


def payload_views(parts: Sequence[RecordRefs]) -> list[memoryview]:
    return [
        payload_at(part.buffers[ref >> 32], ref & 0xFFFFFFFF) for part in parts for ref in part.refs.tolist()
    ]
