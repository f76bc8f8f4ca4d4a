"""What the two source stages share."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ..._errors import out_of_memory
from ..._format.framing.records import Chunk, CorruptRange, RecordRefs
from ..._io.context import IOContext
from ..._order.backlog import RecordPosition
from ..._order.hashing import permuted
from ..._tasks.channel import Channel
from ..._tasks.limiter import Lease
from ..items import Raw, RecordBatch

T = TypeVar("T")

_OPENED_AT_ONCE = 32  # So that their reads can be batched.
_FIRST_EPOCHS = 4


def look_ahead(items: Iterable[T], io: IOContext, width: int, ends_epoch: Callable[[T], bool]) -> Iterator[T]:
    """Make items before they are needed. Opening a reader is what starts its reads.

    The lead in epochs grows with those that have passed, or a tiny set would start by planning a hundred.
    """
    items, made = iter(items), deque[T]()
    spare_epochs = _FIRST_EPOCHS
    while True:
        room = io.look_ahead + width + _OPENED_AT_ONCE - len(made)
        for item in islice(items, room if spare_epochs else 0):
            made.append(item)
            if not (spare_epochs := spare_epochs - ends_epoch(item)):
                break
        if not made:
            return
        for _ in range(min(_OPENED_AT_ONCE, len(made))):
            spare_epochs += 2 * ends_epoch(made[0])
            yield made.popleft()


async def send(outbox: Channel[Raw], records: RecordBatch) -> None:
    if len(records.refs):
        await outbox.put(records)
    else:
        records.lease.release()


async def shuffled_window(
    io: IOContext,
    pieces: list[Chunk | CorruptRange],
    keep: NDArray[np.bool_] | None,
    seed: int,
    wanted: slice,
) -> RecordRefs:
    """Take the pieces' records that `keep` marks (or all), permute them, and return the `wanted` ones."""

    def permute() -> RecordRefs:
        records = RecordRefs.of(pieces) if keep is None else RecordRefs.of(pieces)[keep]
        return records.with_refs(permuted(records.refs, seed)[wanted])

    try:
        return await io.workers.decode.submit(permute)
    except MemoryError as error:
        raise out_of_memory(error, f"a shuffle window with records of {pieces[0].path}") from None


def window_item(
    io: IOContext,
    epoch: int,
    refs: RecordRefs,
    files: list[int],
    record_bytes: float,
    position_after: Callable[[int], RecordPosition],
    lease: Lease,
    first: bool,
) -> RecordBatch:
    """However small it is, an epoch's `first` window takes half of the budget, or many epochs would be held.

    A short last one takes only its size: it drains too soon for the next to be filled meanwhile.
    """
    if first:
        lease.grow(max(-(-io.memory.records.limit // 2) - lease.amount, 0))
    return RecordBatch(epoch, refs, files, record_bytes, position_after, lease, is_window=True)
