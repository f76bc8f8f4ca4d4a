"""What the writers know of the place that they write to. Everything there blocks."""

import os
from collections.abc import Sequence
from typing import IO, Protocol

from .names import UNFINISHED_SUFFIX

Ranges = Sequence[tuple[int, int]]  # offsets and sizes


class Output(Protocol):
    """A file that gets its name only when whole: `write`, `finish`, then `publish` or `discard`."""

    def write(self, data: bytes | bytearray) -> None: ...

    def finish(self, durable: bool = True) -> None:
        """End the file, and let go of its buffers and descriptor."""

    def publish(self, path: str | None = None, sample: Ranges = ()) -> list[bytes]:
        """Give the file its name, or another in the same folder. Return its bytes at `sample`."""

    def retract(self) -> None:
        """Try to undo `publish`, because the other shards of the set will not follow."""

    def discard(self) -> None:
        """Drop the file, unless it was published. Never raises."""

    def abandon(self) -> str | None:
        """Give up on the file, and return where its content stays, if anywhere."""


class Destination(Protocol):
    """The folder, on a disk or behind a URL, that one writer puts its files in."""

    def create(self, path: str, provisional: bool = False) -> Output:
        """Begin a file. If `provisional`, it will be published under another name."""

    def exists(self, path: str) -> bool: ...

    def remove(self, path: str) -> None: ...

    def make_folder(self) -> None: ...

    def names(self) -> list[str]: ...

    def temporary_file(self) -> IO[bytes]:
        """Open a file with no name, to write and then read."""

    def interrupt(self) -> None:
        """From any thread, end the waits for a server. Only discarding works afterwards."""

    def close(self) -> None: ...


def unfinished_name(name: str) -> str:
    """Return a new hidden name, which readers pass over, for the file that will become `name`."""
    return f".{name[:40]}.{os.urandom(6).hex()}{UNFINISHED_SUFFIX}"


def write_small(destination: Destination, path: str, data: bytes) -> None:
    """Write a small file that checks itself, and so need not be flushed to the disk."""
    file = destination.create(path)
    try:
        file.write(data)
        file.finish(durable=False)
        file.publish()
    except BaseException:
        file.discard()
        raise
