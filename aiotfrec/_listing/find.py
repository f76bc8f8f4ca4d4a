"""From what a caller gives as `files` to the files."""

import contextlib
import errno
import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import unquote

from .._errors import logger
from .._paths import Files
from .._shown import shown
from .._storage.files import Entry, File
from .._storage.storage import Storage
from .._storage.urls import is_url, local_path, public, split_url
from .._tasks.parallel import map_parallel
from . import names, shard_sets
from .contents import may_hold_records
from .globbing import NO_MATCH, matching, without_aliases

_AT_COUNT = re.compile(r"(?P<name>.*)@(?P<total>\d+)(?P<suffix>(\.[^/@]*)?)", re.DOTALL)


class Patterns(tuple[str, ...]):
    """A caller's `files`, checked. It remembers its warnings, since an adapter lists it anew each epoch."""

    def __init__(self, _: Iterable[str]) -> None:
        self._warned: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


@dataclass
class _Found:
    """What one pattern stands for."""

    files: list[File]
    listed: bool = True  # by a folder or a glob, so the caller did not choose each file
    warnings: list[str] = field(default_factory=list)


def as_patterns(files: Files) -> Patterns:
    """Check `files` and turn it into strings. It does no I/O."""
    if isinstance(files, Patterns):
        return files
    single = isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable)
    items: list[Any] = [files] if single else list(files)  # type: ignore[arg-type]
    try:
        patterns = [os.fsdecode(item) for item in items]
    except TypeError:
        raise ValueError(
            f"files must be a path, a pattern, a URL or a list of these, not {shown(files)}"
        ) from None
    if not patterns or not all(patterns):
        raise ValueError("files is empty, or holds an empty name")
    if isinstance(files, set | frozenset):
        patterns.sort()  # A set's order differs from one process to the next.
    if isinstance(files, Mapping):
        logger.warning(
            "files is a dict, so its keys are read one after another and its values are ignored; "
            "to mix by weight, use aiotfrec.Mix({name: aiotfrec.Source(files, weight)})"
        )
    return Patterns(
        unquote(local_path(pattern) or "") if pattern.startswith("file://") else os.path.expanduser(pattern)
        for pattern in patterns
    )


async def find_files(storage: Storage, patterns: Sequence[str], warn: bool = True) -> list[File]:
    """Return the files in order. If `warn`, log what is probably not meant, such as a missing shard."""
    # A file that exists wins over reading its name as a pattern. A server's listing will show that.
    literal = [pattern for pattern in patterns if not (is_url(pattern) and _is_pattern(pattern))]
    known = dict(zip(literal, await storage.stat(literal), strict=True))

    async def expand(pattern: str) -> _Found:
        if file := known.get(pattern):
            return await _folder(storage, pattern) if file.is_folder else _Found([file], listed=False)
        return await (_matches if pattern in known else _matches_or_itself)(storage, pattern)

    found = await map_parallel(expand, patterns, 16)
    files = [file for part in found for file in part.files]
    if isinstance(patterns, Patterns):  # Any others are our own, not a caller's.
        warnings = [warning for part in found for warning in part.warnings]
        if warn:
            listed = {
                pattern: part.files for pattern, part in zip(patterns, found, strict=True) if part.listed
            }
            warnings += await shard_sets.warnings(storage, files, listed)
        for warning in warnings:
            patterns.warn(warning)
    return files


def _is_pattern(pattern: str) -> bool:
    if not is_url(pattern):
        return glob.has_magic(pattern) or bool(_AT_COUNT.fullmatch(pattern))
    path = split_url(pattern)[1]
    return glob.has_magic(path) or bool(_AT_COUNT.fullmatch(path) and _AT_COUNT.fullmatch(pattern))


def _not_found(problem: str, pattern: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, problem, public(pattern))


async def _files_of(storage: Storage, entries: list[Entry]) -> list[File]:
    """Ask only about the entries that the listing did not describe."""
    asked = iter(await storage.stat([entry.path for entry in entries if not entry.file]))
    files = []
    for entry in entries:
        if not (file := entry.file or next(asked)):
            raise _not_found("The file is listed, but is gone or a broken link", entry.path)
        files.append(file)
    return files


async def _folder(storage: Storage, folder: str) -> _Found:
    entries = sorted(await storage.entries(folder), key=lambda entry: entry.path)
    found = await _files_of(storage, [entry for entry in entries if names.is_data(entry.name)])
    if files := [file for file in found if not file.is_folder]:
        unread = [entry.name for entry in entries if names.is_hidden_data(entry.name)]
        return _Found(files, warnings=_passed_over(folder, unread + _unread_partitions(found, files)))
    holds = names.listed([entry.name for entry in entries]) or "nothing"
    hint = "; to look into its folders, use a glob" if found else ""
    raise _not_found(f"No data files in the folder (it holds {holds}{hint})", folder)


