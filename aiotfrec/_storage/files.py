"""What the rest of the library knows of a file."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from .._errors import DeletedError
from .._format.framing.frames import Buffer
from .local.mounts import ObjectMount


class ChangedError(Exception):
    """The file is no longer the one that was listed."""


@dataclass(eq=False, repr=False, slots=True)  # Never changed; `frozen` would make it five times as dear.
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
    # Here each descriptor must be read in order. Each `File` object has a descriptor of its own.
    mount: ObjectMount | None = None
    place: int = 0  # in a stream's list of files
    records: int | None = None  # as the data set's metadata has it
    device: int = -1  # of a path
    modified: float = 0.0  # in seconds since 1970; 0 where the storage does not say
    if_deleted: Callable[[DeletedError], None] | None = None  # With it, a reader calls that, and ends.

    def with_compression(self, compression: str) -> "File":
        """Do what `replace` does in a fifth of its time, which counts among many small files."""
        file = File(*_fields_of(self))
        file.compression = compression
        return file

    @property
    def stamp(self) -> str:
        """What the listing says that stays the same only while the content does. It may be empty."""
        return self.backend.stamp(self)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


_fields_of = attrgetter(*(field.name for field in fields(File)))
Request = tuple[File, int, int]  # offset and size


class Entry(NamedTuple):
    """A name in a folder, and whatever else the listing said of it."""

    name: str
    path: str
    is_folder: bool = False  # False also where the listing does not tell
    file: File | None = None


class Page(NamedTuple):
    """A part of a folder's listing, and the token that asks for the next."""

    entries: list[Entry]
    token: str | None = None


class Backend(Protocol):
    """Single attempts at requests. `Storage` adds timeouts and retries.

    Of several paths or ranges, a backend may answer only the first few.
    """

    local: bool = False
    lists_files: bool = False  # whether entries come with their `File`
    endpoint: str = ""  # the server, where a file's address does not say it. Known once a file is.
    may_hedge: bool = False  # whether a second request for a range can overtake the first
    # Held during a read, so that waiting for others is not timed.
    turn: AbstractAsyncContextManager[Any] = nullcontext()

    async def stat(self, paths: Sequence[str]) -> tuple[list[File | None], float]:
        """Return the files, None for each that is missing, and the seconds taken."""

    @abstractmethod
    async def list_page(self, folder: str, prefix: str, token: str | None) -> Page:
        """List a folder. Names that do not start with `prefix` may be left out."""

    async def read(self, requests: Sequence[Request], bypass_cache: bool) -> tuple[list[Buffer], float]:
        """Return exactly the ranges, and the seconds taken. If `bypass_cache`, avoid caches."""

    def stamp(self, file: File) -> str:
        return file.version

    def refresh(self) -> None:
        """Have later listings show what has arrived since the first."""
        return

    def forget(self, file: File) -> None:
        """Let go of what is open for a file. A later read opens it again."""

    async def aclose(self) -> None: ...
