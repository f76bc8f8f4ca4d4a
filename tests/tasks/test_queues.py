import asyncio
import sys
from collections import Counter

import pytest
import uvloop
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from aiotfrec import FIFOQueue, OutOfRangeError, QueueClosedError, RandomShuffleQueue

from support import settle


class Model:
    """A queue as a plain list, with lines of waiters that move whenever they can."""

    def __init__(self, capacity, reserve):
        self.capacity, self.reserve = capacity, reserve
        self.items, self.givers, self.takers, self.outcomes = [], [], [], {}
        self.closed = False

    @property
    def ended(self):
        return self.closed and not self.givers

    def size(self):
        free = max(len(self.items) - self.reserve * (not self.ended), 0)
        return len(self.items) - min(free, sum(count for _, count, _ in self.takers))

    def step(self):
        if self.givers and (not self.givers[0][1] or self.size() < self.capacity):
            name, rest = self.givers[0]
            self.items += rest[:1]
            del rest[:1]
            if not rest:
                self.outcomes[name] = None
                self.givers.pop(0)
            return True
        if self.takers and (self.ended or len(self.items) - self.reserve >= self.takers[0][1]):
            name, count, fewest = self.takers.pop(0)
            self.outcomes[name] = OutOfRangeError
            if len(self.items) >= fewest:
                self.outcomes[name], self.items = self.items[:count], self.items[count:]
            return True
        return False


class Machine(RuleBasedStateMachine):
    def __init__(self, new_loop):
        super().__init__()
        self.loop, self.tasks, self.next_item = new_loop(), [], 0

    @initialize(capacity=st.integers(1, 4), reserve=st.none() | st.integers(0, 3))
    def make(self, capacity, reserve):
        self.shuffled = reserve is not None
        self.queue = (
            RandomShuffleQueue(capacity, reserve % capacity, 0) if self.shuffled else FIFOQueue(capacity)
        )
        self.model = Model(capacity, (reserve or 0) % capacity)

    def start(self, coroutine):
        self.tasks.append(self.loop.create_task(coroutine))
        return self.tasks[-1]

    def compare(self):
        self.loop.run_until_complete(settle())
        while self.model.step():
            pass
        assert {task for task in self.tasks if task.done() and not task.cancelled()} == set(
            self.model.outcomes
        )
        for task, expected in self.model.outcomes.items():
            got = type(task.exception()) if task.exception() else task.result()
            assert len(got) == len(expected) if self.shuffled and isinstance(got, list) else got == expected
        assert self.queue.size() == self.model.size()

    def new_items(self, count):
        self.next_item += count
        return list(range(self.next_item - count, self.next_item))

    @rule(count=st.integers(1, 6))
    def enqueue(self, count):
        items = self.new_items(count)
        task = self.start(self.queue.enqueue_many(list(items)) if count > 1 else self.queue.put(items[0]))
        if self.model.closed:
            self.model.outcomes[task] = QueueClosedError
        else:
            self.model.givers.append((task, items))
        self.compare()

    @rule(count=st.integers(1, 7), up_to=st.booleans())
    def dequeue(self, count, up_to):
        task = self.start((self.queue.dequeue_up_to if up_to else self.queue.dequeue_many)(count))
        self.model.takers.append((task, count, 1 if up_to else count))
        self.compare()

    @precondition(lambda self: self.model.givers or self.model.takers)
    @rule(data=st.data(), just_woken=st.booleans())
    def cancel(self, data, just_woken):
        waiters = self.model.takers + self.model.givers
        waiter = waiters[data.draw(st.integers(0, len(waiters) - 1))]
        if just_woken and not self.queue.full() and not self.model.closed:
            self.model.items += self.new_items(1)
            self.queue.put_nowait(self.model.items[-1])
        waiter[0].cancel()
        (self.model.takers if waiter in self.model.takers else self.model.givers).remove(waiter)
        self.compare()

    @precondition(lambda self: len(self.tasks) > 8)
    @rule(cancel_pending=st.booleans())
    def close(self, cancel_pending):
        self.queue.close(cancel_pending)
        self.model.closed = True
        while cancel_pending and self.model.givers:
            self.model.outcomes[self.model.givers.pop()[0]] = QueueClosedError
        self.compare()

    def teardown(self):
        if hasattr(self, "queue"):
            self.close(True)
            self.dequeue(1000, True)
            results = [
                task.result() for task, outcome in self.model.outcomes.items() if isinstance(outcome, list)
            ]
            expected = [outcome for outcome in self.model.outcomes.values() if isinstance(outcome, list)]
            assert sum(map(Counter, results), Counter()) == sum(map(Counter, expected), Counter())
        self.loop.close()


