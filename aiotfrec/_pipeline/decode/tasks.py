"""The decode stages: raw records are cut into tasks of whole batches, which run on threads.

What records take when decoded cannot be told from their size: padding, row splits, defaults and images
can make it a thousand times more. So a task's size follows what the last one took, and the decoder
charges each allocation to an `Allowance` before making it. A task that would exceed its allowance
decodes fewer batches, and the rest of it follows as a further task.
"""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from ..._buffers import AllowanceExceededError
from ..._errors import out_of_memory
from ..._format.decode.decoder import AnyDecoder
from ..._format.decode.padded import Batching
from ..._format.decode.refs import decode_records
from ..._format.framing.records import RecordRefs
from ..._format.images.crops import DRAWS, Draws
from ..._io.context import IOContext
from ..._native import backend
from ..._order.blocks import Ints
from ..._order.hashing import Purpose, key, uniforms
from ..._ragged import Ragged
from ..._tasks.channel import Channel
from ..._tasks.limiter import Lease
from ..items import ColumnBatch, Decoded, EpochEnd, Raw, RecordBatch
from ..positions import Excerpt, PositionMap

_MAX_TASK_RECORDS, _SLOW_TASK_RECORDS = 16384, 64  # where records are not cut into batches
# A task's batches are cut in one go, with a view of each column for each. So many columns mean fewer batches.
_MAX_TASK_VIEWS, _WIDE_TASK_BATCHES = 4096, 256


async def submit_decodes(
    inbox: Channel[Raw],
    outbox: Channel["DecodeTask | EpochEnd"],
    io: IOContext,
    decoder: AnyDecoder,
    batch_size: int,
    as_rows: bool,
    identify: bool,
    seed: int,
) -> None:
    """Start a task for each group of batches. `Memory.groups` limits how far decoding runs ahead.

    `as_rows` says that batches are cut later, and `batch_size` is only the least that a task should get.
    With `identify`, the records' positions can give their origins. `seed` is for random crops and flips.
    """
    pool, pending = _DecoderPool(io, decoder, not as_rows, identify, seed), _PendingRecords(batch_size)

    async def submit(flush: bool) -> None:
        # A small task waits for more records, but only for those that are already in the inbox.
        while (flush or inbox.empty() or pool.fills_a_task(pending)) and pool.task_rows(pending, flush):
            lease = await io.memory.groups.lease()
            await outbox.put(pool.submit(pending.take(pool.task_rows(pending, flush)), lease))

    try:
        async for item in inbox:
            if isinstance(item, EpochEnd):
                await submit(flush=True)
                pending = _PendingRecords(pending.batch_size)
                await outbox.put(replace(item, leases=(await io.memory.groups.lease(),)))
                continue
            pending.add(item)
            # Holding on to most of the budget for the rest of a batch could starve the readers.
            flush = item.is_window or pending.leased_bytes * 4 >= io.memory.records.limit * 3
            del item  # Or a window would outlive its last task.
            await submit(flush)
    except Exception:  # The records before an error are good.
        await submit(flush=True)
        raise


async def collect_decodes(
    inbox: Channel["DecodeTask | EpochEnd"], outbox: Channel[Decoded], io: IOContext
) -> None:
    """Pass on the tasks' results in order."""
    async for task in inbox:
        while isinstance(task, DecodeTask):
            with io.metrics.waits["decode"]:
                columns, spent = await task.result
            if sum(lease.amount for lease in spent) * 2 >= io.memory.records.limit:  # as a window does
                await io.free_dropped()
            for lease in spent:
                lease.release()
            await outbox.put(columns)
            if not task.records.rows:
                break
            # Later tasks may hold all of the budget, and they cannot go on before this one.
            task = task.pool.submit(task.records, await io.memory.groups.lease(overdraft=1))
        else:
            await outbox.put(task)


class _PendingRecords:
    """A line of records that are yet to be decoded, and where the batch boundaries fall in it."""

    def __init__(self, batch_size: int, begun: int = 0) -> None:
        self.batch_size = batch_size
        self.begun = begun  # rows of the first batch that were taken earlier
        self.rows = self.leased_bytes = 0
        self.record_bytes = 0.0  # of the latest records
        self._parts: deque[tuple[RecordBatch, int, int]] = deque()  # each with the range that is left

    @property
    def epoch(self) -> int:
        return self._parts[0][0].epoch

    def add(self, item: RecordBatch, start: int = 0, stop: int | None = None) -> None:
        stop = len(item.refs) if stop is None else stop
        self._parts.append((item, start, stop))
        self.rows += stop - start
        self.leased_bytes += item.lease.amount
        self.record_bytes = item.record_bytes

    def take(self, rows: int) -> Self:
        """Remove the first `rows`, and return them as a line of their own."""
        front = type(self)(self.batch_size, self.begun)
        while front.rows < rows:
            item, start, stop = self._parts.popleft()
            end = min(start + rows - front.rows, stop)
            front.add(item, start, end)
            if end < stop:
                self._parts.appendleft((item, end, stop))
            else:
                self.leased_bytes -= item.lease.amount
        self.rows -= rows
        self.begun = (self.begun + rows) % self.batch_size
        return front

    def peek(self, rows: int, identify: bool) -> tuple[list[RecordRefs], PositionMap]:
        """Return the first `rows` and their positions."""
        parts, excerpts = [], []
        for item, start, stop in self._parts:
            parts.append(part := item.refs[start : min(start + rows, stop)])
            # A view would keep all of a window's references alive, and `copy` would give up the GIL.
            refs = np.frombuffer(part.refs.tobytes(), np.int64)
            excerpts.append(
                Excerpt(item.position_after, start, part.paths, refs, item.numbering() if identify else None)
            )
            if not (rows := rows - len(part)):
                break
        return parts, PositionMap(excerpts)

    def final_leases(self) -> list[Lease]:
        """Return the leases of the items whose last record is here."""
        return [item.lease for item, _, stop in self._parts if stop == len(item.refs)]


