"""Whether what a folder or a glob gave is one whole data set."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from .._errors import FileSetError
from .._format.framing.index import SIDECAR_HEADER_BYTES, SIDECAR_SUFFIX, indexed_size, parse_index
from .._storage.files import File
from .._storage.storage import Storage
from .._storage.urls import found_path, is_url, public, split_query
from .._tasks.parallel import map_parallel
from . import names
from .find import Found, all_files, as_given
from .shard_sets import NumberedSet, duplicates, numbered_sets

_MAX_MISSING = 1000  # No more shards than this are named, or looked for at once.
_TFDS_SHARD = re.compile(r"\w+-(?P<split>[\w-]+)\.tfrecord-\d+-of-\d+")


@dataclass
class Faults:
    """Why some files are not one whole data set. It is false if they are."""

    missing: list[str]  # the paths of the first missing shards
    duplicates: list[list[str]]
    others: list[str]  # worded, each with its cure

    def __bool__(self) -> bool:
        return bool(self.missing or self.duplicates or self.others)

    def problems(self) -> list[str]:
        """Word the first fault of each kind."""
        problems = [*map(duplicate_text, self.duplicates[:1]), *self.others[:3]]
        if self.missing:
            count = f"{len(self.missing)}{' or more' * (len(self.missing) == _MAX_MISSING)}"
            problems.insert(
                0,
                f"{os.path.dirname(self.missing[0]) or '.'} lacks {count} of its shards "
                f"({names.listed(self.missing)}); write or copy the set again",
            )
        return problems

    def error(self, files: Sequence[File], way_out: str) -> FileSetError:
        """`way_out` says how to take the files as they are."""
        problems = ". Also, ".join(self.problems())
        return FileSetError(f"the files are not one whole data set: {problems}. {way_out}", as_given(files))


def duplicate_text(versions: list[str]) -> str:
    return (
        f"{names.listed(versions, str)} look like versions of the same data, "
        "so its records would come more than once; remove all but one, or name just one"
    )


async def find_faults(storage: Storage, found: Sequence[Found], from_shell: bool = False) -> Faults:
    """Check each folder and glob. What one of them lacks, another part of the list may supply.

    `from_shell` also checks the files that were named, as the matches of one glob.
    """
    parts = [part for part in found if part.wildcard]
    named = [file for part in found if from_shell and not part.wildcard for file in part.files]
    files = all_files(found)
    faults = Faults([], [], await _contradicted(storage, found, named))
    if not (parts or named):
        return faults
    sets = {file.path: shards for shards in numbered_sets(files) for file in shards.files.values()}
    for wildcard, group in (*((part.wildcard, part.files) for part in parts), ("", named)):
        for shards in dict.fromkeys(sets[file.path] for file in group if file.path in sets):
            if len(faults.missing) < _MAX_MISSING:
                paths = await _missing(storage, shards, wildcard, alone=len(group) == 1)
                faults.missing = list(dict.fromkeys(faults.missing + paths))[:_MAX_MISSING]
        faults.duplicates += duplicates(group)
        faults.others += [
            f"{folder or '.'} has the TFDS splits {', '.join(splits)}, which would come together; for one, "
            f"use aiotfrec.tfds.stream({folder or '.'!r}, split), or a glob such as '*-{splits[-1]}.*'"
            for folder, splits in (await tfds_splits(storage, group, at_least=2)).items()
        ]
    read = {file.path for file in files} | names.folders_above(file.path for file in files)
    faults.others += [problem for part in parts for problem in _wrongly_chosen(part, read)]
    return faults


async def _existing(storage: Storage, wanted: list[tuple[File, str]]) -> list[File | None]:
    """Look for each name beside its file. One that may not be asked for, as with a signed URL, is None."""
    places = ((*split_query(file.address), file.name, name) for file, name in wanted)
    with contextlib.suppress(OSError):
        return await storage.stat(
            [path.removesuffix(own) + name + query for path, query, own, name in places]
        )
    return [None] * len(wanted)


async def _missing(storage: Storage, shards: NumberedSet, wildcard: str, alone: bool) -> list[str]:
    """Return the first shards that the wildcard would have matched; without one, that do not exist."""
    sibling = next(iter(shards.files.values()))

    async def absent(numbers: list[int]) -> list[int]:
        files = await _existing(storage, [(sibling, os.path.basename(shards.path(n))) for n in numbers])
        return [number for number, file in zip(numbers, files, strict=True) if not file]

    gaps = shards.gaps(wildcard or "*")
    numbers, missing = list(islice(gaps, _MAX_MISSING)), []
    if wildcard:
        missing = numbers
    elif alone:  # To name one shard is to ask for that one, unless a shell's `*` could have found no other.
        missing = [] if is_url(sibling.path) or await absent(numbers) != numbers else numbers
    else:
        while numbers and len(missing) < _MAX_MISSING:
            missing += await absent(numbers)
            numbers = list(islice(gaps, _MAX_MISSING))
    if missing == [0] and not await absent([int(shards.total)]):  # It is a part of a set that counts from 1.
        return []
    return list(map(shards.path, missing))


def _wrongly_chosen(part: Found, read: set[str]) -> Iterator[str]:
    """Word what a pattern leaves out although it looks like data, and what it takes although it does not."""
    shown = public(part.pattern)
    if unread := [path for path in part.passed_over if path not in read]:
        yield f"{shown} passes over {names.listed(unread)}; name that too, or use a glob"
    filled = [file.name for file in part.files if file.size]
    if not filled and not any(names.is_shard_if_empty(file.name) for file in part.files):
        yield f"{shown} matches no data, only the empty {names.listed([file.name for file in part.files])}"
    # Those that a folder would pass over, and folders such as "_old", count only beside ordinary ones.
    odd = [name for name in filled if not names.is_data(name)]
    hidden = [
        {name for name in folder.split("/") if name.startswith("_") and "=" not in name}
        - set(shown.split("/"))
        for folder in {os.path.dirname(file.path) for file in part.files}
    ]
    if strays := sorted(set().union(*hidden)) * (not all(hidden)) + odd * (len(odd) < len(filled)):
        yield f"{shown} also matches {names.listed(strays)}; if that is not data, narrow the glob"


async def _contradicted(storage: Storage, found: Sequence[Found], named: list[File]) -> list[str]:
    """Hold files to the sizes in their sidecars. One that was cut between two records shows no other sign."""
    beside = await _existing(storage, [(file, file.name + SIDECAR_SUFFIX) for file in named])
    listed = (sidecar for part in found for sidecar in part.sidecars)
    # By address, since a file's path may be relative where its sidecar's is not.
    sidecars = {found_path(each.address): each for each in (*listed, *beside) if each}

    async def problem(file: File) -> str | None:
        if not (sidecar := sidecars.get(found_path(file.address) + SIDECAR_SUFFIX)):
            return None
        read = partial(storage.read_range, sidecar, 0)
        with contextlib.suppress(OSError):  # An index that is broken or cannot be read says nothing.
            size = indexed_size(await read(SIDECAR_HEADER_BYTES))
            if size not in (None, file.size) and parse_index(await read(sidecar.size), size or 0, None):
                return (
                    f"{file.path} has {file.size} bytes, but its sidecar index was made for {size}; copy the "
                    "shard again, or, if it was changed on purpose, run `aiotfrec index` on it"
                )
        return None

    files = all_files(found) if sidecars else []
    return list(filter(None, await map_parallel(problem, files, storage.max_requests)))


async def tfds_splits(storage: Storage, files: Sequence[File], at_least: int = 1) -> dict[str, list[str]]:
    """Return the splits that the files belong to, for each TFDS folder where there are `at_least` so many."""
    splits: dict[str, dict[str, File]] = defaultdict(dict)
    for file in files:
        if match := _TFDS_SHARD.fullmatch(file.name):
            splits[os.path.dirname(file.path)][match["split"]] = file
    return {
        folder: sorted(found)
        for folder, found in splits.items()
        if len(found) >= at_least
        and all(await _existing(storage, [(found[min(found)], "dataset_info.json")]))
    }
