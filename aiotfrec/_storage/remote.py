"""URLs through fsspec: natively async where the file system is, else on threads."""

import asyncio
import errno
import time
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import missing_extra
from .._format.frames import Buffer
from .._options import Limits
from .._tasks.threads import DaemonPool
from .failures import is_missing
from .files import ChangedError, File, Request, public

_VERSION_FIELDS = (
    "ETag",
    "etag",
    "generation",
    "mtime",
    "LastModified",
    "last_modified",
    "updated",
    "created",
)


def filesystem_class(url: str) -> Any:
    """Import what a URL needs, or say what to install."""
    protocol = url.partition("://")[0].partition("::")[0]
    try:
        import fsspec
    except ImportError as error:
        raise missing_extra(f"Reading {protocol}:// URLs", "fsspec", "remote") from error
    try:
        return fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        if protocol in ("s3", "s3a", "http", "https"):
            raise missing_extra(f"Reading {protocol}:// URLs", "s3fs and aiohttp", "remote") from error
        raise  # fsspec's message names the package.


class RemoteBackend:
    """Any fsspec file system. Each read is followed by a look at the file's version."""

    local = False

    def __init__(self, url: str, options: Mapping[str, Any], limits: Limits, threads: DaemonPool) -> None:
        self._url, self._options, self._limits, self._threads = url, dict(options), limits, threads
        self._fs: Any = None
        self._native = False
        self._connecting = asyncio.Lock()

    async def stat(self, paths: Sequence[str]) -> tuple[list[File | None], float]:
        start = time.perf_counter()
        files: list[File | None] = []
        for path in paths:
            try:
                files.append(await self._stat(path))
            except Exception as error:
                if not is_missing(error):
                    raise
                files.append(None)
        return files, time.perf_counter() - start

    async def children(self, folder: str) -> list[str]:
        found = await self._call("ls", await self._inner(folder), detail=False)
        return [url for url in await self._urls(folder, found) if url.rstrip("/") != folder.rstrip("/")]

    async def glob(self, pattern: str) -> list[str]:
        return await self._urls(pattern, await self._call("glob", await self._inner(pattern)))

    async def read(self, requests: Sequence[Request], bypass_cache: bool) -> tuple[list[Buffer], float]:
        start = time.perf_counter()
        results = []
        for file, offset, size in requests:
            data = await self._read(file, offset, size)
            if len(data) != size:
                raise OSError(errno.EIO, f"asked for {size} bytes at {offset}, but got {len(data)}")
            results.append(Buffer(memoryview(data)))
        return results, time.perf_counter() - start

    async def write(self, path: str, data: bytes) -> None:
        await self._call("pipe_file", await self._inner(path), data)

    def forget(self, file: File) -> None:
        """Nothing stays open for a file."""

    async def aclose(self) -> None:
        # fsspec has no way to close; these are where s3fs, gcsfs and the HTTP file system keep a session.
        if self._native and (client := getattr(self._fs, "_s3creator", None)):
            await client.__aexit__(None, None, None)
        elif self._native and (io := getattr(self._fs, "_session", None)):
            await io.close()

    def _filesystem_options(self) -> dict[str, Any]:
        return self._options

    async def _filesystem(self) -> Any:
        async with self._connecting:
            if self._fs is None:
                import fsspec

                options = self._filesystem_options()
                self._native = filesystem_class(self._url).async_impl and "::" not in self._url
                if self._native:  # An instance of our own, since its session belongs to our loop.
                    options = options | {"asynchronous": True, "skip_instance_cache": True}
                    self._fs = fsspec.core.url_to_fs(self._url, **options)[0]
                else:
                    self._fs = (
                        await self._threads.submit(lambda: fsspec.core.url_to_fs(self._url, **options))
                    )[0]
        return self._fs

    async def _call(self, method: str, *args: Any, **keywords: Any) -> Any:
        fs = await self._filesystem()
        if self._native:
            return await getattr(fs, f"_{method}")(*args, **keywords)
        return await self._threads.submit(lambda: getattr(fs, method)(*args, **keywords))

    async def _inner(self, url: str) -> str:
        """Return the path by which the file system knows a URL."""
        path: str = (await self._filesystem())._strip_protocol(url.partition("::")[0])
        return path

    async def _urls(self, like: str, paths: Sequence[str]) -> list[str]:
        """Turn the file system's paths into URLs with the host and login of `like`."""
        url, chained, rest = like.partition("::")
        inner = (await self._inner(like)).strip("/")
        prefix = url.rstrip("/").removesuffix(inner).rstrip("/") + "/"
        prefix += "/" * prefix.endswith(":/")
        if url.startswith(prefix + "/"):  # an absolute path with no host
            prefix += "/"
        return [path if "://" in path else f"{prefix}{path.strip('/')}{chained}{rest}" for path in paths]

    async def _stat(self, url: str) -> File:
        location = await self._inner(url)
        info = await self._call("info", location)
        is_folder = info["type"] == "directory"
        if info.get("size") is None and not is_folder:
            raise OSError(errno.ESPIPE, "the file system does not say how large the file is")
        return File(public(url), url, location, self, int(info.get("size") or 0), _version(info), is_folder)

    async def _read(self, file: File, offset: int, size: int) -> bytes:
        data: bytes = await self._call("cat_file", file.location, start=offset, end=offset + size)
        self._fs.invalidate_cache(file.location)
        info = await self._call("info", file.location)
        check_version(file, info["size"], _version(info))
        return data


class S3Backend(RemoteBackend):
    """s3fs, with the version taken from each response, and with no retries but ours."""

    def _filesystem_options(self) -> dict[str, Any]:
        config = {"max_pool_connections": self._limits.readers, "retries": {"total_max_attempts": 1}}
        return self._options | {"config_kwargs": config | (self._options.get("config_kwargs") or {})}

    async def _filesystem(self) -> Any:
        fs = await super()._filesystem()
        fs.retries = 1
        return fs

    async def _read(self, file: File, offset: int, size: int) -> bytes:
        fs = await self._filesystem()
        bucket, key, version = fs.split_path(file.location)
        extra = fs.req_kw | ({"VersionId": version} if version else {})
        response = await fs._call_s3(
            "get_object", Bucket=bucket, Key=key, Range=byte_range(offset, size), **extra
        )
        try:
            check_version(file, total_size(response.get("ContentRange")), response.get("ETag"))
            data: bytes = await response["Body"].read()
            return data
        finally:
            response["Body"].close()


def _version(info: Mapping[str, Any]) -> str:
    return next((str(info[name]).strip('"') for name in _VERSION_FIELDS if info.get(name)), "")


def byte_range(offset: int, size: int) -> str:
    return f"bytes={offset}-{offset + size - 1}"


def total_size(content_range: str | None) -> int | None:
    total = (content_range or "").rpartition("/")[2]
    return int(total) if total.isdigit() else None


def check_version(file: File, size: int | None, version: str | None) -> None:
    if size is not None and size != file.size:
        raise ChangedError(f"its size went from {file.size} to {size} bytes")
    if version and file.version and version.strip('"') != file.version:
        raise ChangedError("it was replaced")
