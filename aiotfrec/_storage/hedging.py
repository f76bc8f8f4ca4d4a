"""Sending a stalled read of a URL a second time."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from .retry import Counters

T = TypeVar("T")

_LEAST_SECONDS, _TIMES_USUAL = 1.0, 5
_SHARE, _MOST_SAVED = 0.04, 8  # Each read earns this share of a second request, so an outage adds little.
_POLL_SECONDS = 0.1


class Hedger:
    """Races a second request against a read that has taken many times what its peers take."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._saved, self._in_flight, self._has_hedged = 0.0, 0, False

    async def read(
        self, request: Callable[[], Coroutine[Any, Any, T]], usual_seconds: Callable[[], float]
    ) -> T:
        """Return the first answer. It fails only when both have."""
        self._saved = min(self._saved + _SHARE, _MOST_SAVED)
        self._in_flight += 1
        loop = asyncio.get_running_loop()
        began, attempts = loop.time(), [loop.create_task(request())]
        try:
            await asyncio.wait(attempts, timeout=_LEAST_SECONDS)
            while not attempts[0].done():
                if loop.time() - began >= _TIMES_USUAL * usual_seconds() and self._may_hedge():
                    attempts.append(loop.create_task(request()))
                    break
                await asyncio.wait(attempts, timeout=_POLL_SECONDS)
            while not (won := [task for task in attempts if task.done() and not task.exception()]):
                if not (running := [task for task in attempts if not task.done()]):
                    break
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            return (won or attempts)[0].result()
        finally:
            self._in_flight -= 1
            for task in attempts:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
            attempts.clear()  # An error's traceback leads here, and they lead to the error.

    def _may_hedge(self) -> bool:
        """A short job has saved nothing, but may double one read that all its peers have left behind."""
        if self._saved < 1 and (self._has_hedged or self._in_flight > 1):
            return False
        self._saved -= 1
        self._has_hedged = True
        self._counters.hedged += 1
        return True
