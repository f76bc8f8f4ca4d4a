"""Signs that a list of files is not the data set that was meant: gaps, duplicates, and mixed splits.

Such a list can still be read, so readers only warn of these. `aiotfrec verify` fails for the first two.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .._storage.files import File
from .._storage.storage import Storage
from .._storage.urls import public
from . import names

_COPY_SUFFIX = re.compile(r"(~|\.tmp|\.bak|\.tempstate\d*)$")
_TFDS_SHARD = re.compile(r"\w+-(?P<split>[\w-]+)\.tfrecord-\d+-of-\d+")
_Paths: TypeAlias = dict[str, re.Match[str] | None]  # of data files, each with its parts if it is a shard


class _ShardSet(NamedTuple):
    """The parts of a shard's path that its whole set shares."""

    stem: str  # up to the number
    total: str
    suffix: str

    def __str__(self) -> str:
        return f"{self.stem}*-of-{self.total}{self.suffix}"


class Duplicate(NamedTuple):
    """Files, or sets of shards as globs, whose names say that they hold the same data."""

    versions: list[str]

    def __str__(self) -> str:
        return (
            f"{' and '.join(self.versions)} look like versions of the same data, "
            "so its records would come more than once; remove all but one, or name just one"
        )


def _parse(files: Iterable[File]) -> _Paths:
    paths = (file.path for file in files if file.size or names.is_data(file.name))
    return {path: names.parse_shard(path) for path in paths}


def _sets(paths: _Paths) -> dict[_ShardSet, list[str]]:
    """Return the numbers in each set of shards, as they are spelt."""
    sets: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for match in filter(None, paths.values()):
        sets[match.group("stem", "total", "suffix")].append(match["number"])
    return {_ShardSet(*shared): numbers for shared, numbers in sets.items()}


def _gaps(shards: _ShardSet, spelt: list[str]) -> list[str]:
    found, total = set(map(int, spelt)), int(shards.total)
    first = 1 if total in found and 0 not in found else 0  # Some writers count from 1.
    width = len(spelt[0]) if shards.total.startswith("0") or spelt[0].startswith("0") else 1
    numbers = (number for number in range(first, first + total) if number not in found)
    return [f"{shards.stem}{number:0{width}d}-of-{shards.total}{shards.suffix}" for number in numbers]


def missing_shards(files: Iterable[File]) -> list[str]:
    """Return the paths that are missing from the sets of shards that these files belong to."""
    return [path for shards, numbers in _sets(_parse(files)).items() for path in _gaps(shards, numbers)]


async def absent_shards(storage: Storage, sibling: File, paths: list[str]) -> list[str]:
    """Return those paths that are known not to exist."""
    if paths and sibling.address == sibling.path:  # Else they would need its login or its signature.
        with contextlib.suppress(OSError):
            return [path for path, file in zip(paths, await storage.stat(paths), strict=True) if not file]
    return []


def duplicates(files: Sequence[File]) -> list[Duplicate]:
    """Find sets of shards that share a stem, and files that differ only in a suffix such as ".gz"."""
    paths = _parse(files)
    return _duplicates(paths, _sets(paths))


def _duplicates(paths: _Paths, sets: Iterable[_ShardSet]) -> list[Duplicate]:
    def bare(text: str) -> str:
        return names.split_suffix(_COPY_SUFFIX.sub("", text))[0]

    versions: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for shards in sets:
        versions[bare(shards.stem.rstrip("-_.")), bare(shards.suffix)].append(str(shards))
    for path, shard in paths.items():
        if not shard:
            versions[(bare(path),)].append(path)
    return [Duplicate(found) for found in versions.values() if len(found) > 1]


async def tfds_splits(storage: Storage, files: Sequence[File], at_least: int = 1) -> dict[str, list[str]]:
    """Return the splits that the files belong to, for each TFDS folder where there are `at_least` so many."""
    splits: dict[str, set[str]] = defaultdict(set)
    for file in files:
        if match := _TFDS_SHARD.fullmatch(file.name):
            splits[os.path.dirname(file.path)].add(match["split"])
    folders = {}
    for file in {os.path.dirname(file.path): file for file in files}.values():
        if len(found := splits[folder := os.path.dirname(file.path)]) >= at_least:
            before, _, after = file.address.rpartition(file.name)
            with contextlib.suppress(OSError):
                if (await storage.stat([f"{before}dataset_info.json{after}"]))[0]:
                    folders[folder] = sorted(found)
    return folders


async def warnings(storage: Storage, files: list[File], listed: Mapping[str, list[File]]) -> list[str]:
    """Word what is amiss with `files`. `listed` has those that each folder or glob gave."""
    paths = _parse(files)
    sets = _sets(paths)
    found = list(map(str, _duplicates(paths, sets)))
    if len(found) > 1:  # A folder of twins has one for each file.
        found = [f"{found[0]}. The same goes for {len(found) - 1} more"]
    for pattern, matches in listed.items():
        own = [shards for shards in _sets({f.path: paths.get(f.path) for f in matches}) if shards in sets]
        if missing := [path for shards in own for path in _gaps(shards, sets.pop(shards))]:
            found.append(f"{public(pattern)} lacks {len(missing)} of its shards: {names.listed(missing)}")
        for folder, splits in (await tfds_splits(storage, matches, at_least=2)).items():
            found.append(
                f"{public(pattern)} has the TFDS splits {', '.join(splits)}, which are read together; "
                f"for one of them, use aiotfrec.tfds.stream({folder or '.'!r}, split)"
            )
        if strays := _underscore_folders(pattern, matches) + _named_like_metadata(matches):
            found.append(
                f"{public(pattern)} also reads {names.listed(strays)}; if that is not data, narrow it"
            )
    # The other sets were named shard by shard, perhaps on purpose. If the list came from the caller's own
    # glob, all that it lacks is absent, so one request tells.
    for shards, numbers in sets.items():
        if len(numbers) > 1 and (missing := _gaps(shards, numbers)):
            sibling = next(file for file in files if file.path.startswith(shards.stem))
            if await absent_shards(storage, sibling, missing[:1]):
                found.append(f"the list lacks {len(missing)} shards of {shards}: {names.listed(missing)}")
    return found


def _named_like_metadata(matches: list[File]) -> list[str]:
    """Return the files that a folder would pass over, if there are others too."""
    filled = [file.name for file in matches if file.size]
    odd = [name for name in filled if not names.is_data(name)]
    return odd if len(odd) < len(filled) else []


def _underscore_folders(pattern: str, matches: list[File]) -> list[str]:
    """Return the folders such as "_old" that wildcards led into, if they also led elsewhere."""
    asked = set(public(pattern).split("/"))
    hidden = [
        {part for part in folder.split("/") if part.startswith("_") and "=" not in part} - asked
        for folder in {os.path.dirname(file.path) for file in matches}
    ]
    return [] if all(hidden) else sorted(set().union(*hidden))
