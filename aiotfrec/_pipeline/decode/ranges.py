"""A job that reads ranges of files for itself, and decodes each slice while it is in the cache."""

from functools import partial
from typing import Any, NamedTuple

from ..._format.decode.decoder import Decoder
from ..._format.decode.engines import Ending
from ..._io.ranges import FileRange, read_job, reading_of
from ..._options import KIB, MIB
from ..._ragged import Ragged
from ..._tasks.limiter import Lease
from ..items import ColumnBatch, RangeBatch, release
from ..positions import Excerpt, PositionMap, RangeRecords
from .pool import DecoderPool

_MOST_RECORD_BYTES = 4 * MIB  # Larger records would not stay in the cache, and cost the readers little.
_SKIMMED_RECORD_BYTES = 32 * KIB  # From here on, it pays to read a bytes value straight into its object.
_SLOW_READ_SECONDS = 0.0005  # for a MiB. Then a job mostly waits for the disk.


class RangeResult(NamedTuple):
    """What a job has made of its ranges."""

    columns: ColumnBatch | None
    left: list[FileRange]  # the first has its `record`
    end: tuple[int, int]  # the offset and the number of the record that follows those taken
    given_back: bool = False  # whether `left` is more than a job can deal with


class RangeTask:
    """The decoding of some ranges of an item. It starts at once."""

    def __init__(self, pool: DecoderPool, item: RangeBatch, ranges: list[FileRange], lease: Lease) -> None:
        assert isinstance(pool.decoder, Decoder)
        self.item, self._pool, self._ranges, self._decoder = item, pool, ranges, pool.decoder
        self._leases = pool.leases(lease, pool.batched)
        decoding = pool.decoder.decoding(pool.io.memory.job_limit(pool.batched), pool.cut_size)
        skim = pool.has_bytes and item.policy.record_bytes >= _SKIMMED_RECORD_BYTES
        self._job = read_job(pool.io, ranges, _MOST_RECORD_BYTES, decoding, skim)
        self._finished = pool.io.jobs.submit([self._job], quiet=pool.batched and not pool.has_bytes)

    async def result(self, end: tuple[int, int]) -> RangeResult:
        """Wait for the job. `end` is where the ranges before these have ended, which it could only guess."""
        io, ranges = self._pool.io, self._ranges
        with io.metrics.waits["read" if io.storage.latency > _SLOW_READ_SECONDS else "decode"]:
            reading = reading_of(io, self._job, ranges[0].file) if await self._finished else None
        if (first := ranges[0]).record is None:
            ranges = [first._replace(start=end[0], record=end[1]), *ranges[1:]]
            if end[0] >= first.stop:  # It lay inside one record, or in a file that has been read to its end.
                return self._nothing(ranges[1:], end, given_back=False)
            if reading and reading.taken[0][0] != end[0]:
                return self._nothing(ranges, end, given_back=False)
        if not reading:
            return self._nothing(ranges, end, given_back=True)
        ending, rows, used_bytes, _, _ = self._job.outcome()
        columns = (
            self._decoder.columns_of(self._job, rows, None) if rows and ending != Ending.NO_MEMORY else None
        )
        if columns is None and (rows or ending != Ending.DONE):
            return self._nothing(ranges, end, given_back=True)
        last, (_, offset, count, _) = ranges[len(reading.taken) - 1], reading.taken[-1]
        end, left = (offset, (last.record or 0) + count), ranges[reading.whole :]
        if left:
            left[0] = last._replace(start=end[0], record=end[1])
        if columns is None:
            return self._nothing(left, end, given_back=False)
        size, policy = sum([stop - start for start, stop, _, _ in reading.taken]), self.item.policy
        policy.note_taken(size, rows)
        policy.growth, policy.array_bytes = used_bytes / size, sum(map(_array_bytes, columns)) / rows
        self._pool.fit(self._leases, rows, used_bytes, size)
        self._pool.anchor_heap(columns)
        records = RangeRecords(ranges, reading)
        after, paths = partial(self.item.position_after, records), [part.file.path for part in ranges]
        excerpt = Excerpt(after, 0, paths, reading.refs, records.numbering() if self._pool.identify else None)
        batch = ColumnBatch(self.item.epoch, rows, columns, None, {}, PositionMap([excerpt]), self._leases)
        return RangeResult(batch, left, end, ending == Ending.UNUSUAL)

    def _nothing(self, left: list[FileRange], end: tuple[int, int], given_back: bool) -> RangeResult:
        release(self._leases)
        return RangeResult(None, left, end, given_back)


def _array_bytes(column: Any) -> int:
    return _array_bytes(column.values) if isinstance(column, Ragged) else int(column.nbytes)
