"""Room on a disk for a job's intermediate data. Everything here blocks."""

import os
import tempfile
from collections.abc import Iterable

import numpy as np

from .._storage.local.mounts import object_store_devices
from .._storage.urls import local_path
from .no_rename import can_rename


def scratch_folder(output: str) -> str:
    """Choose the folder of `output`, where there has to be room anyway, if that is on a disk."""
    if path := local_path(output):
        folder = os.path.dirname(path) or "."
        if os.stat(folder).st_dev not in object_store_devices() and can_rename(folder):
            return folder
    return os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often in memory.


class ScratchFile:
    """A file to append to and read anywhere. It has no name, so not even a kill leaves it behind."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.size = 0
        try:
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder, prefix=".")  # noqa: SIM115
        except OSError as error:
            raise self._named(error) from None

    def append(self, parts: Iterable[bytes | memoryview]) -> None:
        try:
            for part in parts:
                rest = memoryview(part).cast("B")
                while rest:
                    written = self._file.write(rest)
                    self.size, rest = self.size + written, rest[written:]
        except OSError as error:
            raise self._named(error) from None

    def read(self, offset: int, size: int) -> memoryview:
        rest = data = np.empty(size, np.uint8).data
        while rest:  # One call moves at most 2 GiB.
            done = os.preadv(self._file.fileno(), [rest], offset + size - len(rest))
            if not done:
                raise OSError(f"a scratch file in {self._folder} has lost its end")
            rest = rest[done:]
        return data

    def close(self) -> None:
        self._file.close()

    def _named(self, error: OSError) -> OSError:
        return OSError(error.errno, f"{error.strerror} (for a scratch file)", self._folder)
