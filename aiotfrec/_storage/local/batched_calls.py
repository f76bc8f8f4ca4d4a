"""Blocking file calls on the I/O threads, through aiofiles. An executor call costs about 100 µs,
so many small calls are batched into one.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from aiofiles.os import wrap  # type: ignore[attr-defined,unused-ignore]

from ..._tasks.threads import DaemonPool, FanOutExecutor

T = TypeVar("T")

Calls: TypeAlias = Sequence[tuple[Any, ...]]  # the arguments of each


@wrap  # type: ignore[untyped-decorator,unused-ignore]
def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def on_thread(pool: DaemonPool, function: Callable[..., T], *args: Any) -> Awaitable[T]:
    """Make one call."""
    result: Awaitable[T] = _call(function, *args, executor=pool)
    return result


def call_serially(function: Callable[..., T], calls: Calls, patience_seconds: float) -> tuple[list[T], float]:
    """Make the calls on this thread, but leave the rest once they have been slow for long.

    Return their results and the seconds taken.
    """
    results, times, slow_seconds = [], [], 0.0
    first = time.perf_counter()
    for arguments in calls:
        start = time.perf_counter()
        results.append(function(*arguments))
        times.append(time.perf_counter() - start)
        slow_seconds = slow_seconds + times[-1] if times[-1] > 0.001 else 0.0
        if slow_seconds > patience_seconds or start - first > 0.5:
            break
    return results, _total(times)


async def call_in_parallel(
    pool: DaemonPool, function: Callable[..., T], calls: Calls, timeout_seconds: float | None
) -> tuple[list[T | Exception], float]:
    """Make each call on a thread of its own. Return their results and the seconds of those that succeeded.

    An error takes the place of its result, as a `TimeoutError` does for a call that has not returned.
    """
    results: list[T | Exception] = [TimeoutError()] * len(calls)
    times: list[float] = []
    todo = deque(enumerate(calls))

    def work() -> None:
        index, arguments = todo.popleft()
        start = time.perf_counter()
        try:
            results[index] = function(*arguments)
            times.append(time.perf_counter() - start)
        except Exception as error:
            results[index] = error

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            await _call(work, executor=FanOutExecutor(pool, len(calls)))
    return results.copy(), _total(times)  # A copy, since a late call may still answer.


def _total(times: list[float]) -> float:
    """Go by the median call, since a few may have waited for the GIL."""
    return sorted(times)[len(times) // 2] * len(times) if times else 0.0
