import asyncio
import contextlib

import pytest

from aiotfrec import Coordinator, FIFOQueue, OutOfRangeError, QueueRunner, RandomShuffleQueue

from support import python, settle


def producer_of(items, end=OutOfRangeError):
    items = list(items)

    async def produce():
        await asyncio.sleep(0)
        if not items:
            raise end
        return items.pop(0)

    return produce


async def fail(error):
    await asyncio.sleep(0)
    raise error


async def test_the_first_error_stops_all_and_arrives_as_itself():
    first = KeyError()

    async def fail_when_cancelled():
        try:
            await asyncio.Event().wait()
        finally:
            raise ValueError

    coordinator = Coordinator()
    tasks = [coordinator.spawn(work) for work in (asyncio.sleep(3600), fail(first), fail_when_cancelled())]
    with pytest.raises(KeyError) as caught:
        async with coordinator:
            await coordinator.wait_for_stop()
    assert caught.value is first
    assert coordinator.should_stop()
    assert all(task.done() for task in tasks)


async def test_the_queue_closes_after_the_last_producer():
    queue = FIFOQueue(2)
    async with Coordinator() as coordinator:
        QueueRunner(queue, [producer_of([1]), producer_of(range(2, 20))]).create_tasks(coordinator)
        assert sorted([item async for item in queue]) == list(range(1, 20))
        await coordinator.join()
        assert not coordinator.should_stop()


@pytest.mark.parametrize("make_queue", [lambda: FIFOQueue(5), lambda: RandomShuffleQueue(5, 4)])
async def test_a_consumer_gets_the_dead_producers_error(make_queue):
    queue, coordinator, got = make_queue(), Coordinator(), []
    QueueRunner(queue, [producer_of([1, 2], KeyError)]).create_tasks(coordinator)

    async def consume():
        async for item in queue:
            got.append(item)

    for waiting in (consume, queue.dequeue, coordinator.join):
        with pytest.raises(KeyError):
            await waiting()
    assert sorted(got) == [1, 2]


async def test_so_does_one_whose_producer_is_a_plain_task():
    async def main():
        async with Coordinator() as coordinator:
            coordinator.spawn(fail(KeyError()))
            await FIFOQueue(1).dequeue()

    with pytest.raises(KeyError):
        await main()


async def test_leaving_ends_a_producer_that_is_blocked_on_a_full_queue():
    queue = FIFOQueue(1)
    async with Coordinator() as coordinator:
        (task,) = QueueRunner(queue, [producer_of(range(9))]).create_tasks(coordinator)
        await settle()
        assert queue.full()
    assert task.cancelled()
    assert [item async for item in queue] == [0]


def test_ending_while_producers_run_prints_nothing():
    code = """
import asyncio, aiotfrec
async def one():
    return 1
async def main():
    queue = aiotfrec.FIFOQueue(3)
    async with aiotfrec.Coordinator() as coordinator:
        aiotfrec.QueueRunner(queue, [one] * 4).create_tasks(coordinator)
        print(await queue.dequeue_many(5))
asyncio.run(main())
"""
    result = python("-X", "dev", "-c", code)
    assert (result.stdout, result.stderr) == ("[1, 1, 1, 1, 1]\n", "")


async def test_join_names_the_tasks_that_outlive_the_grace_period():
    release = asyncio.Event()

    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(3600)
        await release.wait()

    coordinator = Coordinator()
    coordinator.spawn(stubborn())
    await settle()
    coordinator.request_stop()
    with pytest.raises(RuntimeError, match="stubborn"):
        await coordinator.join(stop_grace_period=0.01)
    release.set()
    await coordinator.join()
    assert coordinator.spawn(stubborn()).cancelling()


async def test_cancelling_the_block_stops_the_tasks():
    children = []

    async def main():
        async with Coordinator() as coordinator:
            children.append(coordinator.spawn(asyncio.sleep(3600)))
            await asyncio.sleep(3600)

    task = asyncio.create_task(main())
    await settle()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert children[0].cancelled()
