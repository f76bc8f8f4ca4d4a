"""Getting each file's index: from the cache, from a sidecar, or by reading the file."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from .._errors import DataLossError, logger
from .._format.framing.frames import HEADER_BYTES, Buffer, header_length
from .._format.framing.index import (
    DIGEST_BYTES,
    SIDECAR_SUFFIX,
    FileIndex,
    parse_index,
    sample_digest,
    sample_ranges,
)
from .._io.context import IOContext
from .._io.records import RecordReaders, check_count
from .._options import BLOCK_BYTES
from .._order.blocks import BlockTable, FileBlocks, planning_block_bytes
from .._storage.files import File, Request
from .._storage.urls import scheme_of, split_query
from .._tasks.parallel import map_parallel
from .index_builder import build_index, index_of_content
from .index_cache import IndexCache

T = TypeVar("T")

_WHOLE_FILE_BYTES = BLOCK_BYTES
_GROUP_FILES, _GROUPS_AT_ONCE = 64, 4
_LOG_SECONDS = 10.0
_POLL_SECONDS = 0.05
# Another process that holds a claim gets this long, and a second for each 5 MB.
_PATIENCE_SECONDS, _PATIENCE_BYTES_PER_SECOND = 30.0, 5e6


async def count_records(io: IOContext, files: Sequence[File], skip: bool = False) -> int:
    return (await load_table(io, files, skip))[0].records


async def load_table(
    io: IOContext, files: Sequence[File], skip: bool = False, head_start: float = 0.0
) -> tuple[BlockTable, list[File], list[bytes]]:
    """Return the blocks of all files; the files, with the compression that they have; and their samples."""
    block_bytes = planning_block_bytes(sum(file.size for file in files))
    indexes = await load_indexes(io, files, skip, block_bytes, head_start)
    for file, index in zip(files, indexes, strict=True):
        check_count(file, int(index.counts.sum()), skip)
    known = {
        file: replace(file, compression=index.compression) for file, index in zip(files, indexes, strict=True)
    }
    blocks = [FileBlocks(i.offsets, i.counts, i.end, i.compression == "none") for i in indexes]
    return BlockTable.of(blocks), [known[file] for file in files], [index.sample or b"" for index in indexes]


async def load_indexes(
    io: IOContext,
    files: Sequence[File],
    skip: bool = False,
    block_bytes: int = BLOCK_BYTES,
    head_start: float = 0.0,
    sidecars: bool = True,
) -> list[FileIndex]:
    """Return each file's index. Ranks give different values of `head_start` (0 to 1) to start far apart."""
    indexer = _Indexer(io, list(dict.fromkeys(files)), skip, block_bytes, sidecars)
    try:
        await indexer.run(head_start)
    finally:
        io.storage.threads.post(indexer.cache.close)
    return [indexer.found[file] for file in files]


async def sample_of(io: IOContext, file: File) -> bytes:
    """Return the digest by which an index knows its file."""
    return _digest(file, (await _read_samples(io, [file]))[0])


async def _read_samples(io: IOContext, files: Sequence[File]) -> list[list[Buffer]]:
    """Return each file's sampled ranges; or all of a small file, which is one request instead of three."""
    ranges = [
        [(0, file.size)] if 0 < file.size <= _WHOLE_FILE_BYTES else sample_ranges(file.size) for file in files
    ]
    requests = [(file, *extent) for file, extents in zip(files, ranges, strict=True) for extent in extents]
    read = _read_apart if any(file.mount for file in files) else _read_together
    buffers = iter(await read(io, requests))
    return [list(islice(buffers, len(extents))) for extents in ranges]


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


def _digest(file: File, buffers: list[Buffer]) -> bytes:
    if len(buffers) == 1:
        return sample_digest(
            [bytes(buffers[0].data[at : at + size]) for at, size in sample_ranges(file.size)]
        )
    return sample_digest([bytes(buffer.data) for buffer in buffers])


def _parse_entry(entry: bytes, size: int, key: bytes | None) -> FileIndex | None:
    """A cache entry is an index that goes by `key`, and then the sample's digest, which older ones lack."""
    for data, sample in ((entry[:-DIGEST_BYTES], entry[-DIGEST_BYTES:]), (entry, None)):
        if index := parse_index(data, size, key):
            return replace(index, sample=sample)
    return None


