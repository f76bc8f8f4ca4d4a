"""Shards that are published one after another, for as long as records come."""

import atexit
import contextlib
import numbers
import os
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from .._errors import logger
from .._format.encode.row_encoder import RowEncoder
from .._format.framing.frames import FRAME_BYTES
from .._options import MIB, whole_number
from .._paths import PathLike
from .._shown import shown
from .._storage.urls import is_url, public
from .record_file import OneFile, destination_of, writing_compression
from .shard_names import ShardNames

_BATCH_BYTES = MIB


class TimedShards:
    """`add` and `cut` never block. When `add` says so, and after `cut`, call `drain` and then `check`.

    A timer publishes a shard that has been open for `max_seconds`, and the interpreter's exit the last one.
    """

    def __init__(
        self,
        prefix: PathLike,
        max_records: int | None,
        max_bytes: int | None,
        max_seconds: float | None,
        compression: str,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        self.prefix = os.path.expanduser(os.fsdecode(prefix))
        self._compression, self._options = writing_compression(self.prefix, compression), storage_options
        self._names = ShardNames(self.prefix, self._compression)
        destination_of(self.prefix, storage_options).close()  # It refuses what cannot be written.
        # Fixed now, since the program may change its working directory while it writes.
        self._start = "" if is_url(self._names.stem) or os.path.isabs(self._names.stem) else os.getcwd()
        self._max_records = None if max_records is None else whole_number("max_records", max_records, 1)
        self._max_bytes = None if max_bytes is None else whole_number("max_bytes", max_bytes, 1)
        seconds: Any = max_seconds
        if not (seconds is None or (isinstance(seconds, numbers.Real) and float(seconds) > 0)):
            raise ValueError(f"max_seconds must be a number above 0, or None, not {shown(seconds)}")
        self._max_seconds = seconds and min(float(seconds), threading.TIMEOUT_MAX)
        self._encoder, self._closed, self._microseconds = RowEncoder(public(self.prefix)), False, 0
        self._begin()
        atexit.register(self._at_exit)

    def _begin(self) -> None:
        self._pid = os.getpid()
        self._lock, self._writing = threading.RLock(), threading.RLock()  # A signal handler may close it.
        self._queue: deque[bytes | None] = deque()  # payloads, with None at each shard's end
        self._records = self._size = self._written = 0
        self._timer: threading.Timer | None = None
        self._file: OneFile | None = None
        self._failures: deque[Exception] = deque()

    def add(self, record: Any) -> bool:
        """Take a record, and return whether there is enough to `drain`."""
        self.check()
        with self._lock:
            if self._closed:
                raise ValueError(f"the writer of {public(self.prefix)} is closed")
            self._queue.append(payload := self._encoder.encode(record))
            self._records, self._size = self._records + 1, self._size + len(payload) + FRAME_BYTES
            if self._records == self._max_records or (self._max_bytes and self._size >= self._max_bytes):
                self.cut()
                return True
            if self._max_seconds and not self._timer:
                self._timer = threading.Timer(self._max_seconds, self._in_time)
                self._timer.name, self._timer.daemon = "aiotfrec-write", True
                self._timer.start()
            return (self._size - len(payload) - FRAME_BYTES) // _BATCH_BYTES != self._size // _BATCH_BYTES

    def cut(self, last: bool = False) -> None:
        """End the open shard. After the `last`, no record is taken."""
        self._leave_to_parent()
        with self._lock:
            if self._closed and not last:
                raise ValueError(f"the writer of {public(self.prefix)} is closed")
            self._queue.append(None)
            self._records, self._size, self._closed = 0, 0, last
            if timer := self._timer:
                self._timer = None
                timer.cancel()

    def make_folder(self) -> None:
        with contextlib.closing(destination_of(self._path(), self._options)) as destination:
            destination.make_folder()

    def drain(self) -> None:
        """Write what was added, and publish the shards that have ended. A failure is kept for `check`."""
        with self._writing:
            while self._queue:
                try:
                    self._write(self._queue.popleft())
                except BaseException as error:
                    error.add_note(
                        f"This shard of {public(self.prefix)}, with {self._written} records, is lost."
                    )
                    self._drop_file()
                    if not isinstance(error, Exception):
                        raise
                    self._failures.append(error)
            if self._closed and not self._queue:
                atexit.unregister(self._at_exit)

    def check(self) -> None:
        """Raise, once, for each shard that could not be published."""
        self._leave_to_parent()
        if self._failures:
            raise self._failures.popleft()

    def _leave_to_parent(self) -> None:
        """After a fork, the open shard is not ours to publish, nor even to close."""
        if self._pid != os.getpid():
            self._inherited = self._file
            self._begin()

    def _path(self) -> str:
        self._microseconds = max(time.time_ns() // 1000, self._microseconds + 1)
        return os.path.join(self._start, self._names.timed(self._microseconds))

    def _write(self, payload: bytes | None) -> None:
        if payload is not None:
            self._written += 1
            if not self._file:
                self._file = OneFile(self._path(), self._compression, self._options)
            self._file.add([payload])
        elif self._file:
            self._file.complete()
            self._drop_file()

    def _drop_file(self) -> None:
        file, self._file, self._written = self._file, None, 0
        if file:
            file.discard()

    def _in_time(self) -> None:
        with self._lock:
            if self._timer is not threading.current_thread():
                return
            self.cut()
        self._drain_unheard()

    def _at_exit(self) -> None:
        self.cut(last=True)
        self._drain_unheard()

    def _drain_unheard(self) -> None:
        """The caller may never make another call, to hear of a failure."""
        known = len(self._failures)
        self.drain()
        for error in list(self._failures)[known:]:
            logger.error("%s %s", error.__notes__[-1], error)
