"""Looking into a file to tell its kind, before a glob passes over it."""

from .._format.framing.frames import HEADER_BYTES, find_header
from .._format.framing.sniff import detect_compression, not_a_tfrecord
from .._options import MIB
from .._storage.files import File
from .._storage.storage import Storage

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
