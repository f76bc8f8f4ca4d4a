"""Finding the files to convert."""

import contextlib
import glob
from dataclasses import replace

from .._io.context import IOContext, list_files
from .._listing import names
from .._listing.find import as_patterns, find_files
from .._spec.files import FileSpec
from .._storage.files import File
from .._storage.urls import child_url, is_url
from .._tasks.parallel import map_parallel
from .target import is_parquet


async def list_sources(io: IOContext, spec: FileSpec) -> list[File]:
    """Return the files in order. Either all are Parquet, or none."""
    try:
        files = await list_files(io, spec)
    except FileNotFoundError:
        patterns = await map_parallel(lambda pattern: _with_partitions(io, pattern), spec.patterns, 16)
        files = await list_files(io, replace(spec, patterns=as_patterns(patterns)))
    tables = [file for file in files if is_parquet(file.path)]
    # A glob over Spark's output also matches _SUCCESS and the like.
    others = [file for file in files if not is_parquet(file.path) and names.is_data(file.path)]
    if tables and others:
        raise ValueError(f"SOURCE mixes Parquet ({tables[0].path}) with other files ({others[0].path})")
    return tables or files


async def _with_partitions(io: IOContext, pattern: str) -> str:
    """If `pattern` is a folder with Parquet files in name=value folders, return a glob for those."""
    below = "*=*/**/*.parquet"
    deeper = child_url(pattern, below) if is_url(pattern) else f"{glob.escape(pattern)}/{below}"
    with contextlib.suppress(FileNotFoundError):
        await find_files(io.storage, [deeper], warn=False)
        return deeper
    return pattern
