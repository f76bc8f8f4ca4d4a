"""The stage of `pad_remainder`: it masks each batch, and makes up the `steps` after the data has ended."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ..._io.context import IOContext
from ..._order.row_state import RowState
from ..._order.state import State
from ..._rows.padding import masked
from ..._spec.stream_spec import StreamSpec
from ..._tasks.channel import Channel
from ..items import BatchGroup, OutputBatch
from ..positions import Progress


@dataclass(slots=True)
class _PastTheEnd:
    """The position of a batch that has no real row. Only the step moves."""

    after: Callable[[], Any]
    epoch: int
    step: int
    records: int

    @property
    def entropy(self) -> list[int]:
        return [self.step]

    def __str__(self) -> str:
        return f"batch {self.step}, which is all padding"


async def pad_batches(
    inbox: Channel[BatchGroup],
    outbox: Channel[BatchGroup],
    io: IOContext,
    spec: StreamSpec,
    start: State | RowState,
    find_blank: Callable[[], Awaitable[Callable[[], Any]]],
) -> None:
    """`find_blank` gives what makes a batch of no rows. It is only asked if no group has come with one."""
    epoch = spec.first_epoch if start.epoch is None else start.epoch
    last: Progress = _PastTheEnd(lambda: start.position, epoch, start.batches - 1, 0)
    make_blank = None

    async def filled(value: Any) -> Any:
        nonlocal make_blank
        if value is None:
            make_blank = make_blank or await find_blank()
            value = make_blank()
        # The batches of `bucket` have no one size, and come with their masks.
        return value if spec.bucket else masked(value, spec.batch_size, spec.pack.pad if spec.pack else 0)

    async for group in inbox:
        make_blank = group.blank or make_blank
        batches = list(group.batches)
        for batch in batches:
            batch.value, last = await filled(batch.value), batch.position
        await outbox.put(BatchGroup(batches, group.leases))
    for step in range(last.step + 1, spec.steps or 0):
        batch = OutputBatch(await filled(None), _PastTheEnd(last.after, last.epoch, step, last.records))
        await outbox.put(BatchGroup([batch], (await io.memory.groups.lease(),)))
