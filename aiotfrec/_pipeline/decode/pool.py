"""Decoding raw records in memory, as tasks of whole batches: by native jobs, or else on Python threads.

What records take when decoded cannot be told from their size: padding, row splits, defaults and images
can make it a thousand times more. So a task's size follows what the last one took, and the decoder
charges each allocation to an `Allowance` before making it. A task that would exceed its allowance
decodes fewer batches, and the rest of it follows as a further task.
"""

import asyncio
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..._buffers import AllowanceExceededError
from ..._errors import out_of_memory
from ..._features import BYTES
from ..._format.decode.decoder import Decoder
from ..._format.decode.engines import Ending, decode_job
from ..._format.decode.padded import Batching
from ..._format.decode.refs import decode_records
from ..._format.images.crops import DRAWS, Draws
from ..._io.context import IOContext
from ..._native import backend, kernels
from ..._order.blocks import Ints
from ..._order.hashing import Purpose, key, uniforms
from ..._ragged import Ragged
from ..._tasks.limiter import Lease
from ..items import ColumnBatch, Leases, release
from ..planning import SourcePlan
from ..positions import PositionMap
from .pending import PendingRecords

_EIGHTHS = 8  # Such fractions add up exactly.
_MAX_TASK_RECORDS, _SLOW_TASK_RECORDS = 16384, 64  # where records are not cut into batches
# A task's batches are cut in one go, with a view of each column for each. So many columns mean fewer batches.
_MAX_TASK_VIEWS, _WIDE_TASK_BATCHES = 4096, 256


@dataclass(slots=True)
class DecodeTask:
    """A decode that is under way. Until it has its result, `records` belongs to it."""

    records: PendingRecords  # afterwards, those that did not fit
    lease: Lease
    running: asyncio.Future[Any]
    job: "tuple[kernels.Job, PositionMap, Batching, Leases] | None" = None


