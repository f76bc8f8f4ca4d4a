import sys
import weakref

import pytest

import aiotfrec
from aiotfrec._buffers import BufferPool, HeapAnchors
from aiotfrec._io.memory import Memory

MIB = 1 << 20


def memory_of(array):
    return weakref.ref(array.base.obj)


def test_memory_is_reused_only_after_its_last_view():
    pool = BufferPool()
    first = pool.empty(MIB)
    address, view = first.ctypes.data, first[5:]
    del first
    second = pool.empty(MIB)
    assert second.ctypes.data != address
    del view
    assert pool.empty(MIB).ctypes.data == address


def test_a_full_pool_frees_as_much_as_a_new_size_needs_and_no_more():
    pool = BufferPool()
    idle = list(map(memory_of, [pool.empty(4 * MIB) for _ in range(8)]))
    assert all(memory() is not None for memory in idle)
    pool.empty(7 * MIB)
    assert sum(memory() is not None for memory in idle) == 6


@pytest.mark.parametrize(("size", "kept"), [(1000, 32), (MIB, 4), (5 * MIB, 0)])
def test_anchors_keep_the_latest_values_within_their_bounds(size, kept):
    anchors, values = HeapAnchors(), [bytes(size) for _ in range(40)]
    before = list(map(sys.getrefcount, values))
    list(map(anchors.add, values))
    after = list(map(sys.getrefcount, values))
    assert [new - old for new, old in zip(after, before, strict=True)] == [0] * (40 - kept) + [1] * kept


@pytest.mark.skipif(aiotfrec.backend != "native", reason="only the native back end has jobs")
def test_once_jobs_fill_the_windows_the_readers_pool_keeps_none():
    def idle_after_a_window():
        window = [memory.buffers.empty(8 << 20) for _ in range(16)]
        del window
        return memory.buffers._idle_bytes() >> 20

    memory = Memory(aiotfrec.Limits(), 128 << 20)
    assert idle_after_a_window() == 128
    memory.read_by(jobs=True)
    assert memory.buffers._idle_bytes() >> 20 == idle_after_a_window() == 32
    memory.read_by(jobs=False)
    assert idle_after_a_window() == 128
