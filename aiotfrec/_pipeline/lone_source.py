"""A `Source` in a function that is no stream, and so cannot honour all of its fields."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import TypeVar

from .._features import FeatureMap
from .._io.context import IOContext, io_thread
from .._io.spec import FileSpec
from .._options import compression_name
from .._storage.files import File
from .._tasks.loop_thread import LoopThread
from .sources import Input, Mix, Source

T = TypeVar("T")


def lone_source(files: Input, function: str, refused: Collection[str]) -> Source:
    """Return `files` as a `Source`, which has none of the fields that `function` has `refused`."""
    if isinstance(files, Mix):
        raise ValueError(f"{function} takes no Mix; give it one Source at a time, or use aiotfrec.stream")
    source = files if isinstance(files, Source) else Source(files)
    for name in refused:
        if getattr(source, name):
            raise ValueError(f"{function} cannot apply the {name} of a Source; use aiotfrec.stream")
    if not source.weight:
        raise ValueError("the only Source has a weight of 0")
    return source


def has_own_decoder(source: Source) -> bool:
    """Say whether its batches are other than features give, as those of TensorFlow Datasets are."""
    return type(source)._decoder is not Source._decoder


def features_of(
    source: Source, features: FeatureMap | None, sequence_features: FeatureMap | None
) -> tuple[FeatureMap | None, FeatureMap | None]:
    """Return the source's features and sequence features, or else those that are given."""
    return (
        features if source.features is None else source.features,
        sequence_features if source.sequence_features is None else source.sequence_features,
    )


def with_options_of(source: Source, spec: FileSpec) -> FileSpec:
    """Return `spec` with the options that the source has of its own."""
    if source.compression is not None:
        spec = replace(spec, compression=compression_name(source.compression))
    return spec if source.storage_options is None else replace(spec, storage_options=source.storage_options)


def start_source_job(
    source: Source, spec: FileSpec, job: Callable[[IOContext, list[File]], Awaitable[T]]
) -> LoopThread[T]:
    """Like `start_job`, but the source lists the files."""

    async def main(io: IOContext) -> T:
        return await job(io, await source._list_files(io, spec))

    return io_thread(spec, main).start()