class DecoderPool:
    """Starts one source's decodes, and sizes them by the memory that the last one took.

    In a row stream batches are cut later, and `batch_size` is only the least that a task should get.
    """

    def __init__(self, io: IOContext, plan: SourcePlan, batch_size: int) -> None:
        self.io, self._plan, self.batch_size, self.skip = io, plan, batch_size, plan.source.files.skip
        self._memory, self.decoder, self.batched = io.memory, plan.decoder, not plan.spec.is_row_stream
        decoder, self.cut_size = self.decoder, batch_size if self.batched else None
        self.identify = not self.batched or plan.spec.origin or bool(decoder.draws)
        self.has_bytes = any(field.dtype == BYTES for field in decoder.fields)
        self._max_batches: float = _MAX_TASK_RECORDS
        if decoder.slow:
            self._max_batches = 1 if self.batched else _SLOW_TASK_RECORDS
        elif self.batched and not decoder.only_slices:
            self._max_batches = max(_MAX_TASK_VIEWS // max(len(decoder.fields), 4), _WIDE_TASK_BATCHES)
        # protobuf holds the GIL: a second thread would add no speed, only a second heap to fault in.
        self._threads = io.workers.decode if backend == "native" or decoder.slow else io.workers.serial
        self._row_bytes = math.inf  # decoded. Until it has been measured, a task is one batch.
        self._was_roomy = False
        self._beside: DecoderPool | None = None

    def beside(self) -> "DecoderPool":
        """Return a pool with small budgets of its own, for work that all tasks of this one wait for."""
        self._beside = self._beside or DecoderPool(self.io.share(1 / 8, 0), self._plan, self.batch_size)
        return self._beside

    def fills_a_task(self, records: PendingRecords) -> bool:
        return records.rows >= self._task_batches(records)[0] * records.batch_size

    def task_rows(self, records: PendingRecords, flush: bool) -> int:
        """Return how many rows the next task should get: whole batches only, unless `flush`."""
        size, (usual, most) = records.batch_size, self._task_batches(records)
        whole = (records.begun + records.rows) // size
        if whole > most:  # A little more is better than a sliver afterwards.
            return usual * size - records.begun
        if flush and not (whole and self.decoder.slow):
            return records.rows
        return max(whole * size - records.begun, 0)

    def submit(self, records: PendingRecords, lease: Lease) -> DecodeTask:
        if self.decoder.suits_jobs:
            assert isinstance(self.decoder, Decoder)
            parts, positions = records.peek(rows := self._rows_that_fit(records), self.identify)
            if not any(part.holes for part in parts):
                batching, roomy = self._batching(records, rows), self._is_roomy(records)
                decoding = self.decoder.decoding(self._memory.job_limit(roomy), self.cut_size)
                job = decode_job(self._memory.heap, decoding, parts, batching)
                running = self.io.jobs.submit([job], quiet=roomy and not self.has_bytes)
                return DecodeTask(
                    records, lease, running, (job, positions, batching, self.leases(lease, roomy))
                )
        return DecodeTask(records, lease, self._threads.submit(self._decode_what_fits, records, lease))

    async def result(self, task: DecodeTask) -> tuple[ColumnBatch, list[Lease]]:
        """Return a task's columns, and the leases of the raw records that it has used up."""
        result = await task.running
        if task.job:
            (job, positions, batching, leases), task.job = task.job, None
            if not (result and (result := self._result_of(job, task.records, positions, batching, leases))):
                release(leases[1:])
                result = await self._threads.submit(self._decode_what_fits, task.records, task.lease)
        self.anchor_heap(result[0].columns)
        return result  # type: ignore[no-any-return]

    def leases(self, lease: Lease, roomy: bool) -> Leases:
        """A roomy group takes the place of read-ahead, in case the ordinary readers take over."""
        return (lease, Lease(self._memory.reads, self._memory.roomy_bytes)) if roomy else (lease,)

    def fit(self, leases: Leases, rows: int, used_bytes: int, raw_bytes: float) -> None:
        """Note what a job's rows have taken. A roomy group that is small gives back the most of its turn."""
        self._row_bytes, self._was_roomy = used_bytes / rows, len(leases) > 1
        if self._was_roomy:
            self._shrink(leases[0], max(used_bytes, raw_bytes))
            leases[1].shrink(used_bytes)

    async def lease_for_short_batch(self) -> Lease:
        lease = await self._memory.groups.lease()
        if self._was_roomy:
            self._shrink(lease, self._row_bytes * self.batch_size)
        return lease

    def _shrink(self, lease: Lease, used_bytes: float) -> None:
        lease.shrink(math.ceil(_EIGHTHS * (used_bytes + 1) / max(self._memory.roomy_bytes, 1)) / _EIGHTHS)

    def anchor_heap(self, columns: list[Any]) -> None:
        if self.has_bytes or not self.decoder.fields:
            self._memory.anchors.add(max(map(_last_bytes, columns), key=len, default=b""))

    def _is_roomy(self, records: PendingRecords) -> bool:
        return records.roomy and self.batched and self.decoder.suits_jobs

    def _usual_bytes(self, records: PendingRecords) -> int:
        return max(self._memory.roomy_bytes * self._is_roomy(records), self._memory.group_bytes)

    def _batching(self, records: PendingRecords, rows: int) -> Batching:
        return Batching(min(records.batch_size - records.begun, rows), min(records.batch_size, rows))

    def _rows_that_fit(self, records: PendingRecords) -> int:
        """Return all rows, unless they are the rest of a task that was split."""
        too_many = self._row_bytes * records.rows > 2 * self._usual_bytes(records)
        return self.task_rows(records, flush=True) if too_many else records.rows

    def _result_of(
        self,
        job: "kernels.Job",
        records: PendingRecords,
        positions: PositionMap,
        batching: Batching,
        leases: Leases,
    ) -> tuple[ColumnBatch, list[Lease]] | None:
        """Take a job's batches off the front of `records`. None if it has met anything unusual."""
        assert isinstance(self.decoder, Decoder)
        ending, rows, used_bytes, _, _ = job.outcome()
        if ending not in (Ending.DONE, Ending.NO_ROOM):
            return None
        if (columns := self.decoder.columns_of(job, rows, batching if self.batched else None)) is None:
            return None
        self.fit(leases, rows, used_bytes, rows * records.record_bytes)
        positions = positions if rows == len(positions) else records.peek(rows, self.identify)[1]
        epoch, spent = records.epoch, records.take(rows).final_leases()
        return ColumnBatch(epoch, rows, columns, None, {}, positions, leases), spent

    def _task_batches(self, records: PendingRecords) -> tuple[int, int]:
        """Return how many batches a task usually gets, and the most, which leaves its allowance a margin."""
        rows = self._usual_bytes(records) / max(records.record_bytes, self._row_bytes, 1.0)
        batches = min(rows / records.batch_size, self._max_batches)
        most = max(int((1.4 if self._is_roomy(records) else 1.75) * batches), 1)
        return min(max(math.ceil(batches), 1), most), most

    def _decode_what_fits(self, records: PendingRecords, lease: Lease) -> tuple[ColumnBatch, list[Lease]]:
        """Decode from the front of `records`, and remove what was decoded, which frees the raw bytes."""
        size, rows = records.batch_size, self._rows_that_fit(records)
        while True:
            batches = -(-(records.begun + rows) // size)
            allowance = self._memory.allowance(batches)
            parts, positions = records.peek(rows, self.identify)
            batching = self._batching(records, rows) if self.batched else None
            draws_of = (
                partial(_draws, key(Purpose.IMAGES, self._plan.seed, records.epoch), positions)
                if self.decoder.draws
                else None
            )
            try:
                columns, good, failures = decode_records(self.decoder, parts, allowance, batching, draws_of)
                break
            except AllowanceExceededError:
                fitting = batches * self._memory.group_bytes // allowance.used_bytes
                rows = max(fitting, 1) * size - records.begun
            except MemoryError as error:
                raise out_of_memory(error, positions.files(0, rows)) from None
        self._row_bytes = allowance.used_bytes / rows
        epoch, spent = records.epoch, records.take(rows).final_leases()
        return ColumnBatch(epoch, rows, columns, good, failures, positions, (lease,)), spent


def _draws(seed: int, positions: PositionMap, places: Ints) -> Draws:
    return uniforms(seed, positions.origins(places), DRAWS)


def _last_bytes(values: Any) -> bytes:
    while isinstance(values, Ragged):
        values = values.values
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        values = values.flat[-1:].tolist()
    return values[-1] if isinstance(values, list) and values and isinstance(values[-1], bytes) else b""