class _Indexer:
    """Finds or builds the indexes of some files. Processes that share a cache divide the building."""

    def __init__(
        self, io: IOContext, files: list[File], skip: bool, block_bytes: int, sidecars: bool
    ) -> None:
        self._skip, self._sidecars = skip, sidecars
        self._io, self._files, self._block_bytes = io, files, block_bytes
        self.cache = IndexCache()
        self.found: dict[File, FileIndex] = {}
        self._keys: dict[File, bytes] = {}  # what a cache entry must match
        self._samples: dict[File, bytes] = {}
        self._headers: dict[File, bytes] = {}  # each file's first bytes
        self._files_in = Counter(os.path.dirname(file.address) for file in files if "::" not in file.address)
        self._names: dict[str, set[str] | None] = {}
        self._listing = asyncio.Lock()
        self._left_bytes = self._total_bytes = 0
        self._logged = time.monotonic()

    async def run(self, head_start: float) -> None:
        io = self._io
        # Files are looked up in groups, since an executor call costs more than a small read.
        size = min(max(io.memory.reads.limit // (_GROUPS_AT_ONCE * _WHOLE_FILE_BYTES), 1), _GROUP_FILES)
        groups = [self._files[start : start + size] for start in range(0, len(self._files), size)]
        with io.metrics.waits["read"]:
            await map_parallel(self._look_up, groups, _GROUPS_AT_ONCE)
        missing = [file for file in self._files if file not in self.found]
        self._left_bytes = self._total_bytes = sum(file.size for file in missing)
        first = int(len(missing) * head_start)
        workers = io.files_at_once(missing)
        with RecordReaders(io, workers) as readers:
            rotated = missing[first:] + missing[:first]
            await map_parallel(partial(self._build_unless_claimed, readers), rotated, workers)
            claimed = [file for file in missing if file not in self.found]
            await map_parallel(partial(self._wait_or_build, readers), claimed, workers)

    async def _cached(self, default: T, method: Callable[..., T], *args: Any) -> T:
        try:
            return await self._io.storage.blocking(method, *args)
        except TimeoutError:
            return default

    def _use(self, file: File, index: FileIndex | None) -> bool:
        if index is None or file.compression not in ("auto", index.compression):
            return False
        index = replace(index, sample=self._samples.get(file, index.sample))
        self.found[file] = index if self._block_bytes == BLOCK_BYTES else index.coarsened(self._block_bytes)
        return True

    async def _from_cache(self, files: list[File]) -> list[File]:
        """Use the cache's entries, and return the files that have none that fits."""
        entries = await self._cached([b""] * len(files), lambda: list(map(self.cache.load, files)))
        return [
            file
            for file, entry in zip(files, entries, strict=True)
            if not self._use(file, _parse_entry(entry, file.size, self._keys[file]))
        ]

    async def _look_up(self, files: list[File]) -> None:
        on_mounts = [file for file in files if file.mount and file.size > _WHOLE_FILE_BYTES]
        settled = await map_parallel(self._look_up_unsampled, on_mounts, len(on_mounts))
        done = {file for file, is_settled in zip(on_mounts, settled, strict=True) if is_settled}
        await self._look_up_by_sample([file for file in files if file not in done])

    async def _look_up_unsampled(self, file: File) -> bool:
        """Look for the index of a file on an object store's mount, where a sample can cost 100 MB.

        A cache entry must match the size and the modification time. A sidecar must match the size, and find
        a header where its last block starts, which is cheap to read. Return False if there is an index that
        only the sample can judge.
        """
        self._keys[file] = sample_digest([file.version.encode()])
        entry = await self._cached(b"", self.cache.load, file)
        index = _parse_entry(entry, file.size, self._keys[file])
        if index and self._use(file, index if index.sample else await self._store(file, index)):
            return True
        index = parse_index(await self._sidecar(file), file.size, None) if self._sidecars else None
        if index and index.compression == "none" and index.end == file.size:
            offset = int(index.offsets[-1])
            header = await self._io.storage.read(replace(file), offset, min(HEADER_BYTES, file.size - offset))
            if header_length(header.data) is not None and self._use(file, index):
                return True
        return not (index or _parse_entry(entry, file.size, None))

    async def _look_up_by_sample(self, files: list[File]) -> None:
        samples, unknown = self._samples, []
        for file, buffers in zip(files, await _read_samples(self._io, files), strict=True):
            samples[file] = _digest(file, buffers)
            # A small file was read whole, and its headers are quicker to walk than an index is to find.
            content = buffers[0] if buffers else Buffer(memoryview(b""))
            if len(buffers) > 1 or not self._use(
                file, index_of_content(file, content, self._io.limits.max_record_bytes)
            ):
                unknown.append(file)
                self._keys[file] = sample_digest([samples[file], file.version.encode()])
                self._headers[file] = bytes(content.data[:HEADER_BYTES])

        async def from_sidecar(file: File) -> None:
            self._use(file, parse_index(await self._sidecar(file), file.size, samples[file]))

        if unknown and (uncached := await self._from_cache(unknown)) and self._sidecars:
            await map_parallel(from_sidecar, uncached, 4 if self._io.storage.fast else len(uncached))

    async def _sidecar(self, file: File) -> bytes:
        if split_query(file.address)[1]:
            return b""  # The signature is for the data alone.
        storage, path = self._io.storage, file.address + SIDECAR_SUFFIX
        try:
            if (names := await self._names_beside(path)) is not None and os.path.basename(path) not in names:
                return b""
            sidecar = (await storage.stat([path]))[0]
            usable = sidecar and 0 < sidecar.size <= max(file.size // 16, 4096) and not sidecar.is_folder
            return bytes((await storage.read(sidecar, 0, sidecar.size)).data) if sidecar and usable else b""
        except OSError:
            return b""

    async def _names_beside(self, path: str) -> set[str] | None:
        """List a folder of many files once. A mount answers questions for missing names one at a time."""
        folder = os.path.dirname(path)
        if self._files_in[folder] < 4 or scheme_of(folder).web:  # A web server's listing proves nothing.
            return None
        async with self._listing:
            if folder not in self._names:
                self._names[folder] = None
                with contextlib.suppress(OSError):
                    entries = await self._io.storage.entries(folder)
                    self._names[folder] = {os.path.basename(entry.path) for entry in entries}
        return self._names[folder]

    async def _build_unless_claimed(self, readers: RecordReaders, file: File) -> bool:
        if not await self._cached(True, self.cache.claim, file):
            return False
        if await self._from_cache([file]):
            await self._build(readers, file)
        self._io.storage.threads.post(self.cache.release, file)
        self._note_progress(file)
        return True

    async def _wait_or_build(self, readers: RecordReaders, file: File) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS + file.size / _PATIENCE_BYTES_PER_SECOND
        while not await self._build_unless_claimed(readers, file):
            if time.monotonic() > deadline:  # The other process may be alive but stuck.
                return await self._build(readers, file)
            await asyncio.sleep(_POLL_SECONDS)

    async def _build(self, readers: RecordReaders, file: File) -> None:
        try:
            index = await build_index(self._io, readers, file, header=self._headers.get(file))
        except DataLossError:
            if not self._skip:
                raise
            # It is not stored, or a later run that does not skip would miss the damage.
            index = await build_index(self._io, readers, file, skip=True)
            self._use(file, replace(index, sample=await self._sample(file)))
        else:
            self._use(file, await self._store(file, index))

    async def _store(self, file: File, index: FileIndex) -> FileIndex:
        sample = await self._sample(file)
        await self._cached(None, self.cache.store, file, index.to_bytes(file.size, self._keys[file]) + sample)
        return replace(index, sample=sample)

    async def _sample(self, file: File) -> bytes:
        return self._samples.get(file) or await sample_of(self._io, file)

    def _note_progress(self, file: File) -> None:
        self._left_bytes -= file.size
        if time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            logger.warning(  # A warning, because a job that is silent for minutes looks hung.
                "indexing: %d of %d files, %.0f of %.0f MB; `aiotfrec index` saves this wait",
                len(self.found),
                len(self._files),
                (self._total_bytes - self._left_bytes) / 1e6,
                self._total_bytes / 1e6,
            )
