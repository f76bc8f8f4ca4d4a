"""Looking at what a command is about to replace, so that it is never the input or another kind of file."""

import os
from collections.abc import Callable, Hashable, Sequence

from .._format.framing.index import SIDECAR_MAGIC
from .._format.framing.sniff import starts_with_record
from .._storage.files import File
from .._storage.remote.base import filesystem_class
from .._storage.storage import Storage
from .._storage.urls import is_url, local_path, public
from .._tasks.parallel import map_parallel

_HEAD_BYTES = 4096


def place_of(address: str) -> Hashable:
    """Return something that is equal for all spellings of one file or folder, links included. It blocks."""
    if (path := local_path(address)) is not None:
        try:
            status = os.stat(path)
        except OSError:
            return path
        return status.st_dev, status.st_ino
    url = public(address).rpartition("::")[2]
    return (filesystem_class(url), url.partition("://")[2].strip("/")) if is_url(url) else url


async def files_at(storage: Storage, paths: Sequence[str]) -> list[File]:
    """Return the files and folders that are at some of these paths or URLs, as far as the login can tell."""
    try:
        return list(filter(None, await storage.stat([local_path(path) or path for path in paths])))
    except PermissionError:
        if local_path(paths[0]) is None:  # A login that may only write gets this answer for a new name too.
            return []
        raise


async def holds_other_data(storage: Storage, file: File, is_ours: Callable[[bytes], bool]) -> bool:
    """Say whether a file has content, and `is_ours` does not know its start."""
    return bool(file.size) and not is_ours(bytes(await storage.read_range(file, 0, _HEAD_BYTES)))


async def check_records_target(storage: Storage, path: str) -> None:
    """Raise ValueError if a file is at this path or URL, and is neither a TFRecord file nor empty."""
    for file in await files_at(storage, [path]):
        if not file.is_folder and await holds_other_data(storage, file, starts_with_record):
            raise ValueError(
                f"{file.path} exists and is not a TFRecord file; remove it, or choose another name"
            )


async def check_index_targets(storage: Storage, paths: Sequence[str]) -> None:
    """Raise ValueError if a file is at one of these paths, and is not an index, or the start of one."""

    async def check(file: File) -> None:
        if not SIDECAR_MAGIC.startswith(await storage.read_range(file, 0, len(SIDECAR_MAGIC))):
            raise ValueError(f"{file.path} exists and is not an index; remove it first")

    await map_parallel(check, [file for file in await files_at(storage, paths) if not file.is_folder], 16)
