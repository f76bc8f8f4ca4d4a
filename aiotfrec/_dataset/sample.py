"""Choosing the records that features are inferred from. The choice depends on the files alone."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._errors import DataLossError
from .._features import Schema
from .._format.decode.decoder import Decoder
from .._format.decode.infer import Inference
from .._format.framing.records import Chunk, RecordRefs
from .._io.context import IOContext
from .._io.records import RecordReader, RecordReaders
from .._options import MIB
from .._storage.files import File
from .._tasks.parallel import map_parallel

SAMPLE_BYTES = 16 * MIB
_SAMPLED_FILES = 64
_FILES_AT_ONCE = 8


@dataclass
class Sample:
    """Some records of a data set. `whole` says that they are all of it."""

    chunks: list[Chunk] = field(default_factory=list)
    size: int = 0
    whole: bool = True
    damage: DataLossError | None = None  # the first


async def take_sample(io: IOContext, files: Sequence[File], skip: bool = False) -> Sample:
    """Return all records if they are few enough, else the first ones of evenly spaced files."""
    # Compression adds a little to data that does not shrink, and more to tiny files.
    if sum(file.size for file in files) <= SAMPLE_BYTES * 9 // 8 + 64 * len(files):
        sample, step = Sample(), io.limits.readers
        with RecordReaders(io, compact=True) as readers:
            for start in range(0, len(files), step):
                for reader in [readers.open(file, skip=skip) for file in files[start : start + step]]:
                    _add(sample, await _head(reader, SAMPLE_BYTES + 1 - sample.size))
                if sample.size > SAMPLE_BYTES:
                    break
            else:
                return sample

    files = [file for file in files if file.size]
    count = min(len(files), _SAMPLED_FILES)
    chosen = [files[number * (len(files) - 1) // max(count - 1, 1)] for number in range(count)]
    sample = Sample(whole=False)
    with RecordReaders(io, _FILES_AT_ONCE, compact=True) as readers:

        async def head(file: File) -> Sample:
            return await _head(readers.open(file, skip=skip), SAMPLE_BYTES // count)

        # Records can be larger than a file's share. Stopping early must still leave a spread of files.
        rounds = -(-count // _FILES_AT_ONCE)
        for first in range(rounds):
            if sample.size <= 4 * SAMPLE_BYTES:
                for part in await map_parallel(head, chosen[first::rounds], _FILES_AT_ONCE):
                    _add(sample, part)
    return sample


async def infer_schema(
    io: IOContext,
    files: Sequence[File],
    skip: bool = False,
    streaming: bool = False,
    rules: type[Inference] = Inference,
) -> Schema:
    """If `streaming`, damage is left for the stream to raise after the batches before it."""
    sample = await take_sample(io, files, skip)
    if sample.damage and not (streaming and sample.chunks):
        raise sample.damage
    inference = rules(lenient=skip)
    for chunk in sample.chunks:
        await io.workers.decode.submit(inference.add, RecordRefs.of([chunk]))
    return inference.schema(sample.whole)


async def inferred_decoder(io: IOContext, files: Sequence[File], skip: bool = False) -> Decoder:
    return Decoder(await infer_schema(io, files, skip, streaming=True), inferred=True)


async def record_bytes(io: IOContext, files: Sequence[File], skip: bool) -> int:
    """Estimate the size of a record, from the start of the largest file. Damage is left for the stream."""
    head = Sample()
    if files:
        with RecordReaders(io) as readers:
            head = await _head(readers.open(max(files, key=lambda file: file.size), skip=skip), MIB)
    records = sum(len(chunk.starts) for chunk in head.chunks)
    return math.ceil(head.size / records) if records else MIB


def _add(sample: Sample, part: Sample) -> None:
    sample.chunks += part.chunks
    sample.size += part.size
    sample.damage = sample.damage or part.damage


async def _head(reader: RecordReader, limit: int) -> Sample:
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
