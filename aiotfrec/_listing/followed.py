"""The folder or glob of a `Follow`, which is listed again and again. A name is a path below its top."""

import glob
import os
from collections.abc import Iterable

from .._storage.files import File
from .._storage.storage import Storage
from .._storage.urls import child_url, found_path, is_url, split_url
from . import names
from .globbing import glob_path, matching


class FollowedFolder:
    """Make one with `open`. The top is the folder itself, or the last one before the first wildcard."""

    def __init__(self, storage: Storage, pattern: str, top: str, is_glob: bool, marker: str | None) -> None:
        self._storage, self._pattern, self._top, self._is_glob = storage, pattern, top, is_glob
        self._marker = marker
        self._asks_by_ending = is_glob and not (
            split_url(pattern)[1] if is_url(pattern) else pattern
        ).endswith("*")
        self.is_url = is_url(pattern)

    @classmethod
    async def open(cls, storage: Storage, pattern: str, marker: str | None) -> "FollowedFolder":
        # The program may change its working directory while it waits.
        head, path, tail = split_url(pattern) if is_url(pattern) else ("", _absolute(pattern), "")
        parts, top = path.rstrip("/").split("/"), ""
        for number, part in enumerate(parts):
            # A folder that exists wins over reading its name as a pattern.
            if glob.has_magic(part) and (head or not (await storage.stat([top + part]))[0]):
                return cls(storage, head + path + tail, head + top + tail, True, marker)
            top = "/".join(parts[: number + 1]) + "/"
        return cls(storage, head + path + tail, head + top + tail, False, marker)

    def path_of(self, name: str) -> str:
        return child_url(self._top, name) if self.is_url else self._top + name

    def is_data(self, name: str) -> bool:
        """A glob that spells out the names' ending, as "*.pb" does, asks for them whatever they look like."""
        if name == self._marker or names.is_ours(name):
            return False
        return self._asks_by_ending or names.is_data(name)

    async def has_marker(self) -> bool:
        return bool(self._marker and (await self.stat([self._marker]))[0])

    async def stat(self, wanted: Iterable[str]) -> list[File | None]:
        return await self._storage.stat(list(map(self.path_of, wanted)))

    async def listing(self) -> dict[str, File | None] | None:
        """Return each name, with its file if the listing tells. None if a folder is, or went, missing."""
        storage, pattern, top = self._storage, self._pattern, self._top
        try:
            if not self.is_url:
                return dict.fromkeys(await storage.retried(pattern, self._local_names))
            storage.refresh()
            entries = await (matching(storage, pattern) if self._is_glob else storage.entries(top))
        except FileNotFoundError:
            return None
        top = found_path(top)
        return {
            found_path(entry.path).removeprefix(top): entry.file for entry in entries if "/" not in entry.name
        }

    def _local_names(self) -> list[str]:
        if self._is_glob:
            return [path.removeprefix(self._top) for path in glob_path(self._pattern)]
        try:
            return os.listdir(self._top)
        except NotADirectoryError as error:
            raise OSError(error.errno, "Follow needs a folder or a glob, and this is a file") from None


def _absolute(path: str) -> str:
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
