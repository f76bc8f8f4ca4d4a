"""Files that appear under their names only when they are whole."""

import contextlib
import errno
import os
import stat

from .files import is_url, public
from .names import UNFINISHED_SUFFIX


class AtomicFile:
    """A file that gets its name only when whole: `write`, `finish`, then `publish` or `discard`."""

    def __init__(self, path: str) -> None:
        if is_url(path):
            raise ValueError(
                f"{public(path)}: only local and mounted files can be written; upload them afterwards"
            )
        _check_replaceable(path)
        folder, name = os.path.split(os.path.realpath(path))
        self._path = os.path.join(folder, name)
        self.temporary = os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}{UNFINISHED_SUFFIX}")
        try:
            self._file = open(self.temporary, "xb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None

    def write(self, data: bytes | bytearray) -> None:
        written = 0
        while written < len(data):
            written += self._file.write(data[written:] if written else data)

    def finish(self, durable: bool = True) -> None:
        with self._file:
            if durable:  # Or a crash could leave the name on a file with no content.
                os.fsync(self._file.fileno())

    def publish(self, path: str | None = None) -> None:
        """Give the finished file its name, or another in the same folder."""
        target = path or self._path
        _check_replaceable(target)
        with contextlib.suppress(OSError):
            os.chmod(self.temporary, stat.S_IMODE(os.stat(target).st_mode))
        os.replace(self.temporary, target)

    def abandon(self) -> None:
        """Close the file, but leave it where it is."""
        with contextlib.suppress(OSError):
            self._file.close()

    def discard(self) -> None:
        self.abandon()
        with contextlib.suppress(OSError):
            os.unlink(self.temporary)


def _check_replaceable(path: str) -> None:
    if os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, "Is a folder", path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path} is a device or a pipe; only regular files can be written")


def write_whole(path: str, data: bytes) -> None:
    """Write a small file that checks itself, and so need not be flushed to the disk."""
    file = AtomicFile(path)
    try:
        file.write(data)
        file.finish(durable=False)
        file.publish()
    except BaseException:
        file.discard()
        raise
