"""The blocking reads, in C and in Python."""

import errno
import os

import pytest

from aiotfrec._buffers import BufferPool
from aiotfrec._format.framing.frames import scan
from aiotfrec._native import backend
from aiotfrec._storage.files import ChangedError
from aiotfrec._storage.local.backend import LocalBackend
from aiotfrec._storage.local.descriptors import SharedDescriptor
from aiotfrec._storage.local.reads import FileReader
from aiotfrec._tasks.threads import DaemonPool

from support import flip, write

FRAME = 1016


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "d\xe4ta", [os.urandom(FRAME - 16) for _ in range(2000)])


async def listed(path):
    threads = DaemonPool("test")
    (file,), _ = await LocalBackend(threads, BufferPool(), 1 << 30).stat([str(path)])
    threads.shutdown()
    return file


def read(file, offset=0, size=None, descriptor=None):
    return FileReader(BufferPool(), 1 << 30).read_one((file, descriptor, offset, size or file.size), False)


@pytest.mark.parametrize("bypass_cache", [False, True])
async def test_each_range_gets_its_bytes(path, bypass_cache):
    file, ranges = await listed(path), [(0, 1), (5, 300_000), (FRAME, 1999 * FRAME), (2000 * FRAME - 3, 3)]
    descriptor = SharedDescriptor(file.location)
    reads = [(file, shared, *extent) for extent in ranges for shared in (None, descriptor)]
    buffers = []
    while left := reads[len(buffers) :]:
        buffers += FileReader(BufferPool(), 1 << 30).read(left, bypass_cache)[0]
    descriptor.close()
    content = path.read_bytes()
    assert [bytes(buffer.data) for buffer in buffers] == [content[at : at + size] for *_, at, size in reads]


@pytest.mark.skipif(backend != "native", reason="Python verifies all of a read at once")
@pytest.mark.parametrize("damage", [None, 300 * FRAME + 2, 258 * FRAME + 20, 1900 * FRAME + 500])
@pytest.mark.parametrize("offset", [0, 1, 3 * FRAME])
async def test_verifying_piece_by_piece_finds_what_one_scan_finds(path, offset, damage):
    if damage:
        flip(path, damage)
    data, (starts, *ending) = read(await listed(path), offset, 1950 * FRAME)
    expected_starts, *expected_ending = scan(data, -offset % FRAME, 1 << 30)
    assert (starts.tolist(), ending) == (expected_starts.tolist(), expected_ending)


@pytest.mark.parametrize("modified_ns", [0, -1, -(10**18) - 1, 10**19 + 7])
async def test_an_odd_modification_time_is_no_change(path, modified_ns):
    os.utime(path, ns=(0, modified_ns))
    assert read(await listed(path)).data == path.read_bytes()


async def test_a_missing_file(path):
    file = await listed(path)
    path.unlink()
    with pytest.raises(FileNotFoundError):
        read(file)


async def test_a_pipe_in_the_files_place_does_not_block(path):
    file = await listed(path)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(OSError, match=os.strerror(errno.ESPIPE)):
        read(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, 500_000), "its size went from 2032000 to 500000 bytes"),
        (lambda path: os.utime(path, (5, 5)), "modified or replaced"),
        (os.unlink, "it was deleted"),
    ],
)
async def test_a_change_under_an_open_descriptor(path, change, message):
    file = await listed(path)
    descriptor = SharedDescriptor(file.location)
    read(file, 0, 10, descriptor)
    change(path)
    with pytest.raises(FileNotFoundError if change is os.unlink else ChangedError, match=message):
        read(file, descriptor=descriptor)
    descriptor.close()


async def test_a_read_that_ends_early_is_an_error(path):
    with pytest.raises(OSError, match="the file ended at byte 2032000"):
        read(await listed(path), 2_000_000, 50_000)
