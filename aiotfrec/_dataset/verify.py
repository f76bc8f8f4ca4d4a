"""Checking every record of some files, side by side."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from .._errors import DataLossError
from .._format.decode.infer import unparsable_rows
from .._format.framing.records import Chunk, CorruptRange, RecordRefs
from .._io.context import IOContext
from .._io.decompress import with_compression
from .._io.records import RecordReaders
from .._options import MIB
from .._storage.files import ChangedError, File
from .._storage.local.fast_verify import VerifiedRange, fast_verify
from .._tasks.parallel import map_parallel

_RANGE_BYTES = 64 * MIB


@dataclass
class FileReport:
    """What verifying one file found."""

    file: File
    records: int = 0  # intact ones
    damage: list[CorruptRange] = field(default_factory=list)


async def verify_files(io: IOContext, files: Sequence[File], parse: bool) -> list[FileReport]:
    """With `parse`, a payload that is no Example or SequenceExample is damage too."""
    workers = io.files_at_once(files)
    cores = asyncio.Semaphore(2 * io.limits.decoders)  # Twice, so that no core waits for the next range.
    with RecordReaders(io, workers) as readers:
        return await map_parallel(partial(_verify, io, readers, parse, cores), files, workers)


async def _verify(
    io: IOContext, readers: RecordReaders, parse: bool, cores: asyncio.Semaphore, file: File
) -> FileReport:
    offset = records = 0
    quick = not parse and file.backend.local and io.storage.fast and not file.mount and file.size > MIB
    if quick:
        (file,) = await with_compression(io, [file])
    if quick and file.compression == "none":
        starts = range(0, file.size, _RANGE_BYTES)
        for verified in await map_parallel(
            partial(_fast_verify, io, cores, file), starts, 2 * io.limits.decoders
        ):
            if verified.start != offset:  # It guessed wrong, or the range before it met damage.
                break
            offset, records = verified.end, records + verified.records
    report = FileReport(file, records)
    with contextlib.closing(readers.open(file, offset, records, skip=True)) as reader:
        try:
            while piece := await reader.next():
                if isinstance(piece, CorruptRange):
                    report.damage.append(piece)
                else:
                    bad = await io.workers.decode.submit(_unparsable, piece) if parse else []
                    report.damage += bad
                    report.records += len(piece) - len(bad)
        except DataLossError as error:
            report.damage.append(
                CorruptRange(
                    file.path, reader.record, reader.offset, max(file.size, reader.offset), error.problem
                )
            )
    return report


async def _fast_verify(io: IOContext, cores: asyncio.Semaphore, file: File, start: int) -> VerifiedRange:
    stop = min(start + _RANGE_BYTES, file.size)
    async with cores:
        try:
            verified = await io.storage.blocking(fast_verify, file, start, stop, io.limits.max_record_bytes)
        except (OSError, ChangedError):  # The ordinary reader will retry it, or word the error.
            return VerifiedRange(start, start, 0)
    io.metrics.bytes += verified.end - verified.start
    return verified


def _unparsable(chunk: Chunk) -> list[CorruptRange]:
    parts = (chunk.part(row, row + 1) for row in unparsable_rows(RecordRefs.of([chunk])))
    return [
        CorruptRange(part.path, part.record, part.offset, part.end, "the payload is not an Example")
        for part in parts
    ]
