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

from .._errors import DataLossError
from .._format.framing.frames import HEADER_BYTES, Buffer, header_length
from .._format.framing.index import (
    DIGEST_BYTES,
    SIDECAR_SUFFIX,
    FileIndex,
    parse_index,
    sample_digest,
)
from .._io.context import IOContext
from .._io.records import RecordReaders, check_count
from .._options import BLOCK_BYTES
from .._order.blocks import BlockTable, FileBlocks, planning_block_bytes
from .._storage.files import File
from .._storage.urls import scheme_of, split_query
from .._tasks.parallel import map_parallel
from .index_builder import build_index, index_of_content
from .index_cache import IndexCache
from .index_progress import report_progress
from .index_sample import WHOLE_FILE_BYTES, Sampler, digest_of, read_samples

T = TypeVar("T")

_GROUP_ENTRIES, _GROUP_FILES, _GROUPS_AT_ONCE = 1024, 64, 4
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
        if file.records is not None:
            check_count(file, index.records, skip)
    known = {
        file: file.with_compression(index.compression) for file, index in zip(files, indexes, strict=True)
    }
    blocks = [FileBlocks(i.offsets, i.counts, i.end, i.compression == "none") for i in indexes]
    return BlockTable.of(blocks), [known[file] for file in files], [index.sample for index in indexes]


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


def _listed_key(file: File) -> bytes | None:
    """Return what a cache entry goes by, if the listing says enough. A query may pick the content."""
    if (stamp := file.stamp) and (file.backend.local or not split_query(file.address)[1]):
        return sample_digest([os.fsencode(file.backend.endpoint + stamp)])
    return None


def _as_copy(key: bytes) -> bytes:
    """Return the key of an entry that came from a sidecar, which must not be what replaces a bad one."""
    return key[::-1]


def _parse_entry(entry: bytes, size: int, key: bytes | None) -> FileIndex | None:
    """A cache entry is an index that goes by `key`, and then the sample's digest, which older ones lack."""
    return parse_index(entry[:-DIGEST_BYTES], size, key, entry[-DIGEST_BYTES:]) or parse_index(
        entry, size, key, b""
    )


