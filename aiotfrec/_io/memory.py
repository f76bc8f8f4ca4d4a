"""The one owner of a job's memory. docs/limits.md states the bound that follows from it."""

import math
from typing import Any

from .._buffers import Allowance, BufferPool, HeapAnchors
from .._format.framing.records import Chunk, CorruptRange
from .._native import backend, kernels
from .._options import KIB, MIB, Limits
from .._tasks.limiter import Budget

_FAST_READ_BYTES = 8 * MIB
_SLOW_READ_BYTES = 2 * MIB  # Less costs processor time. Some mounts serve the parts of more in turn.
_GROUP_BYTES = 4 * MIB  # Enough to make an executor call, which costs about 100 µs, cheap.
_JOB_BYTES = 16 * MIB  # Enough for the loop to wake only a few dozen times a second beside a trainer.
# A record's offset, its reference, and its place in a window's permutation; and a chunk's Python objects.
_RECORD_OVERHEAD_BYTES, _CHUNK_OVERHEAD_BYTES = 24, 512


class Memory:
    """Divides `Limits` into a budget for each thing in flight, and owns the pools that arrays come from.

    reads: bytes that were requested from storage, but not yet framed. See `read_ahead_bytes`.
    inflated: bytes that were decompressed, but not yet framed.
    records: framed records and shuffle windows, until they are decoded.
    groups: groups of decoded batches, until the caller has them. Each gets an `allowance`.
    row_groups: the group of rows that drains, and the one that fills.
    transformed: batches that are in the transform or past it, until the caller has them.
    """

    def __init__(self, limits: Limits, window_bytes: int = 0, whole: "Memory | None" = None) -> None:
        """One source of a row stream has budgets of its own, and the pools of the `whole` stream."""
        quarter = limits.buffer_bytes // 4
        # Reads and decodes are sized by this. Below 256 KiB each, they would cost more than they save.
        self._total: int = max(limits.buffer_bytes, min(4 * MIB, whole._total if whole else 0))
        # A source with a small share works less far ahead. The others keep the threads busy.
        ahead = 1 if whole and 8 * limits.buffer_bytes <= whole._total else 2
        self.reads = Budget(ahead * quarter)
        self.inflated = Budget(ahead * quarter // 2)
        self.files_inflated_ahead = limits.decoders * (ahead - 1)
        self.records = Budget(quarter + 2 * window_bytes)
        self.groups = Budget(limits.prefetch)
        self.transformed = Budget(limits.prefetch)
        self.group_bytes = min(_GROUP_BYTES, self._total // 16)  # what a group should take, raw or decoded
        if whole:  # Each group costs the loop the same time, however many sources there are.
            self.group_bytes = max(self.group_bytes, min(limits.buffer_bytes // 3, whole.group_bytes))
        # Jobs that read for themselves need no read-ahead, so their groups get the room of that too.
        spare = 3 * quarter // (limits.prefetch + 2)
        self.roomy_bytes = min(spare, _JOB_BYTES)
        self.row_groups = Budget(ahead)
        self.buffers: BufferPool = whole.buffers if whole else BufferPool(window_bytes + quarter)  # as read
        self.arrays: BufferPool = whole.arrays if whole else BufferPool()  # for batches
        keep_bytes = window_bytes + window_bytes // 4 + limits.prefetch * 2 * self.roomy_bytes
        self.heap: Any = whole.heap if whole else kernels.Heap(keep_bytes) if backend == "native" else None
        self._whole, self._window_bytes, self._jobs_read = whole, window_bytes, False
        self._heap_bytes = keep_bytes
        self.anchors: HeapAnchors = whole.anchors if whole else HeapAnchors()

    def read_by(self, jobs: bool) -> None:
        """Say who fills the windows. Only that one's pool may keep a window idle, or there would be three."""
        if self._whole:
            self._whole.read_by(jobs)
        elif jobs != self._jobs_read:
            self._jobs_read = jobs
            self.buffers.keep(0 if jobs else self._window_bytes + self._total // 4)
            self.heap.keep(min(self._heap_bytes, 1 << 62) if jobs else 8 * self.group_bytes)

    def read_ahead_bytes(self, width: int) -> int:
        """Return how far to read ahead. Plain files that are read one by one get the inflaters' share too."""
        return self.reads.limit + (0 if self.inflated.peak or width > 1 else self.inflated.limit)

    def read_bytes(self, width: int, fast: bool) -> int:
        """Return the size of one read, when `width` files are read side by side."""
        shared = max(self._total // (8 * width), 64 * KIB)  # Each open file holds on to a few reads.
        return max(min(_FAST_READ_BYTES if fast else _SLOW_READ_BYTES, self._total // 16, shared), 4 * KIB)

    def allowance(self, batches: int) -> Allowance:
        """Return what decoding a group may allocate. One batch cannot be split, so it may take any amount."""
        return Allowance(2 * self.group_bytes if batches > 1 else math.inf, self.arrays.empty, self.heap)

    def job_limit(self, roomy: bool) -> int:
        """Return what a job's group may take, unless it is one batch."""
        return self.roomy_bytes * roomy + 2 * self.group_bytes

    def close(self) -> None:
        self.buffers.close()
        self.arrays.close()
        self.anchors.close()
        if self.heap:
            self.heap.close()


def expected_footprint(size: int, record_bytes: float) -> int:
    """Return about what `size` bytes of records will take, if it is known how large they are."""
    return size + int(size / record_bytes * _RECORD_OVERHEAD_BYTES) if record_bytes else size


def footprint(piece: Chunk | CorruptRange) -> int:
    """Return what framed records take in memory. For tiny records, that is mostly their bookkeeping."""
    if isinstance(piece, CorruptRange):
        return _CHUNK_OVERHEAD_BYTES
    starts = piece.starts
    return piece.stop - starts.item(0) + starts.size * _RECORD_OVERHEAD_BYTES + _CHUNK_OVERHEAD_BYTES
