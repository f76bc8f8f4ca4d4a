import weakref

from aiotfrec._buffers import BufferPool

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
