"""Getting each file's index: from the cache, from a sidecar, or by reading the file."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from .._errors import DataLossError, logger
from .._format.index import SIDECAR_SUFFIX, FileIndex, IndexBuilder, parse_index, sample_digest, sample_ranges
from .._format.records import Chunk
from .._io.context import IOContext
from .._io.metrics import log_skip
from .._io.records import RecordReaders
from .._options import BLOCK_BYTES
from .._order.blocks import BlockTable, FileBlocks, planning_block_bytes
from .._storage.files import File, split_query
from .._storage.index_cache import IndexCache
from .._tasks.parallel import map_parallel

T = TypeVar("T")

_LOG_SECONDS = 10.0
_POLL_SECONDS = 0.05
# Another process that holds a claim gets this long, and a second for each 5 MB.
_PATIENCE_SECONDS, _PATIENCE_BYTES_PER_SECOND = 30.0, 5e6


async def count_records(io: IOContext, files: Sequence[File], skip: bool = False) -> int:
    return (await load_table(io, files, skip))[0].records


async def load_table(
    io: IOContext, files: Sequence[File], skip: bool = False, head_start: float = 0.0
) -> tuple[BlockTable, list[File]]:
    """Return the blocks of all files, and the files with the compression that their indexes record."""
    block_bytes = planning_block_bytes(sum(file.size for file in files))
    indexes = await load_indexes(io, files, skip, block_bytes, head_start)
    known = {
        file: replace(file, compression=index.compression) for file, index in zip(files, indexes, strict=True)
    }
    blocks = [FileBlocks(i.offsets, i.counts, i.end, i.compression == "none") for i in indexes]
    return BlockTable.of(blocks), [known[file] for file in files]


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
    storage = io.storage
    storage.hold(file)
    try:
        pieces = await storage.read_many([(file, *extent) for extent in sample_ranges(file.size)])
    finally:
        storage.release(file)
    for piece in pieces:
        if isinstance(piece, Exception):
            raise piece
    return sample_digest([bytes(piece.data) for piece in pieces if not isinstance(piece, Exception)])


async def build_index(io: IOContext, readers: RecordReaders, file: File, skip: bool = False) -> FileIndex:
    """Walk a file's headers. With `skip`, each damaged range takes the place of one record."""
    builder = IndexBuilder()
    with contextlib.closing(readers.open(file, skip=skip, check_payloads=skip)) as reader:
        while piece := await reader.next():
            if isinstance(piece, Chunk):
                builder.add_many(piece.base, piece.starts)
            elif piece.end > piece.offset:
                builder.add(piece.offset)
            else:  # The compressed stream broke between two records, so there is no place to keep.
                log_skip(piece)
                io.metrics.skipped += 1
        return builder.finish(reader.compression, reader.offset)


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
        self._files_in = Counter(os.path.dirname(file.address) for file in files if "::" not in file.address)
        self._names: dict[str, set[str] | None] = {}
        self._listing = asyncio.Lock()
        self._left_bytes = self._total_bytes = 0
        self._logged = time.monotonic()

    async def run(self, head_start: float) -> None:
        io = self._io
        with io.metrics.waits["read"]:
            await map_parallel(self._look_up, self._files, 4 if io.storage.fast else io.limits.readers)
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
        self.found[file] = index if self._block_bytes == BLOCK_BYTES else index.coarsened(self._block_bytes)
        return True

    async def _from_cache(self, file: File) -> bool:
        return self._use(
            file, parse_index(await self._cached(b"", self.cache.load, file), file.size, self._keys[file])
        )

    async def _look_up(self, file: File) -> None:
        sample = await sample_of(self._io, file)
        self._keys[file] = sample_digest([sample, file.version.encode()])
        if not await self._from_cache(file) and self._sidecars:
            self._use(file, parse_index(await self._sidecar(file), file.size, sample))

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
        if self._files_in[folder] < 4 or folder.startswith("http"):  # A web server's listing proves nothing.
            return None
        async with self._listing:
            if folder not in self._names:
                self._names[folder] = None
                with contextlib.suppress(OSError):
                    self._names[folder] = set(map(os.path.basename, await self._io.storage.children(folder)))
        return self._names[folder]

    async def _build_unless_claimed(self, readers: RecordReaders, file: File) -> bool:
        if not await self._cached(True, self.cache.claim, file):
            return False
        if not await self._from_cache(file):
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
            index = await build_index(self._io, readers, file)
        except DataLossError:
            if not self._skip:
                raise
            # It is not stored, or a later run that does not skip would miss the damage.
            self._use(file, await build_index(self._io, readers, file, skip=True))
        else:
            self._use(file, index)
            await self._cached(None, self.cache.store, file, index.to_bytes(file.size, self._keys[file]))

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
