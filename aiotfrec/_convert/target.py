"""What a conversion writes, and the checks that keep it from replacing what it should not."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from .._errors import logger
from .._format.framing.index import SIDECAR_SUFFIX
from .._format.framing.sniff import starts_with_record
from .._io.context import IOContext
from .._listing import names
from .._storage.files import File
from .._storage.urls import found_path, is_url, public
from .._tasks.parallel import map_parallel
from .._writing.targets import check_index_targets, place_of

RECORD_COMPRESSIONS = ("none", "gzip", "zlib")
PARQUET_COMPRESSIONS = ("none", "gzip", "snappy", "zstd", "lz4", "brotli")
_HEAD_BYTES = 4096


def is_parquet(path: str) -> bool:
    return public(path).lower().endswith((".parquet", ".parq", ".pq"))


@dataclass(frozen=True)
class Target:
    """One file at `path`, or a set of shards with that prefix. The other fields are the command's options."""

    path: str
    shards: int | None = None
    max_bytes: int | None = None
    compression: str = "auto"
    index: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        if not os.path.basename(self.path):
            raise _is_a_folder(self.path)
        if self.shards and self.max_bytes:
            raise ValueError("give --shards or --max-bytes, not both")
        if self.parquet and (self.shards or self.max_bytes or self.index):
            raise ValueError("--shards, --max-bytes and --index are for TFRecord; Parquet goes into one file")
        known = PARQUET_COMPRESSIONS if self.parquet else RECORD_COMPRESSIONS
        if self.compression not in ("auto", *known):
            raise ValueError(f"{self.kind} has no {self.compression} compression, only {', '.join(known)}")
        implied = names.compression_of_suffix(self.path)
        if implied != "none" and self.compression not in ("auto", implied):
            raise ValueError(f"the name {self.shown} means {implied}, not --compression {self.compression}")
        if implied != "none" and is_parquet(os.path.splitext(self.path)[0]):
            raise ValueError("Parquet is compressed inside; end TARGET in .parquet, and use --compression")

    @property
    def shown(self) -> str:
        return public(self.path)

    @property
    def parquet(self) -> bool:
        return is_parquet(self.path)

    @property
    def kind(self) -> str:
        return "Parquet" if self.parquet else "TFRecord"

    @property
    def is_set(self) -> bool:
        return bool(self.shards or self.max_bytes or not os.path.splitext(self.path)[1])

    def shards_among(self, neighbours: Sequence[str]) -> list[str]:
        """Return the paths of the shards with this prefix, given the names in its folder."""
        stem = os.path.basename(names.split_suffix(self.path)[0])
        folder = self.path.removesuffix(os.path.basename(self.path))
        return [
            folder + name for name in filter(names.is_data, neighbours) if names.shard_prefix(name) == stem
        ]


async def check_target(
    io: IOContext,
    target: Target,
    older_shards: Sequence[str],
    patterns: Sequence[str],
    sources: Sequence[File],
) -> None:
    """Raise if writing `target` could lose data. `patterns` are what `sources` were found by."""
    try:
        itself, *shards = await io.storage.stat([target.path, *older_shards])
    except PermissionError:
        if is_url(target.path):  # A login that may only write gets this answer for a new name too.
            return
        raise
    if itself and itself.is_folder:
        raise _is_a_folder(target.path)
    replaced = [file for file in (shards if target.is_set else [itself]) if file]
    read = {place_of(file.address) for file in sources} if replaced else set()
    for file in replaced:
        if place_of(file.address) in read:
            raise ValueError(f"{file.path} is part of SOURCE, which is never changed; choose another TARGET")

    async def check_kind(file: File) -> None:
        head = b"" if file.is_folder else await io.storage.read_range(file, 0, _HEAD_BYTES)
        if file.is_folder or not (head[:4] == b"PAR1" if target.parquet else starts_with_record(head)):
            raise ValueError(f"{file.path} exists and is not a {target.kind} file; the last name is TARGET")

    await map_parallel(check_kind, [file for file in replaced if file.size or file.is_folder], 16)
    if target.index:
        paths = older_shards if target.is_set else [target.path]
        await check_index_targets(io.storage, [path + SIDECAR_SUFFIX for path in paths])
    if itself and not target.force and _may_be_from_a_glob(target, patterns, sources):
        raise ValueError(
            f"{target.shown} exists, and may be one of the sources: the last name is TARGET. "
            "If that is what you mean, add --force"
        )
    folders = set(patterns) - {file.path for file in sources}
    if place_of(os.path.dirname(target.path) or ".") in map(place_of, folders):
        logger.warning("%s is inside SOURCE, so that folder will hold each record twice", target.shown)


def _may_be_from_a_glob(target: Target, patterns: Sequence[str], sources: Sequence[File]) -> bool:
    """Say whether a shell could have made all the names from one pattern, with TARGET forgotten."""
    one_file = sources[0].path == found_path(patterns[0])
    return len(patterns) > 1 or (one_file and is_parquet(patterns[0]) == target.parquet)


def _is_a_folder(path: str) -> ValueError:
    example = os.path.join(public(path), "train")
    return ValueError(f"TARGET must be a file or a prefix such as {example}, but {public(path)} is a folder")
