"""The batcher: it cuts decoded columns into batches, in order, and knows where each one ends."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .._errors import DataLossError, DecodeError
from .._ragged import concatenate
from .._tasks.queues import FIFOQueue
from .decoding import AnyDecoder
from .items import Decoding, Delivery, EpochEnd, Job, Result, Trail
from .session import Session
from .settings import Settings
from .stats import log_skip

_TRIAL_RECORDS = 100  # If so many fail before one decodes, the features are wrong, not the data.


class Sink(Protocol):
    async def put(self, deliveries: list[Delivery]) -> None: ...

    async def finish(self, error: BaseException | None) -> None: ...


class Batcher:
    """Unindexed, a batch is `batch_size` good rows. Indexed, it is that many *places*, good or not.

    Jobs normally hold whole batches. Rows are carried over, and so copied, only at the
    edge of a window, in a batch larger than the budget, or after a skipped record.
    """

    def __init__(
        self,
        session: Session,
        settings: Settings,
        decoder: AnyDecoder,
        batches_before: int,
        sink: Sink,
        free_slot: Callable[[], None],
    ) -> None:
        self._session, self._settings, self._decoder = session, settings, decoder
        self._sink, self._free_slot = sink, free_slot
        self._steps_left = None if settings.steps is None else settings.steps - batches_before
        self._carry: list[list[Any]] = []  # the columns of each part of an unfinished batch
        self._carry_units = 0
        self._carry_end = 0, Trail(), 0  # epoch, trail and rows
        self._epoch_batches = self._epoch_rows = 0
        self._epoch_failure: DecodeError | None = None
        # Until a record has decoded, batches are withheld. A resumed stream has passed that trial.
        self._on_trial = settings.source.skip and not batches_before
        self._trial_failures: list[DecodeError] = []
        self._ready: list[Delivery] = []

    async def run(self, inbox: FIFOQueue[Decoding]) -> None:
        error = None
        try:
            while (self._steps_left is None or self._steps_left > 0) and await self._take_one(inbox):
                pass
            self._end_trial()
        except Exception as raised:
            error = raised
            if self._settings.short_batch_before_error and self._carry_units:
                self._flush_carry()
        if error is None or not self._trial_failures:
            await self._sink.put(self._ready)
        await self._sink.finish(error)

    async def _take_one(self, inbox: FIFOQueue[Decoding]) -> bool:
        item = await anext(inbox, None)
        if isinstance(item, Exception):
            raise item
        if isinstance(item, Job):
            with self._session.meter.waits["decode"]:
                result = await item.result
            self._add(item, result)
        elif item:
            self._end_epoch(item)
        if self._ready and not self._trial_failures:
            ready, self._ready = self._ready, []
            ready[-1].taken = self._free_slot
            await self._sink.put(ready)
        else:
            self._free_slot()
        return item is not None

    def _add(self, job: Job, result: Result) -> None:
        good, places, error = result.good, job.count, None
        if result.failures and not self._settings.source.skip:
            assert good is not None
            places, error = next(iter(result.failures.items()))
            good = good[: good.searchsorted(places)]
        elif result.failures or self._on_trial:
            self._skip(result, job.count if good is None else len(good))
        rows = places if good is None else len(good)
        self._epoch_rows += rows
        size, by_place = self._settings.batch_size, self._settings.indexed
        units = places if by_place else rows
        stops = ends = list(range(size - self._carry_units, units + 1, size))
        if good is not None and by_place:
            stops = good.searchsorted(ends).tolist()
        elif good is not None:
            ends = (good[np.array(stops, np.int64) - 1] + 1).tolist()
        self._cut(job, result.columns, stops, ends)
        self._carry_units = (self._carry_units + units) % size
        if self._carry_units:
            first = stops[-1] if stops else 0
            self._carry.append([column[first:rows] for column in result.columns] + [range(first, rows)])
            self._carry_end = job.epoch, job.trail, places
        if error and self._steps_left != 0:
            raise error

    def _cut(self, job: Job, columns: list[Any], stops: list[int], ends: list[int]) -> None:
        cuts = list(map(slice, [0, *stops], stops))
        if cuts and self._carry:
            self._carry.append([column[cuts[0]] for column in columns] + [range(cuts[0].stop)])
            self._carry_end = job.epoch, job.trail, ends[0]
            self._flush_carry()
            cuts, ends = cuts[1:], ends[1:]
        self._emit(columns, cuts, job.epoch, job.trail, ends)

    def _flush_carry(self) -> None:
        *parts, rows = zip(*self._carry, strict=True)
        epoch, trail, end = self._carry_end
        self._carry = []
        self._emit(list(map(concatenate, parts)), [slice(0, sum(map(len, rows)))], epoch, trail, [end])

    def _emit(self, columns: list[Any], cuts: list[slice], epoch: int, trail: Trail, ends: list[int]) -> None:
        settings, empty = self._settings, self._session.arrays.empty
        if self._steps_left is not None:
            cuts = cuts[: self._steps_left]
            self._steps_left -= len(cuts)
        self._epoch_batches += len(cuts)
        for batch, cut, end in zip(self._decoder.batches(columns, cuts, empty), cuts, ends, strict=False):
            count = cut.stop - cut.start
            if settings.drop_remainder and count < settings.batch_size:
                batch = self._filled([column[cut] for column in columns], count)
            self._ready.append(Delivery(batch, count, epoch, trail, end))

    def _filled(self, columns: list[Any], count: int) -> Any:
        """Repeat the rows of a short batch until it has its full size."""
        size = self._settings.batch_size
        if not count:
            last = f"; the last was {self._epoch_failure}" if self._epoch_failure else ""
            raise DataLossError(
                f"all {size} records of a batch were skipped, and drop_remainder needs its shape{last}"
            )
        self._session.meter.repeated += size - count
        repeated = [concatenate([column] * -(-size // count)) for column in columns]
        return self._decoder.batches(repeated, [slice(0, size)])[0]

    def _skip(self, result: Result, rows: int) -> None:
        if self._on_trial:
            first_good = 0 if result.good is None else int(result.good[0]) if rows else np.inf
            self._trial_failures += [error for row, error in result.failures.items() if row < first_good]
            if len(self._trial_failures) >= _TRIAL_RECORDS:
                self._end_trial()
            if rows:
                self._on_trial, self._trial_failures = False, []
        for error in result.failures.values():
            log_skip(error)
            self._epoch_failure = error
        self._session.meter.skipped += len(result.failures)

    def _end_trial(self) -> None:
        if self._trial_failures:
            raise _not_skipped(self._trial_failures[0])

    def _end_epoch(self, end: EpochEnd) -> None:
        settings = self._settings
        self._end_trial()
        if end.whole and self._epoch_failure and not self._epoch_rows:
            raise _not_skipped(self._epoch_failure)
        if self._carry_units and not settings.drop_remainder:
            self._flush_carry()
        if end.whole and not self._epoch_batches and settings.epochs is None:
            raise ValueError(
                f"epoch {end.epoch} gave no batch, so epochs=None would never end: the data is empty, or "
                f"drop_remainder is set and this rank has fewer than {settings.batch_size} records"
            )
        self._carry, self._epoch_failure = [], None
        self._carry_units = self._epoch_batches = self._epoch_rows = 0


def _not_skipped(error: DecodeError) -> DecodeError:
    problem = f"{error.problem}. No record has decoded, so this is taken for a mistake and is not skipped"
    return DecodeError(problem, error.path, error.record, error.feature, error.offset)
