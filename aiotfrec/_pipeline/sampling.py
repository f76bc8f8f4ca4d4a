"""Choosing the records that features are inferred from. The choice depends on the files alone."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._errors import DataLossError
from .._features import Schema
from .._format.infer import Inference
from .._format.rows import Chunk, Rows
from .._options import MIB
from .._storage.files import File
from .._tasks.parallel import map_parallel
from .reader import RunReader
from .session import Session

SAMPLE_BYTES = 16 * MIB
_SAMPLED_FILES = 64
_FILES_AT_ONCE = 8


@dataclass
class Sample:
    chunks: list[Chunk] = field(default_factory=list)
    size: int = 0
    whole: bool = True
    damage: DataLossError | None = None  # the first


async def take_sample(session: Session, files: Sequence[File]) -> Sample:
    """Return all records if they are few enough, else the first ones of evenly spaced files."""
    # Compression adds a little to data that does not shrink, and more to tiny files.
    if sum(file.size for file in files) <= SAMPLE_BYTES * 9 // 8 + 64 * len(files):
        sample = Sample()
        for start in range(0, len(files), session.limits.readers):
            readers = [
                RunReader(session, file, compact=True)
                for file in files[start : start + session.limits.readers]
            ]
            for reader in readers:
                _add(sample, await _head(reader, SAMPLE_BYTES + 1 - sample.size))
            if sample.size > SAMPLE_BYTES:
                break
        else:
            return sample

    files = [file for file in files if file.size]
    count = min(len(files), _SAMPLED_FILES)
    chosen = [files[number * (len(files) - 1) // max(count - 1, 1)] for number in range(count)]
    sample = Sample(whole=False)
    session.readahead.width = _FILES_AT_ONCE

    async def head(file: File) -> Sample:
        return await _head(RunReader(session, file, compact=True), SAMPLE_BYTES // count)

    # Records can be larger than a file's share. Stopping early must still leave a spread of files.
    rounds = -(-count // _FILES_AT_ONCE)
    for first in range(rounds):
        if sample.size <= 4 * SAMPLE_BYTES:
            for part in await map_parallel(head, chosen[first::rounds], _FILES_AT_ONCE):
                _add(sample, part)
    return sample


async def infer_schema(session: Session, files: Sequence[File], streaming: bool) -> Schema:
    """If `streaming`, damage is left for the stream to raise after the batches before it."""
    sample = await take_sample(session, files)
    if sample.damage and not (streaming and sample.chunks):
        raise sample.damage
    inference = Inference(lenient=session.source.skip)
    for chunk in sample.chunks:
        await session.decoders.submit(inference.add, Rows.of([chunk]))
    return inference.schema(sample.whole)


def _add(sample: Sample, part: Sample) -> None:
    sample.chunks += part.chunks
    sample.size += part.size
    sample.damage = sample.damage or part.damage


async def _head(reader: RunReader, limit: int) -> Sample:
    sample = Sample()
    with contextlib.closing(reader):
        try:
            while piece := await reader.next(limit):
                if isinstance(piece, Chunk):
                    sample.chunks.append(piece if piece.end < limit else piece.compact())
        except DataLossError as error:
            sample.damage = error
    sample.size = reader.offset
    return sample
