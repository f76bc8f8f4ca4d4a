"""The rules for every request: how many at once, how long each may take, and when it is repeated."""

import asyncio
import os
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from .._errors import logger
from .._options import Limits
from .._tasks.limiter import Limiter
from .._tasks.parallel import map_parallel
from . import failures
from .files import File
from .local.descriptors import max_open_files
from .remote.web import NoRangesError
from .urls import public

T = TypeVar("T")
R = TypeVar("R")

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 0.1, 15.0
_LONGEST_RETRY_AFTER_SECONDS = 300.0  # A server must not be able to stop a job for a day.
_MAX_FAN_OUT = 16  # The results of one executor call all wait for the slowest.

_running: set["RetryPolicy"] = set()
os.register_at_fork(after_in_child=_running.clear)


def pause_seconds(failure: BaseException, attempts: int) -> float:
    """Return how long to wait before the next attempt."""
    delay = min(_FIRST_DELAY_SECONDS * 3.0 ** min(attempts - 1, 9), _LONGEST_DELAY_SECONDS)
    asked = min(failures.retry_after_seconds(failure), _LONGEST_RETRY_AFTER_SECONDS)
    return asked + delay * random.SystemRandom().uniform(0.75, 1.25)


class Counters(Protocol):
    """Where storage counts its work."""

    bytes: int
    cached_bytes: int
    retries: int
    hedged: int


class RetryPolicy:
    """Makes requests under `Limits`: so many at once, each with a timeout, and transient failures retried."""

    def __init__(self, limits: Limits, options: Mapping[str, Any] | None, counters: Counters) -> None:
        self._limits, self._counters = limits, counters
        self._secrets = failures.secrets_in(options)
        self._open_files = max_open_files()
        self._limiter = Limiter(self.max_requests)
        _running.add(self)
        self.fan_out = min(max(self.max_requests() // 8, 1), _MAX_FAN_OUT)

    def max_requests(self) -> int:
        """A request in flight takes a descriptor, so the process's jobs share a third of its limit."""
        return min(self._limits.readers, max(self._open_files // 3 // max(len(_running), 1), 1))

    def close(self) -> None:
        _running.discard(self)

    async def once(self, request: Callable[[], Awaitable[T]], timed: bool = True) -> T:
        # Not asyncio.wait_for, which in Python 3.11 can swallow a cancellation.
        async with self._limiter.hold(), asyncio.timeout(self._limits.read_timeout if timed else None):
            return await request()

    async def until_done(
        self,
        path: str,
        request: Callable[[], Awaitable[T]],
        file: File | None = None,
        timed: bool = True,
        failure: Exception | None = None,
    ) -> T:
        """Make a request until it succeeds, fails for good, or has used up its retries.

        A `failure` is that of a first attempt that was already made.
        """
        attempts = 0
        while True:
            attempts += 1
            if attempts > 1 or failure is None:
                try:
                    return await self.once(request, timed)
                except Exception as error:
                    failure = error
            if isinstance(failure, NoRangesError | MemoryError | ImportError):
                raise failure
            if isinstance(failure, TimeoutError) and not str(failure):
                seconds = self._limits.read_timeout
                failure = TimeoutError(f"timed out: no answer within Limits.read_timeout ({seconds} s)")
            if file:
                file.backend.forget(file)  # A stale handle is only cured by opening the file again.
            if attempts > self._limits.retries or not failures.is_transient(failure):
                raise failures.final_error(failure, path, attempts, self._secrets, file is not None)
            self._counters.retries += 1
            logger.info("%s: %s; trying again", public(path), failures.describe(failure, path, self._secrets))
            await asyncio.sleep(pause_seconds(failure, attempts))

    async def fan_out_once(
        self, at_once: Callable[[Sequence[T], float | None], Awaitable[list[R]]], items: Sequence[T]
    ) -> list[R]:
        """Make a first attempt at each request. `at_once` gets a batch of them and the timeout."""

        async def batch(first: int) -> list[R]:
            members = items[first : first + self.fan_out]
            async with self._limiter.hold(len(members)):
                return await at_once(members, self._limits.read_timeout)

        parts = await map_parallel(batch, range(0, len(items), self.fan_out), self._limits.readers)
        return [outcome for part in parts for outcome in part]

    async def retry_rest(
        self,
        singly: Callable[[T, Exception | None], Awaitable[R]],
        items: Sequence[T],
        outcomes: Sequence[R | Exception],
    ) -> list[R]:
        """Take up the requests whose first attempt failed, and those after the last that has had one."""
        results: list[Any] = [*outcomes, *[None] * (len(items) - len(outcomes))]

        async def take_up(index: int) -> None:
            results[index] = await singly(items[index], results[index])

        failed = [index for index, outcome in enumerate(outcomes) if isinstance(outcome, Exception)]
        await map_parallel(take_up, [*failed, *range(len(outcomes), len(items))], self._limits.readers)
        return results
