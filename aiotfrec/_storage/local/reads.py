"""The blocking reads of local files. Each also verifies its records, while they are in the cache."""

import contextlib
import errno
import os
import time
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ..._buffers import BufferPool
from ..._format.framing.frames import Buffer, scan_ahead
from ..._native import backend, kernels
from ..files import ChangedError, File
from .batched_calls import call_serially
from .descriptors import SharedDescriptor, open_for_reading

# With its offset and size. Without a descriptor, the file is opened for this read alone.
Read: TypeAlias = tuple[File, SharedDescriptor | None, int, int]
Status: TypeAlias = tuple[int, int, int, int, int]  # size, mtime_ns, inode, ctime_ns and links

_PATIENCE_SECONDS = 0.1


class FileReader:
    """Reads exact ranges of the versions that were listed. Threads may share one."""

    def __init__(self, buffers: BufferPool, max_record_bytes: int) -> None:
        self._buffers, self._max_record_bytes = buffers, min(max_record_bytes, 1 << 62)

    def read(self, reads: Sequence[Read], bypass_cache: bool) -> tuple[list[Buffer], float]:
        """Make the reads in turn, but leave the rest if they are slow. Return the seconds taken too."""
        if backend == "native":
            return self._read_in_c(reads, bypass_cache)
        calls = [(*read, bypass_cache) for read in reads]
        return call_serially(self._read_in_python, calls, _PATIENCE_SECONDS)

    def read_one(self, read: Read, bypass_cache: bool) -> Buffer:
        return self.read([read], bypass_cache)[0][0]

    def _read_in_c(self, reads: Sequence[Read], bypass_cache: bool) -> tuple[list[Buffer], float]:
        """All reads take one turn at the GIL, and the wait for it is not counted as the storage's."""
        requests, deadline = [], time.perf_counter() + _PATIENCE_SECONDS
        with contextlib.ExitStack() as in_use:
            for file, descriptor, offset, size in reads:
                source = in_use.enter_context(descriptor) if descriptor else os.fsencode(file.location)
                requests.append((source, self._buffers.empty(size).data, offset))
                if descriptor and time.perf_counter() > deadline:  # Its first use opens it.
                    break
            outcomes = kernels.read_ranges(
                tuple(requests), self._max_record_bytes, bypass_cache, _PATIENCE_SECONDS
            )
        buffers, seconds = [], 0.0
        for read, (_, data, _), (filled, status, (starts, end, stop), took) in zip(
            reads, requests, outcomes, strict=False
        ):
            _check(read[0], status, read[2], read[3], filled)
            buffers.append(Buffer(data, (np.frombuffer(starts, np.int64), end, stop) if starts else None))
            seconds += took
        return buffers, seconds

    def _read_in_python(
        self, file: File, descriptor: SharedDescriptor | None, offset: int, size: int, bypass_cache: bool
    ) -> Buffer:
        with contextlib.ExitStack() as in_use:
            if descriptor:
                fd = in_use.enter_context(descriptor)
            else:
                in_use.callback(os.close, fd := open_for_reading(file.location))
            if bypass_cache and hasattr(os, "posix_fadvise"):
                os.posix_fadvise(fd, offset & ~4095, size + 8192, os.POSIX_FADV_DONTNEED)
            data, filled = self._buffers.empty(size).data, 0
            while filled < size and (count := os.preadv(fd, [data[filled:]], offset + filled)):
                filled += count
            _check(file, status_of(fd), offset, size, filled)
        return scan_ahead(data, self._max_record_bytes)


def status_of(fd: int) -> Status:
    status = os.fstat(fd)
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns, status.st_nlink


def check_unchanged(file: File, status: Status) -> None:
    """Give it the status after a read, so that no byte of another version gets by."""
    size, modified_ns, inode, changed_ns, links = status
    listed_inode, listed_changed_ns, listed_links = file.identity
    if size != file.size:
        raise ChangedError(f"its size went from {file.size} to {size} bytes")
    if str(modified_ns) != file.version:
        raise ChangedError("it was modified or replaced")
    if listed_links and not links and not os.path.exists(file.location):
        raise FileNotFoundError(errno.ENOENT, "it was deleted")
    # Some mounts make up inode numbers, so a new one alone means nothing.
    if (inode != listed_inode and changed_ns != listed_changed_ns) or (listed_links and not links):
        raise ChangedError("it was replaced")


def _check(file: File, status: Status, offset: int, size: int, filled: int) -> None:
    check_unchanged(file, status)
    if filled < size:
        raise OSError(errno.EIO, f"the file ended at byte {offset + filled} of {file.size}; did it shrink?")
