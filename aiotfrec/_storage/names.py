"""What the names of files mean: shards, metadata, and our own sidecars and unfinished files."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from .._format.index import SIDECAR_SUFFIX

UNFINISHED_SUFFIX = ".unfinished"

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<total>\d{1,7})(?P<suffix>(\D.*)?)", re.DOTALL)
_DATA_SUFFIX = re.compile(r"(\.tfrecords?|\.tfrec|\.tfr)?(\.gz|\.gzip|\.zz|\.zlib|\.deflate)?$", re.I)
_METADATA = re.compile(
    r"licen[cs]e|notice|readme|copying|authors|manifest|checksums|(md5|sha\d+)sums|.*~"
    r"|.*\.(json|pbtxt|textproto|proto|spec|txt|md|rst|ya?ml|toml|xml|html?|[ct]sv|log|lock|py|sh|ipynb|pdf"
    r"|png|jpe?g|idx|index|tfindex|crc|md5|sha\d+|dvc|tmp|tempstate\d*)",
    re.I,
)
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zz": "zlib", ".zlib": "zlib", ".deflate": "zlib"}
_NAMED_SHARDS = 20


def is_ours(path: str) -> bool:
    return path.endswith((SIDECAR_SUFFIX, UNFINISHED_SUFFIX))


def is_data(path: str) -> bool:
    """Say whether a folder's entry counts as one of its data files."""
    name = os.path.basename(path)
    if name.startswith((".", "_")) or is_ours(name) or _METADATA.fullmatch(name):
        return False
    return not name.endswith(".pb") or bool(_SHARD.fullmatch(name))


def split_suffix(path: str) -> tuple[str, str]:
    """Split "train.tfrecord.gz" into "train" and ".tfrecord.gz"."""
    match = _DATA_SUFFIX.search(path)
    assert match
    return path[: match.start()], match[0]


def compression_of_suffix(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()
    return _COMPRESSIONS.get(suffix, "none")


def shard_name(stem: str, number: int, total: int, suffix: str) -> str:
    return f"{stem}-{number:05d}-of-{total:05d}{suffix}"


def shard_sets(paths: Iterable[str]) -> dict[tuple[str, int, str], dict[int, str]]:
    """Group the paths that are named like shards by (stem, total, suffix), each by its number."""
    sets: dict[tuple[str, int, str], dict[int, str]] = defaultdict(dict)
    for path in paths:
        if (match := _SHARD.fullmatch(path)) and "/" not in match["suffix"]:
            sets[match["stem"], int(match["total"]), match["suffix"]][int(match["number"])] = path
    return sets


def missing_shards(paths: Iterable[str]) -> list[str]:
    """Return the paths that are missing from the sets of shards that these belong to."""
    missing = []
    for (stem, total, suffix), found in shard_sets(paths).items():
        match = _SHARD.fullmatch(next(iter(found.values())))
        assert match
        first = 1 if total in found and 0 not in found else 0  # Some writers count from 1.
        width = (
            len(match["number"]) if match["total"].startswith("0") or match["number"].startswith("0") else 1
        )
        numbers = (number for number in range(first, first + total) if number not in found)
        missing += [f"{stem}-{number:0{width}d}-of-{match['total']}{suffix}" for number in numbers]
    return missing


def listed(paths: list[str], shown: Callable[[str], str] = os.path.basename) -> str:
    """Name some files in one line."""
    more = f" and {len(paths) - _NAMED_SHARDS} more" if len(paths) > _NAMED_SHARDS else ""
    return ", ".join(map(shown, paths[:_NAMED_SHARDS])) + more
