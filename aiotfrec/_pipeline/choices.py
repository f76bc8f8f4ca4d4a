"""The defaults that depend on where the files are. A state keeps them, so they may change between releases.

Ranks cannot ask each other, so with several a choice may depend only on what all are sure to see alike.
"""

from .._errors import logger
from .._io.context import IOContext
from .._io.decompress import with_compression
from .._listing.names import compression_of_suffix
from .._options import BLOCK_BYTES, MIB, Shuffle
from .._order.saved import AUTO
from .._spec.stream_spec import StreamSpec
from .._storage.files import File

_FILES_FOR_EACH_RANK = 4
_URL_RUN_BYTES, _MOUNT_RUN_BYTES = 4 * MIB, 64 * MIB


async def choose_index(
    io: IOContext, spec: StreamSpec, files: list[File], shuffle: Shuffle | None
) -> bool | str:
    """Return `indexed` for an endless row stream of ranks on URLs, or for a shuffle without ranks."""
    if spec.shard or not shuffle:
        return len(files) < _FILES_FOR_EACH_RANK * spec.world_size
    if len(files) >= shuffle.interleave or sum(file.size for file in files) <= shuffle.window_bytes:
        return False
    if not all(file.backend.local and not file.mount for file in files):
        return False
    # So few files cannot mix unless the shuffle draws from all over them, and here it can afford to.
    return all(file.compression == "none" for file in await with_compression(io, files)) and AUTO


def choose_run_bytes(spec: StreamSpec, files: list[File]) -> int | None:
    """Return the runs of an indexed shuffle; None for single blocks."""
    if spec.on_one_machine and any(file.mount for file in files):
        return _MOUNT_RUN_BYTES
    if not all(file.backend.local for file in files):
        return _URL_RUN_BYTES
    if any(
        file.mount and file.size > 2 * BLOCK_BYTES and compression_of_suffix(file.path) == "none"
        for file in files
    ):
        logger.warning(
            "this shuffle reads single blocks of 256 KiB, which is slow on the mount of an object store. "
            "Ranks that may be on several machines cannot choose longer runs by themselves, so pass "
            "shuffle=aiotfrec.Shuffle(seed=%d, run_bytes=64 << 20) on all of them",
            spec.seed,
        )
    return None
