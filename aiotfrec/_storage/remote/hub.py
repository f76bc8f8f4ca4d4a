"""Repositories on the Hugging Face Hub, with the endpoint, login and URL syntax of huggingface_hub.

The requests are ours, because its file system reads ahead, retries, and follows a branch as that moves.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from ..._options import Limits
from ..._tasks.threads import DaemonPool
from ..failures import HTTPStatusError, is_transient
from ..files import ChangedError, File
from .base import validators
from .object_store import Key, Listed, ObjectStore
from .web import WebBackend, verbatim

_REDIRECTS, _MAX_REDIRECTS = (301, 302, 303, 307, 308), 5


@dataclass
class _Location:
    """Where the Hub says that a file's content is, and the ETag that was first found there."""

    url: Any
    etag: str | None = None


class HubBackend(ObjectStore, WebBackend):
    """The back end for hf://. A job lists and reads each branch at the commit that it first saw.

    A key's bucket is "datasets/owner/name@commit". The Hub redirects reads to signed URLs and limits
    how often it does so, so each of those is used until it expires.
    """

    def __init__(self, url: str, options: Mapping[str, Any], limits: Limits, threads: DaemonPool) -> None:
        super().__init__(url, options, limits, threads)
        self._commits: dict[tuple[str, str], str] = {}
        self._pinning = asyncio.Lock()
        self._locations: dict[Key, _Location] = {}
        self._resolving: dict[Key, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._resolving_for: dict[Key, dict[str, str]] = {}  # the headers of the read that holds the lock

    async def _connect(self) -> Any:
        self._fs = self._own_filesystem(asynchronous=False)
        self.endpoint = self._fs.endpoint
        return await self._new_session()

    def refresh(self) -> None:
        self._commits = {}

    async def _login(self, url: Any) -> dict[str, str]:
        """Return the headers for a URL. The token is looked up each time, since it may have been renewed."""
        from huggingface_hub.utils import build_hf_headers

        if url.origin() != verbatim(self._fs.endpoint).origin():
            return {}
        return dict(await self._threads.submit(lambda: build_hf_headers(token=self._fs.token)))

    async def _api(self, url: str, form: dict[str, str] | None = None) -> tuple[Any, str | None]:
        """Return the answer, and the URL of its next page."""
        login = await self._login(verbatim(self._fs.endpoint))
        async with self._request("POST" if form else "GET", verbatim(url), login, data=form) as response:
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
            if not (commit := self._commits.get(branch)):
                about, _ = await self._api(self._api_url(f"{repository}@{revision}", "revision"))
                commit = self._commits[branch] = about["sha"]
        return Key(f"{repository}@{commit}", path.path_in_repo)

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
            while True:
                location, is_new = await self._locate(file, headers)
                request = self._request("GET", location.url, await self._login(location.url) | headers)
                try:
                    response = await stack.enter_async_context(request)
                    break
                except HTTPStatusError as error:
                    if is_new or is_transient(error):
                        raise
                    if self._locations.get(key) is location:  # It has expired.
                        del self._locations[key]
            location.etag = location.etag or _etag(response)
            if _etag(response) != location.etag:
                raise ChangedError("it was replaced")
            yield response

    async def _locate(self, file: File, headers: dict[str, str]) -> tuple[_Location, bool]:
        """Return the location, and whether this call asked for it.

        One read asks while the others wait, except for a second attempt at that same read.
        """
        key = file.identity.key
        if key in self._locations:
            return self._locations[key], False
        if self._resolving[key].locked() and self._resolving_for.get(key) == headers:
            return await self._resolve(file), True
        async with self._resolving[key]:
            if key in self._locations:
                return self._locations[key], False
            self._resolving_for[key] = headers
            return await self._resolve(file), True

    async def _resolve(self, file: File) -> _Location:
        """Ask without a `Range`, or the URL would be signed for that range alone."""
        key = file.identity.key
        repository, _, commit = key.bucket.removeprefix("models/").partition("@")
        url = verbatim(f"{self._fs.endpoint}/{repository}/resolve/{commit}/{quote(key.name)}")
        for _ in range(_MAX_REDIRECTS):  # A repository that was renamed leads to its new name first.
            login = await self._login(url)
            async with self._request("HEAD", url, login, _REDIRECTS, allow_redirects=False) as response:
                said, is_here = response.headers, response.status not in _REDIRECTS
            url = url if is_here else url.join(verbatim(said["Location"]))
            if is_here or "/resolve/" not in url.path:
                break
        if said.get("X-Repo-Commit") != commit:  # A mirror may know only the latest one.
            tags = validators(etag=said.get("X-Linked-Etag") or said.get("ETag")).values()
            if not set(tags) <= set(file.identity.validators.values()):
                raise ChangedError("it was replaced")
        self._locations[key] = location = _Location(url, _etag(response) if is_here else None)
        return location


def _etag(response: Any) -> str | None:
    return validators(etag=response.headers.get("ETag")).get("etag")


def _listed(item: dict[str, Any]) -> Listed:
    if item["type"] != "file":
        return Listed(item["path"])
    hashes = validators(blob=item["oid"], lfs=(item.get("lfs") or {}).get("oid"), xet=item.get("xetHash"))
    return Listed(item["path"], item["size"], hashes)
