"""Questions about a whole data set. Each runs on a loop thread, so it works inside a running loop too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ._dataset.index import count_records, load_indexes
from ._dataset.sample import infer_schema, record_bytes
from ._features import Schema
from ._format.decode.infer import Inference
from ._io.context import IOContext, start_job
from ._io.decompress import with_compression
from ._io.records import check_count
from ._options import Cache, Limits
from ._order.subset import Subset
from ._paths import Files, PathLike
from ._ragged import splits_of
from ._spec.files import FileSpec, KnownFile
from ._spec.options import StreamOptions
from ._spec.sources import Source
from ._spec.stream_spec import lone_source
from ._storage.files import File
from ._tasks.loop_thread import LoopThread


def count(
    files: Files | Source,
    *,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    cache: PathLike | Cache | None = None,
    limits: Limits | None = None,
) -> int:
    """Return the number of records. It builds and caches the index, which checks headers but not payloads."""
    return _count(files, _options(compression, storage_options, cache, limits)).result()


async def acount(
    files: Files | Source,
    *,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    cache: PathLike | Cache | None = None,
    limits: Limits | None = None,
) -> int:
    """Return the number of records, as `count` does, without blocking the event loop."""
    return await _count(files, _options(compression, storage_options, cache, limits)).aresult()


def infer_features(
    files: Files | Source,
    *,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    cache: PathLike | Cache | None = None,
    limits: Limits | None = None,
) -> Schema:
    """Infer a `Schema` from a sample of the data, as `stream(files)` does.

    Up to 16 MiB (uncompressed) are read whole; of more, the first records of up to 64 files.
    """
    return _infer(files, _options(compression, storage_options, cache, limits)).result()


async def ainfer_features(
    files: Files | Source,
    *,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    cache: PathLike | Cache | None = None,
    limits: Limits | None = None,
) -> Schema:
    """Infer a `Schema`, as `infer_features` does, without blocking the event loop."""
    return await _infer(files, _options(compression, storage_options, cache, limits)).aresult()


def _options(
    compression: str,
    storage_options: Mapping[str, Any] | None,
    cache: PathLike | Cache | None,
    limits: Limits | None,
) -> StreamOptions:
    return {"compression": compression, "storage_options": storage_options, "cache": cache, "limits": limits}


def _count(files: Files | Source, options: StreamOptions) -> LoopThread[int]:
    source = lone_source("count", files, None, None, options)

    async def job(io: IOContext, found: list[File]) -> int:
        return len(Subset(await count_records(io, found), source.subset))

    return start_job(source.files, job)


def _infer(files: Files | Source, options: StreamOptions) -> LoopThread[Schema]:
    return start_job(lone_source("infer_features", files, None, None, options).files, infer_schema)


def records_in(spec: FileSpec) -> int:
    """Return the records that an indexed stream of these files plans with."""
    return start_job(spec, lambda io, files: count_records(io, files, spec.skip)).result()


class Survey(NamedTuple):
    """What an adapter must know before it opens its streams."""

    files: list[tuple[str, KnownFile]]  # by their addresses
    record_bytes: int  # of a typical record
    schemas: list[Schema]


def survey(spec: FileSpec, *rules: type[Inference]) -> Survey:
    """List the files, and infer a schema by each of the `rules`. Damage is left for the stream."""

    async def job(io: IOContext, files: list[File]) -> Survey:
        schemas = [await infer_schema(io, files, spec.skip, streaming=True, rules=each) for each in rules]
        known = [(file.address, KnownFile(file.records, file.size)) for file in files]
        return Survey(known, await record_bytes(io, files, spec.skip), schemas)

    return start_job(spec, job).result()


def extents(spec: FileSpec, part_bytes: int) -> dict[str, list[tuple[int, int, int]]]:
    """Cut each uncompressed file, by its address, into `KnownFile.extent`s of at least about `part_bytes`."""

    async def job(io: IOContext, files: list[File]) -> dict[str, list[tuple[int, int, int]]]:
        plain = [file for file in await with_compression(io, files) if file.compression == "none"]
        parts = {}
        for file, index in zip(plain, await load_indexes(io, plain, spec.skip), strict=True):
            coarse = index.coarsened(-(-file.size // (file.size // part_bytes)))
            offsets, records = coarse.offsets.tolist(), splits_of(coarse.counts).tolist()
            check_count(file, records.pop(), spec.skip)
            parts[file.address] = list(zip(offsets, records, [*offsets[1:], index.end], strict=False))
        return parts

    return start_job(spec, job).result()
