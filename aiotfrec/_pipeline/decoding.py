"""The decode stage: it cuts raw records into jobs of whole batches, and starts them on threads."""

import asyncio
from collections import deque
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from .._buffers import HeapAnchors
from .._errors import DecodeError
from .._format.decode import Decoder, PayloadDecoder
from .._format.engines import Empty
from .._format.padded import Batching
from .._format.rows import HOLE, Rows, place_in
from .._native import backend
from .._options import MIB
from .._ragged import Ragged
from .._tasks.queues import FIFOQueue
from .items import Decoding, Job, Piece, Result, Trail
from .ordering import Outbox
from .session import Session

AnyDecoder: TypeAlias = Decoder | PayloadDecoder

_JOB_BYTES = 4 * MIB  # Enough to make the trip to a thread and back cheap.
_JOB_BATCHES = 256


def decode_rows(
    decoder: AnyDecoder, parts: list[Rows], empty: Empty, batching: Batching | None = None
) -> Result:
    """Decode on this thread. It empties `parts`, so that the raw bytes are free when it returns."""
    present = None
    if any(part.holes for part in parts):
        present = np.flatnonzero(np.concatenate([part.refs for part in parts]) != HOLE)
        parts[:] = [part[part.refs != HOLE] for part in parts]
    decoded = decoder.decode(parts, empty, batching)
    good, failures = present, {}
    if decoded.failures:
        rows = np.arange(sum(map(len, parts))) if present is None else present
        good = np.delete(rows, list(decoded.failures))
        for index, error in decoded.failures.items():
            path, record, offset = place_in(parts, index)
            failures[int(rows[index])] = DecodeError(error.problem, path, record, error.feature, offset)
    parts.clear()
    return Result(decoded.columns, good, failures)


class DecodeStage:
    """Queues each job's future, not its result, so a fast thread cannot overtake a slow one.

    Each job, and each epoch's end, takes one of the `slots`, which comes back when the
    caller has its last batch.
    """

    def __init__(
        self, session: Session, decoder: AnyDecoder, batch_size: int, inbox: Outbox, slots: asyncio.Semaphore
    ) -> None:
        self._session, self._decoder, self._batch_size, self._inbox, self._slots = (
            session,
            decoder,
            batch_size,
            inbox,
            slots,
        )
        self.outbox: FIFOQueue[Decoding] = FIFOQueue(session.limits.prefetch)
        self._job_bytes = min(_JOB_BYTES, session.limits.buffer_bytes // 16)
        self._pending: deque[Piece] = deque()
        # protobuf holds the GIL: a second thread would add no speed, only a second heap to fault in.
        self._threads = session.decoders if backend == "native" or decoder.slow else session.lone_decoder
        self._anchors = HeapAnchors()
        self._rows = 0  # pending
        self._charge = 0  # of the pending pieces
        self._row_bytes = 1.0  # of the last piece, raw or decoded, whichever is more
        self._decoded_row_bytes = 1.0
        self._begun = 0  # rows of an unfinished batch that earlier jobs have
        session.meter.fills["decode"] = lambda: self.outbox.size() / self.outbox.maxsize

    async def run(self) -> None:
        while await self._take_one():
            pass
        self.outbox.close()

    async def _take_one(self) -> bool:
        inbox = self._inbox
        item = await anext(inbox.queue, None)
        if isinstance(item, Piece):
            self._pending.append(item)
            self._rows += len(item.rows)
            self._charge += inbox.charge_of(item)
            self._row_bytes = max(
                item.size / len(item.rows) + self._decoder.row_bytes, self._decoded_row_bytes
            )
            del item  # Or a window would outlive its last job.
            # Holding on to most of the budget for the rest of a batch could starve the readers.
            if inbox.windows or self._charge * 4 >= inbox.budget.limit * 3:
                await self._start_jobs(all_rows=True)
            elif inbox.queue.empty() or self._rows * self._row_bytes >= self._job_bytes:
                await self._start_jobs(all_rows=False)
            return True
        if item is not None:
            await self._start_jobs(all_rows=True)
            self._begun = 0
            await self._slots.acquire()
            await self.outbox.enqueue(item)
        return item is not None

    async def _start_jobs(self, all_rows: bool) -> None:
        size = self._batch_size
        batches = 1 if self._decoder.slow else int(self._job_bytes / (self._row_bytes * size))
        batches = min(max(batches, 1), _JOB_BATCHES)
        while True:
            ready = self._begun + self._rows
            whole = ready // size
            if whole > batches + batches // 2:  # A little more is better than a sliver afterwards.
                count = batches * size - self._begun
            else:
                count = self._rows if all_rows and not self._decoder.slow else whole * size - self._begun
                count = self._rows if all_rows and not whole else count
            if count <= 0:
                return
            await self._slots.acquire()
            await self.outbox.enqueue(self._start(count))

    def _start(self, count: int) -> Job:
        parts, trail, freed, left = [], Trail(), 0, count
        epoch = self._pending[0].epoch
        while left:
            piece = self._pending[0]
            rows = piece.rows[piece.taken : piece.taken + left]
            parts.append(rows)
            trail.add(piece.mark, piece.taken, len(rows))
            piece.taken += len(rows)
            left -= len(rows)
            if piece.taken == len(piece.rows):
                freed += self._inbox.charge_of(self._pending.popleft())
        self._rows -= count
        self._charge -= freed
        batching = Batching(min(self._batch_size - self._begun, count), min(self._batch_size, count))
        self._begun = (self._begun + count) % self._batch_size
        result = self._threads.submit(decode_rows, self._decoder, parts, self._session.arrays.empty, batching)
        result.add_done_callback(partial(self._job_ended, count, freed))
        return Job(epoch, count, trail, result)

    def _job_ended(self, count: int, freed: int, result: asyncio.Future[Result]) -> None:
        self._inbox.budget.release(freed)
        if not result.cancelled() and not result.exception():
            columns = list(map(_values, result.result().columns))
            self._decoded_row_bytes = max(
                sum(getattr(values, "nbytes", 0) for values in columns) / count, 1.0
            )
            self._anchors.add(max(map(_last_bytes, columns), key=len, default=b""))


def _values(column: Any) -> Any:
    return _values(column.values) if isinstance(column, Ragged) else column


def _last_bytes(values: Any) -> bytes:
    if isinstance(values, np.ndarray) and values.dtype.hasobject:
        values = values.flat[-1:].tolist()
    return values[-1] if isinstance(values, list) and values and isinstance(values[-1], bytes) else b""
