"""The queue between two stages."""

import asyncio
from collections.abc import Callable
from typing import Any, Self, TypeVar

T = TypeVar("T")

_WAKE_UP: Any = object()


class Channel(asyncio.Queue[T]):
    """A bounded `asyncio.Queue` with one producer, who closes it, and one consumer, who uses `async for`.

    The consumer gets all items first. Then its loop ends, or raises the error given to `close`.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._closed = False
        self._error: BaseException | None = None
        self._sink: Callable[[T], None] | None = None

    async def put(self, item: T) -> None:
        if self._sink:
            self._sink(item)
        else:
            await super().put(item)

    async def drain_into(self, sink: Callable[[T], None]) -> None:
        """Consume with a function that the producer calls itself. That saves a turn of the loop."""
        self._sink = sink
        assert self.empty(), "the producer has begun"
        await anext(self, None)

    def close(self, error: BaseException | None = None) -> None:
        self._closed, self._error = True, error
        if self.empty():
            self.put_nowait(_WAKE_UP)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not (self._closed and self.empty()) and (item := await self.get()) is not _WAKE_UP:
            return item
        error, self._error = self._error, None
        raise error or StopAsyncIteration
