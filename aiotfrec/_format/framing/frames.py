"""The frame around each record: length (8 bytes), its checksum (4), payload, its checksum (4)."""

import re
import struct
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from ..._native import backend, kernels
from .bulk_crc import MASK_DELTA, bulk_crc_matches

HEADER_BYTES = 12
FRAME_BYTES = 16  # header and footer

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_BULK_BYTES = 256 * 1024  # In less, getting the GIL back takes longer than a bulk CRC saves.
_SEARCH_BYTES, _SEARCH_TRIES = 256 * 1024, 200  # for the first header of a bulk CRC
# The top of a length below 2^40, except in a run of zeros, which is never a header.
_MAYBE_HEADER = re.compile(rb"\x00\x00\x00(?!\x00\x00\x00\x00)")


class Stop(IntEnum):
    """Why a scan stopped. The values are those of `tfr_status`."""

    END = 0
    PARTIAL = 1
    BAD_LENGTH = 2
    BAD_PAYLOAD = 3
    TOO_LARGE = 4


def mask(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + MASK_DELTA) & 0xFFFFFFFF


def _checksum(payload: bytes | memoryview) -> int:
    # Getting the GIL back takes longer than checksumming anything but a very large record.
    return mask(crc32c(payload, gil_release_mode=len(payload) > 1 << 22))


def frame(payload: bytes) -> bytes:
    length = len(payload).to_bytes(8, "little")
    return b"".join((length, _FOOTER.pack(mask(crc32c(length))), payload, _FOOTER.pack(_checksum(payload))))


def header_length(data: bytes | bytearray | memoryview, position: int = 0) -> int | None:
    """Return the payload length, if a whole header with a matching checksum is at `position`."""
    if len(data) - position < HEADER_BYTES:
        return None
    length, checksum = _HEADER.unpack_from(data, position)
    return int(length) if mask(crc32c(data[position : position + 8])) == checksum else None


def payload_at(data: memoryview, position: int) -> memoryview:
    """Return the payload of a frame that was verified before."""
    start = position + HEADER_BYTES
    return data[start : start + _HEADER.unpack_from(data, position)[0]]


Scan: TypeAlias = tuple[NDArray[np.int64], int, int]  # header offsets, where the scan stopped, and a Stop


class Buffer(NamedTuple):
    """Part of a file, perhaps with the records that its reader has already verified."""

    data: memoryview
    ahead: Scan | None = None


def scan_ahead(data: memoryview, max_record_bytes: int) -> Buffer:
    """Verify records from the first thing that looks like a header, on the thread that read them.

    Only the framer knows where records really start. It uses the result if the guess was right.
    No other thread may be using `data` yet.
    """
    found = scan(data, -1, max_record_bytes) if backend == "native" else _scan_in_bulk(data, max_record_bytes)
    return Buffer(data, found if found and len(found[0]) else None)


def _scan_in_bulk(data: memoryview, max_record_bytes: int) -> Scan | None:
    """Follow the lengths on trust, then verify them and the payloads at once. None if anything is wrong."""
    if len(data) < _BULK_BYTES or data.readonly:
        return None
    position = _search_header(data[:_SEARCH_BYTES], 0, _SEARCH_TRIES)
    found, room = [], len(data) - FRAME_BYTES
    while 0 <= position <= room:
        length = _HEADER.unpack_from(data, position)[0]
        if length > max_record_bytes or position + length > room:
            break
        found.append(position)
        position += length + FRAME_BYTES
    starts = np.array(found, np.int64)
    if not found or not bulk_crc_matches(data, found[0], _checksum_places(starts, position)):
        return None
    return starts, position, scan(data, position, max_record_bytes)[2]


def _checksum_places(starts: NDArray[np.int64], end: int) -> NDArray[np.int64]:
    return np.concatenate((starts + 8, starts[1:] - _FOOTER.size, [end - _FOOTER.size]))


def scan(data: memoryview, position: int, max_record_bytes: int, check_payloads: bool = True) -> Scan:
    """Verify records from `position` on."""
    if backend == "native":
        packed, position, stop = kernels.scan(data, position, min(max_record_bytes, 1 << 62), check_payloads)
        return np.frombuffer(packed, np.int64), position, stop
    starts, size, stop = [], len(data), Stop.END
    while position < size and not stop:
        length = header_length(data, position)
        start = position + HEADER_BYTES
        if length is None:
            stop = Stop.PARTIAL if start > size else Stop.BAD_LENGTH
        elif length > max_record_bytes:
            stop = Stop.TOO_LARGE
        elif (end := start + length) + 4 > size:
            stop = Stop.PARTIAL
        elif check_payloads and _checksum(data[start:end]) != _FOOTER.unpack_from(data, end)[0]:
            stop = Stop.BAD_PAYLOAD
        else:
            starts.append(position)
            position = end + 4
    return np.array(starts, np.int64), position, stop


def find_header(data: memoryview, position: int) -> int:
    """Return the next offset that holds a valid header with a length below 2^40, or -1."""
    if backend == "native":
        return kernels.find_header(data, position)
    return _search_header(data, position, len(data))


def _search_header(data: memoryview, position: int, tries: int) -> int:
    while tries and (match := _MAYBE_HEADER.search(data, position + 5)):
        position, tries = match.start() - 5, tries - 1
        if header_length(data, position) is not None:
            return position
        position += 1
    return -1
