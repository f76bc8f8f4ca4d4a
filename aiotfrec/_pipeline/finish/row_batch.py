"""The batch stage of a row stream. Its batches span epochs, so only the last one is short."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..._cores import check_fits_memory
from ..._io.context import IOContext
from ..._listing.names import listed
from ..._order.row_state import MixPosition, lowest_epoch
from ..._rows.bucketed import BATCH, BatchLayout
from ..._rows.columns import Columns, PadValues, batches_of, join, part_of, value_bytes
from ..._spec.stream_spec import StreamSpec
from ..._tasks.channel import Channel
from ..items import BatchGroup, OutputBatch
from ..rows.mix import MixedRows, MixMap


@dataclass(slots=True)
class RowBatchPosition:
    """The point after row `stop` of a block, wrapped with the batcher's own counters."""

    positions: MixMap
    stop: int
    step: int
    records: int  # rows in this stream's batches so far

    @property
    def epoch(self) -> int:
        return lowest_epoch(self.after())

    @property
    def entropy(self) -> list[int]:
        return [self.step]

    def after(self) -> MixPosition:
        return self.positions.after(self.stop)

    def __str__(self) -> str:
        files = listed(self.positions.paths(), str)
        return (
            f"batch {self.step} (epoch {self.epoch}), from among {files}; origin=True tells each row's record"
        )


async def cut_row_batches(
    inbox: Channel[MixedRows],
    outbox: Channel[BatchGroup],
    io: IOContext,
    spec: StreamSpec,
    first_step: int,
    steps: int | None,
) -> None:
    """Send a group of batches, perhaps an empty one, for each block, until `steps` are reached."""
    size, empty, step, records = spec.batch_size, io.memory.arrays.empty, first_step, 0
    carry: list[Columns] = []  # the rows of an unfinished batch
    carried, last = 0, None

    def batches(values: list[Any], positions: MixMap, stops: range, rows: int) -> list[OutputBatch]:
        nonlocal step, records
        found = []
        for value, stop in zip(values, stops, strict=True):
            step, records = step + 1, records + rows
            found.append(OutputBatch(value, RowBatchPosition(positions, stop, step - 1, records)))
        return found

    while (steps is None or step < steps) and (item := await anext(inbox, None)):
        if spec.is_endless and not last:  # The batch is sure to fill.
            check_fits_memory(size * value_bytes(item.columns) / item.rows, f"a batch_size of {size}")
        stops = range(size - carried, item.rows + 1, size)[: steps and steps - step]
        values = []
        if carry and stops:
            values = batches_of(
                join([*carry, part_of(item.columns, 0, stops[0])], empty), item.pads, [slice(0, size)], empty
            )
            carry = []
        cuts = [slice(stop - size, stop) for stop in stops[len(values) :]]
        values += batches_of(item.columns, item.pads, cuts, empty)
        if carried := (carried + item.rows) % size:
            carry.append(part_of(item.columns, stops[-1] if stops else 0, item.rows))
        blank = blank_of(item.columns, item.pads, spec) if spec.pad_remainder else None
        last = item.pads, item.positions, item.rows
        await outbox.put(BatchGroup(batches(values, item.positions, stops, size), item.leases, blank))
    if last and carried and not spec.drop_remainder and (steps is None or step < steps):
        pads, positions, stop = last
        values = batches_of(join(carry, empty), pads, [slice(0, carried)], empty)
        await outbox.put(BatchGroup(batches(values, positions, range(stop, stop + 1), carried), ()))


async def unwrap_batches(
    inbox: Channel[MixedRows], outbox: Channel[BatchGroup], spec: StreamSpec, step: int, steps: int | None
) -> None:
    """The batch stage with `bucket`, whose batches have come this far as rows."""
    records = 0
    while (steps is None or step < steps) and (item := await anext(inbox, None)):
        batches = []
        for stop, ready in enumerate(item.columns[BATCH][: steps and steps - step], 1):
            step, records = step + 1, records + ready.rows
            batches.append(
                OutputBatch(ready.value, RowBatchPosition(item.positions, stop, step - 1, records))
            )
        await outbox.put(BatchGroup(batches, item.leases, blank_of(item.columns, {}, spec)))


def blank_of(columns: Columns, pads: PadValues, spec: StreamSpec) -> Callable[[], Any]:
    """Return a function that makes a batch like those of these rows, but without any. It holds no values."""
    if spec.bucket:
        layout: BatchLayout = columns[BATCH][0].layout
        return layout.blank
    empty = join([part_of(columns, 0, 0)])
    return lambda: batches_of(empty, pads, [slice(0, 0)])[0]
