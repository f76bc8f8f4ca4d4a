"""From what a caller gives as `files` to the files, and to what lies beside them."""

import contextlib
import errno
import glob
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import unquote

from .._format.framing.index import SIDECAR_SUFFIX
from .._paths import Files
from .._shown import shown
from .._storage.files import Entry, File
from .._storage.storage import Storage
from .._storage.urls import found_path, is_url, local_path, public, split_url
from .._tasks.parallel import map_parallel
from . import names
from .contents import may_hold_records
from .globbing import NO_MATCH, matching, without_aliases

_AT_COUNT = re.compile(r"(?P<name>.*)@(?P<total>\d+)(?P<suffix>(\.[^/@]*)?)", re.DOTALL)
_SHARDS_AT_ONCE = 1000  # of name@N, where N can be anything


@dataclass
class Found:
    """What one pattern stands for."""

    pattern: str = field(repr=False)
    files: list[File]
    wildcard: str = ""  # what chose the files' names, if the caller did not
    passed_over: list[str] = field(default_factory=list)  # the paths beside them that look like more data
    sidecars: list[File] = field(default_factory=list)


def as_patterns(files: Files) -> tuple[str, ...]:
    """Check `files` and turn it into strings. It does no I/O."""
    if isinstance(files, Mapping):
        raise ValueError(
            "files is a dict; to mix by weight, pass aiotfrec.Mix({name: aiotfrec.Source(files, weight)}), "
            "and to read its keys one after another, pass list(files)"
        )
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
    return tuple(
        (local_path(pattern) or "") if pattern.startswith("file://") else os.path.expanduser(pattern)
        for pattern in patterns
    )


async def find_files(storage: Storage, patterns: Sequence[str]) -> list[Found]:
    """Return what each pattern stands for."""
    # A file that exists wins over reading its name as a pattern. A server's listing will show that.
    literal = [pattern for pattern in patterns if not (is_url(pattern) and _is_pattern(pattern))]
    known = dict(zip(literal, await storage.stat(literal), strict=True))

    async def expand(pattern: str) -> Found:
        if file := known.get(pattern):
            return await _folder(storage, pattern) if file.is_folder else Found(pattern, [file])
        return await (_matches if pattern in known else _matches_or_itself)(storage, pattern)

    return await map_parallel(expand, patterns, 16)


def all_files(found: Iterable[Found]) -> list[File]:
    return [file for part in found for file in part.files]


class _Address(str):
    """A URL whose `repr` leaves out its login."""

    def __repr__(self) -> str:
        return repr(public(str(self)))


def as_given(files: Iterable[File]) -> list[str]:
    """Return a list that, as `files`, stands for just these."""
    return [
        _Address(file.address) if is_url(file.path) or file.path.startswith("~") else file.path
        for file in files
    ]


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


async def _sidecars(storage: Storage, entries: list[Entry]) -> list[File]:
    with contextlib.suppress(OSError):  # The files can be read without them.
        files = await _files_of(storage, [entry for entry in entries if entry.name.endswith(SIDECAR_SUFFIX)])
        return [file for file in files if not file.is_folder]
    return []


async def _folder(storage: Storage, folder: str) -> Found:
    entries = sorted(await storage.entries(folder), key=lambda entry: entry.path)
    found = await _files_of(storage, [entry for entry in entries if names.is_data(entry.name)])
    if files := [file for file in found if not file.is_folder]:
        unread = [found_path(entry.path) for entry in entries if names.is_hidden_data(entry.name)]
        unread += await _unread_partitions(storage, found, files)
        return Found(folder, files, "*", unread, await _sidecars(storage, entries))
    holds = names.listed([entry.name for entry in entries]) or "nothing"
    hint = "; to look into its folders, use a glob" if found else ""
    raise _not_found(f"No data files in the folder (it holds {holds}{hint})", folder)


async def _unread_partitions(storage: Storage, found: list[File], files: list[File]) -> list[str]:
    """Return the folders named like "day=1" that hold more than metadata, but none of the files."""
    named = {item.path.rstrip("/"): item for item in found if item.is_folder}
    read = names.folders_above(file.path for file in files) if named else set()
    unread = [path for path in named if "=" in unquote(os.path.basename(path)) and path not in read]
    listings = await map_parallel(lambda path: storage.entries(named[path].address), unread, 16)
    return [
        path
        for path, entries in zip(unread, listings, strict=True)
        if any(names.is_data(entry.name) for entry in entries)
    ]


