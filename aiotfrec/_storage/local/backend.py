"""Files on a disk or a mount: unbuffered, positional reads, on daemon threads."""

import errno
import os
import stat
from collections.abc import Sequence

import aiofiles.os

from ..._buffers import BufferPool
from ..._format.framing.frames import Buffer
from ..._tasks.threads import DaemonPool
from ..files import Backend, Entry, File, Page, Request
from .batched_calls import call_in_parallel, call_serially, on_thread
from .descriptors import SharedDescriptor
from .mounts import object_store_devices
from .reads import FileReader, Read


class LocalBackend(Backend):
    """The back end for paths."""

    local = True

    def __init__(self, threads: DaemonPool, buffers: BufferPool, max_record_bytes: int) -> None:
        self._threads, self._reader = threads, FileReader(buffers, max_record_bytes)
        self._descriptors: dict[File, SharedDescriptor] = {}
        self._object_stores = object_store_devices()

    async def stat(self, paths: Sequence[str]) -> tuple[list[File | None], float]:
        return await on_thread(self._threads, call_serially, self._stat, [(path,) for path in paths], 0.01)

    async def stat_at_once(
        self, paths: Sequence[str], timeout_seconds: float | None
    ) -> tuple[list[File | Exception | None], float]:
        return await call_in_parallel(self._threads, self._stat, [(path,) for path in paths], timeout_seconds)

    async def list_page(self, folder: str, prefix: str, token: str | None) -> Page:
        # Names only: asking each entry what it is would be one slow request after another.
        names = await aiofiles.os.listdir(folder, executor=self._threads)  # type: ignore[call-overload]
        return Page([Entry(name, os.path.join(folder, name)) for name in names])

    async def read(self, requests: Sequence[Request], bypass_cache: bool) -> tuple[list[Buffer], float]:
        return await on_thread(self._threads, self._reader.read, self._reads(requests), bypass_cache)

    async def read_at_once(
        self, requests: Sequence[Request], bypass_cache: bool, timeout_seconds: float | None
    ) -> tuple[list[Buffer | Exception], float]:
        calls = [(read, bypass_cache) for read in self._reads(requests)]
        return await call_in_parallel(self._threads, self._reader.read_one, calls, timeout_seconds)

    def open_ahead(self, file: File) -> None:
        """If this fails, the first read tries again, and reports it."""
        if file not in self._descriptors and (descriptor := self._descriptor(file)):
            self._threads.post(descriptor.open)

    def stamp(self, file: File) -> str:
        """A copy can keep the modification time, but not the ctime. An object store has none."""
        return file.version if file.mount else f"{file.version} {file.identity[1]}"

    def forget(self, file: File) -> None:
        if descriptor := self._descriptors.pop(file, None):
            self._threads.post(descriptor.close)  # On a mount, even closing can block.

    async def aclose(self) -> None:
        for file in list(self._descriptors):
            self.forget(file)

    def _reads(self, requests: Sequence[Request]) -> list[Read]:
        return [
            (file, None if size == file.size else self._descriptor(file), offset, size)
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
            device=status.st_dev,
            modified=status.st_mtime,
        )
