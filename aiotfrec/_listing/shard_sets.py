"""What the names in a list of files say of its sets of shards: the gaps, and what is there twice.

A name can claim ten million shards, so missing ones are only ever spelt out as they are asked for.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from .._storage.files import File
from . import names
from .globbing import fitting_digits

_COPY_SUFFIX = re.compile(r"(~|\.tmp|\.bak|\.tempstate\d*)$")


@dataclass(eq=False)
class NumberedSet:
    """The shards that were found of one set."""

    stem: str  # the path up to the number
    total: str
    suffix: str
    width: int  # to which numbers are filled with zeros
    files: dict[int, File]

    def __str__(self) -> str:
        return f"{self.stem}*-of-{self.total}{self.suffix}"

    def path(self, number: int) -> str:
        return f"{self.stem}{number:0{self.width}d}-of-{self.total}{self.suffix}"

    def gaps(self, wildcard: str) -> Iterator[int]:
        """Yield the missing numbers whose names the wildcard would have matched."""
        total = int(self.total)
        first = 1 if total in self.files and 0 not in self.files else 0  # Some writers count from 1.
        if sum(first <= number < first + total for number in self.files) == total:
            return
        for digits in range(1, len(str(total)) + 1):
            before = os.path.basename(self.stem) + "0" * (self.width - digits)
            fitting = map(int, fitting_digits(wildcard, before, digits, f"-of-{self.total}{self.suffix}"))
            for number in takewhile(lambda number: number < first + total, fitting):
                if number >= first and number not in self.files:
                    yield number


def _parsed(files: Iterable[File]) -> tuple[list[NumberedSet], list[str]]:
    """Return the sets, by their exact paths, and the data files that belong to none."""
    sets: dict[tuple[str, ...], NumberedSet] = {}
    others = []
    for path, file in {file.path: file for file in files if file.size or names.is_data(file.name)}.items():
        if not (shard := names.parse_shard(path)):
            others.append(path)
            continue
        stem, number, total, suffix = shard.group("stem", "number", "total", "suffix")
        if (key := (stem, total, suffix)) not in sets:
            sets[key] = NumberedSet(*key, len(number) if "0" in (total[0], number[0]) else 1, {})
        sets[key].files[int(number)] = file
    return list(sets.values()), others


def numbered_sets(files: Iterable[File]) -> list[NumberedSet]:
    """Return the sets. One may end each name in a hash of its own, or be spread over folders."""
    in_folders = _joined(_parsed(files)[0], lambda shards: shards.stem)
    return _joined(in_folders, lambda shards: os.path.basename(shards.stem))


def _joined(sets: list[NumberedSet], stem_of: Callable[[NumberedSet], str]) -> list[NumberedSet]:
    """Join the sets of one stem and total, if no number is in two of them."""
    alike: dict[tuple[str, str], list[NumberedSet]] = defaultdict(list)
    for shards in sets:
        alike[stem_of(shards), shards.total].append(shards)
    joined = []
    for parts in alike.values():
        files = {number: file for part in parts for number, file in part.files.items()}
        if len(files) == sum(len(part.files) for part in parts):
            parts[0].files = files
            del parts[1:]
        joined += parts
    return joined


def duplicates(files: Iterable[File]) -> list[list[str]]:
    """Find files, and sets of shards as globs, that differ only in a total or in a suffix such as ".gz"."""

    def bare(text: str) -> str:
        return names.split_suffix(_COPY_SUFFIX.sub("", text))[0]

    sets, others = _parsed(files)
    versions: dict[tuple[str, str], list[str]] = defaultdict(list)
    for shards in sets:
        versions[bare(shards.stem.rstrip("-_.")), bare(shards.suffix)].append(str(shards))
    for path in others:
        versions[bare(path), ""].append(path)
    return [found for found in versions.values() if len(found) > 1]