async def _matches_or_itself(storage: Storage, url: str) -> Found:
    """Expand a URL. Where no listing is to be had, it may still be the name of a file."""
    try:
        found = await _matches(storage, url)
    except (FileNotFoundError, PermissionError):
        with contextlib.suppress(OSError):
            if file := (await storage.stat([url]))[0]:
                return await _folder(storage, url) if file.is_folder else Found(url, [file])
        raise
    return Found(url, found.files) if [file.path for file in found.files] == [found_path(url)] else found


async def _matches(storage: Storage, pattern: str) -> Found:
    if match := _AT_COUNT.fullmatch(pattern):
        return await _numbered(storage, pattern, match["name"] + match["suffix"], int(match["total"]))
    if not _is_pattern(pattern):
        raise _not_found("No such file or folder", pattern)
    entries = await matching(storage, pattern)
    matches = await _files_of(storage, [entry for entry in entries if not names.is_ours(entry.name)])
    files = [file for file in matches if not file.is_folder]
    kept = await _without_metadata(storage, files)
    if any(file.size for file in kept):
        found = Found(pattern, kept, _wildcard(pattern), await _unread_partitions(storage, matches, kept))
    else:
        folders = [file for file in matches if file.is_folder]
        found = await _instead_of_markers(storage, pattern, files, folders)
    if not found.files:
        raise _not_found(NO_MATCH, pattern)
    found.files = await without_aliases(storage, pattern, found.files)
    found.sidecars += await _sidecars(storage, entries)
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
) -> Found:
    """Expand a glob whose files hold no records, such as Spark's `_SUCCESS`. It means its folders, if any."""
    empty_shards = any(names.is_shard_if_empty(file.name) for file in files)
    inside = Found(pattern, [], "*")
    with contextlib.suppress(*[FileNotFoundError] * empty_shards):  # Then the data set may just be empty.
        parts = [await _folder(storage, item.address if is_url(pattern) else item.path) for item in folders]
        inside.files = all_files(parts)
        inside.passed_over = [path for part in parts for path in part.passed_over]
        inside.sidecars = [file for part in parts for file in part.sidecars]
    if not files or any(file.size for file in inside.files):
        return inside
    if empty_shards or inside.files:
        files = [file for file in files if not file.size] or inside.files
    return Found(pattern, files, _wildcard(pattern))  # Reading any that are not empty will say what they are.


def _wildcard(pattern: str) -> str:
    return os.path.basename(split_url(pattern)[1] if is_url(pattern) else pattern) or "*"


async def _numbered(storage: Storage, pattern: str, name: str, total: int) -> Found:
    """Expand name@N. Its shards may carry the suffix before or after their numbers."""
    stem, suffix = names.split_suffix(name)
    forms = [(name, ""), (stem, suffix), os.path.splitext(name)]
    forms += [
        (stem, usual) for usual in (".tfrecord", ".tfrecord.gz", ".tfrecord.zz", ".tfrecords", ".gz")
    ] * (not suffix)
    denials: list[PermissionError] = []

    async def look(paths: list[str]) -> list[File | None]:
        """To a login that may not list, a store denies each name that is missing."""
        try:
            return await storage.stat(paths)
        except PermissionError as error:
            if len(paths) == 1:
                denials.append(error)
                return [None]
        return [file for (file,) in await map_parallel(look, [[path] for path in paths], len(paths))]

    for number in sorted({0, total - 1} if total else ()):
        probes = await look([names.shard_name(stem, number, total, suffix) for stem, suffix in forms])
        for (stem, suffix), probe in zip(forms, probes, strict=True):
            if probe:
                return await _whole_set(
                    storage, pattern, partial(names.shard_name, stem, total=total, suffix=suffix), total
                )
    if denials:
        raise min(denials, key=lambda error: len(error.filename))
    raise _not_found(f"No shard such as {public(names.shard_name(name, 0, total, ''))} exists", pattern)


async def _whole_set(storage: Storage, pattern: str, path_of: Callable[[int], str], total: int) -> Found:
    found = Found(pattern, [])
    for start in range(0, total, _SHARDS_AT_ONCE):
        paths = list(map(path_of, range(start, min(start + _SHARDS_AT_ONCE, total))))
        files = await storage.stat(paths)
        if missing := [public(path) for path, file in zip(paths, files, strict=True) if not file]:
            raise _not_found(f"Shards are missing ({names.listed(missing)})", pattern)
        found.files += filter(None, files)
    sidecars = [file.address + SIDECAR_SUFFIX for file in found.files]
    with contextlib.suppress(OSError):  # A set has all of its sidecars or none, so the first one tells.
        if all(await storage.stat(sidecars[:1])):
            found.sidecars += filter(None, await storage.stat(sidecars))
    return found
