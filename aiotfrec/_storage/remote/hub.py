"""Repositories on the Hugging Face Hub, with the endpoint, login and URL syntax of huggingface_hub.

The requests are ours, because its file system reads ahead, retries, and follows a branch as that moves.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from ..._options import Limits
from ..._tasks.threads import DaemonPool
from ..failures import HTTPStatusError, is_transient
from ..files import ChangedError, File
from .base import validators
from .object_store import Key, Listed, ObjectStore
from .web import WebBackend, verbatim


class _Redirect(NamedTuple):
    """Where the Hub sent a file's first read, and the ETag that was found there."""

    url: Any
    etag: str | None


class HubBackend(ObjectStore, WebBackend):
    """The back end for hf://. A job lists and reads each branch at the commit that it first saw.

    A key's bucket is "datasets/owner/name@commit". The Hub redirects reads to signed URLs and limits
    how often it does so, so each of those is used until it expires.
    """

    def __init__(self, url: str, options: Mapping[str, Any], limits: Limits, threads: DaemonPool) -> None:
        super().__init__(url, options, limits, threads)
        self._commits: dict[tuple[str, str], str] = {}
        self._pinning = asyncio.Lock()
        self._redirects: dict[Key, _Redirect] = {}
        self._resolving: dict[Key, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def _connect(self) -> Any:
        from huggingface_hub.utils import build_hf_headers

        self._fs = self._own_filesystem(asynchronous=False)
        self._login = await self._threads.submit(lambda: build_hf_headers(token=self._fs.token))
        self.endpoint = self._fs.endpoint
        return await self._new_session()

    async def _api(self, url: str, form: dict[str, str] | None = None) -> tuple[Any, str | None]:
        """Return the answer, and the URL of its next page."""
        async with self._request(
            "POST" if form else "GET", verbatim(url), self._login, data=form
        ) as response:
            following = response.links.get("next")
            return await response.json(content_type=None), str(following["url"]) if following else None

    def _api_url(self, bucket: str, method: str) -> str:
        repository, _, revision = bucket.partition("@")
        return f"{self._fs.endpoint}/api/{repository}/{method}/{quote(revision, safe='')}"

    async def _key(self, url: str) -> Key:
        await self._connected()
        async with self._pinning:
            path = await self._threads.submit(self._fs.resolve_path, url)
            branch = repository, revision = f"{path.repo_type}s/{path.repo_id}", path.revision
            if branch not in self._commits:
                about, _ = await self._api(self._api_url(f"{repository}@{revision}", "revision"))
                self._commits[branch] = about["sha"]
        return Key(f"{repository}@{self._commits[branch]}", path.path_in_repo)

    async def _head(self, key: Key) -> Listed | None:
        found, _ = await self._api(self._api_url(key.bucket, "paths-info"), {"paths": key.name})
        return _listed(found[0]) if found else None

    async def _list(
        self, bucket: str, prefix: str, token: str | None, limit: int | None
    ) -> tuple[list[Listed], str | None]:
        folder = quote(prefix.rpartition("/")[0], safe="")
        found, token = await self._api(token or f"{self._api_url(bucket, 'tree')}/{folder}".rstrip("/"))
        return [_listed(item) for item in found if item["path"].startswith(prefix)], token

    @contextlib.asynccontextmanager
    async def _get(self, file: File, headers: dict[str, str]) -> AsyncIterator[Any]:
        key = file.identity.key
        async with contextlib.AsyncExitStack() as stack:
            response = None
            while response is None:
                async with self._resolving[key]:
                    if not (redirect := self._redirects.get(key)):
                        response = await self._resolve(stack, file, headers)
                if redirect:
                    response = await self._follow(stack, key, redirect, headers)
            yield response

    async def _resolve(self, stack: contextlib.AsyncExitStack, file: File, headers: dict[str, str]) -> Any:
        key = file.identity.key
        repository, _, commit = key.bucket.removeprefix("models/").partition("@")
        url = verbatim(f"{self._fs.endpoint}/{repository}/resolve/{commit}/{quote(key.name)}")
        response = await stack.enter_async_context(self._request("GET", url, self._login | headers))
        said = (response.history or [response])[0].headers
        if said.get("X-Repo-Commit") != commit:  # A mirror may know only the latest one.
            tags = validators(etag=said.get("X-Linked-Etag") or said.get("ETag")).values()
            if not set(tags) <= set(file.identity.validators.values()):
                raise ChangedError("it was replaced")
        self._redirects[key] = _Redirect(response.url, _etag(response))
        return response

    async def _follow(
        self, stack: contextlib.AsyncExitStack, key: Key, redirect: _Redirect, headers: dict[str, str]
    ) -> Any:
        """Return the response, or None if the URL has expired."""
        login = self._login if redirect.url.origin() == verbatim(self._fs.endpoint).origin() else {}
        try:
            response = await stack.enter_async_context(self._request("GET", redirect.url, login | headers))
        except HTTPStatusError as error:
            if is_transient(error):
                raise
            if self._redirects.get(key) is redirect:
                del self._redirects[key]
            return None
        if _etag(response) != redirect.etag:
            raise ChangedError("it was replaced")
        return response


def _etag(response: Any) -> str | None:
    return validators(etag=response.headers.get("ETag")).get("etag")


def _listed(item: dict[str, Any]) -> Listed:
    if item["type"] != "file":
        return Listed(item["path"])
    hashes = validators(blob=item["oid"], lfs=(item.get("lfs") or {}).get("oid"), xet=item.get("xetHash"))
    return Listed(item["path"], item["size"], hashes)
