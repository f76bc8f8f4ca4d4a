"""A `Source` in a function that is no stream, and so cannot honour all of its fields."""

from collections.abc import Collection
from dataclasses import replace

from .._options import compression_name
from .._spec.files import FileSpec
from .._spec.sources import Input, Mix, Source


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


def with_options_of(source: Source, spec: FileSpec) -> FileSpec:
    """Return `spec` with the options that the source has of its own."""
    if source.compression is not None:
        spec = replace(spec, compression=compression_name(source.compression))
    return spec if source.storage_options is None else replace(spec, storage_options=source.storage_options)
