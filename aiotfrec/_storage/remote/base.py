"""What the back ends for URLs share: a client that is made on first use, and the check of versions."""

import asyncio
import contextlib
import errno
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from ..._errors import missing_extra
from ..._format.framing.frames import Buffer
from ..._options import Limits
from ..._tasks.threads import DaemonPool
from ..failures import is_missing
from ..files import Backend, ChangedError, File, Request
from ..urls import found_path, scheme_of


def filesystem_class(url: str) -> Any:
    """Import what a URL needs, or say what to install."""
    protocol = url.partition("://")[0].partition("::")[0]
    try:
        import fsspec
    except ImportError as error:
        raise missing_extra(f"Using {protocol}:// URLs", "fsspec", "remote") from error
    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        if needs := scheme_of(f"{protocol}://").needs:
            raise missing_extra(f"Using {protocol}:// URLs", *needs) from error
        raise  # fsspec's message names the package.


def own_options(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """As in fsspec, options may stand under the name of their protocol."""
    others = dict(options)
    return {**others.pop(url.partition(":")[0], {}), **others}


class Identity(NamedTuple):
    """What a back end keeps in a remote `File`, to read the version that was listed."""

    validators: dict[str, str]  # such as an ETag, by kind; first those that only new content changes
    key: Any = None  # where an object store keeps it
    ranges: bool = True  # whether the server honours `Range`


class RemoteBackend(Backend):
    """The base of the back ends for URLs. It answers one request after another; `Storage` overlaps them."""

    per_host = False  # whether a client is tied to one host or archive
    may_hedge = True
    turn: contextlib.AbstractAsyncContextManager[Any] = contextlib.nullcontext()

    def __init__(self, url: str, options: Mapping[str, Any], limits: Limits, threads: DaemonPool) -> None:
        self._url, self._limits, self._threads = url, limits, threads
        self._options = own_options(url, options)
        self._client: Any = None
        self._connecting = asyncio.Lock()
        self._closing = contextlib.AsyncExitStack()

    @staticmethod
    def for_writing(options: dict[str, Any]) -> dict[str, Any]:
        """Return the options for the file system that a writer uses."""
        return options

    async def stat(self, paths: Sequence[str]) -> tuple[list[File | None], float]:
        start = time.perf_counter()
        try:
            file = await self._stat(paths[0])
        except Exception as error:
            if not is_missing(error):
                raise
            file = None
        return [file], time.perf_counter() - start

    async def read(self, requests: Sequence[Request], bypass_cache: bool) -> tuple[list[Buffer], float]:
        start = time.perf_counter()
        results = []
        for file, offset, size in requests:
            data = await self._read(file, offset, size)
            if len(data) != size:
                raise OSError(errno.EIO, f"asked for {size} bytes at {offset}, but got {len(data)}")
            results.append(Buffer(memoryview(data)))
        return results, time.perf_counter() - start

    async def aclose(self) -> None:
        await self._closing.aclose()

    @abstractmethod
    async def _connect(self) -> Any:
        """Make the client, and tell `_closing` how to close it."""

    @abstractmethod
    async def _stat(self, url: str) -> File | None: ...

    @abstractmethod
    async def _read(self, file: File, offset: int, size: int) -> bytes: ...

    async def _connected(self) -> Any:
        if self._client is None:
            async with self._connecting:
                if self._client is None:
                    self._client = await self._connect()
        return self._client

    def _own_filesystem(self, url: str = "", **options: Any) -> Any:
        """Make a file system that no other job shares, since its sessions will belong to our loop."""
        from fsspec.core import url_to_fs

        options = self._options | {"asynchronous": True, "skip_instance_cache": True} | options
        return url_to_fs(url or f"{self._url.partition(':')[0]}://", **options)[0]

    def _file(self, url: str, size: int, identity: Identity, modified: Any = None) -> File:
        version = next(iter(identity.validators.values()), "")
        return File(
            found_path(url), url, url, self, size, version, identity=identity, modified=_seconds(modified)
        )

    def _folder(self, url: str) -> File:
        return File(found_path(url), url, url, self, 0, "", is_folder=True)


def _seconds(when: datetime | float | str | None) -> float:
    """Clients give times in each of these forms. One that is not understood counts as unknown."""
    with contextlib.suppress(TypeError, ValueError):
        when = datetime.fromisoformat(when) if isinstance(when, str) else when
        return when.timestamp() if isinstance(when, datetime) else float(when or 0)
    return 0.0


def validators(**values: Any) -> dict[str, str]:
    """Keep the values that are known. An ETag may come bare, quoted or marked as weak."""
    return {kind: str(value).removeprefix("W/").strip('"') for kind, value in values.items() if value}


def check_version(file: File, size: int | None, seen: Mapping[str, str]) -> None:
    """Compare a reply with the listing, by the best validator that both have."""
    if size is not None and size != file.size:
        raise ChangedError(f"its size went from {file.size} to {size} bytes")
    listed = file.identity.validators
    if (kind := next((kind for kind in listed if kind in seen), None)) and listed[kind] != seen[kind]:
        raise ChangedError("it was replaced")


def byte_range(offset: int, size: int) -> str:
    return f"bytes={offset}-{offset + size - 1}"


def total_size(content_range: str | None) -> int | None:
    total = (content_range or "").rpartition("/")[2]
    return int(total) if total.isdigit() else None


def check_start(content_range: str | None, offset: int) -> None:
    """Refuse another range than was asked for. A reply without one starts at the file's first byte."""
    if not (content_range or "bytes 0-").startswith(f"bytes {offset}-"):
        raise OSError(errno.EIO, f"asked for bytes from {offset}, but the server sent {content_range!r}")
