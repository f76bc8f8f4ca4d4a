"""Choosing the records that features are inferred from. The choice depends on the files alone."""

import contextlib
import copy
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from .._claims import MAX_SAMPLED_RECORD_BYTES
from .._errors import DataLossError, DecodeError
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
_OVER_THE_LIMIT = re.compile(
    r"(?P<truncated>truncated: )?the record claims (?P<bytes>\d+) .*max_record_bytes"
)


@dataclass
class Sample:
    """Some records of a data set. `whole` says that they are all of it."""

    chunks: list[Chunk] = field(default_factory=list)
    size: int = 0
    whole: bool = True
    damage: DataLossError | None = None  # the first
    too_large: File | None = None  # the first whose part ends at a record that no sample takes


async def take_sample(io: IOContext, files: Sequence[File], skip: bool = False) -> Sample:
    """Return some records to look at: if all are too large for a sample, only one."""
    sample = await _small_records(io, files, skip)
    if sample.too_large and not sample.chunks:
        with RecordReaders(io) as readers:
            _add(sample, await _read(readers.open(sample.too_large, skip=skip), 1))
    return sample


async def _small_records(io: IOContext, files: Sequence[File], skip: bool) -> Sample:
    """Return all records if they are few enough, else the first ones of evenly spaced files."""
    # Compression adds a little to data that does not shrink, and more to tiny files.
    if sum(file.size for file in files) <= SAMPLE_BYTES * 9 // 8 + 64 * len(files):
        sample, step = Sample(), io.limits.readers
        with _sampling_readers(io) as readers:
            for start in range(0, len(files), step):
                for reader in [readers.open(file, skip=skip) for file in files[start : start + step]]:
                    _add(sample, await _head(io, reader, skip, SAMPLE_BYTES + 1 - sample.size))
                if sample.size > SAMPLE_BYTES or sample.too_large:
                    break
            else:
                return sample

    files = [file for file in files if file.size]
    count = min(len(files), _SAMPLED_FILES)
    chosen = [files[number * (len(files) - 1) // max(count - 1, 1)] for number in range(count)]
    sample = Sample(whole=False)
    with _sampling_readers(io, _FILES_AT_ONCE) as readers:

        async def head(file: File) -> Sample:
            return await _head(io, readers.open(file, skip=skip), skip, SAMPLE_BYTES // count)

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
    sample = await _small_records(io, files, skip)
    if sample.damage and not (streaming and sample.chunks):
        raise sample.damage
    if sample.too_large and not sample.chunks:
        problem = (
            f"features are not inferred from records of over {MAX_SAMPLED_RECORD_BYTES // MIB} MiB; "
            "pass them as features= (`aiotfrec inspect` prints them)"
        )
        raise DecodeError(problem, sample.too_large.path)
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
        with _sampling_readers(io) as readers:
            head = await _head(io, readers.open(max(files, key=lambda file: file.size), skip=skip), skip, MIB)
    if head.too_large:
        return MAX_SAMPLED_RECORD_BYTES
    records = sum(len(chunk.starts) for chunk in head.chunks)
    return math.ceil(head.size / records) if records else MIB


def _sampling_readers(io: IOContext, width: int = 1) -> RecordReaders:
    """Return readers that stop before a huge record, which a tiny compressed file may hold."""
    strict = copy.copy(io)
    strict.limits = replace(
        io.limits, max_record_bytes=min(io.limits.max_record_bytes, MAX_SAMPLED_RECORD_BYTES)
    )
    return RecordReaders(strict, width, compact=True)


def _add(sample: Sample, part: Sample) -> None:
    sample.chunks += part.chunks
    sample.size += part.size
    sample.damage = sample.damage or part.damage
    sample.too_large = sample.too_large or part.too_large


async def _head(io: IOContext, reader: RecordReader, skip: bool, limit: int) -> Sample:
    """Read from one of the `_sampling_readers`, and tell their limit apart from real damage."""
    sample = await _read(reader, limit)
    if not sample.damage or not (claim := _OVER_THE_LIMIT.search(sample.damage.problem)):
        return sample
    if not claim["truncated"] and int(claim["bytes"]) <= io.limits.max_record_bytes:
        return replace(sample, damage=None, too_large=reader.file)
    with RecordReaders(io, compact=True) as readers:  # These stop there too, and name the caller's limit.
        return await _read(readers.open(reader.file, skip=skip), limit)


async def _read(reader: RecordReader, limit: int) -> Sample:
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
