"""Local and mounted files that appear under their names only when they are whole."""

import contextlib
import errno
import io
import os
import stat
import tempfile
import threading
from collections.abc import Iterable
from typing import IO

from .._listing.names import UNFINISHED_SUFFIX
from .._options import MIB
from .._storage.local.mounts import object_store_devices
from .._storage.urls import is_url, local_path, public
from .interrupts import see_through
from .locks import Claim, FileLock, lock_name
from .no_rename import SpooledFile, can_rename
from .outputs import Lock, Ranges, Step, errors_name, unfinished_name


class AtomicFile:
    """An `Output` that is written under a hidden name, and then renamed. Until then it is in `pending`."""

    def __init__(self, path: str, pending: set["AtomicFile"]) -> None:
        self._folder = os.path.dirname(path)
        folder, name = os.path.split(os.path.realpath(path))
        self._path = os.path.join(folder, name)
        self._temporary = os.path.join(folder, unfinished_name(name))
        self._file: IO[bytes] = io.BytesIO()
        self._pending = pending
        pending.add(self)  # Before the file is there, in case Ctrl-C comes right after.
        with errors_name(path):
            self._file = open(self._temporary, "xb", buffering=0)  # noqa: SIM115

    def write(self, data: bytes | bytearray) -> None:
        written = 0
        with errors_name(self._path):
            while written < len(data):
                written += self._file.write(data[written:] if written else data)

    def finish(self, durable: bool = True) -> None:
        with errors_name(self._path), self._file:
            if durable:  # Or a crash could leave the name on a file with no content.
                os.fsync(self._file.fileno())

    def rename(self, path: str) -> None:
        self._path = os.path.join(self._folder, os.path.basename(path))
        self._prepare_to_replace()

    def publish(self, sample: Ranges = ()) -> list[bytes]:
        pieces = []
        if sample:
            with open(self._temporary, "rb") as file:
                pieces = [os.pread(file.fileno(), size, offset) for offset, size in sample]
        self._prepare_to_replace()
        os.replace(self._temporary, self._path)
        self._pending.discard(self)
        return pieces

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.abandon())
        self._pending.discard(self)

    def abandon(self) -> str:
        with contextlib.suppress(OSError):
            self._file.close()
        return self._temporary

    def _prepare_to_replace(self) -> None:
        _check_replaceable(self._path)
        with contextlib.suppress(OSError):
            os.chmod(self._temporary, stat.S_IMODE(os.stat(self._path).st_mode))


class LocalDestination:
    """The folder of `path`, on a disk or a mount, as a `Destination`."""

    def __init__(self, path: str) -> None:
        # Fixed now, since the program may change its working directory while it writes.
        self._start = "" if os.path.isabs(local_path(path) or "") else os.getcwd()
        self._folder = os.path.dirname(self._absolute(path))
        self._spool: IO[bytes] | None = None  # One for all files, since descriptors are limited.
        self._pending: set[AtomicFile] = set()
        self.interrupted = threading.Event()

    def create(self, path: str, provisional: bool = False) -> AtomicFile | SpooledFile:
        path = self._absolute(path)
        _check_replaceable(path)
        if can_rename(os.path.dirname(os.path.realpath(path))):
            return AtomicFile(path, self._pending)
        self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
        return SpooledFile(path, self._spool)

    def write_small(self, path: str, data: bytes) -> None:
        file = self.create(path)
        file.write(data)
        file.finish(durable=False)
        file.publish()

    def exists(self, path: str) -> bool:
        return os.path.lexists(self._absolute(path))

    def remove(self, path: str) -> None:
        os.unlink(self._absolute(path))

    def lock(self, prefix: str) -> Lock:
        prefix = self._absolute(prefix)
        claim = Claim(self, prefix, lambda: LocalDestination(prefix))
        if not self.can_undo():  # A file to lock could never be deleted.
            return FileLock(self._folder, claim)
        if os.stat(self._folder).st_dev in object_store_devices():  # Its `flock` reaches no other machine.
            return claim
        return FileLock(os.path.join(self._folder, lock_name(prefix) + UNFINISHED_SUFFIX), claim)

    def can_undo(self) -> bool:
        return can_rename(self._folder)

    def back_up(self, path: str, backup: str, keep: bool) -> None:
        path, backup = self._absolute(path), self._absolute(backup)
        _check_replaceable(path)
        with contextlib.suppress(OSError):  # Mounts of object stores have no hard links.
            return os.link(path, backup, follow_symlinks=False)
        if not keep:
            return os.rename(path, backup)
        copy = self.create(backup)
        with open(path, "rb") as file:
            while piece := file.read(MIB):
                copy.write(piece)
        copy.finish()
        copy.publish()

    def clean_up(self, steps: Iterable[Step], count: int) -> bool:
        try:
            for path, backup in steps:
                with contextlib.suppress(FileNotFoundError):
                    if backup:
                        os.replace(self._absolute(backup), self._absolute(path))
                    self.remove(backup or path)  # Renaming one link of a file onto another leaves both.
        except OSError:
            return False
        return True

    def locate(self, path: str) -> str:
        with contextlib.suppress(FileNotFoundError):  # The working directory may have been deleted.
            if not self._start or self._start == os.getcwd():
                return path
        return self._absolute(path)

    def make_folder(self) -> None:
        os.makedirs(self._folder, exist_ok=True)

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return os.listdir(self._folder)
        return []

    def temporary_folder(self) -> str:
        # Beside the output, where there is known to be room, if the file system is a full one.
        return self._folder if can_rename(self._folder) else tempfile.gettempdir()

    def interrupt(self) -> None:
        self.interrupted.set()

    def close(self) -> None:
        see_through(self._discard)

    def _discard(self) -> None:
        for file in list(self._pending):
            file.discard()
        if self._spool:
            with contextlib.suppress(OSError):
                self._spool.close()

    def _absolute(self, path: str) -> str:
        return os.path.join(self._start, local_path(path) or "")


def _check_replaceable(path: str) -> None:
    try:
        mode = os.stat(path).st_mode  # once, since another writer may be replacing it
    except OSError:
        return
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "Is a folder", path)
    if not stat.S_ISREG(mode):
        raise ValueError(f"{path} is a device or a pipe; only regular files can be written")


def write_whole(path: str, data: bytes) -> None:
    """`write_small`, for a path on a disk or a mount."""
    if is_url(path):
        raise ValueError(f"{public(path)}: only a local or mounted file can be written here")
    with contextlib.closing(LocalDestination(path)) as destination:
        destination.write_small(path, data)
