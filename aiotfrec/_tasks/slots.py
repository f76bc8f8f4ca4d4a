"""A semaphore of which a task can take several places."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Slots:
    def __init__(self, total: int) -> None:
        self.total = self._free = total
        self._turn = asyncio.Lock()  # Only the first in line waits for slots, so none can starve.
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def taken(self, count: int = 1) -> AsyncIterator[None]:
        """Hold `count` slots, which must be at most `total`."""
        async with self._turn:
            while self._free < count:
                self._freed.clear()
                await self._freed.wait()
            self._free -= count
        try:
            yield
        finally:
            self._free += count
            self._freed.set()
