"""Building one file's index from its headers."""

import contextlib

from .._format.framing.frames import FRAME_BYTES, HEADER_BYTES, Buffer, header_length, scan
from .._format.framing.index import FileIndex, IndexBuilder
from .._format.framing.records import Chunk
from .._io.context import IOContext
from .._io.metrics import log_skip
from .._io.records import RecordReaders
from .._options import KIB, MIB
from .._storage.files import File

_FAST_HOP_BYTES, _SLOW_HOP_BYTES = 512 * KIB, 4 * MIB  # what reading on gets in the time of one more request


def index_of_content(file: File, content: Buffer, max_record_bytes: int) -> FileIndex | None:
    """Index a file that is in memory whole, if it is uncompressed and its headers are sound."""
    if file.compression not in ("auto", "none"):
        return None
    verified = content.ahead if content.ahead and content.ahead[0][0] == 0 else None
    starts, end, _ = verified or scan(content.data, 0, max_record_bytes, check_payloads=False)
    if end != file.size:
        return None
    builder = IndexBuilder()
    builder.add_many(0, starts)
    return builder.finish("none", end)


async def build_index(
    io: IOContext, readers: RecordReaders, file: File, header: bytes | None = None, skip: bool = False
) -> FileIndex:
    """Walk a file's headers. With `skip`, each damaged range takes the place of one record.

    Large records are hopped over instead of being read. `header` is the file's first, if that is at hand.
    """
    builder, offset, record = IndexBuilder(), 0, 0
    may_hop = file.compression in ("auto", "none") and not skip  # Skipping must see the payloads too.
    if may_hop and header is None and _is_large(io, file):
        header = bytes((await io.storage.read(file, 0, HEADER_BYTES)).data)
    if may_hop and header and header_length(header) is not None:
        file = file.with_compression("none")
        offset, record = await _hop(io, file, header, builder)
    with contextlib.closing(readers.open(file, offset, record, skip=skip, check_payloads=skip)) as reader:
        while piece := await reader.next():
            if isinstance(piece, Chunk):
                builder.add_many(piece.base, piece.starts)
            elif piece.end > piece.offset:
                builder.add(piece.offset)
            else:  # The compressed stream broke between two records, so there is no place to keep.
                log_skip(piece)
                io.metrics.skipped += 1
        return builder.finish(reader.compression, reader.offset)


def _hop_bytes(io: IOContext, file: File) -> int:
    return file.mount.hop_bytes if file.mount else _FAST_HOP_BYTES if io.storage.fast else _SLOW_HOP_BYTES


def _is_large(io: IOContext, file: File) -> bool:
    """Say whether one wasted hop would be a small part of reading the file."""
    return file.size >= 8 * _hop_bytes(io, file)


async def _hop(io: IOContext, file: File, header: bytes, builder: IndexBuilder) -> tuple[int, int]:
    """Go from header to header while that pays. Return the offset and number of the first record not added.

    Anything unusual ends it, and is left to the ordinary reader, which reads again and words the error.
    """
    hop_bytes, credit = _hop_bytes(io, file), int(_is_large(io, file))
    offset = record = 0
    while (length := header_length(header)) is not None and length <= io.limits.max_record_bytes:
        end = offset + length + FRAME_BYTES
        # Go by the average so far. A large file gets one hop's credit, for a small first record.
        if end > file.size or (record + 1 - credit) * hop_bytes > end:
            break
        builder.add(offset)
        offset, record = end, record + 1
        size = min(HEADER_BYTES, file.size - offset)
        header = bytes((await io.storage.read(file, offset, size)).data) if size else b""
    return offset, record
