"""HTTP, on the session of fsspec's file system.

The requests are ours, because fsspec's hide what we need: its `info` reports every failure
as a missing file, and its `cat_file` returns the whole body if the server ignores `Range`.
"""

import asyncio
import errno
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from .failures import HTTPStatusError
from .files import File, public, split_query
from .remote import RemoteBackend, byte_range, check_version, total_size

UNKNOWN_SIZE = -1


class NoRangesError(Exception):
    """The server only sends whole files."""


class HTTPBackend(RemoteBackend):
    """The back end for http:// and https://: ranged GETs, each checked against the listed version."""

    async def download(self, file: File) -> AsyncGenerator[bytes, None]:
        """Yield a whole file. Each piece has the timeout to itself, so any size can arrive."""
        async with asyncio.timeout(None) as deadline:

            def allow_more_time() -> None:
                if seconds := self._limits.read_timeout:
                    deadline.reschedule(asyncio.get_running_loop().time() + seconds)

            allow_more_time()
            async with self._get(file.location, None) as response:
                check_version(
                    file, None if file.size == UNKNOWN_SIZE else response.content_length, _version(response)
                )
                async for piece in response.content.iter_chunked(1 << 20):
                    yield piece
                    allow_more_time()

    async def children(self, folder: str) -> list[str]:
        return [url for url in await super().children(folder) if not split_query(url)[1]]  # not sorting links

    async def write(self, path: str, data: bytes) -> None:
        raise OSError(errno.EROFS, "nothing can be written over HTTP")

    def _filesystem_options(self) -> dict[str, Any]:
        import aiohttp

        # aiohttp would end every request after five minutes, and decode a .gz that is sent as an encoding.
        client = {"timeout": aiohttp.ClientTimeout(total=None), "auto_decompress": False}
        return self._options | {"client_kwargs": client | (self._options.get("client_kwargs") or {})}

    @asynccontextmanager
    async def _get(self, url: str, wanted: str | None, allow: int = 200) -> AsyncIterator[Any]:
        import yarl

        fs = await self._filesystem()
        keywords = dict(fs.kwargs)
        headers = {**keywords.pop("headers", {}), "Accept-Encoding": "identity"} | (
            {"Range": wanted} if wanted else {}
        )
        # A signed query must be sent exactly as it was given.
        signed = split_query(url)[1] and url.isascii() and " " not in url
        target = yarl.URL(url, encoded=True) if signed else fs.encode_url(url)
        async with (await fs.set_session()).get(target, headers=headers, **keywords) as response:
            if response.status not in (200, 206, allow):
                raise HTTPStatusError(response.status, response.reason)
            yield response

    async def _stat(self, url: str) -> File:
        if split_query(url)[0].endswith("/"):
            return File(public(url), url, url, self, 0, "", is_folder=True)
        # A GET, since a signed URL is not valid for HEAD. An empty file has no first byte, hence 416.
        async with self._get(url, byte_range(0, 1), allow=416) as response:
            size = 0 if response.status == 416 else response.content_length
            if response.status == 206:
                size = total_size(response.headers.get("Content-Range"))
                await response.read()  # So that the connection can be used again.
            ranges, is_folder = response.status != 200, response.url.path.endswith("/")
            size = UNKNOWN_SIZE if size is None else size
            return File(public(url), url, url, self, size, _version(response), is_folder, identity=ranges)

    async def _read(self, file: File, offset: int, size: int) -> bytes:
        if not file.identity and size < file.size:
            raise NoRangesError
        async with self._get(file.location, byte_range(offset, size)) as response:
            sent = response.headers.get("Content-Range", "")
            whole = response.status == 200
            check_version(file, response.content_length if whole else total_size(sent), _version(response))
            if whole and size < file.size:
                raise NoRangesError
            if not whole and not sent.startswith(f"bytes {offset}-"):
                raise OSError(errno.EIO, f"asked for bytes from {offset}, but the server sent {sent!r}")
            data: bytes = await response.read()
        if 0 < len(data) < size and sent.startswith(f"bytes {offset}-{offset + len(data) - 1}/"):
            data += await self._read(file, offset + len(data), size - len(data))  # The server caps ranges.
        return data


def _version(response: Any) -> str:
    version: str = response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
    return version.strip('"')
