"""A uniform shuffle of any number of rows, in bounded memory. Everything here blocks.

Each row gets a 64-bit key, a hash of the seed and the row's number, and the rows are sorted by key. So
the order depends on nothing else: not on how the rows came in batches, nor on the memory.

Rows that do not fit in memory are dealt into 256 buckets by the first byte of their keys. Each bucket is
then sorted in the same way, by the next byte. All buckets of one level share one scratch file, where each
segment points to the one before it in its bucket. So neither descriptors nor tables grow with the data.
"""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._options import MIB
from .._order.sort_keys import Keys, sort_keys
from .._writing.scratch import ScratchFile

B = TypeVar("B")

_MEMORY_BYTES = 64 * MIB  # Joining takes as much again. One level of buckets serves 256 times this.
_PIECE_BYTES = 4 * MIB  # of a batch that is given out, on average
_LARGE_ROW_BYTES = MIB  # From this size on, gathering rows makes a spill's writes no faster.
_ROW_OVERHEAD_BYTES, _BATCH_OVERHEAD_BYTES = 32, 1024  # a key and the sort's arrays; Python's objects
_BUCKETS = 256
_SEGMENT = struct.Struct("<3q")  # its rows; the offset and the size of the segment before it


class RowFormat(Protocol[B]):
    """What a shuffle must be able to do with batches of rows."""

    def count(self, batch: B) -> int: ...

    def size(self, batch: B) -> int:
        """Return the bytes that the batch takes in memory."""

    def join(self, batches: Sequence[B]) -> B: ...

    def take(self, batch: B, rows: NDArray[np.int64]) -> B: ...

    def dump(self, batch: B) -> list[memoryview]:
        """Return what `load` makes the batch from, once it is concatenated."""

    def load(self, data: memoryview, count: int) -> B: ...


class Shuffler(Generic[B]):
    """`add` all batches, take them from `shuffled`, and `close`. Scratch files go in `folder`."""

    def __init__(self, row_format: RowFormat[B], seed: int, folder: str) -> None:
        self._format, self._seed = row_format, seed
        self._sorter = _Sorter(row_format, folder, 0)
        self.rows = self.size = 0

    def add(self, batch: B) -> None:
        if count := self._format.count(batch):
            self._sorter.add(sort_keys(self.rows, count, self._seed), batch)
            self.rows += count
            self.size += self._format.size(batch)

    def shuffled(self) -> Iterator[B]:
        return self._sorter.sorted()

    def close(self) -> None:
        self._sorter.close()


class _Sorter(Generic[B]):
    """Sorts rows whose keys agree in their first `level` bytes. No two keys are equal."""

    def __init__(self, row_format: RowFormat[B], folder: str, level: int) -> None:
        self._format, self._folder, self._level = row_format, folder, level
        self._keys: list[Keys] = []
        self._batches: list[B] = []
        self._held_bytes = 0
        self._file: ScratchFile | None = None
        self._last_segments = [(0, 0)] * _BUCKETS  # offsets and sizes

    def add(self, keys: Keys, batch: B) -> None:
        size = self._format.size(batch) + len(keys) * _ROW_OVERHEAD_BYTES + _BATCH_OVERHEAD_BYTES
        large = size >= len(keys) * _LARGE_ROW_BYTES
        room = _MEMORY_BYTES // 2 if large else _MEMORY_BYTES  # The other steps hold such rows too.
        if self._batches and self._held_bytes + size > room:  # So a huge row is admitted alone.
            self._spill()
        self._keys.append(keys)
        self._batches.append(batch)
        self._held_bytes += size
        if self._file and large:
            self._spill()

    def sorted(self) -> Iterator[B]:
        if self._file:
            if self._batches:
                self._spill()
            for offset, size in self._last_segments:
                with contextlib.closing(_Sorter(self._format, self._folder, self._level + 1)) as bucket:
                    while size:
                        data = self._file.read(offset, size)
                        count, offset, size = _SEGMENT.unpack_from(data)
                        keys = np.frombuffer(data, np.uint64, count, _SEGMENT.size)
                        bucket.add(keys, self._format.load(data[_SEGMENT.size + keys.nbytes :], count))
                        del data, keys  # Or the last segment would stay in memory at each level.
                    yield from bucket.sorted()
        elif self._batches:
            keys, batch = self._release()
            pieces = min(1 + self._format.size(batch) // _PIECE_BYTES, len(keys))
            for rows in np.array_split(keys.argsort(), pieces):
                yield self._take(batch, rows)

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _take(self, batch: B, rows: NDArray[np.int64]) -> B:
        """A row that is alone may be huge, and needs no copy."""
        return batch if self._format.count(batch) == 1 else self._format.take(batch, rows)

    def _release(self) -> tuple[Keys, B]:
        """Return all that is held, and hold it no more."""
        keys, batch = np.concatenate(self._keys), self._format.join(self._batches)
        self._keys, self._batches, self._held_bytes = [], [], 0
        return keys, batch

    def _spill(self) -> None:
        file = self._file = self._file or ScratchFile(self._folder)
        keys, batch = self._release()
        buckets = (keys >> np.uint64(56 - 8 * self._level)).astype(np.uint8)
        ends = np.bincount(buckets, minlength=_BUCKETS).cumsum()
        for bucket, rows in enumerate(np.split(buckets.argsort(kind="stable"), ends[:-1])):
            if len(rows):
                start, header = file.size, _SEGMENT.pack(len(rows), *self._last_segments[bucket])
                file.append([header, keys[rows].data, *self._format.dump(self._take(batch, rows))])
                self._last_segments[bucket] = start, file.size - start
