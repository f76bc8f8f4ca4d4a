"""Verified records, left in the buffers that they were read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._errors import DataLossError
from .._native import backend, kernels
from .frames import payload_at

HOLE = -1  # The ref of a lost record that keeps its place.


class Place(NamedTuple):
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
        return self.base + int(self.starts[0])

    @property
    def end(self) -> int:
        return self.base + self.stop

    def part(self, first: int, last: int) -> "Chunk":
        """Return the records from `first` up to, and without, `last`."""
        stop = int(self.starts[last]) if last < len(self.starts) else self.stop
        return Chunk(self.path, self.record + first, self.data, self.base, self.starts[first:last], stop)

    def compact(self) -> "Chunk":
        """Return the records in a buffer of their own, so that they keep no other bytes alive."""
        first = int(self.starts[0])
        data = memoryview(bytes(self.data[first : self.stop]))
        return Chunk(self.path, self.record, data, self.base + first, self.starts - first, len(data))


@dataclass(slots=True)
class Loss:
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
class Rows:
    """Records in any order. A ref is a chunk's index << 32 | a header's position in its buffer."""

    chunks: list[Chunk]
    refs: NDArray[np.int64]
    holes: bool = False  # whether any ref may be a HOLE
    buffers: list[memoryview] = field(default_factory=list)

    @classmethod
    def of(cls, pieces: Sequence[Chunk | Loss]) -> Self:
        """Return the pieces' records in order, with a hole for each loss."""
        chunks: list[Chunk] = []
        refs = []
        for piece in pieces:
            if isinstance(piece, Loss):
                refs.append(np.array([HOLE], np.int64))
            else:
                refs.append(piece.starts + (len(chunks) << 32) if chunks else piece.starts)
                chunks.append(piece)
        joined = refs[0] if len(refs) == 1 else np.concatenate([np.empty(0, np.int64), *refs])
        return cls(chunks, joined, len(chunks) < len(pieces), [chunk.data for chunk in chunks])

    def __len__(self) -> int:
        return len(self.refs)

    def __getitem__(self, which: slice | NDArray[np.int64] | NDArray[np.bool_]) -> "Rows":
        return Rows(self.chunks, self.refs[which], self.holes, self.buffers)

    def place(self, row: int) -> Place:
        index, position = divmod(int(self.refs[row]), 1 << 32)
        chunk = self.chunks[index]
        return Place(
            chunk.path, chunk.record + int(chunk.starts.searchsorted(position)), chunk.base + position
        )


def place_in(parts: Sequence[Rows], row: int) -> Place:
    """Say where a record came from, counting through all the parts."""
    for part in parts:
        if row < len(part):
            return part.place(row)
        row -= len(part)
    raise IndexError(row)


def payloads(parts: Sequence[Rows]) -> list[bytes]:
    """Copy out the payloads of rows that have no holes."""
    if backend == "native":
        return kernels.payloads([(part.buffers, part.refs) for part in parts])
    return list(map(bytes, payload_views(parts)))


def payload_views(parts: Sequence[Rows]) -> list[memoryview]:
    return [
        payload_at(part.buffers[ref >> 32], ref & 0xFFFFFFFF) for part in parts for ref in part.refs.tolist()
    ]
