"""The checked arguments that every reading function shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._listing.find import as_patterns
from .._options import Limits, check_type, compression_name
from .._paths import Files


@dataclass(frozen=True)
class FileSpec:
    """Which files to read, and how to get records out of them."""

    patterns: tuple[str, ...]
    compression: str
    skip: bool  # on_corrupt="skip"
    storage_options: Mapping[str, Any] | None = field(repr=False)
    limits: Limits


def make_spec(
    files: Files,
    compression: str | None = "auto",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
    on_corrupt: str = "raise",
) -> FileSpec:
    if on_corrupt not in ("raise", "skip"):
        raise ValueError(f"on_corrupt must be 'raise' or 'skip', not {on_corrupt!r}")
    check_type("limits", limits, Limits)
    if not isinstance(storage_options, Mapping | None):  # The value is not shown: it may be a secret.
        raise ValueError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    patterns = as_patterns(files)
    return FileSpec(
        patterns, compression_name(compression), on_corrupt == "skip", storage_options, limits or Limits()
    )
