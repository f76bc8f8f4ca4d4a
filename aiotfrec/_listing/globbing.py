"""Wildcards. The `glob` of fsspec and that of Python both take a failed listing for an empty one."""

import errno
import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from functools import lru_cache, partial
from urllib.parse import quote

from .._format.framing.index import SIDECAR_SUFFIX
from .._storage.files import Entry, File
from .._storage.storage import Storage
from .._storage.urls import child_url, is_url, public, scheme_of, split_url
from .._tasks.parallel import map_parallel
from .names import is_passed_over

NO_MATCH = "No file matches the pattern"
_FOLDERS_AT_ONCE = 16
_TOKEN = re.compile(r"\*+|\[!?+\]?+[^\]]*\]|.", re.DOTALL)  # of a wildcard, as fnmatch reads it


async def matching(storage: Storage, pattern: str) -> list[Entry]:
    """Return what matches, in order, with the sidecars that the same listings show."""
    if is_url(pattern):
        return await _glob_url(storage, pattern)
    paths = await storage.retried(pattern, glob_path, pattern)
    return [Entry(os.path.basename(path), path) for path in sorted(set(paths) - {""})]


async def _glob_url(storage: Storage, pattern: str) -> list[Entry]:
    """At each level, a name that exists wins over reading it as a pattern."""
    head, path, tail = split_url(pattern)
    is_web = any(scheme_of(link).web for link in head.split("::"))
    parts = path.rstrip("/").split("/")
    if parts[-1] == "**":
        parts.append("*")

    first = next(index for index, part in enumerate(parts) if glob.has_magic(part))
    root = Entry("", head + "".join(f"{part}/" for part in parts[:first]) + tail)
    whole: dict[str, list[Entry]] = {}  # `**` comes back to each folder.

    async def listing(prefix: str, folder: Entry) -> list[Entry]:
        if folder.path in whole:
            return whole[folder.path]
        try:
            found = await storage.entries(child_url(folder.path, ""), prefix)
        except FileNotFoundError:
            if folder is root:  # Any other was listed, and its files would be lost.
                raise FileNotFoundError(errno.ENOENT, NO_MATCH, public(pattern)) from None
            raise
        found = [entry for entry in found if "/" not in entry.name]  # A web page may link to anywhere.
        return found if prefix else whole.setdefault(folder.path, found)

    async def matches(part: str, folder: Entry) -> list[Entry]:
        found = await listing(re.split(r"[*?[]", part)[0], folder)
        spellings = (part, quote(part)) if is_web else (part,)
        exact = [entry for entry in found if entry.name.removesuffix(SIDECAR_SUFFIX) in spellings]
        named = exact or [entry for entry in found if _fits(entry.name, part)]
        return [entry for entry in named if not (entry.is_folder and is_passed_over(entry.name, part))]

    async def subfolders(folder: Entry) -> list[Entry]:
        found = await listing("", folder)
        return [entry for entry in found if entry.is_folder and not is_passed_over(entry.name, "**")]

    async def in_each(look: Callable[[Entry], Awaitable[list[Entry]]], folders: list[Entry]) -> list[Entry]:
        return [entry for found in await map_parallel(look, folders, _FOLDERS_AT_ONCE) for entry in found]

    level = [root]
    for part in parts[first:-1]:
        if part == "**":
            below = level
            while below := await in_each(subfolders, below):
                level = level + below
        else:
            level = [entry for entry in await in_each(partial(matches, part), level) if entry.is_folder]
    found = await in_each(partial(matches, parts[-1]), level)

    # An empty object beside a folder of its name only marks that folder.
    folders = {entry.path: entry for entry in found if entry.is_folder}
    files = {
        entry.path: entry
        for entry in found
        if not (entry.is_folder or path.endswith("/"))
        and (entry.path not in folders or (entry.file and entry.file.size))
    }
    ending = "" if path.endswith(("/", "/*", "/**")) else "/"  # Saved states rely on this order of links.
    return sorted((folders | files).values(), key=lambda entry: entry.path.removesuffix(ending))


