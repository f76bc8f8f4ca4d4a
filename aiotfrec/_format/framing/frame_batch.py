"""Batches of framed records, which can be joined and reordered with no Python for each record."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .records import Chunk

_SLICED_BYTES = 2048  # From this mean size on, slicing out each record costs less than copying it twice.


class FrameBatch(NamedTuple):
    """Framed records, back to back. Record i is `data[offsets[i] : offsets[i + 1]]`."""

    data: memoryview
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, chunk: Chunk) -> Self:
        return cls(chunk.data, np.append(chunk.starts, chunk.stop))

    @property
    def frames(self) -> memoryview:
        return self.data[self.offsets.item(0) : self.offsets.item(-1)]


class FrameRows:
    """How a shuffle handles `FrameBatch`es; see `_dataset.shuffle.RowFormat`."""

    def count(self, batch: FrameBatch) -> int:
        return len(batch.offsets) - 1

    def size(self, batch: FrameBatch) -> int:
        return len(batch.frames) + batch.offsets.nbytes

    def join(self, batches: Sequence[FrameBatch]) -> FrameBatch:
        if len(batches) == 1:
            return batches[0]
        sizes = np.concatenate([np.diff(batch.offsets) for batch in batches])
        return FrameBatch(memoryview(b"".join(batch.frames for batch in batches)), _offsets(sizes))

    def take(self, batch: FrameBatch, rows: NDArray[np.int64]) -> FrameBatch:
        starts, ends = batch.offsets[rows], batch.offsets[rows + 1]
        sizes = ends - starts
        offsets = _offsets(sizes)
        if offsets[-1] >= len(rows) * _SLICED_BYTES:
            spans = map(slice, starts.tolist(), ends.tolist())
            return FrameBatch(memoryview(b"".join(map(batch.data.__getitem__, spans))), offsets)
        # numpy moves only items of one width. Any record is covered by a head and a tail whose width is
        # the power of two below its size, so a few widths serve for all.
        data = np.empty(offsets[-1], np.uint8).data
        powers = np.frexp(sizes)[1] - 1
        for power in np.flatnonzero(np.bincount(powers)).tolist():
            width, which = 1 << power, np.flatnonzero(powers == power)
            source, target = _windows(batch.data, width), _windows(data, width)
            target[offsets[which]] = source[starts[which]]
            target[offsets[which + 1] - width] = source[ends[which] - width]
        return FrameBatch(data, offsets)

    def dump(self, batch: FrameBatch) -> list[memoryview]:
        return [np.diff(batch.offsets).data, batch.frames]

    def load(self, data: memoryview, count: int) -> FrameBatch:
        sizes = np.frombuffer(data, np.int64, count)
        return FrameBatch(data[sizes.nbytes :], _offsets(sizes))


def _offsets(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate(([0], sizes.cumsum()))


def _windows(data: memoryview, width: int) -> NDArray[Any]:
    """View the `width` bytes from each position on as one item."""
    return np.ndarray((len(data) - width + 1,), f"V{width}", data, strides=(1,))
