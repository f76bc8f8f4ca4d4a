"""Folders and files on a store that has only keys, which it lists by prefix, a page at a time."""

from abc import abstractmethod
from datetime import datetime
from typing import NamedTuple

from ..failures import is_denied, is_missing, status_of
from ..files import Entry, File, Page
from ..urls import child_url
from .base import Identity, RemoteBackend


class Key(NamedTuple):
    """Where an object is: its bucket, container or repository, its name there, and perhaps a version."""

    bucket: str
    name: str
    version: str | None = None


class Listed(NamedTuple):
    """What a store says of an object, or of a common prefix, which has no size."""

    name: str
    size: int | None = None
    validators: dict[str, str] | None = None
    modified: datetime | str | None = None


class ObjectStore(RemoteBackend):
    """The base of the back ends whose listings give sizes and versions, so that no file needs a `stat`."""

    lists_files = True

    async def list_page(self, folder: str, prefix: str, token: str | None) -> Page:
        key = await self._key(child_url(folder, ""))  # With a slash, its end is not taken for a version.
        base = _as_prefix(key.name)
        found, token = await self._list(key.bucket, base + prefix, token, None)
        entries = []
        for item in found:
            if name := item.name.removeprefix(base).removesuffix("/"):  # Else it marks the folder itself.
                file = self._described(child_url(folder, name), Key(key.bucket, item.name), item)
                entries.append(Entry(name, file.address, file.is_folder, file))
        return Page(entries, token)

    @abstractmethod
    async def _key(self, url: str) -> Key: ...

    @abstractmethod
    async def _head(self, key: Key) -> Listed | None: ...

    @abstractmethod
    async def _list(
        self, bucket: str, prefix: str, token: str | None, limit: int | None
    ) -> tuple[list[Listed], str | None]:
        """Return one page of what has the prefix, up to the next slash, and the next page's token."""

    async def _stat(self, url: str) -> File | None:
        key = await self._key(url)
        name, file, denial = key.name.rstrip("/"), None, None
        try:
            if name and (item := await self._head(key._replace(name=name))):
                file = self._described(url, key._replace(name=name), item)
        except Exception as error:
            if status_of(error) == 403 and not key.version:  # A login for "data/*" may not ask about "data".
                denial = error
            elif not is_missing(error):
                raise
        # Some tools mark a folder with an empty object of its name.
        if key.version or (file and (file.is_folder or (file.size and name == key.name))):
            return file
        try:
            found, more = await self._list(key.bucket, _as_prefix(name), None, 1)
            if found or more or not name:
                return self._folder(url)
        except Exception as error:
            if not ((file or denial) and (is_denied(error) or is_missing(error))):
                raise
        if denial:
            raise denial
        return file

    def _described(self, url: str, key: Key, item: Listed) -> File:
        if item.size is None:
            return self._folder(url)
        return self._file(url, item.size, Identity(item.validators or {}, key), item.modified)


def _as_prefix(name: str) -> str:
    return name.rstrip("/") + "/" if name.rstrip("/") else ""
