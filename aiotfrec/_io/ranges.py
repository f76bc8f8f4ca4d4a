"""Ranges of plain files on a fast disk, or in the `Cache`, which a job reads for itself.

A job takes only the ordinary case, and gives the rest back. `RecordReader` then reads that again, so errors,
retries, timeouts and `skip` have one place.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._format.decode.engines import Ending
from .._format.framing.records import Chunk
from .._listing.names import compression_of_suffix
from .._native import backend, kernels
from .._options import MIB
from .._storage import pieces
from .._storage.cache import ReadCache
from .._storage.files import File
from .context import IOContext

_READ_JOB_BYTES = 8 * MIB
_LEAST_PAUSE_BYTES, _MOST_PAUSE_BYTES = 8 * MIB, 1 << 36


class FileRange(NamedTuple):
    """The records of a file whose headers start in `[start, stop)`."""

    file: File
    start: int
    stop: int
    record: int | None  # the number of the one at `start`. None: it goes on where the range before ends.
    count_: int = -1  # of the records, if an index says so
    place: int = 0  # for its reader to say where in the epoch it lies


class Reading(NamedTuple):
    """What a job has taken of its ranges."""

    taken: list[tuple[int, int, int, int]]  # of each range begun: offset, end, records, place in `data`
    whole: int  # the ranges that it has finished
    refs: NDArray[np.int64]
    data: Any  # the records' stored checksums if the job has decoded them, and else their bytes


class JobPolicy:
    """Says when a source's files are left to jobs. Each time that they give up, they pause for longer."""

    def __init__(self, io: IOContext, files: Sequence[File], allowed: bool) -> None:
        self._storage, self._memory = io.storage, io.memory
        self._cache = _cache_of(io, files[0]) if files else None
        self.allowed = allowed and backend == "native"
        self.allowed &= all(
            _may_suit(file, cache := _cache_of(io, file)) and cache is self._cache for file in files
        )
        self.record_bytes = 0.0  # of the latest records
        self.growth = 1.0  # the bytes that they took when decoded, for each of theirs
        self.array_bytes = 0.0  # of one of their rows, without the content of bytes values
        self._pause_bytes, self._left_bytes = _LEAST_PAUSE_BYTES, 0

    @property
    def ready(self) -> bool:
        is_near = self._cache.is_serving if self._cache else self._storage.fast
        return self.allowed and self._left_bytes <= 0 and is_near

    def note_taken(self, size: int, records: int) -> None:
        self.record_bytes = size / records if records else self.record_bytes
        self._pause_bytes = max(self._pause_bytes - size, _LEAST_PAUSE_BYTES)

    def note_given_back(self) -> None:
        self._left_bytes, self._pause_bytes = self._pause_bytes, min(4 * self._pause_bytes, _MOST_PAUSE_BYTES)

    def note_read(self, size: int, compression: str = "none") -> None:
        """Count what the ordinary readers have read."""
        self._left_bytes -= size
        self.allowed &= compression in ("none", "auto")
        if self.allowed:
            self._memory.read_by(jobs=False)


def _cache_of(io: IOContext, file: File) -> ReadCache | None:
    return cache if (cache := io.storage.cache) and cache.takes(file) else None


def _may_suit(file: File, cache: ReadCache | None) -> bool:
    compression = compression_of_suffix(file.path) if file.compression == "auto" else file.compression
    return compression == "none" and bool(cache or (file.backend.local and not file.mount))


def _for_job(io: IOContext, file: File) -> tuple[bytes, int, int, int, int, int]:
    if cache := _cache_of(io, file):
        return os.fsencode(cache.folder.prefix(file)), file.size, 0, 0, 0, pieces.STRETCH_BYTES
    return os.fsencode(file.location), file.size, int(file.version), file.identity[0], file.identity[1], 0


def read_job(
    io: IOContext, ranges: Sequence[FileRange], most_bytes: int, decoding: Any = None, skim: bool = False
) -> "kernels.Job":
    """Make a job that reads ranges, whose records have up to `most_bytes`. It decodes them if told how."""
    files = {file: number for number, file in enumerate({part.file: None for part in ranges})}
    return kernels.read_job(
        io.memory.heap,
        decoding,
        tuple([_for_job(io, file) for file in files]),
        tuple(
            (files[file], start, stop, record is None, count)
            for file, start, stop, record, count, _ in ranges
        ),
        min(most_bytes, io.limits.max_record_bytes),
        skim,
    )


def reading_of(io: IOContext, job: "kernels.Job", first: File) -> Reading:
    """Take the outcome of a finished job's reads, and count them."""
    taken, whole, refs, data, seconds = job.reading()
    size = sum([end - offset for offset, end, _, _ in taken])
    if _cache_of(io, first):
        io.metrics.cached_bytes += size
    else:
        io.storage.note_read(size, len(taken), seconds)
    return Reading(taken, whole, np.frombuffer(refs, np.int64), data)


async def read_chunks(io: IOContext, ranges: Sequence[FileRange], most_bytes: int) -> list[Chunk] | None:
    """Read ranges that are not empty side by side, into a chunk each. None if any was given back."""
    parts, size = [list[FileRange]()], 0
    for part in ranges:
        if size >= _READ_JOB_BYTES:
            parts, size = [*parts, []], 0
        parts[-1].append(part)
        size += part.stop - part.start
    io.memory.read_by(jobs=True)
    jobs = [read_job(io, part, most_bytes) for part in parts]
    with io.metrics.waits["read"]:
        if not await io.jobs.submit(jobs, urgent=False):
            return None
    readings = [reading_of(io, job, ranges[0].file) for job in jobs]
    if any(job.outcome()[0] != Ending.DONE for job in jobs):
        return None
    chunks = []
    for own, (taken, _, starts, block) in zip(parts, readings, strict=True):
        data, row = memoryview(block), 0
        for part, (offset, end, rows, at) in zip(own, taken, strict=True):
            own_starts, row = starts[row : row + rows], row + rows
            chunks.append(
                Chunk(part.file.path, part.record or 0, data, offset - at, own_starts, at + end - offset)
            )
    return chunks
