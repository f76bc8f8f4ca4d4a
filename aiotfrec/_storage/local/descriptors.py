"""File descriptors that stay open between reads, within the process's limit on open files."""

import os
import resource
import sys
import threading
import weakref
from typing import Self

_kept: "weakref.WeakSet[SharedDescriptor]" = weakref.WeakSet()  # by all jobs of the process


def max_open_files() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def open_for_reading(location: str) -> int:
    return os.open(location, os.O_RDONLY | os.O_NONBLOCK)  # A pipe put in the file's place must not block.


class SharedDescriptor:
    """A descriptor for several threads, opened by its first use. `with` gives its number.

    After `close`, whichever thread uses it last really closes it, so a read that is stuck
    never finds its number given to another file.
    """

    def __init__(self, location: str) -> None:
        self._location = location
        self._fd: int | None = None
        self._users = 1  # its owner, until `close`
        self._lock = threading.Lock()  # never held over a call that can block
        self._opening = threading.Lock()
        _kept.add(self)

    @classmethod
    def if_allowed(cls, location: str) -> Self | None:
        """Return None if the process already keeps a quarter of its limit on open files in this way."""
        return cls(location) if len(_kept) < max_open_files() // 4 else None

    def __enter__(self) -> int:
        with self._lock:
            self._users += 1
        try:
            with self._opening:
                if self._fd is None:
                    self._fd = open_for_reading(self._location)
                return self._fd
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self) -> None:
        with self:
            pass

    def close(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users or self._fd is None:
                return
            fd, self._fd = self._fd, None
        os.close(fd)