@dataclass(slots=True)
class DecodeTask:
    """A decode that runs on a thread. Until it has its result, `records` belongs to that thread."""

    result: asyncio.Future[tuple[ColumnBatch, list[Lease]]]  # with the leases of the raw records it used up
    records: _PendingRecords  # afterwards, those that did not fit
    pool: "_DecoderPool"


class _DecoderPool:
    """Runs decodes on threads, and sizes them by the memory that the last one took."""

    def __init__(self, io: IOContext, decoder: AnyDecoder, batched: bool, identify: bool, seed: int) -> None:
        self._memory, self._decoder, self._batched, self._seed = io.memory, decoder, batched, seed
        self._identify = identify or bool(decoder.draws)
        if decoder.slow:
            self._max_batches = 1 if batched else _SLOW_TASK_RECORDS
        elif batched:
            self._max_batches = max(_MAX_TASK_VIEWS // max(len(decoder.fields), 4), _WIDE_TASK_BATCHES)
        else:
            self._max_batches = _MAX_TASK_RECORDS
        # protobuf holds the GIL: a second thread would add no speed, only a second heap to fault in.
        self._threads = io.workers.decode if backend == "native" or decoder.slow else io.workers.serial
        self._row_bytes = math.inf  # decoded. Until it has been measured, a task is one batch.

    def fills_a_task(self, records: _PendingRecords) -> bool:
        return records.rows >= self._task_batches(records)[0] * records.batch_size

    def task_rows(self, records: _PendingRecords, flush: bool) -> int:
        """Return how many rows the next task should get: whole batches only, unless `flush`."""
        size, (usual, most) = records.batch_size, self._task_batches(records)
        whole = (records.begun + records.rows) // size
        if whole > most:  # A little more is better than a sliver afterwards.
            return usual * size - records.begun
        if flush and not (whole and self._decoder.slow):
            return records.rows
        return max(whole * size - records.begun, 0)

    def submit(self, records: _PendingRecords, lease: Lease) -> DecodeTask:
        result = self._threads.submit(self._decode_what_fits, records, lease)
        result.add_done_callback(self._anchor_heap)
        return DecodeTask(result, records, self)

    def _task_batches(self, records: _PendingRecords) -> tuple[int, int]:
        """Return how many batches a task usually gets, and the most, which leaves its allowance a margin."""
        rows = self._memory.group_bytes / max(records.record_bytes, self._row_bytes, 1.0)
        batches = min(rows / records.batch_size, self._max_batches)
        most = max(int(1.75 * batches), 1)
        return min(max(math.ceil(batches), 1), most), most

    def _decode_what_fits(self, records: _PendingRecords, lease: Lease) -> tuple[ColumnBatch, list[Lease]]:
        """Decode from the front of `records`, and remove what was decoded, which frees the raw bytes."""
        size, rows = records.batch_size, records.rows
        if self._row_bytes * rows > 2 * self._memory.group_bytes:  # It is the rest of a task that was split.
            rows = self.task_rows(records, flush=True)
        while True:
            batches = -(-(records.begun + rows) // size)
            allowance = self._memory.allowance(batches)
            parts, positions = records.peek(rows, self._identify)
            batching = Batching(min(size - records.begun, rows), min(size, rows)) if self._batched else None
            draws_of = (
                partial(_draws, key(Purpose.IMAGES, self._seed, records.epoch), positions)
                if self._decoder.draws
                else None
            )
            try:
                columns, good, failures = decode_records(self._decoder, parts, allowance, batching, draws_of)
                break
            except AllowanceExceededError:
                fitting = batches * self._memory.group_bytes // allowance.used_bytes
                rows = max(fitting, 1) * size - records.begun
            except MemoryError as error:
                raise out_of_memory(error, positions.files(0, rows)) from None
        self._row_bytes = allowance.used_bytes / rows
        epoch, spent = records.epoch, records.take(rows).final_leases()
        return ColumnBatch(epoch, rows, columns, good, failures, positions, (lease,)), spent

    def _anchor_heap(self, result: asyncio.Future[tuple[ColumnBatch, list[Lease]]]) -> None:
        if not result.cancelled() and not result.exception():
            self._memory.anchors.add(max(map(_last_bytes, result.result()[0].columns), key=len, default=b""))


def _draws(seed: int, positions: PositionMap, places: Ints) -> Draws:
    return uniforms(seed, positions.origins(places), DRAWS)


def _last_bytes(values: Any) -> bytes:
    while isinstance(values, Ragged):
        values = values.values
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        values = values.flat[-1:].tolist()
    return values[-1] if isinstance(values, list) and values and isinstance(values[-1], bytes) else b""