def glob_path(pattern: str, only_folders: bool = False) -> list[str]:
    """Like a recursive `glob.glob`, but a folder that cannot be listed is an error. It blocks.

    Wildcards do not lead into work folders, nor round a circle of links.
    """
    folder, name = os.path.split(pattern)
    is_literal = not glob.has_magic(folder) or _exists(folder + "/")
    found: list[str] = []
    for parent in [folder] if is_literal else glob_path(folder, only_folders=True):
        if name == "**":
            if not parent or _exists(parent + "/"):
                found += [os.path.join(parent, ""), *_below(parent, only_folders, [_real(parent)])]
        elif glob.has_magic(name):
            fits, start = re.compile(fnmatch.translate(name)).match, os.path.join(parent, "")
            found += [
                start + item
                for item in _names(parent)
                if fits(item.removesuffix(SIDECAR_SUFFIX))
                and (item[0] != "." or name[0] == ".")
                and not (is_passed_over(item, name) and os.path.isdir(start + item))
            ]
        elif _exists(path := os.path.join(parent, name)):
            found.append(path if name or "**" in pattern else parent)
            if name and not only_folders and _exists(path + SIDECAR_SUFFIX):
                found.append(path + SIDECAR_SUFFIX)
    return found


def _fits(name: str, wildcard: str) -> bool:
    return fnmatch.fnmatchcase(name.removesuffix(SIDECAR_SUFFIX), wildcard)


def fitting_digits(wildcard: str, before: str, count: int, after: str) -> Iterator[str]:
    """Yield, in order, the numbers of `count` digits that make a name that matches, between these two parts.

    It follows what is left of the wildcard from digit to digit, and so never tries all the numbers.
    """
    dead_ends: set[tuple[frozenset[str], int]] = set()

    def advance(rests: frozenset[str], text: str) -> frozenset[str]:
        for character in text:
            rests = frozenset(left for rest in rests for left in _rests(rest, character))
        return rests

    def complete(rests: frozenset[str], digits: str) -> Iterator[str]:
        if len(digits) == count:
            if any(not rest.strip("*") for rest in advance(rests, after)):
                yield digits
        elif (place := (rests, len(digits))) not in dead_ends:
            number = None
            for digit in "0123456789"[not digits and count > 1 :]:
                for number in complete(advance(rests, digit), digits + digit):
                    yield number
            if number is None:
                dead_ends.add(place)

    return complete(advance(frozenset([wildcard]), before), "")


@lru_cache(4096)
def _rests(wildcard: str, character: str) -> tuple[str, ...]:
    """Return what may be left of a wildcard once it has matched one character."""
    if not (token := _TOKEN.match(wildcard)):
        return ()
    rest = wildcard[token.end() :]
    if token[0].startswith("*"):
        return wildcard, *_rests(rest, character)
    return (rest,) * fnmatch.fnmatchcase(character, token[0])


def _exists(path: str) -> bool:
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder or ".")
    except (FileNotFoundError, NotADirectoryError):
        return []


def _real(folder: str) -> str:
    return os.path.realpath(folder, strict=True)


def _below(folder: str, only_folders: bool, route: list[str]) -> Iterator[str]:
    """`route` has the real paths of the folders that led here, and of this one."""
    with os.scandir(folder or ".") as items:
        visible = [
            (item.name, item.is_dir(), item.is_symlink()) for item in items if not item.name.startswith(".")
        ]
    for name, is_folder, is_link in visible:
        path = os.path.join(folder, name)
        if not is_folder:
            if not only_folders:
                yield path
        elif not is_passed_over(name, "**"):
            real = _real(path) if is_link else os.path.join(route[-1], name)
            if real not in route:
                yield path
                yield from _below(path, only_folders, [*route, real])


async def without_aliases(storage: Storage, pattern: str, files: list[File]) -> list[File]:
    """Of the matches that reach one file through links to its folder, keep the most direct."""
    folders = {os.path.dirname(file.path) for file in files}
    if is_url(pattern) or len(folders) < 2:
        return files
    real = await storage.retried(pattern, lambda: {folder: _real(folder) for folder in folders})

    def shared_ending(file: File) -> int:
        folder = os.path.dirname(file.path)
        return len(os.path.commonprefix([folder[::-1], real[folder][::-1]]))  # noqa: RUF071

    aliases: dict[tuple[str, str], list[File]] = defaultdict(list)
    for file in files:
        aliases[real[os.path.dirname(file.path)], file.name].append(file)
    kept = {same[0] if len(same) == 1 else max(same, key=shared_ending) for same in aliases.values()}
    return [file for file in files if file in kept]
