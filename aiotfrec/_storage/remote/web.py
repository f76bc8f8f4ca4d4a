"""Ranged GETs on an aiohttp session, for the back ends that make their own HTTP requests."""

import asyncio
import contextlib
import string
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Container, Mapping
from typing import Any
from urllib.parse import quote

from ..files import File
from .base import RemoteBackend, byte_range, check_start, check_version, total_size, validators
from .refusals import refusal

UNKNOWN_SIZE = -1


class NoRangesError(Exception):
    """The server only sends whole files."""


class WebBackend(RemoteBackend):
    """Reads ranges, or whole files where it must, and checks each reply against the listed version.

    Its client is an aiohttp session.
    """

    async def download(self, file: File) -> AsyncGenerator[bytes, None]:
        """Yield a whole file. Each piece has the timeout to itself, so any size can arrive."""
        async with asyncio.timeout(None) as deadline:

            def allow_more_time() -> None:
                if seconds := self._limits.read_timeout:
                    deadline.reschedule(asyncio.get_running_loop().time() + seconds)

            allow_more_time()
            async with self._get(file, {}) as response:
                size = None if file.size == UNKNOWN_SIZE else response.content_length
                check_version(file, size, validators_of(response))
                async for piece in response.content.iter_chunked(1 << 20):
                    yield piece
                    allow_more_time()

    @abstractmethod
    def _get(self, file: File, headers: dict[str, str]) -> contextlib.AbstractAsyncContextManager[Any]:
        """Ask for a file's content."""

    def _session_options(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        from urllib.request import getproxies

        import aiohttp

        ours = {
            "timeout": aiohttp.ClientTimeout(total=None),  # else five minutes for any download
            "auto_decompress": False,  # Sizes and ranges count the stored bytes.
            "requote_redirect_url": False,  # A signature covers the spelling of its URL.
            "middlewares": (_escape_unsafe,),
            "trust_env": bool(getproxies()),  # It costs each request two executor calls.
        }
        if "connector" not in (given or {}) and "get_client" not in self._options:
            ours["connector"] = aiohttp.TCPConnector(limit=0)  # else 100, whatever `Limits.readers` is
        return {**ours, **(given or {})}

    async def _new_session(self, given: Mapping[str, Any] | None = None) -> Any:
        import aiohttp

        return await self._closing.enter_async_context(aiohttp.ClientSession(**self._session_options(given)))

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, url: Any, headers: Mapping[str, str], allow: Container[int] = (), **keywords: Any
    ) -> AsyncIterator[Any]:
        session = await self._connected()
        headers = {"Accept-Encoding": "identity", **headers}
        async with session.request(method, url, headers=headers, **keywords) as response:
            if response.status not in (200, 206) and response.status not in allow:
                raise await refusal(response)
            yield response

    async def _read(self, file: File, offset: int, size: int) -> bytes:
        if not file.identity.ranges and size < file.size:
            raise NoRangesError
        async with self._get(file, {"Range": byte_range(offset, size)}) as response:
            whole = response.status == 200
            sent = "" if whole else response.headers.get("Content-Range", "no range")
            check_version(
                file, response.content_length if whole else total_size(sent), validators_of(response)
            )
            if whole and size < file.size:
                raise NoRangesError
            check_start(sent, offset)
            data: bytes = await response.read()
        if 0 < len(data) < size and sent.startswith(f"bytes {offset}-{offset + len(data) - 1}/"):
            data += await self._read(file, offset + len(data), size - len(data))  # The server caps ranges.
        return data


async def _escape_unsafe(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """Escape only what no URL may hold, such as a space in a redirect's `Location`."""
    if (escaped := quote(str(request.url), string.punctuation, errors="surrogateescape")) != str(request.url):
        request.url = verbatim(escaped)
    return await send(request)


def validators_of(response: Any) -> dict[str, str]:
    """Google and Azure change the ETag with the metadata, but send something better."""
    header = response.headers.get
    return validators(
        generation=header("x-goog-generation"),
        md5=header("x-ms-blob-type") == "BlockBlob" and header("x-ms-blob-content-md5"),
        etag=header("ETag"),
        modified=header("Last-Modified"),
    )


def verbatim(url: str) -> Any:
    """Keep aiohttp from spelling a URL in its own way."""
    import yarl

    return yarl.URL(url, encoded=True)
