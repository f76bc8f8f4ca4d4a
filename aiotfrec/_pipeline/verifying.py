"""Checking every record of some files, side by side."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from .._errors import DataLossError
from .._format.infer import unparsable_rows
from .._format.rows import Chunk, Loss, Rows
from .._options import MIB
from .._storage.files import ChangedError, File
from .._storage.sweep import Swept, sweep
from .._tasks.parallel import map_parallel
from .content import detect
from .reader import RunReader
from .session import Session

_SWEEP_BYTES = 64 * MIB


@dataclass
class Verdict:
    file: File
    records: int = 0  # intact ones
    damage: list[Loss] = field(default_factory=list)


async def verify_files(session: Session, files: Sequence[File], parse: bool) -> list[Verdict]:
    """With `parse`, a payload that is no Example or SequenceExample is damage too."""
    workers = min(session.files_at_once(files), len(files))
    session.readahead.width = max(workers, 1)
    sweeping = asyncio.Semaphore(2 * session.limits.decoders)  # So that no core waits for the next range.
    return await map_parallel(partial(_verify, session, parse, sweeping), files, workers)


async def _verify(session: Session, parse: bool, sweeping: asyncio.Semaphore, file: File) -> Verdict:
    offset = records = 0
    quick = not parse and file.backend.local and session.storage.fast and file.size > MIB
    if quick and await detect(session, file) == "none":
        starts = range(0, file.size, _SWEEP_BYTES)
        for swept in await map_parallel(
            partial(_sweep, session, sweeping, file), starts, 2 * session.limits.decoders
        ):
            if swept.start != offset:  # It guessed wrong, or the range before it met damage.
                break
            offset, records = swept.end, records + swept.records
    verdict = Verdict(file, records)
    with contextlib.closing(RunReader(session, file, offset, records, salvage=True)) as reader:
        try:
            while piece := await reader.next():
                if isinstance(piece, Loss):
                    verdict.damage.append(piece)
                else:
                    bad = await session.decoders.submit(_unparsable, piece) if parse else []
                    verdict.damage += bad
                    verdict.records += len(piece) - len(bad)
        except DataLossError as error:
            verdict.damage.append(
                Loss(file.path, reader.record, reader.offset, max(file.size, reader.offset), error.problem)
            )
    return verdict


async def _sweep(session: Session, sweeping: asyncio.Semaphore, file: File, start: int) -> Swept:
    stop = min(start + _SWEEP_BYTES, file.size)
    async with sweeping:
        try:
            swept = await session.storage.blocking(sweep, file, start, stop, session.limits.max_record_bytes)
        except (OSError, ChangedError):  # The ordinary reader will retry it, or word the error.
            return Swept(start, start, 0)
    session.meter.bytes += swept.end - swept.start
    return swept


def _unparsable(chunk: Chunk) -> list[Loss]:
    parts = (chunk.part(row, row + 1) for row in unparsable_rows(Rows.of([chunk])))
    return [
        Loss(part.path, part.record, part.offset, part.end, "the payload is not an Example") for part in parts
    ]
