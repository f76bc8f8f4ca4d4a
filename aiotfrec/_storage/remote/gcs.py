"""Google Cloud Storage's JSON API, with the endpoint and the login that gcsfs makes of the options.

The requests are ours, because gcsfs retries each six times, hides its headers, and lists in one call.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote, urlencode

from ..failures import HTTPStatusError, is_missing, is_transient
from ..files import ChangedError, File
from .base import validators
from .object_store import Key, Listed, ObjectStore
from .web import WebBackend, verbatim


class GCSBackend(ObjectStore, WebBackend):
    """The back end for gs://. Each read names the generation that was listed."""

    async def _connect(self) -> Any:
        # Looking for a login can wait for a server.
        self._fs = await self._threads.submit(lambda: self._own_filesystem(version_aware=True))
        self.endpoint, self._renewing = self._fs.base, asyncio.Lock()
        return await self._new_session(self._fs.session_kwargs)

    @contextlib.asynccontextmanager
    async def _call(self, path: str, query: dict[str, Any], headers: dict[str, str]) -> AsyncIterator[Any]:
        if payer := self._fs.requester_pays:
            query = query | {"userProject": payer if isinstance(payer, str) else self._fs.project}
        text = urlencode({name: value for name, value in query.items() if value}, quote_via=quote)
        url = verbatim(f"{self._fs.base.removesuffix('storage/v1/')}{path}?{text}")
        async with contextlib.AsyncExitStack() as stack:
            login = await self._login()
            try:
                response = await stack.enter_async_context(self._request("GET", url, headers | login))
            except HTTPStatusError as error:
                if error.status != 401 or not login or (renewed := await self._renewed(login)) == login:
                    raise
                response = await stack.enter_async_context(self._request("GET", url, headers | renewed))
            yield response

    async def _login(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        await self._threads.submit(self._fs.credentials.apply, headers)  # It renews a token that is due.
        return headers

    async def _renewed(self, refused: dict[str, str]) -> dict[str, str]:
        """Replace a token that has ended early, or at a time that was not known."""
        from google.auth.transport.requests import Request

        async with self._renewing:
            if await self._login() == refused:
                try:
                    await self._threads.submit(self._fs.credentials.credentials.refresh, Request())
                except Exception as error:
                    if is_transient(error):
                        raise
        return await self._login()

    async def _key(self, url: str) -> Key:
        await self._connected()
        return Key(*self._fs.split_path(url))

    async def _head(self, key: Key) -> Listed:
        async with self._call(_path(key), {"generation": key.version}, {}) as response:
            return _listed(await response.json(content_type=None))

    async def _list(
        self, bucket: str, prefix: str, token: str | None, limit: int | None
    ) -> tuple[list[Listed], str | None]:
        query = {"delimiter": "/", "prefix": prefix, "pageToken": token, "maxResults": limit}
        async with self._call(f"storage/v1/b/{bucket}/o", query, {}) as response:
            page = await response.json(content_type=None)
        found = [*map(_listed, page.get("items", ())), *map(Listed, page.get("prefixes", ()))]
        return found, page.get("nextPageToken")

    @contextlib.asynccontextmanager
    async def _get(self, file: File, headers: dict[str, str]) -> AsyncIterator[Any]:
        query = {"alt": "media", "generation": file.version}
        # Unless gzip is accepted, an object that is stored with that encoding comes inflated and whole.
        headers = headers | {"Accept-Encoding": "gzip"}
        try:
            async with self._call(f"download/{_path(file.identity.key)}", query, headers) as response:
                yield response
        except Exception as error:
            if is_missing(error):
                raise ChangedError("it was replaced or deleted") from None
            raise


def _path(key: Key) -> str:
    return f"storage/v1/b/{key.bucket}/o/{quote(key.name, safe='')}"


def _listed(item: dict[str, Any]) -> Listed:
    return Listed(
        item["name"],
        int(item["size"]),
        validators(generation=item.get("generation")),
        item.get("timeCreated"),
    )
