"""What the two source stages share."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..._errors import out_of_memory
from ..._format.framing.records import Chunk, CorruptRange, RecordRefs
from ..._io.context import IOContext
from ..._io.ranges import FileRange, JobPolicy
from ..._options import KIB
from ..._order.hashing import permuted
from ..._tasks.channel import Channel
from ..items import RangeBatch, Raw, RecordBatch
from ..planning import SourcePlan

T = TypeVar("T")

_FIRST_BYTES, _LEAST_BYTES = 512 * KIB, 4 * KIB  # of a job's ranges
_LEAST_GROWTH = 0.75  # Jobs that keep little of their records should read no further ahead than the buffer.
_WIDE_COLUMNS = 512  # Rows of so many go by the batch, which a job would cut into slivers.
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


def window_item(io: IOContext, item: RecordBatch, first: bool) -> RecordBatch:
    """However small it is, an epoch's `first` window takes half of the budget, or many epochs would be held.

    A short last one takes only its size: it drains too soon for the next to be filled meanwhile.
    """
    if first:
        item.lease.grow(max(-(-io.memory.records.limit // 2) - item.lease.amount, 0))
    return item


def job_policy(io: IOContext, plan: SourcePlan) -> JobPolicy:
    """Jobs can fill any window. In order they also decode, without knowing where a batch would end."""
    decoder, known = plan.decoder, plan.source.files.known or ()
    decodes = decoder.suits_jobs and (
        len(decoder.fields) < _WIDE_COLUMNS if plan.spec.is_row_stream else not decoder.pad_values
    )
    return JobPolicy(io, plan.files, bool(plan.shuffle or decodes) and not any(file.extent for file in known))


class RangeSender:
    """Gathers ranges into items that each fill a job. They start small, for a quick first batch."""

    def __init__(self, outbox: Channel[Raw], io: IOContext, plan: SourcePlan, policy: JobPolicy) -> None:
        self._outbox, self._memory, self._policy = outbox, io.memory, policy
        self._usual_bytes = io.memory.group_bytes if plan.spec.is_row_stream else io.memory.roomy_bytes
        self._batch_size = 0 if plan.spec.is_row_stream or plan.shuffle else plan.spec.batch_size
        self._ranges: list[FileRange] = []
        self._size = self._sent_bytes = 0
        self._last: RangeBatch | None = None

    @property
    def ready(self) -> bool:
        """Whether to use jobs. The batch that lies across two of them is copied, so batches must be small."""
        return self._policy.ready and 3 * self._batch_size * self._policy.array_bytes <= self._usual_bytes

    @property
    def room_bytes(self) -> int:
        usual = self._usual_bytes / max(self._policy.growth, _LEAST_GROWTH)
        return max(int(min(usual, max(self._sent_bytes // 2, _FIRST_BYTES))) - self._size, _LEAST_BYTES)

    def begin(self, epoch: int, position_after: Any, reread: Any) -> None:
        """Give the fields of the `RangeBatch`es that follow."""
        self._make = partial(
            RangeBatch, epoch, position_after=position_after, reread=reread, policy=self._policy
        )

    async def add(self, part: FileRange, last: bool = False) -> None:
        self._ranges.append(part)
        self._size += max(part.stop - part.start, _LEAST_BYTES)
        if last or self.room_bytes == _LEAST_BYTES:
            await self.flush()

    async def flush(self) -> None:
        if self._ranges:
            # Few may wait, since what their jobs find decides how the next are read.
            lease = await self._memory.records.lease(-(-self._memory.records.limit // 3))
            self._last, self._ranges = self._make(self._ranges, lease=lease), []
            self._sent_bytes, self._size = self._sent_bytes + self._size, 0
            await self._outbox.put(self._last)

    async def settle(self) -> tuple[int, int]:
        """Wait until all has been decoded, and return the next record's offset and number."""
        await self.flush()
        self._sent_bytes = 0
        return await self._last.end if self._last else (0, 0)
