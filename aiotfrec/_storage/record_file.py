"""Writing TFRecord files and sets of shards. Everything here blocks."""

import contextlib
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from .._errors import logger
from .._format.frames import FRAME_BYTES, HEADER_BYTES, frame
from .._format.index import SIDECAR_SUFFIX, FileIndex, IndexBuilder, sample_digest, sample_ranges
from .._format.inflate import WINDOW_BITS
from .._format.records import Chunk
from .._options import MIB, compression_name, whole_number
from . import names
from .atomic import LocalDestination, local_path
from .files import public
from .outputs import Destination, Output, write_small
from .upload import RemoteDestination

_BUFFER_BYTES = MIB
_DEFAULT_SHARD_BYTES = 256 * MIB


def writing_compression(path: str, compression: str) -> str:
    name = compression_name(compression)
    return names.compression_of_suffix(path) if name == "auto" else name


def destination_of(path: str, storage_options: Mapping[str, Any] | None) -> Destination:
    """Return where the file at `path` and its neighbours go. This does no I/O. Close the result."""
    return RemoteDestination(path, storage_options) if local_path(path) is None else LocalDestination(path)


class RecordFile:
    """Writes one TFRecord file, and its sidecar if `index`.

    `add` frames, then `finish` and `publish`; or `discard`. After a failed write it cannot be finished.
    """

    def __init__(
        self,
        destination: Destination,
        path: str,
        compression: str,
        index: bool = False,
        provisional: bool = False,
    ) -> None:
        self._destination, self._path, self._compression = destination, path, compression
        self._file = destination.create(path, provisional)
        self._deflater = None if compression == "none" else zlib.compressobj(wbits=WINDOW_BITS[compression])
        self._buffer = bytearray()
        self._indexer = IndexBuilder() if index else None
        self._index: FileIndex | None = None
        self._broken = False
        self._forgotten = weakref.finalize(
            self, _never_closed, self._file, public(path), self._buffer, self._deflater, os.getpid()
        )
        self.size = 0  # before compression
        self._stored_bytes = 0

    def add(self, framed: bytes) -> None:
        if self._indexer:
            self._indexer.add(self.size)
        self._append(framed)

    def add_chunk(self, chunk: Chunk) -> None:
        if self._indexer:
            self._indexer.add_many(self.size - int(chunk.starts[0]), chunk.starts)
        self._append(chunk.data[chunk.offset - chunk.base : chunk.stop])

    def _append(self, framed: bytes | memoryview) -> None:
        self.size += len(framed)
        self._buffer += framed
        if len(self._buffer) >= _BUFFER_BYTES:
            self.flush(zlib.Z_NO_FLUSH)

    def flush(self, mode: int = zlib.Z_SYNC_FLUSH) -> None:
        if self._broken:
            raise OSError(f"{public(self._path)} is incomplete, because an earlier write failed")
        self._broken = True  # unless this gets to its end
        deflater = self._deflater
        data = deflater.compress(self._buffer) + deflater.flush(mode) if deflater else self._buffer
        self._file.write(data)
        self._stored_bytes += len(data)
        self._buffer.clear()
        self._broken = False

    def finish(self) -> None:
        self.flush(zlib.Z_FINISH)
        self._file.finish()
        self._index = self._indexer.finish(self._compression, self.size) if self._indexer else None
        self._deflater = self._indexer = None
        self._forgotten.detach()  # It would keep the deflater's memory; whoever finishes also publishes.

    def publish(self, path: str | None = None) -> None:
        sidecar, size = (path or self._path) + SIDECAR_SUFFIX, self._stored_bytes
        with contextlib.suppress(OSError):  # It describes the file that is about to be replaced.
            self._destination.remove(sidecar)
        sample = self._file.publish(path, sample_ranges(size) if self._index else ())
        if self._index:
            write_small(self._destination, sidecar, self._index.to_bytes(size, sample_digest(sample)))

    def retract(self) -> None:
        self._file.retract()

    def discard(self) -> None:
        self._forgotten.detach()
        self._file.discard()


