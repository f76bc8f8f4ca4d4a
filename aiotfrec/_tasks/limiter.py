"""Bounds on what is in flight: bytes, batches or requests. Use each from one event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any


class Budget:
    """A counting limit that admits any amount while something is left, so a huge item cannot deadlock."""

    def __init__(self, limit: int) -> None:
        self.limit = max(limit, 1)
        self.used = self.peak = 0
        self._released = asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self.used < self.limit

    def fill(self) -> float:
        return self.used / self.limit

    async def lease(self, amount: int = 1, overdraft: int = 0) -> "Lease":
        """Wait until less than the limit plus `overdraft` is in use, then charge `amount`."""
        while self.used >= self.limit + overdraft:
            await self.next_release()
        return Lease(self, amount)

    async def lease_whole(self, amount: int) -> "Lease":
        """Wait until all of `amount` fits, or nothing else is in use, then charge it."""
        while self.used and self.used + amount > self.limit:
            await self.next_release()
        return Lease(self, amount)

    async def next_release(self) -> None:
        self._released.clear()
        await self._released.wait()

    def charge(self, amount: int) -> None:
        self.used += amount
        self.peak = max(self.peak, self.used)

    def release(self, amount: int) -> None:
        self.used -= amount
        self._released.set()


class Lease:
    """A share of a `Budget` that travels with an item. Releasing it twice does no harm."""

    __slots__ = ("_budget", "amount")

    def __init__(self, budget: Budget, amount: int) -> None:
        self._budget, self.amount = budget, 0
        self.grow(amount)

    async def room(self) -> None:
        """Wait until the budget has room, or this lease is all that it holds."""
        while not self._budget.has_room and self._budget.used > self.amount:
            await self._budget.next_release()

    def grow(self, amount: int) -> None:
        self.amount += amount
        self._budget.charge(amount)

    def shrink(self, amount: Any) -> None:
        """Give back all but `amount`."""
        if amount < self.amount:
            self._budget.release(self.amount - amount)
            self.amount = amount

    def release(self) -> None:
        self._budget.release(self.amount)
        self.amount = 0


class Limiter:
    """A first-come, first-served semaphore whose capacity may change, with several permits to a holder."""

    def __init__(self, capacity: Callable[[], int]) -> None:
        self._capacity = capacity
        self._held = Budget(1)  # Only its count and its wake-ups are used.
        self._turn = asyncio.Lock()  # Only the first in line waits for permits, so none can starve.

    @contextlib.asynccontextmanager
    async def hold(self, permits: int = 1) -> AsyncIterator[None]:
        """A request for more than the capacity is admitted alone."""
        async with self._turn:
            while self._held.used and self._held.used + permits > self._capacity():
                await self._held.next_release()
            self._held.charge(permits)
        try:
            yield
        finally:
            self._held.release(permits)