class _Indexer:
    """Finds or builds the indexes of some files. Processes that share a cache divide the building."""

    def __init__(
        self, io: IOContext, files: list[File], skip: bool, block_bytes: int, sidecars: bool
    ) -> None:
        self._skip, self._sidecars = skip, sidecars
        self._io, self._files, self._block_bytes = io, files, block_bytes
        self.cache = IndexCache()
        self.found: dict[File, FileIndex] = {}
        self._samples: dict[File, bytes] = {}
        self._headers: dict[File, bytes] = {}  # each file's first bytes
        self._files_in = Counter[str]()
        self._names: dict[str, set[str] | None] = {}
        self._listing = asyncio.Lock()

    async def run(self, head_start: float) -> None:
        with self._io.metrics.waits["read"]:
            # In turn: beside the parsing of one group, each call for the next would wait for the GIL.
            parts = [await self._from_cache(group) for group in _groups(self._files, _GROUP_ENTRIES)]
        if unknown := [file for part in parts for file in part]:
            reporter = self._io.tasks.spawn(report_progress(self._io, unknown, self.found), "progress")
            try:
                await self._find_or_build(unknown, head_start)
            finally:
                reporter.cancel()

    async def _find_or_build(self, files: list[File], head_start: float) -> None:
        io = self._io
        self._files_in.update(os.path.dirname(file.address) for file in files if "::" not in file.address)
        # Files are looked up in groups, since an executor call costs more than a small read.
        size = min(max(io.memory.reads.limit // (_GROUPS_AT_ONCE * WHOLE_FILE_BYTES), 1), _GROUP_FILES)
        with io.metrics.waits["read"]:
            await map_parallel(self._look_up, _groups(files, size), _GROUPS_AT_ONCE)
        missing = [file for file in files if file not in self.found]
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

    def _key(self, file: File) -> bytes | None:
        """Return what a file's cache entry must match, if that is known by now."""
        return _listed_key(file) or self._sampled_key(file)

    def _sampled_key(self, file: File) -> bytes | None:
        return sample_digest([self._samples[file], file.version.encode()]) if file in self._samples else None

    async def _entries(self, files: list[File]) -> list[bytes]:
        return await self._cached([b""] * len(files), lambda: list(map(self.cache.load, files)))

    async def _from_cache(self, files: list[File]) -> list[File]:
        """Use the entries that fit without a read of their files, and return the other files."""
        left = []
        for file, entry in zip(files, await self._entries(files), strict=True):
            index = None
            if entry and (key := self._key(file)):
                index = _parse_entry(entry, file.size, key)
                if self._sidecars and not index:
                    index = _parse_entry(entry, file.size, _as_copy(key))
            if not (index and index.sample and self._use(file, index)):
                left.append(file)
        return left

    async def _look_up(self, files: list[File]) -> None:
        """Look for indexes that need a read of their files, and keep them in the cache, which saves that."""
        entries = dict(zip(files, await self._entries(files), strict=True))
        on_mounts = [file for file in files if file.mount and file.size > WHOLE_FILE_BYTES]
        indexes: dict[File, tuple[FileIndex, bool]] = {}

        def take(file: File, index: FileIndex | None, is_copy: bool = False) -> bool:
            if index and file.compression in ("auto", index.compression):
                indexes[file] = index, is_copy
            return file in indexes

        async def needs_no_sample(file: File) -> bool:
            """On an object store's mount a sample can cost 100 MB, so it is read only to judge an index."""
            if take(file, _parse_entry(entries[file], file.size, _listed_key(file))):
                return True
            index = parse_index(await self._sidecar(file), file.size, None)
            if index and await self._last_block_fits(file, index) and take(file, index, True):
                return True
            return not (index or _parse_entry(entries[file], file.size, None))

        async def from_sidecar(file: File) -> None:
            take(file, parse_index(await self._sidecar(file), file.size, self._samples[file]), True)

        settled = dict(
            zip(on_mounts, await map_parallel(needs_no_sample, on_mounts, len(on_mounts)), strict=True)
        )
        sampled = [file for file in files if not settled.get(file)]
        for file, buffers in zip(sampled, await read_samples(self._io, sampled), strict=True):
            self._samples[file] = digest_of(file, buffers)
            # A small file was read whole, and its headers are quicker to walk than an index is to find.
            content = buffers[0] if buffers else Buffer(memoryview(b""))
            if len(buffers) > 1 or not take(
                file, index_of_content(file, content, self._io.limits.max_record_bytes)
            ):
                self._headers[file] = bytes(content.data[:HEADER_BYTES])
                take(file, _parse_entry(entries[file], file.size, self._sampled_key(file)))
        rest = [file for file in sampled if file not in indexes]
        await map_parallel(from_sidecar, rest, 4 if self._io.storage.fast else len(rest))
        await self._store(indexes)

    async def _last_block_fits(self, file: File, index: FileIndex) -> bool:
        """Say whether there is a header where the last block should start, which is cheap to read."""
        if index.compression != "none" or index.end != file.size:
            return False
        offset = int(index.offsets[-1])
        header = await self._io.storage.read(replace(file), offset, min(HEADER_BYTES, file.size - offset))
        return header_length(header.data) is not None

    async def _sidecar(self, file: File) -> bytes:
        if not self._sidecars or split_query(file.address)[1]:  # A signature is for the data alone.
            return b""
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
        return True

    async def _wait_or_build(self, readers: RecordReaders, file: File) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS + file.size / _PATIENCE_BYTES_PER_SECOND
        while not await self._build_unless_claimed(readers, file):
            if time.monotonic() > deadline:  # The other process may be alive but stuck.
                return await self._build(readers, file)
            await asyncio.sleep(_POLL_SECONDS)

    async def _build(self, readers: RecordReaders, file: File) -> None:
        sampler, is_sound = Sampler(self._io, file), True
        with sampler:
            try:
                index = await build_index(self._io, readers, file, header=self._headers.get(file))
            except DataLossError:
                if not self._skip:
                    raise
                index, is_sound = await build_index(self._io, readers, file, skip=True), False
        index = replace(index, sample=self._samples.get(file) or await sampler.digest())
        if is_sound:
            await self._store({file: (index, False)})
        else:  # It is not stored, or a later run that does not skip would miss the damage.
            self._use(file, index)

    async def _store(self, indexes: dict[File, tuple[FileIndex, bool]]) -> None:
        """Use indexes, and keep them in the cache. Each comes with whether it is from a sidecar."""
        entries = []
        for file, (found, is_copy) in indexes.items():
            sample = self._samples.get(file) or found.sample or await Sampler(self._io, file).digest()
            self._use(file, index := replace(found, sample=sample))
            # On a fast disk, a sidecar is as quick as its copy would be.
            if (key := self._key(file)) and not (is_copy and self._io.storage.fast):
                entries.append(
                    (file, index.to_bytes(file.size, _as_copy(key) if is_copy else key) + index.sample)
                )
        if entries:
            await self._cached(None, self.cache.store, entries)


def _groups(files: list[File], size: int) -> list[list[File]]:
    return [files[start : start + size] for start in range(0, len(files), size)]
