"""The user's folder of indexes. Every method blocks, and none fails: a cache only saves time."""

import contextlib
import fcntl
import hashlib
import os
import sys
from collections.abc import Sequence

from .._errors import logger
from .._format.framing.index import SIDECAR_SUFFIX
from .._storage.files import File

_FIRST_BYTES = 4096


def cache_folder() -> str:
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual)
    return os.environ.get("AIOTFREC_CACHE_DIR") or os.path.join(base, "aiotfrec")


class IndexCache:
    """Stores indexes by file name, with a lock file for each that some process is building."""

    def __init__(self) -> None:
        self._folder = cache_folder()
        self._locks: dict[File, int] = {}
        self._warned = self._closed = False

    def load(self, file: File) -> bytes:
        try:
            fd = os.open(self._path(file), os.O_RDONLY)  # `open` makes twice the calls.
            try:
                data = os.read(fd, _FIRST_BYTES)
                return data if len(data) < _FIRST_BYTES else data + os.read(fd, os.fstat(fd).st_size)
            finally:
                os.close(fd)
        except OSError:
            return b""

    def store(self, entries: Sequence[tuple[File, bytes]]) -> None:
        try:
            os.makedirs(self._folder, exist_ok=True)
            for file, data in entries:
                with open(self._path(file), "wb") as entry:  # A torn one fails its checksum.
                    entry.write(data)
        except OSError as error:
            if not self._warned:
                self._warned = True
                logger.warning(
                    "indexes cannot be kept in %s, so they are built anew each time: %s", self._folder, error
                )

    def claim(self, file: File) -> bool:
        """Say whether to build this index now; not if another process is at it.

        The system drops the claim if the process dies.
        """
        try:
            os.makedirs(self._folder, exist_ok=True)
            fd = os.open(self._path(file) + ".lock", os.O_CREAT | os.O_RDWR, 0o666)
        except OSError:
            return True
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(fd)
            return not isinstance(error, BlockingIOError)
        self._locks[file] = fd
        if self._closed:
            self.release(file)
        return True

    def release(self, file: File) -> None:
        if (fd := self._locks.pop(file, None)) is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._path(file) + ".lock")  # At worst, two then build the same index.
            os.close(fd)

    def close(self) -> None:
        self._closed = True
        for file in list(self._locks):
            self.release(file)

    def _path(self, file: File) -> str:
        name = os.path.normpath(file.location) if file.backend.local else file.path
        return (
            f"{self._folder}/{hashlib.blake2b(os.fsencode(name), digest_size=16).hexdigest()}{SIDECAR_SUFFIX}"
        )
