"""From what a caller gives as `files` to the files."""

import contextlib
import errno
import glob
import os
import re
from collections.abc import Iterable
from typing import Any, TypeAlias
from urllib.parse import unquote

from .._errors import logger
from .._tasks.parallel import map_parallel
from . import names
from .files import Entry, File, is_url, public, split_url
from .globbing import NO_MATCH
from .storage import Storage

PathLike: TypeAlias = str | bytes | os.PathLike[Any]
Files: TypeAlias = PathLike | Iterable[PathLike]

_AT_COUNT = re.compile(r"(?P<name>.*)@(?P<total>\d+)(?P<suffix>(\.[^/@]*)?)", re.DOTALL)
_FILE_URL = re.compile(r"^file://((?i:localhost)(?=/))?")


def as_patterns(files: Files) -> tuple[str, ...]:
    """Check `files` and turn it into strings. It does no I/O."""
    single = isinstance(files, str | bytes | os.PathLike) or not isinstance(files, Iterable)
    items: list[Any] = [files] if single else list(files)  # type: ignore[arg-type]
    try:
        patterns = [os.fsdecode(item) for item in items]
    except TypeError:
        raise ValueError(
            f"files must be a path, a pattern, a URL or a list of these, not {files!r:.80}"
        ) from None
    if not patterns or not all(patterns):
        raise ValueError("files is empty, or holds an empty name")
    if isinstance(files, set | frozenset):
        patterns.sort()  # A set's order differs from one process to the next.
    return tuple(
        unquote(_FILE_URL.sub("", pattern)) if _FILE_URL.match(pattern) else os.path.expanduser(pattern)
        for pattern in patterns
    )


async def find_files(storage: Storage, patterns: Iterable[str], warn: bool = True) -> list[File]:
    """Return the files in order. If `warn`, log the shards that a folder or glob lacks."""
    patterns = list(patterns)
    # A file that exists wins over reading its name as a pattern. A server's listing will show that.
    literal = [pattern for pattern in patterns if not (is_url(pattern) and _is_pattern(pattern))]
    known = dict(zip(literal, await storage.stat(literal), strict=True))

    async def expand(pattern: str) -> list[File]:
        file = known.get(pattern)
        if file and not file.is_folder:
            return [file]
        if file:
            found = await _folder(storage, pattern)
        else:
            found = await (_matches if pattern in known else _matches_or_itself)(storage, pattern)
        if warn and (missing := names.missing_shards(item.path for item in found)):
            logger.warning(
                "%s lacks %d of its shards: %s", public(pattern), len(missing), names.listed(missing)
            )
        return found

    return [file for found in await map_parallel(expand, patterns, 16) for file in found]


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


async def _folder(storage: Storage, folder: str) -> list[File]:
    entries = sorted(await storage.entries(folder), key=lambda entry: entry.path)
    found = await _files_of(storage, [entry for entry in entries if names.is_data(entry.name)])
    if files := [file for file in found if not file.is_folder]:
        return files
    holds = names.listed([entry.name for entry in entries]) or "nothing"
    hint = "; to look into its folders, use a glob" if found else ""
    raise _not_found(f"No data files in the folder (it holds {holds}{hint})", folder)


async def _matches_or_itself(storage: Storage, url: str) -> list[File]:
    """Expand a URL. Where no listing is to be had, it may still be the name of a file."""
    try:
        return await _matches(storage, url)
    except (FileNotFoundError, PermissionError):
        with contextlib.suppress(OSError):
            if file := (await storage.stat([url]))[0]:
                return await _folder(storage, url) if file.is_folder else [file]
        raise


async def _matches(storage: Storage, pattern: str) -> list[File]:
    if match := _AT_COUNT.fullmatch(pattern):
        return await _numbered(storage, pattern, match["name"] + match["suffix"], int(match["total"]))
    if not _is_pattern(pattern):
        raise _not_found("No such file or folder", pattern)
    entries = [entry for entry in await storage.glob(pattern) if not names.is_ours(entry.name)]
    found = await _files_of(storage, entries)
    files = [file for file in found if not file.is_folder]
    if not files:  # Then the pattern means folders.
        for folder in found:
            files += await _folder(storage, folder.address if is_url(pattern) else folder.path)
    if not files:
        raise _not_found(NO_MATCH, pattern)
    return files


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
