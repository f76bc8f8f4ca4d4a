"""The two ways in which a finite row stream gives every row, and every rank as many batches."""

from dataclasses import replace

from ..._tasks.channel import Channel
from ..items import BatchGroup, OutputBatch
from .row_batch import RowBatchPosition


async def take_turns(
    inbox: Channel[BatchGroup], outbox: Channel[BatchGroup], rank: int, world_size: int, first_step: int
) -> None:
    """Of the batches that all ranks make, keep this rank's in each turn.

    A batch gets the position at the end of its turn, so all ranks have the same state. In the last turn
    a rank may get a batch whose value is None, for the next stage to fill.
    """
    step, records, seen, value = first_step, 0, 0, None
    last: RowBatchPosition | None = None

    def end_turn() -> OutputBatch:
        nonlocal step, seen, value
        assert last
        batch = OutputBatch(value, replace(last, step=step, records=records))
        step, seen, value = step + 1, 0, None
        return batch

    async for group in inbox:
        kept = []
        for batch in group.batches:
            assert isinstance(batch.position, RowBatchPosition)
            if seen == rank:
                value, records = batch.value, records + batch.position.records - (last.records if last else 0)
            last, seen = batch.position, seen + 1
            if seen == world_size:
                kept.append(end_turn())
        await outbox.put(replace(group, batches=kept))
    if seen:
        await outbox.put(BatchGroup([end_turn()], ()))


async def refuse_rows_left(inbox: Channel[BatchGroup], outbox: Channel[BatchGroup], steps: int) -> None:
    """Hold the last batch back until it is sure that none follows: a trainer never asks for one more."""
    held: list[OutputBatch] = []
    async for group in inbox:
        held += [batch for batch in group.batches if batch.position.step >= steps - 1]
        await outbox.put(replace(group, batches=[b for b in group.batches if b.position.step < steps - 1]))
        if held and held[-1].position.step >= steps:
            raise ValueError(
                "this rank, or DataLoader worker, has more rows than its steps hold, so some would be left "
                "out; pass more steps, or leave steps out to have the ranks take turns"
            )
    await outbox.put(BatchGroup(held, ()))
