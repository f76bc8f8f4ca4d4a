"""What a conversion writes, and the checks that keep it from replacing what it should not."""

import fnmatch
import os
from collections.abc import Sequence
from dataclasses import dataclass

from .._format.framing.index import SIDECAR_SUFFIX
from .._format.framing.sniff import starts_with_record
from .._io.context import IOContext
from .._listing import names
from .._storage.files import File
from .._storage.urls import found_path, local_path, public
from .._tasks.parallel import map_parallel
from .._writing.record_file import writing_compression
from .._writing.shard_names import ShardNames
from .._writing.targets import check_index_targets, files_at, holds_other_data, place_of

RECORD_COMPRESSIONS = ("none", "gzip", "zlib")
PARQUET_COMPRESSIONS = ("none", "gzip", "snappy", "zstd", "lz4", "brotli")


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
        if not self.parquet:
            writing_compression(self.path, self.compression)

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

    @property
    def shard_names(self) -> ShardNames:
        return ShardNames(self.path, writing_compression(self.path, self.compression))

    def shards_among(self, neighbours: Sequence[str]) -> list[str]:
        """Return the paths of the shards that this set would replace, given the names in its folder."""
        return [path for path in self.shard_names.among(neighbours) if not path.endswith(SIDECAR_SUFFIX)]


async def check_target(
    io: IOContext,
    target: Target,
    older_shards: Sequence[str],
    patterns: Sequence[str],
    sources: Sequence[File],
) -> None:
    """Raise if writing `target` could lose data. `patterns` are what `sources` were found by."""
    itself = await files_at(io.storage, [target.path])
    if itself and itself[0].is_folder:
        raise _is_a_folder(target.path)
    replaced = await files_at(io.storage, older_shards) if target.is_set else itself
    read = {place_of(file.address) for file in sources} if replaced else set()
    for file in replaced:
        if place_of(file.address) in read:
            raise ValueError(f"{file.path} is part of SOURCE, which is never changed; choose another TARGET")

    is_ours = _starts_as_parquet if target.parquet else starts_with_record

    async def check_kind(file: File) -> None:
        if file.is_folder or await holds_other_data(io.storage, file, is_ours):
            raise ValueError(f"{file.path} exists and is not a {target.kind} file; the last name is TARGET")

    await map_parallel(check_kind, replaced, 16)
    if target.index:
        paths = older_shards if target.is_set else [target.path]
        await check_index_targets(io.storage, [path + SIDECAR_SUFFIX for path in paths])
    if itself and not target.force and _may_be_from_a_glob(target, patterns, sources):
        raise ValueError(
            f"{target.shown} exists, and may be one of the sources: the last name is TARGET. "
            "If that is what you mean, add --force"
        )
    named = {file.address for file in sources}
    if any(_would_read(pattern, target) for pattern in patterns if pattern not in named):
        raise ValueError(
            f"{target.shown} is inside SOURCE, which would then hold each record twice; "
            "choose a TARGET in another folder"
        )


def _starts_as_parquet(head: bytes) -> bool:
    return head.startswith(b"PAR1")


def _would_read(pattern: str, target: Target) -> bool:
    """Say whether `pattern` is the target's folder, or a glob in it that matches the target."""
    path = target.shard_names.path(0, target.shards or 1) if target.is_set else target.path
    folder, name = os.path.split(local_path(path) or path)
    above, glob = os.path.split(pattern)
    place = place_of(folder or ".")
    return place == place_of(pattern) or (fnmatch.fnmatchcase(name, glob) and place == place_of(above or "."))


def _may_be_from_a_glob(target: Target, patterns: Sequence[str], sources: Sequence[File]) -> bool:
    """Say whether a shell could have made all the names from one pattern, with TARGET forgotten."""
    one_file = sources[0].path == found_path(patterns[0])
    return len(patterns) > 1 or (one_file and is_parquet(patterns[0]) == target.parquet)


def _is_a_folder(path: str) -> ValueError:
    example = os.path.join(public(path), "train")
    return ValueError(f"TARGET must be a file or a prefix such as {example}, but {public(path)} is a folder")