def _never_closed(file: Output, path: str, buffer: bytearray, deflater: Any, pid: int) -> None:
    """Whether the caller was done is unknown, so the records never get the file's name."""
    if os.getpid() == pid:
        with contextlib.suppress(OSError, ValueError, zlib.error):
            file.write(deflater.compress(buffer) + deflater.flush() if deflater else buffer)
        kept = file.abandon()
        fate = f"are in {kept}" if kept else "were dropped"
        logger.warning("the writer of %s was never closed, so its records %s", path, fate)


class ShardSet:
    """Writes records as numbered shards, which keep their order when read by name.

    `add` payloads and `close`; then, however that went, `discard` what is left.
    """

    def __init__(
        self,
        destination: Destination,
        prefix: str,
        num_shards: int | None,
        max_bytes: int | None,
        index: bool,
        compression: str,
        rows: int | None,
    ) -> None:
        """`rows` is their number, if that is known."""
        if num_shards is not None and max_bytes is not None:
            raise ValueError("give num_shards or max_bytes, not both")
        self._count = None if num_shards is None else whole_number("num_shards", num_shards, 1)
        self._max_bytes = (
            _DEFAULT_SHARD_BYTES if max_bytes is None else whole_number("max_bytes", max_bytes, 1)
        )
        if not os.path.basename(prefix):
            raise ValueError(f"prefix must end in a name, such as {os.path.join(prefix, 'train')!r}")
        self._compression, self._index = writing_compression(prefix, compression), index
        self._stem, suffix = names.split_suffix(prefix)
        self._suffix = suffix or ".tfrecord" + {"none": "", "gzip": ".gz", "zlib": ".zz"}[self._compression]
        self._destination, self._rows, self._added = destination, rows, 0
        self._files: list[RecordFile] = []
        self._spool: IO[bytes] | None = None

    def add(self, payloads: Iterable[bytes]) -> None:
        for framed in map(frame, payloads):
            if self._count and self._count > 1 and self._rows is None:
                # Equal shards need the number of rows, so until that is known they wait on the disk.
                if not self._spool:
                    self._destination.make_folder()
                    self._spool = self._destination.temporary_file()
                self._spool.write(framed)
                self._added += 1
            else:
                self._place(framed)

    def close(self) -> list[str]:
        if self._spool:
            self._rows, self._added = self._added, 0
            with self._spool as spool:
                for framed in _frames(spool):
                    self._place(framed)
        while len(self._files) < (self._count or 1):
            self._next_file()
        self._files[-1].finish()
        total = len(self._files)
        paths = [names.shard_name(self._stem, number, total, self._suffix) for number in range(total)]
        try:
            for file, path in zip(self._files, paths, strict=True):
                file.publish(path)
        except BaseException:
            for file in self._files:  # With the rest of an older set, they would pass for a whole one.
                file.retract()
            raise
        self._files.clear()
        with contextlib.suppress(OSError):  # A login that may write need not be allowed to list.
            self._warn_of_older_sets(paths)
        return paths

    def discard(self) -> None:
        for file in self._files:
            file.discard()
        self._destination.close()
        if self._spool:
            self._spool.close()

    def _place(self, framed: bytes) -> None:
        if self._count:
            wanted = 1 + min(self._added * self._count // max(self._rows or 0, self._count), self._count - 1)
            full = len(self._files) < wanted
        else:
            full = not self._files or self._files[-1].size + len(framed) > self._max_bytes
        if full:
            self._next_file()
        self._files[-1].add(framed)
        self._added += 1

    def _next_file(self) -> None:
        if self._files:
            self._files[-1].finish()
        else:
            self._destination.make_folder()
        path = names.shard_name(self._stem, len(self._files), self._count or 0, self._suffix)
        self._files.append(
            RecordFile(self._destination, path, self._compression, self._index, provisional=not self._count)
        )

    def _warn_of_older_sets(self, paths: list[str]) -> None:
        ours, stem = set(map(os.path.basename, paths)), os.path.basename(self._stem)
        sets = names.shard_sets(name for name in self._destination.names() if not names.is_ours(name))
        older = [
            name
            for key, found in sets.items()
            if key[0] == stem
            for name in found.values()
            if name not in ours
        ]
        if older:
            logger.warning(
                "older shards of %s remain, and a glob would read them too: %s",
                public(self._stem),
                names.listed(sorted(older)),
            )


def _frames(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while header := file.read(HEADER_BYTES):
        yield header + file.read(int.from_bytes(header[:8], "little") + FRAME_BYTES - HEADER_BYTES)
