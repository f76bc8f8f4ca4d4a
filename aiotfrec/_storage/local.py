"""Files on a disk or a mount: unbuffered, positional reads, on daemon threads."""

import contextlib
import errno
import os
import stat
from collections.abc import Sequence
from typing import Any

import aiofiles.os

from .._buffers import BufferPool
from .._format.frames import Buffer, scan_ahead
from .._tasks.threads import DaemonPool
from .atomic import write_whole
from .batched_calls import Calls, call_in_parallel, call_serially, on_thread
from .descriptors import SharedDescriptor, open_for_reading
from .files import ChangedError, Entry, File, Page, Request
from .mounts import object_store_devices


class LocalBackend:
    """The back end for paths. Each read also verifies its records, while they are in the cache."""

    local = True
    lists_files = False
    turn: contextlib.AbstractAsyncContextManager[Any] = contextlib.nullcontext()

    def __init__(self, threads: DaemonPool, buffers: BufferPool, max_record_bytes: int) -> None:
        self._threads, self._buffers, self._max_record_bytes = threads, buffers, max_record_bytes
        self._descriptors: dict[File, SharedDescriptor] = {}
        self._object_stores = object_store_devices()

    async def stat(self, paths: Sequence[str]) -> tuple[list[File | None], float]:
        return await call_serially(self._threads, self._stat, [(path,) for path in paths], 0.01)

    async def stat_at_once(
        self, paths: Sequence[str], timeout_seconds: float | None
    ) -> tuple[list[File | Exception | None], float]:
        return await call_in_parallel(self._threads, self._stat, [(path,) for path in paths], timeout_seconds)

    async def list_page(self, folder: str, prefix: str, token: str | None) -> Page:
        # Names only: asking each entry what it is would be one slow request after another.
        names = await aiofiles.os.listdir(folder, executor=self._threads)  # type: ignore[call-overload]
        return Page([Entry(name, os.path.join(folder, name)) for name in names])

    async def read(self, requests: Sequence[Request], bypass_cache: bool) -> tuple[list[Buffer], float]:
        return await call_serially(self._threads, self._read, self._reads(requests, bypass_cache), 0.1)

    async def read_at_once(
        self, requests: Sequence[Request], bypass_cache: bool, timeout_seconds: float | None
    ) -> tuple[list[Buffer | Exception], float]:
        return await call_in_parallel(
            self._threads, self._read, self._reads(requests, bypass_cache), timeout_seconds
        )

    async def write(self, path: str, data: bytes) -> None:
        await on_thread(self._threads, write_whole, path, data)

    def open_ahead(self, file: File) -> None:
        """If this fails, the first read tries again, and reports it."""
        if file not in self._descriptors and (descriptor := self._descriptor(file)):
            self._threads.post(descriptor.open)

    def forget(self, file: File) -> None:
        if descriptor := self._descriptors.pop(file, None):
            self._threads.post(descriptor.close)  # On a mount, even closing can block.

    async def aclose(self) -> None:
        for file in list(self._descriptors):
            self.forget(file)

    def _reads(self, requests: Sequence[Request], bypass_cache: bool) -> Calls:
        return [
            (file, None if size == file.size else self._descriptor(file), offset, size, bypass_cache)
            for file, offset, size in requests
        ]

    def _descriptor(self, file: File) -> SharedDescriptor | None:
        """Return the descriptor that stays open for a file. Without one, each read opens and closes it."""
        if file not in self._descriptors and (descriptor := SharedDescriptor.if_allowed(file.location)):
            self._descriptors[file] = descriptor
        return self._descriptors.get(file)

    def _stat(self, path: str) -> File | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_folder = stat.S_ISDIR(status.st_mode)
        if not is_folder and not stat.S_ISREG(status.st_mode):
            raise OSError(errno.ESPIPE, "not a regular file; pipes and devices cannot be read by offset")
        location = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        identity = status.st_ino, status.st_ctime_ns, status.st_nlink
        return File(
            path,
            location,
            location,
            self,
            status.st_size,
            str(status.st_mtime_ns),
            is_folder,
            identity,
            mount=self._object_stores.get(status.st_dev),
        )

    def _read(
        self, file: File, descriptor: SharedDescriptor | None, offset: int, size: int, bypass_cache: bool
    ) -> Buffer:
        if descriptor:
            with descriptor as fd:
                return self._read_from(fd, file, offset, size, bypass_cache)
        fd = open_for_reading(file.location)
        try:
            return self._read_from(fd, file, offset, size, bypass_cache)
        finally:
            os.close(fd)

    def _read_from(self, fd: int, file: File, offset: int, size: int, bypass_cache: bool) -> Buffer:
        if bypass_cache and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(fd, offset & ~4095, size + 8192, os.POSIX_FADV_DONTNEED)
        buffer, filled = self._buffers.empty(size).data, 0
        while filled < size and (count := os.preadv(fd, [buffer[filled:]], offset + filled)):
            filled += count
        check_unchanged(file, os.fstat(fd))  # After the read, so that no byte of another version gets by.
        if filled < size:
            raise OSError(
                errno.EIO, f"the file ended at byte {offset + filled} of {file.size}; did it shrink?"
            )
        return scan_ahead(buffer, self._max_record_bytes)


def check_unchanged(file: File, status: os.stat_result) -> None:
    inode, changed_ns, links = file.identity
    if status.st_size != file.size:
        raise ChangedError(f"its size went from {file.size} to {status.st_size} bytes")
    if str(status.st_mtime_ns) != file.version:
        raise ChangedError("it was modified or replaced")
    # Some mounts make up inode numbers, so a new one alone means nothing.
    if (status.st_ino != inode and status.st_ctime_ns != changed_ns) or (links and not status.st_nlink):
        raise ChangedError("it was replaced or deleted")
