"""Recycling memory. Page faults on fresh memory would cost up to half of the speed."""

import contextlib
import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ._ragged import Array

_SMALLEST_BYTES = 64 * 1024  # malloc recycles smaller blocks well by itself.
_IDLE_BYTES = 32 * 1024 * 1024
_ANCHORS, _ANCHOR_BYTES = 32, 4 * 1024 * 1024


class BufferPool:
    """Hands out arrays, and takes their memory back when the last view of one is gone.

    Nobody returns an array by hand, so memory that a caller, a tensor or an abandoned
    read still refers to is never reused. Any thread may use the pool. It has no lock,
    because memory comes back in the middle of whatever a thread is doing.
    """

    def __init__(self, turnover_bytes: int = 0) -> None:
        """`turnover_bytes` come back all at once and are soon needed again, as a window's are."""
        self._keep_bytes = _IDLE_BYTES + turnover_bytes
        self._idle: dict[int, list[Array]] = {}
        self._lent: dict[int, tuple[weakref.ref[Array], Array]] = {}

    def empty(self, shape: int | tuple[int, ...], dtype: Any = np.uint8) -> Array:
        dtype = np.dtype(dtype)
        count = shape if isinstance(shape, int) else math.prod(shape)
        size = count * dtype.itemsize
        if not _SMALLEST_BYTES <= size <= _IDLE_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # Going through a memoryview makes numpy treat `lease` as the base of all its views.
        lease = np.frombuffer(memory.data, dtype, count)
        watch = weakref.ref(lease, self._take_back)
        self._lent[id(watch)] = watch, memory
        return lease if isinstance(shape, int) else lease.reshape(shape)

    def keep(self, turnover_bytes: int) -> None:
        """Change that figure, and free what is idle beyond it."""
        self._keep_bytes = _IDLE_BYTES + turnover_bytes
        self._free(self._idle_bytes() - self._keep_bytes)

    def close(self) -> None:
        """Free the idle memory, and let what is lent be freed as usual."""
        self._lent.clear()
        self._idle.clear()

    def _idle_bytes(self) -> int:
        """Count anew each time. Without the GIL, a running total would lose updates, and drift for good."""
        return sum([size * len(kept) for size, kept in self._idle.copy().items()])

    def _take(self, size: int) -> Array:
        step = 1 << (size.bit_length() - 5)  # Sixteen sizes for each doubling.
        rounded = -(-size // step) * step
        # Groups of variable-length rows differ in size, so take the best fit up to half as large again.
        for candidate in range(rounded, size + size // 2, step):
            try:
                return self._idle[candidate].pop()
            except (KeyError, IndexError):
                continue
        if self._idle_bytes() + size > _IDLE_BYTES:  # Full of sizes that nobody wants.
            self._free(rounded)
        return np.empty(rounded, np.uint8)

    def _free(self, size: int) -> None:
        """Free at least this much, if so much is idle."""
        for kept in self._idle.copy().values():
            with contextlib.suppress(IndexError):
                while size > 0:
                    size -= len(kept.pop())

    def _take_back(self, watch: weakref.ref[Array]) -> None:
        entry = self._lent.pop(id(watch), None)
        if entry and self._idle_bytes() + (size := len(entry[1])) <= self._keep_bytes:
            self._idle.setdefault(size, []).append(entry[1])


class AllowanceExceededError(Exception):
    """Decoding would take more than its `Allowance`, so fewer records must be decoded at a time."""


class Allowance:
    """Counts what one decode takes, before it is allocated, and refuses to go past `limit_bytes`."""

    def __init__(
        self, limit_bytes: float = math.inf, empty: Callable[..., Array] = np.empty, heap: Any = None
    ) -> None:
        """Arrays come from `empty`, and those of a native job from `heap`."""
        self._limit_bytes, self._empty, self.heap = limit_bytes, empty, heap
        self.used_bytes = 0  # with a charge that was refused

    @property
    def room_bytes(self) -> float:
        return self._limit_bytes - self.used_bytes

    def reset(self) -> None:
        """Start anew, after all that was charged has been dropped."""
        self.used_bytes = 0

    def charge(self, size: int) -> None:
        """Count memory that does not come from `empty`: Python objects, and copies that are made later."""
        self.used_bytes += size
        if self.used_bytes > self._limit_bytes:
            raise AllowanceExceededError

    def empty(self, shape: int | tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        self.charge((shape if isinstance(shape, int) else math.prod(shape)) * dtype.itemsize)
        return self._empty(shape, dtype)


class HeapAnchors:
    """Keeps a few recent `bytes` objects alive, so that malloc recycles the memory of the others.

    They cannot come from a pool. When a batch of them is dropped, glibc gives the top of its
    heap back to the system, as far down as the last block in use, and faults it in again
    for the next batch. The last value of a decode task lies at that top.
    """

    def __init__(self) -> None:
        self._kept: deque[bytes] = deque(maxlen=_ANCHORS)

    def add(self, value: bytes) -> None:
        self._kept.append(value)
        while sum(map(len, self._kept)) > _ANCHOR_BYTES:
            self._kept.popleft()

    def close(self) -> None:
        self._kept.clear()
