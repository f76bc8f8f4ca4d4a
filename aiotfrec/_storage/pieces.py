"""The folder of a `Cache`. Every method blocks; threads and processes may share the folder.

    FILE/VERSION.STRETCH/OFFSET-SIZE     a piece: the bytes that one read brought. It appears by rename
    used                                 the bytes of all pieces, for `max_bytes`

FILE and VERSION are hashes. No piece crosses into the next stretch, so a read lists only a few names.
The folders are the only record of what is there, so anything in them may be deleted at any time.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import random
import re
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from .._options import KIB, MIB, Cache
from .files import File

STRETCH_BYTES = 16 * MIB
_OVERHEAD_BYTES = 4 * KIB  # of a piece
_LEDGER = "used"
_OURS = re.compile(rf"[0-9a-f]{{32}}|{_LEDGER}|lost\+found|\.DS_Store|\.nfs\w+")
_PIECE = re.compile(r"([0-9]+)-([0-9]+)(\..*)?")  # with a suffix until it is whole


class _Piece(NamedTuple):
    start: int
    stop: int
    path: str
    is_whole: bool


class PieceFolder:
    """Stores ranges of files, and finds them again. What it gives back has no checksum of its own."""

    def __init__(self, cache: Cache) -> None:
        self._folder, self._max_bytes = os.fsdecode(cache.folder), cache.max_bytes
        self._has_counted, self._random = False, random.Random()

    def open(self) -> int:
        """Make the folder, or check that it is a cache. Return its device."""
        try:
            os.makedirs(self._folder, 0o700, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise ValueError(f"cache must be a folder, but {self._folder} is a file, or in one") from None
        if other := next((name for name in os.listdir(self._folder) if not _OURS.fullmatch(name)), None):
            raise ValueError(
                f"the cache needs a folder of its own, but {self._folder} holds {other!r}; "
                "name a new or an empty folder"
            )
        return os.stat(self._folder).st_dev

    def load(self, file: File, offset: int, into: memoryview) -> range:
        """Fill in what the pieces have of a range. Return the shortest range that holds all the rest."""
        gaps, position, stop = [], offset, offset + len(into)
        for folder, start, end in self._stretches(file, offset, stop):
            for piece in _pieces_in(folder, start, end):
                start = max(piece.start, position)
                part = into[start - offset : min(piece.stop, stop) - offset]
                if piece.is_whole and piece.stop > position and _read(piece, start, part):
                    gaps += [position, start] * (position < start)
                    position = start + len(part)
        gaps += [position, stop] * (position < stop)
        return range(gaps[0], gaps[-1]) if gaps else range(0)

    def store(self, file: File, offset: int, data: memoryview, replace: bool) -> bool:
        """Keep a range, or return False if there is no room. `replace` first drops all that overlap it."""
        for folder, start, stop in self._stretches(file, offset, offset + len(data)):
            others = _pieces_in(folder, start, stop)
            if replace:
                self._drop(others)
            elif any(each.is_whole and each.start <= start and stop <= each.stop for each in others):
                continue
            if not self._write(folder, start, data[start - offset : stop - offset]):
                return False
            # An unfinished one may be from a process that was killed. If not, its rename fails.
            self._drop([each for each in others if not each.is_whole])
        return True

    def _stretches(self, file: File, start: int, stop: int) -> Iterator[tuple[str, int, int]]:
        """Cut a range into its stretches, each with its folder."""
        prefix = self.prefix(file)
        for number in range(start // STRETCH_BYTES, (stop - 1) // STRETCH_BYTES + 1):
            first = number * STRETCH_BYTES
            yield f"{prefix}{number}", max(start, first), min(stop, first + STRETCH_BYTES)

    def prefix(self, file: File) -> str:
        """Return the path of a file's stretches, but for their numbers."""
        name, version = _hash(file.backend.endpoint, file.address), _hash(str(file.size), file.stamp)
        return f"{self._folder}/{name}/{version}."

    def _write(self, folder: str, start: int, data: memoryview) -> bool:
        path, size = f"{folder}/{start}-{len(data)}", len(data)
        if not (is_there := os.path.isdir(folder)):
            os.makedirs(self._folder, 0o700, exist_ok=True)
            self._drop_other_versions(folder)
        with self._ledger() as ledger:
            if not self._has_room(ledger, size + _OVERHEAD_BYTES):
                return False
            for each in () if is_there else (os.path.dirname(folder), folder):
                os.makedirs(each, 0o700, exist_ok=True)
            unfinished = f"{path}.{self._random.getrandbits(32):x}"
            fd = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            try:
                while data:
                    data = data[os.write(fd, data) :]
            finally:
                os.close(fd)
            os.rename(unfinished, path)
        except OSError as error:
            self._drop([_Piece(start, start + size, unfinished, False)])
            if error.errno != errno.ENOENT:  # Another process has stored these bytes, or another version.
                raise
        return True

    def _has_room(self, ledger: int | None, size: int) -> bool:
        """If so, count it as taken."""
        if ledger is None or self._max_bytes is None:
            disk = shutil.disk_usage(self._folder)
            if disk.free - size < (disk.used + disk.free) // 10:
                raise OSError(
                    errno.ENOSPC, "only a tenth of its disk is left; Cache(max_bytes=...) may use that"
                )
            return True
        if not self._has_counted:  # Pieces may have been deleted, or stored with no limit.
            self._has_counted = True
            _write_number(ledger, _bytes_under(self._folder))
        used = _read_number(ledger) + size
        if used <= self._max_bytes:
            _write_number(ledger, used)
        return used <= self._max_bytes

    def _drop_other_versions(self, folder: str) -> None:
        parent, name = os.path.split(folder)
        for other in _names_in(parent):
            if other.partition(".")[0] != name.partition(".")[0]:
                self._drop(_pieces_in(path := f"{parent}/{other}", 0, 1 << 63))
                shutil.rmtree(path, ignore_errors=True)

    def _drop(self, pieces: list[_Piece]) -> None:
        for piece in pieces:
            with contextlib.suppress(FileNotFoundError), self._ledger() as ledger:
                os.unlink(piece.path)
                if ledger is not None:
                    _write_number(ledger, max(_read_number(ledger) - _cost(piece), 0))

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int | None]:
        """Lock the count of bytes, against other threads too. Without `max_bytes` there is none."""
        if self._max_bytes is None:
            yield None
            return
        fd = os.open(f"{self._folder}/{_LEDGER}", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield fd
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # A child that was forked meanwhile would keep the lock.
            os.close(fd)


def _hash(*parts: str) -> str:
    return hashlib.blake2b(os.fsencode("\0".join(parts)), digest_size=16).hexdigest()


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _pieces_in(folder: str, start: int, stop: int) -> list[_Piece]:
    """Return those of a stretch that overlap a range, in order."""
    found = [
        (int(match[1]), int(match[1]) + int(match[2]), match)
        for match in map(_PIECE.fullmatch, _names_in(folder))
        if match
    ]
    return sorted(
        _Piece(first, end, f"{folder}/{match[0]}", not match[3])
        for first, end, match in found
        if first < stop and start < end
    )


def _read(piece: _Piece, start: int, into: memoryview) -> bool:
    """Read from a piece. One that is short or unreadable is deleted, to be fetched again."""
    with contextlib.suppress(OSError):
        fd = os.open(piece.path, os.O_RDONLY)
        try:
            if os.preadv(fd, [into], start - piece.start) == len(into):
                return True
        finally:
            os.close(fd)
    with contextlib.suppress(OSError):
        os.unlink(piece.path)
    return False


def _cost(piece: _Piece) -> int:
    return piece.stop - piece.start + _OVERHEAD_BYTES


def _bytes_under(folder: str) -> int:
    matches = (_PIECE.fullmatch(name) for _, _, names in os.walk(folder) for name in names)
    return sum(int(match[2]) + _OVERHEAD_BYTES for match in matches if match)


def _read_number(fd: int) -> int:
    return int.from_bytes(os.pread(fd, 8, 0), "little")


def _write_number(fd: int, number: int) -> None:
    os.pwrite(fd, number.to_bytes(8, "little"), 0)
