"""Writing one TFRecord file. Everything here blocks."""

import contextlib
import os
import re
import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import logger
from .._format.framing.frames import frame
from .._format.framing.index import SIDECAR_SUFFIX, FileIndex, IndexBuilder, sample_digest, sample_ranges
from .._format.framing.inflate import WINDOW_BITS
from .._listing import names
from .._options import MIB, compression_name
from .._storage.urls import local_path, public, scheme_of
from .atomic import LocalDestination
from .hub import HubDestination
from .outputs import Destination, Output
from .upload import RemoteDestination

_BUFFER_BYTES = MIB
_OTHER_COMPRESSIONS = re.compile(r"\.(7z|br|brotli|bz2|bzip2|lz[4o]?|lzma|snappy|sz|xz|zip|zstd?)$", re.I)
_URL_AS_PATH = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/(?!/)")


def writing_compression(path: str, compression: str) -> str:
    name = compression_name(compression)
    if name != "none" and (suffix := _OTHER_COMPRESSIONS.search(path)):
        raise ValueError(
            f"{public(path)}: a TFRecord file cannot be compressed as {suffix[0]}; "
            "end the name in .gz for gzip, .zz for zlib, or .tfrecord for no compression"
        )
    return names.compression_of_suffix(path) if name == "auto" else name


def destination_of(path: str, storage_options: Mapping[str, Any] | None) -> Destination:
    """Return where the file at `path` and its neighbours go. This does no I/O. Close the result."""
    if mangled := _URL_AS_PATH.match(path):
        raise ValueError(f"a {mangled[1]}:// URL has lost a slash, as it does in a Path; give it as a str")
    if local_path(path) is not None:
        return LocalDestination(path)
    return (HubDestination if scheme_of(path).commits else RemoteDestination)(path, storage_options)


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
        self._forgotten: weakref.finalize[..., RecordFile] | None = None
        self.size = 0  # before compression
        self._stored_bytes = 0

    def warn_if_forgotten(self) -> None:
        self._forgotten = weakref.finalize(
            self, _never_closed, self._file, public(self._path), self._buffer, self._deflater, os.getpid()
        )

    def add(self, framed: bytes) -> None:
        if self._indexer:
            self._indexer.add(self.size)
        self._append(framed)

    def add_frames(self, frames: memoryview, offsets: NDArray[np.int64]) -> None:
        """Add the records between the first and the last of `offsets`."""
        first, end = int(offsets[0]), int(offsets[-1])
        if self._indexer:
            self._indexer.add_many(self.size - first, offsets[:-1])
        for start in range(first, end, _BUFFER_BYTES):
            self._append(frames[start : min(start + _BUFFER_BYTES, end)])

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
        if self._forgotten:
            self._forgotten.detach()

    def rename(self, path: str) -> None:
        self._path = path
        self._file.rename(path)

    def publish(self) -> None:
        hub = self._destination if isinstance(self._destination, HubDestination) else None
        with hub.one_commit() if hub else contextlib.nullcontext():
            self._publish()

    def _publish(self) -> None:
        sidecar, size = self._path + SIDECAR_SUFFIX, self._stored_bytes
        with contextlib.suppress(OSError):  # It describes the file that is about to be replaced.
            self._destination.remove(sidecar)
        sample = self._file.publish(sample_ranges(size) if self._index else ())
        if self._index:
            self._destination.write_small(sidecar, self._index.to_bytes(size, sample_digest(sample)))

    def discard(self) -> None:
        if self._forgotten:
            self._forgotten.detach()
        self._file.discard()


class OneFile:
    """A `RecordFile` with a destination of its own. It is created by the thread that first uses it."""

    def __init__(self, path: str, compression: str, storage_options: Mapping[str, Any] | None) -> None:
        self._path, self._compression = path, writing_compression(path, compression)
        self.destination = destination_of(path, storage_options)
        self._file: RecordFile | None = None

    def get(self) -> RecordFile:
        if not self._file:
            self.destination.make_folder()
            self._file = RecordFile(self.destination, self._path, self._compression)
            self._file.warn_if_forgotten()
        return self._file

    def add(self, payloads: list[bytes]) -> None:
        records = self.get()
        for payload in payloads:
            records.add(frame(payload))

    def complete(self) -> None:
        self.get().finish()
        self.get().publish()
        self._file = None

    def discard(self) -> None:
        """Drop the file, unless it is complete, and let go of the destination."""
        try:
            if self._file:
                self._file.discard()
        finally:
            self.destination.close()


def _never_closed(file: Output, path: str, buffer: bytearray, deflater: Any, pid: int) -> None:
    """Whether the caller was done is unknown, so the records never get the file's name."""
    if os.getpid() == pid:
        with contextlib.suppress(OSError, ValueError, zlib.error):
            file.write(deflater.compress(buffer) + deflater.flush() if deflater else buffer)
        kept = file.abandon()
        fate = f"are in {kept}" if kept else "were dropped"
        logger.warning("the writer of %s was never closed, so its records %s", path, fate)
