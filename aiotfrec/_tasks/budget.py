"""A bound on what is in flight: bytes, windows or requests."""

import asyncio


class Budget:
    """Wait for `room`, then `charge`. There is room while anything is left, so any size is admitted."""

    def __init__(self, limit: int) -> None:
        self.limit = max(limit, 1)
        self.used = 0
        self._released = asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self.used < self.limit

    def fill(self) -> float:
        return self.used / self.limit

    async def room(self) -> None:
        while not self.has_room:
            await self.change()

    async def change(self) -> None:
        """Wait for the next `release`."""
        self._released.clear()
        await self._released.wait()

    def charge(self, amount: int) -> None:
        self.used += amount

    def release(self, amount: int) -> None:
        self.used -= amount
        self._released.set()
