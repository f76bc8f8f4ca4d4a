"""S3, on the aiobotocore client that s3fs makes of the options. s3fs's own reads hide the version."""

import errno
from typing import Any

from ..failures import status_of
from ..files import File
from .base import byte_range, check_start, check_version, total_size, validators
from .object_store import Key, Listed, ObjectStore

_OPERATIONS = ("get_object", "head_object", "list_objects_v2")
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # how their names end, and those of their access points
_WRITING_SECONDS = 60  # s3fs would give up on any answer after 15 s. This leaves a part three attempts.


class S3Backend(ObjectStore):
    """The back end for s3://. Each reply's ETag is checked, and there are no retries but ours."""

    @staticmethod
    def for_writing(options: dict[str, Any]) -> dict[str, Any]:
        timeouts = {"connect_timeout": _WRITING_SECONDS, "read_timeout": _WRITING_SECONDS}
        return options | {"config_kwargs": timeouts | (options.get("config_kwargs") or {})}

    async def _connect(self) -> Any:
        config = {
            "max_pool_connections": 2 * self._limits.readers,  # A stalled read may be sent twice.
            "retries": {"total_max_attempts": 1},
            "connect_timeout": None,  # Only `Limits.read_timeout` counts.
            "read_timeout": None,
        }
        config |= self._options.get("config_kwargs") or {}
        # One client serves all regions, since botocore remembers where it was redirected to.
        self._fs = self._own_filesystem(config_kwargs=config, version_aware=True, cache_regions=False)
        client = await self._fs.set_session()
        self._closing.push_async_callback(client.close)
        self.endpoint = client.meta.endpoint_url
        if self._options.get("session") is None:  # We use no dates, and parsing them is most of a listing.
            self._fs.session.get_component("response_parser_factory").set_parser_defaults(
                timestamp_parser=str
            )
        given = self._fs.s3_additional_kwargs | self._fs.req_kw  # such as a key for encryption
        self._parameters = {}
        for operation in _OPERATIONS:
            model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[operation])
            self._parameters[operation] = {
                name: given[name] for name in given.keys() & model.input_shape.members
            }
        return client

    async def _call(self, operation: str, **parameters: Any) -> Any:
        client = await self._connected()
        given = {name: value for name, value in parameters.items() if value is not None}
        try:
            return await getattr(client, operation)(**self._parameters[operation] | given)
        except client.exceptions.ClientError as error:
            if error.response.get("Error", {}).get("Code") != "ExpiredToken":
                raise
        if self._client is client:  # botocore reads a file of keys only once, and it may have newer ones.
            self._client = None
        return await getattr(await self._connected(), operation)(**self._parameters[operation] | given)

    async def _key(self, url: str) -> Key:
        await self._connected()
        return Key(*self._fs.split_path(url))

    async def _head(self, key: Key) -> Listed:
        named = {"Bucket": key.bucket, "Key": key.name, "VersionId": key.version}
        try:
            reply = await self._call("head_object", **named)
        except Exception as error:
            if status_of(error) in (400, 403):  # The reason is in the body, which only a GET is sent.
                try:
                    (await self._call("get_object", Range=byte_range(0, 1), **named))["Body"].close()
                except Exception as explained:
                    if status_of(explained) == status_of(error):
                        raise
            raise
        return Listed(key.name, reply["ContentLength"], _validators(reply))

    async def _list(
        self, bucket: str, prefix: str, token: str | None, limit: int | None
    ) -> tuple[list[Listed], str | None]:
        if bucket.endswith(_DIRECTORY_BUCKETS):  # They list only whole folders.
            prefix = prefix[: prefix.rfind("/") + 1]
        reply = await self._call(
            "list_objects_v2",
            Bucket=bucket,
            Prefix=prefix,
            Delimiter="/",
            ContinuationToken=token,
            MaxKeys=limit,
        )
        token = reply.get("NextContinuationToken") if reply.get("IsTruncated") else None
        if reply.get("IsTruncated", True) and not token:  # botocore takes an empty reply for an empty page.
            raise OSError(errno.EIO, "the server sent an incomplete listing")
        found = [
            Listed(item["Key"], item["Size"], _validators(item), item.get("LastModified"))
            for item in reply.get("Contents", ())
        ]
        return found + [Listed(item["Prefix"]) for item in reply.get("CommonPrefixes", ())], token

    async def _read(self, file: File, offset: int, size: int) -> bytes:
        bucket, name, version = file.identity.key
        reply = await self._call(
            "get_object", Bucket=bucket, Key=name, VersionId=version, Range=byte_range(offset, size)
        )
        try:
            check_version(file, total_size(reply.get("ContentRange")), _validators(reply))
            check_start(reply.get("ContentRange"), offset)
            data: bytes = await reply["Body"].read()
            return data
        finally:
            reply["Body"].close()


def _validators(reply: dict[str, Any]) -> dict[str, str]:
    return validators(etag=reply.get("ETag"))
