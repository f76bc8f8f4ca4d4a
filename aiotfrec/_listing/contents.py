"""Looking into a file to tell its kind: before a glob passes over it, or a command replaces it."""

from collections.abc import Sequence

from .._format.framing.frames import HEADER_BYTES, find_header
from .._format.framing.index import SIDECAR_MAGIC
from .._format.framing.sniff import detect_compression, not_a_tfrecord, starts_with_record
from .._options import MIB
from .._storage.files import File
from .._storage.storage import Storage
from .._storage.urls import is_url, local_path
from .._tasks.parallel import map_parallel

_HEAD_BYTES = 4096
_SEARCH_BYTES = MIB


async def may_hold_records(storage: Storage, file: File) -> bool:
    """Say whether reading could get a record out of a file, if only by skipping damage at its start."""
    head = await storage.read_range(file, 0, _HEAD_BYTES)
    if detect_compression(head) != "none" or find_header(memoryview(head), 0) >= 0:
        return True
    if not_a_tfrecord(head, sure=False):
        return False
    for offset in range(_HEAD_BYTES, file.size, _SEARCH_BYTES):
        piece = await storage.read_range(file, offset - HEADER_BYTES, _SEARCH_BYTES + HEADER_BYTES)
        if find_header(memoryview(piece), 0) >= 0:
            return True
    return False


async def check_records_target(storage: Storage, path: str) -> None:
    """Raise ValueError if a file is at this path or URL, and is neither a TFRecord file nor empty."""
    path = local_path(path) or path
    try:
        (file,) = await storage.stat([path])
    except PermissionError:
        if is_url(path):  # A login that may only write gets this answer for a new name too.
            return
        raise
    if file and not file.is_folder and not starts_with_record(await storage.read_range(file, 0, _HEAD_BYTES)):
        raise ValueError(f"{file.path} exists and is not a TFRecord file; remove it, or choose another name")


async def check_index_targets(storage: Storage, paths: Sequence[str]) -> None:
    """Raise ValueError if a file is at one of these paths, and is not an index, or the start of one."""

    async def check(file: File) -> None:
        if not SIDECAR_MAGIC.startswith(await storage.read_range(file, 0, len(SIDECAR_MAGIC))):
            raise ValueError(f"{file.path} exists and is not an index; remove it first")

    await map_parallel(check, [file for file in await storage.stat(paths) if file and not file.is_folder], 16)
