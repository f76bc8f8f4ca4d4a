"""Finding the files to convert, and refusing those whose folders hold a part of the table."""

import contextlib
import glob
import os
import re
from collections.abc import Sequence
from urllib.parse import unquote

from .._dataset.sample import infer_schema
from .._errors import DecodeError
from .._io.context import IOContext
from .._listing import names
from .._listing.faults import find_faults
from .._listing.find import all_files, find_files
from .._spec.files import FileSpec
from .._storage.files import File
from .._storage.storage import Storage
from .._storage.urls import child_url, found_path, is_url, public, split_url
from .._tasks.parallel import map_parallel
from .target import is_parquet

_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata": "an Iceberg"}
_TOP = re.compile(r"(hf://((datasets|spaces|buckets)/)?[^/]+/|\w+://)[^/]+")  # a repository, bucket or host


async def list_sources(io: IOContext, spec: FileSpec) -> list[File]:
    """Return the files in order. Either all are Parquet, or none."""
    try:
        found = await find_files(io.storage, spec.patterns)
    except FileNotFoundError:
        # A shell's `table/*` has the log among its matches, and that holds no data files.
        await _refuse_table_logs(
            io.storage, [pattern.rstrip("/") for pattern in spec.patterns if _is_log(pattern)]
        )
        patterns = await map_parallel(lambda pattern: _with_partitions(io, pattern), spec.patterns, 16)
        found = await find_files(io.storage, patterns)
    files = all_files(found)
    tables = [file for file in files if is_parquet(file.path)]
    await _refuse_table_logs(io.storage, [file.address for file in tables])
    # A glob over Spark's output also matches _SUCCESS and the like.
    others = [file for file in files if not is_parquet(file.path) and names.is_data(file.path)]
    if tables and others:
        raise ValueError(f"SOURCE mixes Parquet ({tables[0].path}) with other files ({others[0].path})")
    if faults := await find_faults(io.storage, found, from_shell=True):
        raise faults.error(files, "To convert them as they are, quote a glob for each part that you mean")
    if not tables:
        await _refuse_lost_partitions(io, files, spec.patterns)
    return tables or files


async def _with_partitions(io: IOContext, pattern: str) -> str:
    """If `pattern` is a folder with files in name=value folders, return a glob for those."""
    below = "*=*/**"
    deeper = child_url(pattern, below) if is_url(pattern) else f"{glob.escape(pattern)}/{below}"
    with contextlib.suppress(FileNotFoundError):
        await find_files(io.storage, [pattern])
        return pattern
    with contextlib.suppress(FileNotFoundError):
        await find_files(io.storage, [deeper])
        return deeper
    return pattern


def _is_log(pattern: str) -> bool:
    return os.path.basename(pattern.rstrip("/")) in _TABLE_LOGS


async def _refuse_table_logs(storage: Storage, addresses: list[str]) -> None:
    """Look beside and above these files for the log that says which of a table's files and rows count."""
    one_per_folder = {os.path.dirname(address): address for address in addresses}.values()

    async def check(place: tuple[str, str]) -> None:
        folder, tail = place
        for name, kind in _TABLE_LOGS.items():
            if await _holds_a_log(storage, os.path.join(folder, name) + tail):
                raise ValueError(
                    f"{public(folder)} is {kind} table, whose Parquet files also hold deleted and "
                    "replaced rows; read it with that format's own library, and give the result to "
                    "aiotfrec.arrow.write, or export it as plain Parquet"
                )

    await map_parallel(check, sorted({place for each in one_per_folder for place in _above(each)}), 16)


def _above(address: str) -> list[tuple[str, str]]:
    """Return the folders that lead to a file, each with the end of its URL, up to its bucket."""
    head, path, tail = split_url(address) if is_url(address) else ("", os.path.abspath(address), "")
    if tail.startswith("?"):  # A signature is for its file alone.
        return []
    top = _TOP.match(head + path)
    folders = (head + folder for folder in names.folders_above([path]))
    return [(folder, tail) for folder in folders if not top or len(folder) >= top.end()]


async def _holds_a_log(storage: Storage, path: str) -> bool:
    with contextlib.suppress(FileNotFoundError, PermissionError):  # A login need not reach the folders above.
        (found,) = await storage.stat([path])
        if found and found.is_folder:
            return os.path.basename(found.path) != "metadata" or any(
                ".metadata.json" in entry.name for entry in await storage.entries(path)
            )
    return False


async def _refuse_lost_partitions(io: IOContext, files: list[File], patterns: Sequence[str]) -> None:
    """Spark keeps a partition's column only in the name of its folder, which a copy of the records lacks."""
    spelt_out = set.intersection(*(set(found_path(pattern).split("/")) for pattern in patterns))
    folders = {part for file in files for part in file.path.split("/")[:-1]} - spelt_out
    columns = {part.partition("=")[0] for part in map(unquote, folders) if "=" in part}
    if not columns:
        return
    try:
        schema = await infer_schema(io, files, skip=True)
    except DecodeError:  # Payloads that are not Examples have no columns.
        return
    if lost := sorted(columns - schema.features.keys()):
        raise ValueError(
            f"SOURCE has partition folders, {lost[0]}=..., and its records have no feature {lost[0]!r}, so "
            "that column would be lost; convert each partition by itself, into a folder of the same name"
        )