@pytest.mark.parametrize(
    "new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)
@pytest.mark.exhaustive
def test_against_a_plain_list(new_loop):
    run_state_machine_as_test(lambda: Machine(new_loop))


async def test_the_inherited_interface():
    queue = FIFOQueue(2)
    assert isinstance(queue, asyncio.Queue)
    assert (queue.maxsize, queue.empty(), queue.full()) == (2, True, False)
    await queue.put(1)
    queue.put_nowait(2)
    assert (queue.qsize(), queue.empty(), queue.full()) == (2, False, True)
    with pytest.raises(asyncio.QueueFull):
        queue.put_nowait(3)
    assert (await queue.get(), queue.get_nowait()) == (1, 2)
    with pytest.raises(asyncio.QueueEmpty):
        queue.get_nowait()
    joining = asyncio.create_task(queue.join())
    queue.task_done()
    await settle()
    assert not joining.done()
    queue.task_done()
    await joining
    with pytest.raises(ValueError, match="too many"):
        queue.task_done()
    queue.put_nowait(4)
    queue.shutdown(immediate=True)
    await queue.join()
    assert [item async for item in queue] == []


async def errors_after(end, kind=FIFOQueue):
    """Return what a waiting put and get raise, and then a new put, get, put_nowait and get_nowait."""

    async def plain(call, *args):
        call(*args)

    full, empty = kind(1), kind(1)
    full.put_nowait(1)
    waiting = [asyncio.create_task(full.put(2)), asyncio.create_task(empty.get())]
    await settle()
    end(full), end(empty)
    later = [empty.put(3), empty.get(), plain(empty.put_nowait, 4), plain(empty.get_nowait)]
    return await asyncio.gather(*waiting, *later, return_exceptions=True)


CLOSED_ERRORS = [QueueClosedError, OutOfRangeError] * 2 + [QueueClosedError, asyncio.QueueEmpty]


@pytest.mark.parametrize("immediate", [False, True])
async def test_shutdown_raises_the_errors_of_a_closed_queue(immediate):
    errors = await errors_after(lambda queue: queue.shutdown(immediate))
    assert list(map(isinstance, errors, CLOSED_ERRORS)) == [True] * 6


@pytest.mark.skipif(sys.version_info < (3, 13), reason="asyncio.Queue has no shutdown")
@pytest.mark.parametrize("kind", [asyncio.Queue, FIFOQueue, lambda size: RandomShuffleQueue(size, 0)])
@pytest.mark.parametrize("immediate", [False, True])
async def test_shutdown_raises_what_asyncio_does(kind, immediate):
    errors = await errors_after(lambda queue: queue.shutdown(immediate), kind)
    assert [isinstance(error, asyncio.QueueShutDown) for error in errors] == [True] * 6


async def test_close_is_no_shutdown():
    errors = await errors_after(lambda queue: queue.close(cancel_pending_enqueues=True))
    assert list(map(type, errors)) == CLOSED_ERRORS


async def test_the_items_outlast_a_shutdown_that_is_not_immediate():
    queue = FIFOQueue(3)
    await queue.enqueue_many("abc")
    queue.shutdown()
    assert [queue.get_nowait(), await queue.get(), *[item async for item in queue]] == ["a", "b", "c"]


async def test_get_nowait_does_not_overtake_a_waiter():
    queue = FIFOQueue(5)
    waiter = asyncio.create_task(queue.dequeue_many(2))
    await settle()
    for item in "abc":
        queue.put_nowait(item)
    assert (queue.get_nowait(), await waiter) == ("c", ["a", "b"])


async def test_the_shuffle_queue_is_seeded_and_keeps_its_reserve():
    async def drained(seed):
        queue = RandomShuffleQueue(30, 10, seed)
        await queue.enqueue_many(range(30))
        taken = []
        while not queue.empty():
            taken.append(queue.get_nowait())
        assert queue.size() == 10
        queue.close()
        return taken + [item async for item in queue]

    assert await drained(1) == await drained(1) != await drained(2)
    assert sorted(await drained(1)) == list(range(30)) != await drained(1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FIFOQueue(0), "capacity must be at least 1"),
        (lambda: RandomShuffleQueue(3, 3), "must be below capacity"),
        (lambda: RandomShuffleQueue(3, -1), "min_after_dequeue"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
