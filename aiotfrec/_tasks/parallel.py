"""Running one coroutine function over many items."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from .coordinator import Coordinator

T = TypeVar("T")
R = TypeVar("R")


async def map_parallel(function: Callable[[T], Awaitable[R]], items: Sequence[T], workers: int) -> list[R]:
    """Return the results in order. The first error cancels the rest and is raised as itself."""
    if len(items) <= 1:
        return [await function(item) for item in items]
    results: list[Any] = [None] * len(items)
    todo = enumerate(items)

    async def work() -> None:
        for index, item in todo:
            results[index] = await function(item)

    async with Coordinator() as coordinator:
        for _ in range(min(workers, len(items))):
            coordinator.spawn(work())
        await coordinator.join()
    return results
