"""HTTP, on the session of fsspec's file system.

The requests for files are ours, because fsspec's hide what we need: its `info` reports every failure
as a missing file, and its `cat_file` returns the whole body if the server ignores `Range`.
"""

import contextlib
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from ..files import Entry, File, Page
from ..urls import child_url, split_query
from .base import Identity, byte_range, total_size
from .web import UNKNOWN_SIZE, WebBackend, validators_of, verbatim


class HTTPBackend(WebBackend):
    """The back end for http:// and https://. A folder is a page of links."""

    async def list_page(self, folder: str, prefix: str, token: str | None) -> Page:
        await self._connected()
        entries = []
        for url in await self._fs._ls(folder, detail=False):
            link = url.removeprefix(folder.rstrip("/") + "/")
            name = link.removeprefix("./").rstrip("/")
            if name not in ("", ".") and "?" not in name and not name.startswith("#"):  # not sorting links
                entries.append(Entry(name, child_url(folder, link), link.endswith("/")))
        return Page(entries)

    async def _connect(self) -> Any:
        self._fs = self._own_filesystem(
            client_kwargs=self._session_options(self._options.get("client_kwargs")),
            headers={**(self._options.get("headers") or {}), "Accept-Encoding": "identity"},
        )
        session = await self._fs.set_session()
        self._closing.push_async_callback(session.close)
        return session

    def _get(self, file: File, headers: dict[str, str]) -> contextlib.AbstractAsyncContextManager[Any]:
        return self._get_url(file.address, headers)

    def _get_url(
        self, url: str, headers: dict[str, str], allow: tuple[int, ...] = ()
    ) -> contextlib.AbstractAsyncContextManager[Any]:
        signed = split_query(url)[1] and url.isascii() and " " not in url
        keywords = self._fs.kwargs | {"headers": self._fs.kwargs["headers"] | headers}
        return self._request(
            "GET", verbatim(url) if signed else self._fs.encode_url(url), allow=allow, **keywords
        )

    async def _stat(self, url: str) -> File:
        if split_query(url)[0].endswith("/"):
            return self._folder(url)
        await self._connected()
        # A GET, since a signed URL is not valid for HEAD. An empty file has no first byte, hence 416.
        async with self._get_url(url, {"Range": byte_range(0, 1)}, allow=(416,)) as response:
            if response.url.path.endswith("/"):
                return self._folder(url)
            size = 0 if response.status == 416 else response.content_length
            if response.status == 206:
                size = total_size(response.headers.get("Content-Range"))
                await response.read()  # So that the connection can be used again.
            identity = Identity(validators_of(response), ranges=response.status != 200)
            date = parsedate_tz(response.headers.get("Last-Modified", ""))
            modified = date and date[0] <= 9999 and mktime_tz(date)
            return self._file(url, UNKNOWN_SIZE if size is None else size, identity, modified)
