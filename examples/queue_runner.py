"""Two producers feed a counter to a queue while the main task takes ten values."""

import itertools

import uvloop

from aiotfrec import Coordinator, FIFOQueue, QueueRunner


async def main():
    counter = itertools.count(1)

    async def increment():
        return next(counter)

    queue = FIFOQueue(4)
    async with Coordinator() as coordinator:
        tasks = QueueRunner(queue, [increment, increment]).create_tasks(coordinator)
        for _ in range(10):
            print(await queue.dequeue())
    print("stopped:", all(task.done() for task in tasks))


uvloop.run(main())
