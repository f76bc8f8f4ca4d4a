"""A semaphore of which a task can take several places."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from .budget import Budget


class Slots:
    def __init__(self, total: int) -> None:
        self.total = total
        self._budget = Budget(total)
        self._turn = asyncio.Lock()  # Only the first in line waits for slots, so none can starve.

    @contextlib.asynccontextmanager
    async def taken(self, count: int = 1) -> AsyncIterator[None]:
        """Hold `count` slots, which must be at most `total`."""
        async with self._turn:
            while self._budget.used + count > self.total:
                await self._budget.change()
            self._budget.charge(count)
        try:
            yield
        finally:
            self._budget.release(count)
