"""The block table of one file, and its stored form. docs/shuffling.md gives the format."""

import hashlib
import struct
from dataclasses import dataclass, field, replace

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from ..._options import BLOCK_BYTES

SIDECAR_SUFFIX = ".aioidx"
VERSION = 1

SIDECAR_MAGIC = b"AIOTFIDX"
_HEADER = struct.Struct("<8sIIQQ16sQ")  # magic, version, compression, size, end, sample, blocks
SIDECAR_HEADER_BYTES = _HEADER.size
_COMPRESSIONS = ("none", "gzip", "zlib")
_SAMPLE_BYTES = 4096
DIGEST_BYTES = 16


def sample_ranges(size: int) -> list[tuple[int, int]]:
    """Return the (offset, size) ranges of a file that go into its sample."""
    if size <= 16 * _SAMPLE_BYTES:
        return [(0, size)] if size else []
    return [(offset, _SAMPLE_BYTES) for offset in (0, (size - _SAMPLE_BYTES) // 2, size - _SAMPLE_BYTES)]


def sample_digest(pieces: list[bytes]) -> bytes:
    return hashlib.blake2b(b"".join(pieces), digest_size=DIGEST_BYTES).digest()


@dataclass(slots=True)  # Never changed; `frozen` would slow a start among many files.
class FileIndex:
    """One file's index: for each block, its first record's offset and its number of records."""

    compression: str
    offsets: NDArray[np.int64]
    counts: NDArray[np.int64]
    end: int  # the size after inflating
    sample: bytes = b""  # the digest by which it knows its file

    @property
    def records(self) -> int:
        return int(self.counts.sum())

    def coarsened(self, block_bytes: int) -> "FileIndex":
        """Merge the blocks into ones of `block_bytes`, which is a multiple of theirs."""
        if not len(self.offsets):
            return self
        firsts = np.flatnonzero(np.diff(self.offsets // block_bytes, prepend=-1))
        return replace(self, offsets=self.offsets[firsts], counts=np.add.reduceat(self.counts, firsts))

    def to_bytes(self, size: int, sample: bytes) -> bytes:
        compression = _COMPRESSIONS.index(self.compression)
        body = _HEADER.pack(SIDECAR_MAGIC, VERSION, compression, size, self.end, sample, len(self.offsets))
        body += self.offsets.astype("<u8").tobytes() + self.counts.astype("<u4").tobytes()
        return body + crc32c(body).to_bytes(4, "little")


def indexed_size(header: bytes) -> int | None:
    """Return the size of the file that a stored index was made for, as its header says, unchecked."""
    return _HEADER.unpack(header)[3] if len(header) == _HEADER.size else None


def parse_index(data: bytes, size: int, key: bytes | None, sample: bytes | None = None) -> FileIndex | None:
    """Return None if the index is broken, of an unknown version, or not for this size and key (if any).

    A sidecar's key is its file's sample. Where it is something else, give the `sample`.
    """
    if len(data) < _HEADER.size + 4 or crc32c(data[:-4]) != int.from_bytes(data[-4:], "little"):
        return None
    magic, version, compression, its_size, end, its_key, blocks = _HEADER.unpack_from(data)
    if (magic, version, its_size, its_key) != (SIDECAR_MAGIC, VERSION, size, key or its_key):
        return None
    if compression >= len(_COMPRESSIONS) or len(data) != _HEADER.size + 12 * blocks + 4:
        return None
    offsets = np.frombuffer(data, "<i8", blocks, _HEADER.size).astype(np.int64)
    counts = np.frombuffer(data, "<u4", blocks, _HEADER.size + 8 * blocks).astype(np.int64)
    if not ((offsets.item(0) == 0 and offsets.item(-1) < end and counts.item(0)) if blocks else end == 0):
        return None
    if blocks > 1 and ((counts == 0).any() or (offsets[1:] <= offsets[:-1]).any()):
        return None
    return FileIndex(_COMPRESSIONS[compression], offsets, counts, end, its_key if sample is None else sample)


@dataclass(slots=True)
class IndexBuilder:
    """Builds a `FileIndex` from the offsets of a file's records, given in order."""

    _offsets: list[int] = field(default_factory=list)
    _counts: list[int] = field(default_factory=list)

    def add(self, offset: int, count: int = 1) -> None:
        """Add `count` records that start in one block, the first at `offset`."""
        if self._offsets and self._offsets[-1] // BLOCK_BYTES == offset // BLOCK_BYTES:
            self._counts[-1] += count
        else:
            self._offsets.append(offset)
            self._counts.append(count)

    def add_many(self, base: int, starts: NDArray[np.int64]) -> None:
        first = 0
        while first < len(starts):
            offset = base + int(starts[first])
            last = int(starts.searchsorted((offset // BLOCK_BYTES + 1) * BLOCK_BYTES - base))
            self.add(offset, last - first)
            first = last

    def finish(self, compression: str, end: int) -> FileIndex:
        return FileIndex(
            compression, np.array(self._offsets, np.int64), np.array(self._counts, np.int64), end
        )