def _unread_partitions(found: list[File], files: list[File]) -> list[str]:
    """Return the folders named like "day=1" that none of the files is in."""
    read = {part for folder in {os.path.dirname(file.path) for file in files} for part in folder.split("/")}
    return [item.name for item in found if item.is_folder and "=" in item.name and item.name not in read]


def _passed_over(pattern: str, unread: list[str]) -> list[str]:
    if not unread:
        return []
    return [f"{public(pattern)} passes over {names.listed(unread)}; to read such data, name it or use a glob"]


async def _matches_or_itself(storage: Storage, url: str) -> _Found:
    """Expand a URL. Where no listing is to be had, it may still be the name of a file."""
    try:
        return await _matches(storage, url)
    except (FileNotFoundError, PermissionError):
        with contextlib.suppress(OSError):
            if file := (await storage.stat([url]))[0]:
                return await _folder(storage, url) if file.is_folder else _Found([file], listed=False)
        raise


async def _matches(storage: Storage, pattern: str) -> _Found:
    if match := _AT_COUNT.fullmatch(pattern):
        name, total = match["name"] + match["suffix"], int(match["total"])
        return _Found(await _numbered(storage, pattern, name, total), listed=False)
    if not _is_pattern(pattern):
        raise _not_found("No such file or folder", pattern)
    entries = [entry for entry in await matching(storage, pattern) if not names.is_ours(entry.name)]
    matches = await _files_of(storage, entries)
    files = [file for file in matches if not file.is_folder]
    kept = await _without_metadata(storage, files)
    found = _Found(kept, warnings=_passed_over(pattern, _unread_partitions(matches, kept)))
    if not any(file.size for file in kept):
        folders = [file for file in matches if file.is_folder]
        found = await _instead_of_markers(storage, pattern, files, folders)
    if not found.files:
        raise _not_found(NO_MATCH, pattern)
    found.files = await without_aliases(storage, pattern, found.files)
    return found


async def _without_metadata(storage: Storage, files: list[File]) -> list[File]:
    """Drop what is named like metadata, unless it holds records. Empty ones stay: states count them."""
    if any(file.size and names.is_data(file.name) for file in files):
        files = [file for file in files if not (file.size and names.is_hidden_metadata(file.name))]
    doubtful = [file for file in files if file.size and not names.is_data(file.name)]
    verdicts = await map_parallel(partial(may_hold_records, storage), doubtful, storage.max_requests)
    dropped = {file for file, holds in zip(doubtful, verdicts, strict=True) if not holds}
    return [file for file in files if file not in dropped]


async def _instead_of_markers(
    storage: Storage, pattern: str, files: list[File], folders: list[File]
) -> _Found:
    """Expand a glob whose files hold no records, such as Spark's `_SUCCESS`. It means its folders, if any."""
    empty_shards = any(names.is_data(file.name) and not file.name.endswith("_$folder$") for file in files)
    inside = _Found([])
    with contextlib.suppress(*[FileNotFoundError] * empty_shards):  # Then the data set may just be empty.
        parts = [await _folder(storage, item.address if is_url(pattern) else item.path) for item in folders]
        inside.files = [file for part in parts for file in part.files]
        inside.warnings = [warning for part in parts for warning in part.warnings]
    if not files or any(file.size for file in inside.files):
        return inside
    if empty_shards or inside.files:
        return _Found([file for file in files if not file.size] or inside.files)
    if any(file.size for file in files):  # Reading them will say what they are.
        return _Found(files)
    matched = names.listed([file.name for file in files])
    return _Found(files, warnings=[f"{public(pattern)} matches no data, only the empty {matched}"])


async def _numbered(storage: Storage, pattern: str, name: str, total: int) -> list[File]:
    """Expand name@N. Its shards may carry the suffix before or after their numbers."""
    stem, suffix = names.split_suffix(name)
    forms = [(name, ""), (stem, suffix), os.path.splitext(name)]
    forms += [
        (stem, usual) for usual in (".tfrecord", ".tfrecord.gz", ".tfrecord.zz", ".tfrecords", ".gz")
    ] * (not suffix)
    for number in sorted({0, total - 1} if total else ()):
        probes = await storage.stat([names.shard_name(stem, number, total, suffix) for stem, suffix in forms])
        for (stem, suffix), probe in zip(forms, probes, strict=True):
            if probe:
                paths = [names.shard_name(stem, number, total, suffix) for number in range(total)]
                files = await storage.stat(paths)
                if missing := [public(path) for path, file in zip(paths, files, strict=True) if not file]:
                    raise _not_found(f"Shards are missing ({names.listed(missing)})", pattern)
                return [file for file in files if file]
    raise _not_found(f"No shard such as {public(names.shard_name(name, 0, total, ''))} exists", pattern)
