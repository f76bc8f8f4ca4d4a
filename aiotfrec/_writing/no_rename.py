"""Writing on a mount that has no rename, such as Mountpoint for S3.

There a file is opened once, written in order, and uploaded when it is closed, even if that is because
its process was killed. Often it can never be deleted. So nothing is put on the mount until the content
is complete: it waits on the local disk, and is then copied to its name.
"""

import contextlib
import errno
import functools
import os
import tempfile
from typing import IO

from .._format.framing.frames import HEADER_BYTES, header_length
from .interrupts import with_clean_up
from .outputs import Ranges, errors_name, unfinished_name

_NO_RENAME = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EPERM}
_PIECE_BYTES = 120 << 10  # FUSE passes this much on in one request, so a kill cannot split it.


def can_rename(folder: str) -> bool:
    try:
        return _try_rename(os.path.abspath(folder), os.stat(folder).st_dev)
    except OSError:  # If the folder is at fault, creating the file says so under the file's name.
        return True


@functools.lru_cache(maxsize=1024)
def _try_rename(folder: str, device: int) -> bool:
    """Try it on an empty folder, which unlike a file such a mount keeps to itself and can remove."""
    probe, renamed = (os.path.join(folder, unfinished_name("probe")) for _ in range(2))

    def rename() -> bool:
        os.mkdir(probe)
        try:
            os.rename(probe, renamed)
        except OSError as error:
            return error.errno not in _NO_RENAME
        return True

    def remove() -> None:
        for path in (probe, renamed):
            with contextlib.suppress(OSError):
                os.rmdir(path)

    return with_clean_up(rename, remove)


class SpooledFile:
    """An `Output` that is appended to `spool`, and copied from there to its name.

    Several can share a spool, if each is finished before the next is made.
    """

    def __init__(self, path: str, spool: IO[bytes]) -> None:
        self._path, self._spool = path, spool
        self._start, self._size = spool.tell(), 0

    def write(self, data: bytes | bytearray) -> None:
        with errors_name(tempfile.gettempdir()):
            self._size += self._spool.write(data)

    def finish(self, durable: bool = True) -> None:
        with errors_name(tempfile.gettempdir()):
            self._spool.flush()

    def rename(self, path: str) -> None:
        self._path = os.path.join(os.path.dirname(self._path), os.path.basename(path))

    def publish(self, sample: Ranges = ()) -> list[bytes]:
        is_new = not os.path.exists(self._path)
        try:
            with open(self._path, "wb", buffering=0) as file:
                self._copy_to(file.fileno())
        except BaseException as error:
            if is_new:
                with contextlib.suppress(OSError):
                    os.unlink(self._path)
            if isinstance(error, OSError):
                error.filename = self._path
            if isinstance(error, PermissionError) and not is_new:
                error.add_note("The file exists. Mountpoint for S3 replaces one only with --allow-overwrite.")
            raise
        return [self._read(offset, size) for offset, size in sample]

    def discard(self) -> None:
        """The content goes when the spool is closed."""

    def abandon(self) -> None:
        self._spool.close()

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._spool.fileno(), min(size, self._size - offset), self._start + offset)

    def _copy_to(self, descriptor: int) -> None:
        copied = 0
        try:
            while copied < self._size:
                piece = self._read(copied, _PIECE_BYTES + HEADER_BYTES)
                # A file that a kill cut between two records would pass for whole, so no write ends there.
                on_boundary = header_length(piece, _PIECE_BYTES) is not None
                copied += os.write(descriptor, piece[: _PIECE_BYTES + on_boundary])
            os.fsync(descriptor)  # Only this is sure to report a failed upload.
        except BaseException:
            # Closing would upload the part so far. A write out of order makes Mountpoint abort instead,
            # and on a mount that accepts it, leaves a file that reads as damaged.
            with contextlib.suppress(OSError):
                os.pwrite(descriptor, b"\xff", self._size + 1)
            raise
