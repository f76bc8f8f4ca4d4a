"""Letting one writer at a time publish under a prefix, in such a way that a killed one holds up nobody.

A disk has `flock`, which ends with its process. Other storage has only files, so a writer puts a claim
there and then lists the folder: of two that do so at once, at least one sees the other and steps back.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator

from .._errors import StorageError, logger
from .._listing.names import UNFINISHED_SUFFIX
from .._storage.urls import public
from .outputs import Destination, Lock, Step

_NO_FLOCK = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP}
_LEASE_SECONDS = 30.0  # A claim that is not renewed for so long is a dead writer's.
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS, _QUIET_SECONDS = 0.01, 2.0, 5.0


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def lock_name(prefix: str) -> str:
    """Return how the names of this prefix's locks begin."""
    return f".{_digest(os.path.basename(prefix).lower())}.lock"


def wait_for(lock: Lock, prefix: str, interrupted: threading.Event) -> None:
    start, pause, has_warned = time.monotonic(), _PAUSE_SECONDS, False
    while not lock.acquire():
        if not has_warned and (has_warned := time.monotonic() - start > _QUIET_SECONDS):
            logger.warning("waiting for another writer of %s to publish its shards", public(prefix))
        if interrupted.wait(random.SystemRandom().uniform(0, pause)):  # Two programs may have one seed.
            raise StorageError("the write was cancelled", public(prefix), errno.ECANCELED)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


class FileLock:
    """A `Lock` by `flock` on the hidden file or the folder at `path`. Without that, it is `fallback`."""

    def __init__(self, path: str, fallback: Lock) -> None:
        self._path, self._fallback = path, fallback
        self._is_folder = os.path.isdir(path)
        self._descriptor: int | None = None
        self._has_flock = True

    def acquire(self) -> bool:
        return self._try_flock() or (not self._has_flock and self._fallback.acquire())

    def check(self) -> None:
        self._fallback.check()

    def release(self) -> None:
        self._fallback.release()
        with contextlib.suppress(OSError):
            # Also if it is not ours yet: Ctrl-C may have come right after the file was made.
            if not self._is_folder and (self._try_flock() or not self._has_flock):
                os.unlink(self._path)
        self._close()

    def _try_flock(self) -> bool:
        if self._descriptor is None:
            # NFS locks only a file that is open for writing, and the next writer may be another user.
            flags = os.O_RDONLY if self._is_folder else os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            self._descriptor = os.open(self._path, flags, 0o666)
            if not self._is_folder:
                with contextlib.suppress(OSError):
                    os.fchmod(self._descriptor, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):
                return True
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno in _NO_FLOCK:
                self._has_flock = False
                return False
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
        self._close()  # The last holder has deleted this file, and the lock is now another.
        return self._try_flock()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not do, if the process has forked.
            os.close(descriptor)


class Claim:
    """A `Lock` made of empty files, named LOCK.MACHINE-PID-RANDOM.NUMBER, beside `prefix`.

    Number 0 is the claim. Its holder renews it by adding higher ones, through a destination from `reopen`,
    since its own may be busy with one copy for minutes. No two machines' clocks are compared.
    A login that cannot list or delete makes no claim, and takes no turns.
    """

    def __init__(self, destination: Destination, prefix: str, reopen: Callable[[], Destination]) -> None:
        self._destination, self._prefix, self._reopen = destination, prefix, reopen
        self._folder, self._start = prefix.removesuffix(os.path.basename(prefix)), lock_name(prefix) + "."
        self._owner = f"{_machine()}-{os.getpid()}-{os.urandom(6).hex()}"
        self._made = 0  # how many numbers may be in use
        self._seen: dict[frozenset[str], float] = {}  # when a rival first had just these files
        self._renewed: float | None = None  # None unless the claim is held
        self._renewing, self._released = threading.Lock(), threading.Event()

    def acquire(self) -> bool:
        if not self._destination.can_undo():
            return True
        try:
            rivals = self._rivals(self._destination.names())
        except PermissionError:
            return True
        if False in [self._remove_if_dead(files) for files in rivals.values()]:
            return False
        self._made, now = 1, time.time()
        self._destination.write_small(self._path(0), b"")
        names = self._destination.names()
        if self._rivals(names):
            self._destination.remove(self._path(0))
            return False
        if os.path.basename(self._path(0)) in names:  # Some FTP servers list no hidden files.
            self._renewed = now
            threading.Thread(target=self._keep, name="aiotfrec-claim", daemon=True).start()
        return True

    def check(self) -> None:
        if self._has_lapsed():
            self._renew()
        if self._has_lapsed():
            problem = "publishing stalled, and another may have taken over; write the set again"
            raise StorageError(problem, public(self._prefix), errno.ESTALE)

    def release(self) -> None:
        self._released.set()
        if self._renewing.acquire(timeout=_LEASE_SECONDS / 6):  # Or a renewal could land afterwards.
            self._renewing.release()
        if self._made:
            self._destination.clean_up(self._removals(), self._made)

    def _removals(self) -> Iterator[Step]:
        while self._made:
            yield self._path(self._made - 1), None
            self._made -= 1

    def _path(self, number: int) -> str:
        return f"{self._folder}{self._start}{self._owner}.{number}{UNFINISHED_SUFFIX}"

    def _rivals(self, names: list[str]) -> dict[str, set[str]]:
        """Return the files of each other owner."""
        rivals: dict[str, set[str]] = {}
        for name in names:
            owner, *rest = name.removeprefix(self._start).split(".")
            if name.startswith(self._start) and rest and owner != self._owner:
                rivals.setdefault(owner, set()).add(name)
        return rivals

    def _remove_if_dead(self, files: set[str]) -> bool:
        now = time.monotonic()
        has_expired = now - self._seen.setdefault(frozenset(files), now) > _LEASE_SECONDS
        if not (has_expired or _has_ended(min(files).removeprefix(self._start))):
            return False
        for name in sorted(files):
            with contextlib.suppress(FileNotFoundError):
                self._destination.remove(self._folder + name)
        return True

    def _has_lapsed(self) -> bool:
        # The wall clock, which goes on while the machine sleeps.
        return self._renewed is not None and time.time() - self._renewed > _LEASE_SECONDS / 2

    def _keep(self) -> None:
        while not self._released.wait(_LEASE_SECONDS / 6):
            self._renew()

    def _renew(self) -> None:
        with self._renewing, contextlib.suppress(OSError), contextlib.closing(self._reopen()) as destination:
            if self._released.is_set():
                return
            self._made, now = self._made + 1, time.time()
            destination.write_small(self._path(self._made - 1), b"")
            names = destination.names()
            if os.path.basename(self._path(0)) in names and not self._rivals(names):
                self._renewed = now


def _machine() -> str:
    """Return a name for the processes that know each other by their ids."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:  # Only Linux has it.
        parts += boot.read(), os.readlink("/proc/self/ns/pid")
    return _digest(" ".join(parts))


def _has_ended(owner: str) -> bool:
    machine, _, rest = owner.partition("-")
    try:
        if machine == _machine():
            os.kill(int(rest.partition("-")[0]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
