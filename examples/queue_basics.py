"""Fill a queue with three numbers, take one, add one to it, and put it back."""

import uvloop

from aiotfrec import FIFOQueue


async def main():
    queue = FIFOQueue(3)
    await queue.enqueue_many([0.1, 0.2, 0.3])
    await queue.enqueue(await queue.dequeue() + 1)
    print(queue.size())
    print(await queue.dequeue_many(3))


uvloop.run(main())
