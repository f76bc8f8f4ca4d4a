"""What the rest of the library knows of a file."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .._format.frames import Buffer

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+::)*[a-zA-Z][a-zA-Z0-9+.-]+://")


class ChangedError(Exception):
    """The file is no longer the one that was listed."""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class File:
    """One version of a file or folder, as it was when it was listed."""

    path: str  # for people: as it was given, less any secrets
    address: str  # finds it again from any process; it may hold secrets
    location: str  # for the backend
    backend: "Backend"
    size: int
    version: str  # changes when the content does, and is the same on every machine
    is_folder: bool = False
    identity: Any = None  # whatever else the backend compares
    compression: str = "auto"  # Whoever finds it out passes on a new `File`.
    sequential: bool = False  # whether each descriptor must be read in order. Each `File` object has its own.

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


Request = tuple[File, int, int]  # offset and size


class Backend(Protocol):
    """Single attempts at requests. `Storage` adds timeouts and retries.

    Of several paths or ranges, a backend may answer only the first few.
    """

    local: bool

    async def stat(self, paths: Sequence[str]) -> tuple[list[File | None], float]:
        """Return the files, None for each that is missing, and the seconds taken."""

    async def children(self, folder: str) -> list[str]: ...

    async def glob(self, pattern: str) -> list[str]: ...

    async def read(self, requests: Sequence[Request], bypass_cache: bool) -> tuple[list[Buffer], float]:
        """Return exactly the ranges, and the seconds taken. If `bypass_cache`, avoid caches."""

    async def write(self, path: str, data: bytes) -> None: ...

    def forget(self, file: File) -> None:
        """Let go of what is open for a file. A later read opens it again."""

    async def aclose(self) -> None: ...


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def split_query(path: str) -> tuple[str, str]:
    """Split off a URL's query. Outside HTTP a question mark may also be a wildcard."""
    match = re.search(r"\?" if re.search(r"(^|::)https?://", path) else r"\?(?=[^/?]*=)", path)
    return (path[: match.start()], path[match.start() :]) if match and is_url(path) else (path, "")


def public(path: str) -> str:
    """Return a path without the credentials and the query that a URL can hold."""
    return re.sub(r"://[^/]*@", "://", split_query(path)[0]) if is_url(path) else path
