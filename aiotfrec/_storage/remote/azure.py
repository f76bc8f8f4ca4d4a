"""Azure Blob Storage, on the SDK's client that adlfs makes of the options. adlfs hides the versions."""

from typing import Any

from ..files import File
from .base import check_version, total_size, validators
from .object_store import Key, Listed, ObjectStore

_ONE_ATTEMPT = {"retry_total": 0}


class AzureBackend(ObjectStore):
    """The back end for az://, abfs:// and abfss://. Each reply is checked against the listed version."""

    per_host = True

    async def _connect(self) -> Any:
        # Only the SDK's client is used, which opens its session on our loop. At exit adlfs closes
        # it once more, and that fails for a file system that is marked as asynchronous.
        protocol, _, rest = self._url.partition("://")
        fs = self._own_filesystem(f"{protocol}://{rest.partition('/')[0]}", asynchronous=False)
        if fs.credential is not None and self._options.get("credential") is None:
            self._closing.push_async_callback(fs.credential.close)
        self._closing.push_async_callback(fs.service_client.close)
        self.endpoint = fs.service_client.url.partition("?")[0]
        return fs.service_client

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
    return Listed(item.name, item.size, _validators(item))


def _validators(blob: Any) -> dict[str, str]:
    """An edit of the metadata changes the ETag. Only a block blob's MD5 cannot outlive its content."""
    md5 = blob.blob_type == "BlockBlob" and blob.content_settings.content_md5
    return validators(md5=md5 and md5.hex(), etag=blob.etag)
