"""Bounded queues that can be closed, with TensorFlow 1's behaviour.

Nothing is handed to a waiter. The first in line is only woken, and moves its items itself,
all at once, when it runs. So at whatever moment it is cancelled, no item is on its way.
"""

import asyncio
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self, TypeVar

from .._errors import OutOfRangeError, QueueClosedError
from .._options import whole_number
from .coordinator import current_coordinator

T = TypeVar("T")

if sys.version_info >= (3, 13):
    from asyncio import QueueShutDown
else:
    QueueShutDown = Exception


class ShutDownClosedError(QueueClosedError, QueueShutDown):
    """An enqueue met a queue that was shut down."""


class ShutDownOutOfRangeError(OutOfRangeError, QueueShutDown):
    """A dequeue found too few items in a queue that was shut down."""


class ShutDownEmptyError(asyncio.QueueEmpty, QueueShutDown):
    """`get_nowait` found no item in a queue that was shut down."""


@dataclass(eq=False, slots=True)
class _Waiter:
    """A task's place in the line of those who wait to enqueue or dequeue."""

    count: int = 0  # the items that a dequeue waits for
    future: asyncio.Future[None] | None = None

    def wake(self) -> None:
        if self.future and not self.future.done():
            self.future.set_result(None)


class FIFOQueue(asyncio.Queue[T]):
    """A queue of at most `capacity` items that serves its waiters in order.

    Items that a waiting dequeue is going to take no longer count toward the size, so
    `dequeue_many` can exceed the capacity. If it is cancelled they are all still there.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(whole_number("capacity", capacity, 1))
        self._items: deque[T] | list[T] = deque()
        self._takers: deque[_Waiter] = deque()
        self._givers: deque[_Waiter] = deque()
        self._claimed = 0  # by all takers together
        self._reserve = 0  # what a dequeue must leave behind while more can come
        self._closed = self._givers_cancelled = self._shut_down = False
        self._error: BaseException | None = None
        self._unfinished = 0
        self._all_done = asyncio.Event()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.size()} of {self.maxsize}{', closed' * self._closed}>"

    __str__ = __repr__

    @property
    def closed(self) -> bool:
        return self._closed

    def size(self) -> int:
        return len(self._items) - min(self._claimed, self._available())

    async def enqueue(self, item: T) -> None:
        """Add an item, waiting for room. A closed queue raises `QueueClosedError`."""
        if self._closed or self.full():
            await self.enqueue_many((item,))
        else:
            self._add(item)

    async def enqueue_many(self, items: Iterable[T]) -> None:
        """Add the items, with no others between them. If cancelled, those already added stay."""
        if self._closed:
            raise self._refusal("the queue is closed")
        items = list(items)
        waiter = _Waiter()
        self._givers.append(waiter)
        try:
            for item in items:
                await self._until(waiter, lambda: self._may_give(waiter), QueueClosedError)
                if self._givers_cancelled:
                    raise self._refusal("the queue was closed, and pending enqueues were cancelled")
                self._add(item)
        finally:
            self._givers.remove(waiter)
            self._wake()

    async def dequeue(self) -> T:
        """Take an item, waiting for one. A closed, empty queue raises `OutOfRangeError`."""
        return (await self._dequeue(1, 1))[0]

    async def dequeue_many(self, n: int) -> list[T]:
        """Take exactly `n` items. If the queue is closed with fewer, they stay, and it raises."""
        return await self._dequeue(whole_number("n", n, 0), n)

    async def dequeue_up_to(self, n: int) -> list[T]:
        """Take `n` items; once the queue is closed, the rest if that is fewer."""
        return await self._dequeue(whole_number("n", n, 0), 1)

    def close(self, cancel_pending_enqueues: bool = False) -> None:
        """Refuse further enqueues. Those that already wait go on, unless they are cancelled."""
        self._closed = True
        if cancel_pending_enqueues:
            self._givers_cancelled = True
            for waiter in self._givers:
                waiter.wake()
        self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not self._takers and not self.empty():  # There is no line to join.
            return self.get_nowait()
        try:
            return (await self._dequeue(1, 1))[0]
        except OutOfRangeError:
            raise StopAsyncIteration from None

    # asyncio.Queue's own interface, on the same waiting lines.

    def qsize(self) -> int:
        return self.size()

    def empty(self) -> bool:
        """Say whether `get_nowait` would find nothing that it may take."""
        return self._available() <= self._claimed

    def full(self) -> bool:
        return bool(self._givers) or self.size() >= self.maxsize

    async def put(self, item: T) -> None:
        await self.enqueue(item)

    async def get(self) -> T:
        return await self.dequeue()

    def put_nowait(self, item: T) -> None:
        if self._closed:
            raise self._refusal("the queue is closed")
        if self.full():
            raise asyncio.QueueFull
        self._add(item)

    def get_nowait(self) -> T:
        if self.empty():
            raise ShutDownEmptyError if self._shut_down and not self._items else asyncio.QueueEmpty
        item = self._remove(self._claimed)
        self._wake()
        return item

    def task_done(self) -> None:
        if not self._unfinished:
            raise ValueError("task_done() called too many times")
        self._unfinished -= 1
        if not self._unfinished:
            self._all_done.set()

    async def join(self) -> None:
        if self._unfinished:
            self._all_done.clear()
            await self._all_done.wait()

    def shutdown(self, immediate: bool = False) -> None:
        """Close the queue and cancel pending enqueues; if `immediate`, drop its items too.

        From Python 3.13, what the closed queue then raises is also an `asyncio.QueueShutDown`.
        """
        self._shut_down = True
        while immediate and self._items:
            self._items.pop()
            if self._unfinished:
                self.task_done()
        self.close(cancel_pending_enqueues=True)

    def _abort(self, error: BaseException | None) -> None:
        """Close, so that consumers get `error`, if any, where they would get `OutOfRangeError`."""
        self._error = self._error or error
        self.close(cancel_pending_enqueues=True)

    def _refusal(self, problem: str) -> QueueClosedError:
        return (ShutDownClosedError if self._shut_down else QueueClosedError)(problem)

    def _shortage(self, problem: str) -> OutOfRangeError:
        return (ShutDownOutOfRangeError if self._shut_down else OutOfRangeError)(problem)

    def _ended(self) -> bool:
        return self._closed and (self._givers_cancelled or not self._givers)

    def _available(self) -> int:
        return max(0, len(self._items) - (0 if self._ended() else self._reserve))

    def _may_give(self, waiter: _Waiter) -> bool:
        return self._givers_cancelled or (self._givers[0] is waiter and self.size() < self.maxsize)

    def _may_take(self, waiter: _Waiter) -> bool:
        return self._takers[0] is waiter and (self._available() >= waiter.count or self._ended())

    def _wake(self) -> None:
        if self._takers and self._may_take(self._takers[0]):
            self._takers[0].wake()
        if self._givers and self._may_give(self._givers[0]):
            self._givers[0].wake()

    def _add(self, item: T) -> None:
        self._items.append(item)
        self._unfinished += 1
        self._wake()

    def _remove(self, claimed: int) -> T:
        """Remove the next item, leaving `claimed` for those who come first."""
        item = self._items[claimed]
        del self._items[claimed]
        return item

    async def _dequeue(self, count: int, fewest: int) -> list[T]:
        if not count:
            return []
        waiter = _Waiter(count)
        self._takers.append(waiter)
        self._claimed += count
        try:
            if not self._may_take(waiter):
                self._wake()  # The claim has made room.
                await self._until(waiter, lambda: self._may_take(waiter), OutOfRangeError)
            if len(self._items) < fewest:
                problem = f"the queue is closed and has {len(self._items)} items, but {count} were requested"
                raise self._error or self._shortage(problem)
            return [self._remove(0) for _ in range(min(count, len(self._items)))]
        finally:
            self._takers.remove(waiter)
            self._claimed -= count
            self._wake()

    @staticmethod
    async def _until(waiter: _Waiter, ready: Callable[[], bool], stopped: type[Exception]) -> None:
        while not ready():
            coordinator = current_coordinator()
            if coordinator and coordinator.should_stop():
                await asyncio.sleep(0)  # Runners are about to close their queues, which may free items.
                if ready():
                    return
                raise coordinator.error or stopped("the coordinator has stopped")
            waiter.future = asyncio.get_running_loop().create_future()
            undo = coordinator._call_on_stop(waiter.wake) if coordinator else None
            try:
                await waiter.future
            finally:
                if undo:
                    undo()


class RandomShuffleQueue(FIFOQueue[T]):
    """A queue that gives a random item. Until it is closed, `min_after_dequeue` items stay in it."""

    def __init__(self, capacity: int, min_after_dequeue: int, seed: int | None = None) -> None:
        super().__init__(capacity)
        self._reserve = whole_number("min_after_dequeue", min_after_dequeue, 0)
        if min_after_dequeue >= capacity:
            raise ValueError(
                f"min_after_dequeue ({min_after_dequeue}) must be below capacity ({capacity}), "
                "or nothing could be dequeued"
            )
        self._items = []
        self._random = random.Random(None if seed is None else whole_number("seed", seed, None))

    def _remove(self, claimed: int) -> T:
        items, index = self._items, self._random.randrange(len(self._items))
        items[index], items[-1] = items[-1], items[index]
        return items.pop()
