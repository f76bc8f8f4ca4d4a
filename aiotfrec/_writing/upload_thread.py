"""Calling a storage client that blocks, without ever waiting on it for good."""

import errno
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

from .._errors import StorageError
from .._options import MIB
from .._storage.failures import final_error, is_transient, secrets_in, status_of
from .._storage.retry import pause_seconds
from .._storage.urls import public
from .._tasks.threads import DaemonPool

T = TypeVar("T")

_CALL_SECONDS = 180.0  # for one part, with all of the client's own retries
_SLOWEST_BYTES_PER_SECOND = MIB  # A call that moves a whole file gets more time, at this rate.
_CLEAN_UP_SECONDS = 10.0
_RETRIES, _RETRIES_OF_CONFLICTS = 5, 30


class UploadThread:
    """Makes one writer's calls to its fsspec client, in order, on a daemon thread and with time limits.

    The client repeats a request that fails for a transient reason. Only it can: it holds the upload's state.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._secrets = secrets_in(options)
        self._pool = DaemonPool("upload", 1)
        self._shut_down = weakref.finalize(self, self._pool.shutdown)
        self._interrupted: Future[Any] = Future()
        self._stuck: Future[Any] | None = None  # a call that outlasted its wait

    def start(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._pool.post(_settle, future, function)
        return future

    def result(self, url: str, future: Future[T], size: int = 0) -> T:
        """Wait for a call that moves `size` bytes. An error names `url`, and holds no secrets."""
        seconds = _CALL_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
        wait([future, self._interrupted], seconds, FIRST_COMPLETED)
        self._check_running(url)
        if not future.done():
            self._stuck = future
            raise StorageError(f"timed out: no answer within {seconds:.0f} s", public(url), errno.ETIMEDOUT)
        error = future.exception()
        if isinstance(error, NotImplementedError):
            raise ValueError(f"{public(url)} cannot be written: its file system is read-only, or has no move")
        if isinstance(error, Exception) and not isinstance(error, MemoryError | ImportError):
            raise final_error(error, url, 1, self._secrets)
        return future.result()

    def call(self, url: str, function: Callable[[], T], size: int = 0) -> T:
        self._check_running(url)
        return self.result(url, self.start(function), size)

    def retried(self, url: str, function: Callable[[], T], size: int = 0) -> T:
        """Make a call that may be repeated: after a transient failure, or when another writer came first."""
        attempts = 0
        while True:
            attempts += 1
            self._check_running(url)
            future = self.start(function)
            try:
                return self.result(url, future, size)
            except OSError:
                if not (error := future.exception() if future.done() else None):
                    raise
                is_conflict = status_of(error) in (409, 412)
                if attempts > (_RETRIES_OF_CONFLICTS if is_conflict else _RETRIES * is_transient(error)):
                    raise
            wait([self._interrupted], pause_seconds(error, attempts))

    def clean_up(self, function: Callable[[], object], calls: int = 0) -> bool:
        """Make a call, and say whether it succeeded. It raises no error.

        It gets the time of `calls` ordinary ones, until an interrupt or Ctrl-C, and a little more.
        A thread that is stuck is not waited for.
        """
        if not self._shut_down.alive:
            return False
        future = self.start(function)
        if self._stuck is None or self._stuck.done():
            try:
                wait([future, self._interrupted], calls * _CALL_SECONDS, FIRST_COMPLETED)
            except KeyboardInterrupt:
                self.interrupt()
                raise
            if wait([future], _CLEAN_UP_SECONDS).not_done:
                self._stuck = future
        return future.done() and not future.exception()

    def interrupt(self) -> None:
        if not self._interrupted.done():
            self._interrupted.set_result(None)

    def close(self) -> None:
        self._shut_down()
        self._pool.join(time.monotonic() + 0.05)

    def _check_running(self, url: str) -> None:
        if self._interrupted.done() or not self._shut_down.alive:
            raise StorageError("the write was cancelled", public(url), errno.ECANCELED)


def _settle(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
