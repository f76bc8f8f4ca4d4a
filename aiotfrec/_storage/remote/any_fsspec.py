"""Any other fsspec file system, and chains of them, through fsspec's blocking API on threads."""

import asyncio
import contextlib
import errno
import os
import posixpath
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..._options import Limits
from ..._tasks.threads import DaemonPool
from ..failures import secrets_in
from ..files import Entry, File, Page
from ..urls import child_url, scheme_of, split_url
from .base import Identity, RemoteBackend, check_version, validators

T = TypeVar("T")

_TIME_FIELDS = "mtime", "LastModified", "last_modified", "updated", "created"
# The first ones survive an edit of the metadata.
_VERSION_FIELDS = "generation", "blob_id", "xet_hash", "ETag", "etag", *_TIME_FIELDS
_ABANDONED_SECONDS = 3  # A copy of the wrong size that has not grown for so long was left by a kill.


class FsspecBackend(RemoteBackend):
    """A file system whose reads say nothing of the version, so each is followed by a look at the file."""

    per_host = True

    def __init__(self, url: str, options: Mapping[str, Any], limits: Limits, threads: DaemonPool) -> None:
        super().__init__(url, options, limits, threads)
        self._lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        # In a chain, an archive has one file position, and a cache shows files that it is still filling.
        # The threads need a lock too, since a call that has timed out goes on.
        if "::" in url or scheme_of(url).serial:
            self.turn, self._lock, self.may_hedge = asyncio.Lock(), threading.Lock(), False
        secrets = secrets_in(options)  # Which of the other options name the server is up to the file system.
        plain = [item for item in self._options.items() if isinstance(item[1], str | int)]
        self.endpoint = repr(sorted(item for item in plain if item[1] not in secrets))

    def stamp(self, file: File) -> str:
        """The times in an archive are often made up, and a chain's cache may have another version."""
        return "" if "::" in file.address or scheme_of(file.address).serial else file.version

    async def list_page(self, folder: str, prefix: str, token: str | None) -> Page:
        def entries(fs: Any, path: str) -> list[Entry]:
            fs.invalidate_cache(path)
            found = [(info["name"].rstrip("/"), info["type"]) for info in fs.ls(path, detail=True)]
            named = [(posixpath.basename(at), kind) for at, kind in found if at.strip("/") != path.strip("/")]
            return [Entry(name, child_url(folder, name), kind == "directory") for name, kind in named]

        return Page(await self._call(entries, folder))

    async def _connect(self) -> Any:
        from fsspec.archive import AbstractArchiveFileSystem
        from fsspec.core import url_to_fs

        # Copies, since fsspec writes into the options of each link.
        options = {name: dict(item) if type(item) is dict else item for name, item in self._options.items()}
        options.pop("asynchronous", None)
        fs, _ = await self._threads.submit(lambda: url_to_fs(self._url, **options))
        if isinstance(fs, AbstractArchiveFileSystem) and hasattr(fs, "close"):
            self._closing.callback(self._threads.post, fs.close)
        return fs

    async def _call(self, function: Callable[[Any, str], T], url: str) -> T:
        """Call a function with the file system, and the path by which that knows the URL."""
        from fsspec.core import strip_protocol

        fs = await self._connected()
        head, path, tail = split_url(url)
        caches = head.partition("://")[0].rpartition("::")[0]
        link = head.removeprefix(caches).removeprefix("::") + path + ("" if tail.startswith("::") else tail)

        def locked() -> T:
            with self._lock:
                return function(fs, strip_protocol(link))

        return await self._threads.submit(locked)

    async def _stat(self, url: str) -> File:
        info = await self._call(_current_info, url)
        if info["type"] == "directory":
            return self._folder(url)
        if info.get("size") is None:
            raise OSError(errno.ESPIPE, "the file system does not say how large the file is")
        modified = next(filter(None, map(info.get, _TIME_FIELDS)), None)
        return self._file(url, int(info["size"]), Identity(_validators(info)), modified)

    async def _read(self, file: File, offset: int, size: int) -> bytes:
        def from_copy(fs: Any, path: str, may_delete: bool = True) -> bytes:
            with fs.open(path, "rb") as copy:
                if (status := os.fstat(copy.fileno())).st_size == file.size:
                    copy.seek(offset)
                    return bytes(copy.read(size))
            if may_delete and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                with contextlib.suppress(OSError):
                    os.remove(copy.name)
                return from_copy(fs, path, may_delete=False)
            # Worth a retry, since another process may still be writing it.
            raise OSError(
                errno.EIO,
                f"the cached copy {copy.name} has {status.st_size} bytes, not {file.size}; "
                "delete it, or use the option cache=FOLDER instead",
            )

        def from_source(fs: Any, path: str) -> bytes:
            data: bytes = fs.cat_file(path, start=offset, end=offset + size)
            info = _current_info(fs, path)
            check_version(file, info["size"], _validators(info))
            return data

        is_copied = self._url.startswith(("simplecache::", "filecache::"))
        return await self._call(from_copy if is_copied else from_source, file.address)


def _current_info(fs: Any, path: str) -> Mapping[str, Any]:
    fs.invalidate_cache(path)
    info: Mapping[str, Any] = fs.info(path)
    return info


def _validators(info: Mapping[str, Any]) -> dict[str, str]:
    return validators(**{name: info.get(name) for name in _VERSION_FIELDS})
