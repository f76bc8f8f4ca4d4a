"""Azure Blob Storage, with the address and login that adlfs makes of the options. adlfs hides versions."""

import asyncio
import contextlib
import copy
import inspect
import os
from typing import Any

from ..files import File
from .base import check_version, total_size, validators
from .object_store import Key, Listed, ObjectStore

_ONE_ATTEMPT = {"retry_total": 0}


class _SharedCredential:
    """Stands in for an async credential, which is tied to the first loop that uses it.

    That loop is fsspec's, which outlasts all streams. One of Azure's own credentials is copied first, so
    that the caller's can still be pickled, or used after a fork or on another loop.
    """

    def __init__(self, credential: Any) -> None:
        self._given = self._used = credential
        if type(credential).__module__.startswith("azure.identity."):
            with contextlib.suppress(Exception):  # It has a session already.
                self._used = copy.deepcopy(credential)

    async def get_token(self, *scopes: str, **keywords: Any) -> Any:
        from fsspec.asyn import get_loop

        call = self._used.get_token(*scopes, **keywords)
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, get_loop()))

    async def close(self) -> None:
        """adlfs calls this at exit, on fsspec's loop."""
        if hasattr(self._used, "close"):
            await self._used.close()


_shared: dict[tuple[int, int], _SharedCredential] = {}  # by process, and the id of the credential


def _with_shared_credential(options: dict[str, Any]) -> dict[str, Any]:
    credential = options.get("credential")
    if not inspect.iscoroutinefunction(getattr(credential, "get_token", None)):
        return options
    if (key := (os.getpid(), id(credential))) not in _shared:
        _shared.setdefault(key, _SharedCredential(credential))
    return options | {"credential": _shared[key]}


class AzureBackend(ObjectStore):
    """The back end for az://, abfs:// and abfss://. Each reply is checked against the listed version."""

    per_host = True

    for_writing = staticmethod(_with_shared_credential)

    async def _connect(self) -> Any:
        from urllib.request import getproxies

        import aiohttp
        from azure.storage.blob.aio import BlobServiceClient

        # At exit adlfs closes its client, and that fails for a file system that is marked as asynchronous.
        options = _with_shared_credential(self._options) | {"asynchronous": False}
        protocol, _, rest = self._url.partition("://")
        fs = self._own_filesystem(f"{protocol}://{rest.partition('/')[0]}", **options)
        if fs.credential is not None and self._options.get("credential") is None:
            self._closing.push_async_callback(fs.credential.close)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            trust_env=bool(getproxies()),
        )
        self._closing.push_async_callback(session.close)
        self.endpoint = fs.service_client.url.partition("?")[0]
        # A client like that of adlfs, but without its limits of 100 connections and 60 s.
        timeouts: dict[str, Any] = {
            name: options.get(name) for name in ("connection_timeout", "read_timeout")
        }
        return BlobServiceClient(
            fs.service_client.url, fs.service_client.credential, session=session, **timeouts
        )

    async def _blob(self, key: Key) -> Any:
        return (await self._connected()).get_blob_client(key.bucket, key.name)

    async def _key(self, url: str) -> Key:
        host, _, path = url.partition("://")[2].partition("/")
        if "@" not in host and host.endswith(".core.windows.net"):
            host, _, path = path.partition("/")
        name, _, version = path.partition("?versionid=")
        return Key(host.partition("@")[0], name, version or None)

    async def _head(self, key: Key) -> Listed:
        blob = await self._blob(key)
        return _listed(await blob.get_blob_properties(version_id=key.version, **_ONE_ATTEMPT))

    async def _list(
        self, bucket: str, prefix: str, token: str | None, limit: int | None
    ) -> tuple[list[Listed], str | None]:
        container = (await self._connected()).get_container_client(bucket)
        blobs = container.walk_blobs(prefix or None, ["metadata"], results_per_page=limit, **_ONE_ATTEMPT)
        pages = blobs.by_page(token)
        return [_listed(item) async for item in await anext(pages)], pages.continuation_token

    async def _read(self, file: File, offset: int, size: int) -> bytes:
        key = file.identity.key
        download = await (await self._blob(key)).download_blob(
            offset, size, version_id=key.version, decompress=False, **_ONE_ATTEMPT
        )
        check_version(file, total_size(download.properties.content_range), _validators(download.properties))
        data: bytes = await download.readall()
        return data


def _listed(item: Any) -> Listed:
    metadata = {name.lower(): value for name, value in (item.get("metadata") or {}).items()}
    if item.get("size") is None or "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory")):
        return Listed(item.name)
    return Listed(item.name, item.size, _validators(item), item.get("last_modified"))


def _validators(blob: Any) -> dict[str, str]:
    """An edit of the metadata changes the ETag. Only a block blob's MD5 cannot outlive its content."""
    md5 = blob.blob_type == "BlockBlob" and blob.content_settings.content_md5
    return validators(md5=md5 and md5.hex(), etag=blob.etag)
