"""What the writers know of the place that they write to. Everything there blocks."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from .._listing.names import UNFINISHED_SUFFIX

Ranges = Sequence[tuple[int, int]]  # offsets and sizes
Step = tuple[str, str | None]  # a path, and the backup to move there, or None to delete the file


class Output(Protocol):
    """A file that gets its name only when whole: `write`, `finish`, then `publish` or `discard`."""

    def write(self, data: bytes | bytearray) -> None: ...

    def finish(self) -> None:
        """End the file, and let go of its buffers and descriptor."""

    def rename(self, path: str) -> None:
        """Choose the name to publish under, in the same folder, while any older file still has it."""

    def publish(self, sample: Ranges = ()) -> list[bytes]:
        """Give the file its name. Return its bytes at `sample`."""

    def discard(self) -> None:
        """Drop the file, unless it was published. Never raises."""

    def abandon(self) -> str | None:
        """Give up on the file, and return where its content stays, if anywhere."""


class Lock(Protocol):
    """The right to publish under one prefix."""

    def acquire(self) -> bool:
        """Try once to take it."""

    def check(self) -> None:
        """Raise OSError if another writer may have taken it since."""

    def release(self) -> None:
        """Give it up, or the attempt to take it. It never raises, and may be called again."""


class Destination(Protocol):
    """The folder, on a disk or behind a URL, that one writer puts its files in."""

    interrupted: threading.Event

    def create(self, path: str, provisional: bool = False) -> Output:
        """Begin a file. If `provisional`, it will be published under another name."""

    def write_small(self, path: str, data: bytes) -> None:
        """Write a small file that checks itself, and so need not be flushed to the disk."""

    def exists(self, path: str) -> bool: ...

    def remove(self, path: str) -> None: ...

    def lock(self, prefix: str) -> Lock: ...

    def can_undo(self) -> bool:
        """Say whether a file that is made here can be moved and deleted again."""

    def back_up(self, path: str, backup: str, keep: bool) -> None:
        """Link, copy or move a file to `backup`. If `keep`, move it only where there is no other way."""

    def clean_up(self, steps: Iterable[Step], count: int) -> bool:
        """Take the `count` steps up to the first that fails, and say whether none did.

        A missing file is no failure. It also works after `interrupt`.
        """

    def locate(self, path: str) -> str:
        """Return `path`, made absolute if the working directory has changed since the start."""

    def make_folder(self) -> None: ...

    def names(self) -> list[str]:
        """List the folder, which is empty if it is missing."""

    def temporary_folder(self) -> str:
        """Return a local folder for scratch files."""

    def interrupt(self) -> None:
        """From any thread, end the waits for a server or a lock. Only cleaning up works afterwards."""

    def close(self) -> None:
        """Discard every file that was not published."""


def unfinished_name(name: str) -> str:
    """Return a new hidden name, which readers pass over, for the file that will become `name`."""
    return f".{name[:40]}.{os.urandom(6).hex()}{UNFINISHED_SUFFIX}"


def backup_path(path: str) -> str:
    """Return a new hidden path beside `path`. It keeps the end of the name, where a shard's number is."""
    name = os.path.basename(path)
    return f"{path.removesuffix(name)}.{name[-48:]}.{os.urandom(6).hex()}.old{UNFINISHED_SUFFIX}"


@contextlib.contextmanager
def errors_name(path: str) -> Iterator[None]:
    """Put `path` in the errors of calls on a descriptor, such as a full disk's, which name no file."""
    try:
        yield
    except OSError as error:
        error.filename = path
        raise
