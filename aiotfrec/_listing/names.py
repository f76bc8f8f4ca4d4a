"""What the names of files mean: shards, metadata, and our own sidecars and unfinished files."""

import os
import re
import time
from collections.abc import Callable, Iterable

from .._format.framing.index import SIDECAR_SUFFIX

UNFINISHED_SUFFIX = ".unfinished"

# Wider than the names that we write: TF-Slim, for one, has "train_00001-of-00004".
_SHARD = re.compile(
    r"(?P<stem>(.*[-_./])?)(?P<number>\d+)-of-(?P<total>\d{1,7})(?P<suffix>([^\d/][^/]*)?)", re.DOTALL
)
_TIMED_SHARD = re.compile(r"-\d{8}T\d{12}Z-[0-9a-f]{12}$")
_DATA_SUFFIX = re.compile(r"(\.tfrecords?|\.tfrec|\.tfr)?(\.gz|\.gzip|\.zz|\.zlib|\.deflate)?$", re.I)
_METADATA = re.compile(
    r"licen[cs]e|notice|readme|copying|authors|manifest|checksums|(md5|sha\d+)sums|.*~"
    r"|.*\.(json|pbtxt|textproto|proto|spec|txt|md|rst|ya?ml|toml|xml|html?|[ct]sv|log|lock|py|sh|ipynb|pdf"
    r"|png|jpe?g|idx|index|tfindex|crc|md5|sha\d+|dvc|tmp|tempstate\d*)",
    re.I,
)
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zz": "zlib", ".zlib": "zlib", ".deflate": "zlib"}
# Where jobs keep unfinished copies of their output, or their own books.
_WORK_FOLDER = re.compile(
    r"\..*|_(temporary|temp|tmp)([-_.][^=]*)?|_(spark_metadata|delta_log|logs)|__(magic.*|pycache__|MACOSX)"
    r"|beam-temp-.*|incomplete\.\w+_\d+\.\d+\.\d+|\d+\.\d+\.\d+\.incomplete\w*",
    re.DOTALL,
)
_HIDDEN = re.compile(r"\.|_(?!_local_)")
_NAMED_SHARDS = 20


def is_ours(path: str) -> bool:
    return path.endswith((SIDECAR_SUFFIX, UNFINISHED_SUFFIX))


def is_data(path: str) -> bool:
    """Say whether a folder's entry counts as one of its data files."""
    name = os.path.basename(path)
    if _HIDDEN.match(name) or is_ours(name) or _METADATA.fullmatch(name):
        return False
    return not name.endswith(".pb") or shard_prefix(name) is not None


def is_shard_if_empty(name: str) -> bool:
    """Say whether an empty file of this name is a shard with no records, and not a marker."""
    return is_data(name) and not name.endswith("_$folder$")


def is_hidden_data(name: str) -> bool:
    """Say whether only a leading underscore keeps a name such as "_train.tfrecord" from counting as data."""
    like_records = shard_prefix(name) is not None or "tfr" in split_suffix(name)[1].lower()
    return like_records and not is_data(name) and is_data(name.lstrip("_"))


def is_hidden_metadata(name: str) -> bool:
    """Say whether a name is both hidden and that of metadata, as "_stats.pb" is, which holds a record."""
    return bool(_HIDDEN.match(name)) and not is_data(name.lstrip("._"))


def is_passed_over(folder: str, part: str) -> bool:
    """Say whether `part` of a pattern, such as "*", matches a work folder without asking for one."""
    return bool(_WORK_FOLDER.fullmatch(folder)) and not (
        part.startswith((".", "_")) or _WORK_FOLDER.fullmatch(part)
    )


def split_suffix(path: str) -> tuple[str, str]:
    """Split "train.tfrecord.gz" into "train" and ".tfrecord.gz"."""
    match = _DATA_SUFFIX.search(path, len(path) - len(".tfrecords.deflate"))
    assert match
    return path[: match.start()], match[0]


def compression_of_suffix(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()
    return _COMPRESSIONS.get(suffix, "none")


def shard_name(stem: str, number: int, total: int, suffix: str) -> str:
    return f"{stem}-{number:05d}-of-{total:05d}{suffix}"


def timed_shard_name(stem: str, microseconds: int, suffix: str) -> str:
    """Return a new name for a `ShardWriter`. It sorts by the time, and has 48 random bits."""
    seconds, fraction = divmod(microseconds, 1_000_000)
    date = time.strftime("%Y%m%dT%H%M%S", time.gmtime(seconds))
    return f"{stem}-{date}{fraction:06d}Z-{os.urandom(6).hex()}{suffix}"


def is_timed_shard(path: str) -> bool:
    return bool(_TIMED_SHARD.search(split_suffix(path)[0]))


def parse_shard(path: str) -> re.Match[str] | None:
    """Split a shard's path into `stem` (all before the number), `number`, `total` and `suffix`."""
    return _SHARD.fullmatch(path)


def shard_prefix(name: str) -> str | None:
    """Return PREFIX if this is named as our shards are: PREFIX-N-of-M, and perhaps a suffix."""
    shard = parse_shard(name)
    return shard["stem"][:-1] if shard and shard["stem"].endswith("-") else None


def folders_above(paths: Iterable[str]) -> set[str]:
    """Return each folder that leads to one of these files, as the paths spell it."""
    folders: set[str] = set()
    for path in paths:
        while (path := os.path.dirname(path)) not in folders:
            folders.add(path)
    return folders


def listed(paths: list[str], shown: Callable[[str], str] = os.path.basename) -> str:
    """Name some files in one line."""
    more = f" and {len(paths) - _NAMED_SHARDS} more" if len(paths) > _NAMED_SHARDS else ""
    return ", ".join(map(shown, paths[:_NAMED_SHARDS])) + more
