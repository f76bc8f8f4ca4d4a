"""The few bytes of a file by which a sidecar, and a state, know it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from .._format.framing.frames import Buffer
from .._format.framing.index import sample_digest, sample_ranges
from .._io.context import IOContext
from .._options import BLOCK_BYTES
from .._storage.files import File, Request
from .._tasks.parallel import map_parallel

WHOLE_FILE_BYTES = BLOCK_BYTES


class Sampler:
    """Takes a file's sample from the reads that pass within its `with` block, and then reads what is missing.

    On an object store's mount, each read of its own could make the daemon fetch 50 MB.
    """

    def __init__(self, io: IOContext, file: File) -> None:
        self._io, self._file = io, file
        self._found = {extent: bytearray() for extent in sample_ranges(file.size)}

    def __enter__(self) -> None:
        self._io.storage.taps[self._file.address] = self._see

    def __exit__(self, *_: object) -> None:
        self._io.storage.taps.pop(self._file.address, None)

    async def digest(self) -> bytes:
        missing = [extent for extent, found in self._found.items() if len(found) < extent[1]]
        buffers = await _read_apart(self._io, [(self._file, *extent) for extent in missing])
        self._found |= {
            extent: bytearray(buffer.data) for extent, buffer in zip(missing, buffers, strict=True)
        }
        return sample_digest(list(map(bytes, self._found.values())))

    def _see(self, offset: int, data: memoryview) -> None:
        for (start, size), found in self._found.items():
            if offset <= start + len(found):
                found += data[start + len(found) - offset : start + size - offset]


async def read_samples(io: IOContext, files: Sequence[File]) -> list[list[Buffer]]:
    """Return each file's sampled ranges; or all of a small file, which is one request instead of three."""
    ranges = [
        [(0, file.size)] if 0 < file.size <= WHOLE_FILE_BYTES else sample_ranges(file.size) for file in files
    ]
    requests = [(file, *extent) for file, extents in zip(files, ranges, strict=True) for extent in extents]
    read = _read_apart if any(file.mount for file in files) else _read_together
    buffers = await read(io, requests)
    if cache := io.storage.cache:
        await cache.keep(
            [read for read in zip(requests, buffers, strict=True) if read[0][2] == read[0][0].size]
        )
    left = iter(buffers)
    return [list(islice(left, len(extents))) for extents in ranges]


def digest_of(file: File, buffers: list[Buffer]) -> bytes:
    if len(buffers) == 1:
        return sample_digest(
            [bytes(buffers[0].data[at : at + size]) for at, size in sample_ranges(file.size)]
        )
    return sample_digest([bytes(buffer.data) for buffer in buffers])


async def _read_apart(io: IOContext, requests: list[Request]) -> list[Buffer]:
    """Give each read a handle that closes at once. A mount's daemon downloads while one is open."""

    async def read(request: Request) -> Buffer:
        return await io.storage.read(replace(request[0]), *request[1:])

    return await map_parallel(read, requests, io.limits.readers)


async def _read_together(io: IOContext, requests: list[Request]) -> list[Buffer]:
    for file, _, _ in requests:
        io.storage.hold(file)
    try:
        results = await io.storage.read_many(requests)
    finally:
        for file, _, _ in requests:
            io.storage.release(file)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return [result for result in results if isinstance(result, Buffer)]
