"""The batch stage: it cuts decoded columns into batches, and knows where each one ends."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._errors import DataLossError, DecodeError, out_of_memory
from ..._format.decode.decoder import AnyDecoder, Decoder
from ..._io.context import IOContext
from ..._ragged import Ragged, concatenate, rows_between
from ..._rows.columns import join_column
from ..._spec.stream_spec import StreamSpec
from ..._tasks.channel import Channel
from ..decode.origin import OriginCutter
from ..items import BatchGroup, ColumnBatch, Decoded, EpochEnd, LazyBatches, OutputBatch
from ..positions import BatchPosition, PositionMap


async def cut_batches(
    inbox: Channel[Decoded],
    outbox: Channel[BatchGroup],
    io: IOContext,
    spec: StreamSpec,
    decoder: AnyDecoder | OriginCutter,
    first_step: int,
) -> None:
    """Send a group of batches, perhaps an empty one, for each item, until `steps` are reached."""
    batcher = _Batcher(io, spec, decoder, first_step)
    while not batcher.done and (item := await anext(inbox, None)):
        batches: Sequence[OutputBatch] = ()
        try:
            for following in batcher.end_epoch(item) if isinstance(item, EpochEnd) else batcher.add(item):
                if batches:
                    await outbox.put(BatchGroup(batches, ()))
                batches = following
        except Exception:
            await outbox.put(BatchGroup(batches, item.leases))  # those before the error
            raise
        await outbox.put(BatchGroup(batches, item.leases))


def _position(
    rows: list[int],
    places: list[int],
    positions: PositionMap,
    epoch: int,
    step: int,
    records: int,
    index: int,
) -> BatchPosition:
    """`step` is that of the first batch, and `records` came before row 0."""
    return BatchPosition(
        positions, places[index], places[index + 1], epoch, step + index, records + rows[index + 1]
    )


def _sliced(columns: dict[str, Any], rows: Sequence[int], index: int) -> dict[str, Any]:
    cut, batch = slice(start := rows[index], stop := rows[index + 1]), columns.copy()
    for name, column in columns.items():
        batch[name] = rows_between(column, start, stop) if type(column) is Ragged else column[cut]
    return batch


class _Part(NamedTuple):
    """Some rows of an unfinished batch, from the places `[start, stop)` of `positions`."""

    columns: list[Any]
    rows: int
    positions: PositionMap
    start: int
    stop: int


class _Batcher:
    """Cuts batches. Unindexed, a batch is `batch_size` good rows. Indexed, it is that many places.

    Items normally hold whole batches, which become views. Rows are carried over, and so copied, only at
    the edge of a window, in a batch that is larger than the budget, or after a skipped record.
    """

    def __init__(
        self, io: IOContext, spec: StreamSpec, decoder: AnyDecoder | OriginCutter, step: int
    ) -> None:
        self._io, self._spec, self._decoder = io, spec, decoder
        self._step, self._records = step, 0
        self._epoch_first_step = step
        self._carry: list[_Part] = []
        self._carried = 0  # rows or places, whichever a batch is counted in
        self._last_failure: DecodeError | None = None

    @property
    def done(self) -> bool:
        return self._spec.steps is not None and self._step >= self._spec.steps

    def add(self, item: ColumnBatch) -> Iterator[LazyBatches]:
        """Yield the batches that an item completes."""
        size, by_place, good = self._spec.batch_size, self._spec.indexed, item.good
        self._last_failure = next(reversed(item.failures.values()), self._last_failure)
        units = item.places if by_place else item.rows
        row_ends = place_ends = list(range(size - self._carried, units + 1, size))
        if good is not None and by_place:
            row_ends = good.searchsorted(place_ends).tolist()
        elif good is not None:
            place_ends = (good[np.array(row_ends, np.int64) - 1] + 1).tolist()
        self._carried = (self._carried + units) % size
        rows, places = [0, *row_ends], [0, *place_ends]
        if self._carry and row_ends:
            self._keep(item, 0, rows[1], 0, places[1])
            yield from self._flush(item.epoch)
            rows, places = rows[1:], places[1:]
        yield from self._cut(item.columns, rows, item.positions, places, item.epoch)
        if self._carried and item.places:
            self._keep(item, rows[-1], item.rows, places[-1], item.places)

    def end_epoch(self, end: EpochEnd) -> Iterator[LazyBatches]:
        """Yield the epoch's short batch, if there is one."""
        spec = self._spec
        if self._carried and not spec.drop_remainder:
            yield from self._flush(end.epoch)
        if end.whole and self._step == self._epoch_first_step and spec.epochs is None:
            raise ValueError(
                f"epoch {end.epoch} gave no batch, so epochs=None would never end: the data is empty, or "
                f"drop_remainder is set and this rank has fewer than {spec.batch_size} records"
            )
        self._carry, self._carried, self._last_failure = [], 0, None
        self._epoch_first_step = self._step

    def _keep(self, item: ColumnBatch, first_row: int, row_end: int, start: int, stop: int) -> None:
        columns = [column[first_row:row_end] for column in item.columns]
        self._carry.append(_Part(columns, row_end - first_row, item.positions, start, stop))

    def _flush(self, epoch: int) -> Iterator[LazyBatches]:
        parts, self._carry = self._carry, []
        positions = PositionMap.joined([part.positions for part in parts])
        places = [parts[0].start, len(positions) - len(parts[-1].positions) + parts[-1].stop]
        try:
            columns = list(map(self._joined, zip(*(part.columns for part in parts), strict=True)))
        except MemoryError as error:
            raise out_of_memory(error, positions.files(*places)) from None
        return self._cut(columns, [0, sum(part.rows for part in parts)], positions, places, epoch)

    def _joined(self, parts: Sequence[Any]) -> Any:
        if len(parts) == 1 or isinstance(parts[0], list):
            return concatenate(parts)
        return join_column(parts, self._io.memory.arrays.empty)

    def _cut(
        self, columns: list[Any], rows: list[int], positions: PositionMap, places: list[int], epoch: int
    ) -> Iterator[LazyBatches]:
        """Give a batch between each two neighbours in `rows`. `places` has the same boundaries."""
        spec, decoder, is_lost = self._spec, self._decoder, False
        if spec.steps is not None:
            rows = rows[: spec.steps - self._step + 1]
        is_full = not spec.drop_remainder or rows[-1] - rows[0] == (len(rows) - 1) * spec.batch_size
        if is_full and isinstance(decoder, Decoder) and decoder.only_slices:
            whole = decoder.unpadded(columns)
            value_of: Callable[[int], Any] = partial(_sliced, whole, rows)
        else:
            cuts = list(map(slice, rows, rows[1:]))
            try:
                values = decoder.batches(columns, cuts, self._io.memory.arrays.empty)
            except MemoryError as error:
                raise out_of_memory(error, positions.files(places[0], places[-1])) from None
            for index, cut in enumerate(cuts if spec.drop_remainder else ()):
                if cut.start == cut.stop:
                    is_lost, rows = True, rows[: index + 1]
                    break
                values[index] = self._filled(columns, values[index], cut)
            value_of = values.__getitem__
        position_of = partial(_position, rows, places, positions, epoch, self._step, self._records - rows[0])
        batches = LazyBatches(len(rows) - 1, value_of, position_of)
        self._step, self._records = self._step + len(batches), self._records + rows[-1] - rows[0]
        yield batches
        if is_lost:
            last = f"; the last was {self._last_failure}" if self._last_failure else ""
            raise DataLossError(
                f"all {spec.batch_size} records of a batch were skipped, "
                f"and drop_remainder needs its shape{last}"
            )

    def _filled(self, columns: list[Any], batch: Any, cut: slice) -> Any:
        """Repeat the rows of a short batch until it has its full size."""
        size, count = self._spec.batch_size, cut.stop - cut.start
        if count == size:
            return batch
        self._io.metrics.repeated += size - count
        repeated = [concatenate([column[cut]] * -(-size // count)) for column in columns]
        return self._decoder.batches(repeated, [slice(0, size)])[0]
