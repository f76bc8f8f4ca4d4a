"""The checked arguments that every reading function shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._listing.find import as_patterns
from .._options import Cache, Limits, check_type, compression_name
from .._paths import Files, PathLike
from .._shown import shown
from .._storage.urls import public


class KnownFile(NamedTuple):
    """What is known of a file before it is listed. Listing and reading hold it to that."""

    records: int | None = None  # as its data set's metadata says
    size: int | None = None
    extent: tuple[int, int, int] | None = (
        None  # Only this is read: a record's offset and number, and the end.
    )


@dataclass(frozen=True)
class FileSpec:
    """Which files to read, and how to get records out of them."""

    patterns: tuple[str, ...]
    compression: str
    skip: bool  # on_corrupt="skip"
    storage_options: Mapping[str, Any] | None = field(repr=False)
    limits: Limits
    cache: Cache | None = None
    known: tuple[KnownFile, ...] | None = None  # If given, each pattern is the name of one file.

    @property
    def paths(self) -> list[str]:
        """The patterns for people: without any login."""
        return list(map(public, self.patterns))

    def shown(self, most: int) -> str:
        """Name the first few, for a `repr`."""
        more = len(self.patterns[most:])
        return ", ".join(map(repr, self.paths[:most])) + f" and {more} more" * bool(more)


def make_spec(
    files: Files,
    compression: str | None = "auto",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
    on_corrupt: str = "raise",
    cache: PathLike | Cache | None = None,
) -> FileSpec:
    if on_corrupt not in ("raise", "skip"):
        raise ValueError(f"on_corrupt must be 'raise' or 'skip', not {shown(on_corrupt)}")
    check_type("limits", limits, Limits)
    if not isinstance(storage_options, Mapping | None):  # The value is not shown: it may be a secret.
        raise ValueError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    patterns, skip = as_patterns(files), on_corrupt == "skip"
    cache = cache if isinstance(cache, Cache | None) else Cache(cache)
    return FileSpec(patterns, compression_name(compression), skip, storage_options, limits or Limits(), cache)
