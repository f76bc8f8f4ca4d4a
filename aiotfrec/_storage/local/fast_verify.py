"""Checksumming a local file at the speed of memory, through one buffer that stays in the cache."""

import os
from typing import NamedTuple

import numpy as np

from ..._format.framing.frames import FRAME_BYTES, Stop, header_length, scan, scan_ahead
from ..._native import backend, kernels
from ..._options import MIB
from ..files import File
from .descriptors import open_for_reading
from .reads import check_unchanged, status_of

_BUFFER_BYTES = MIB


class VerifiedRange(NamedTuple):
    """Bytes `[start, end)` of a file hold this many records, all intact."""

    start: int
    end: int
    records: int


def fast_verify(file: File, start: int, stop: int, max_record_bytes: int) -> VerifiedRange:
    """Verify records from the first likely header at or after `start`, up to the first at or after `stop`.

    It ends early at anything unusual, and words no error: the ordinary reader takes over there.
    """
    buffer = np.empty(_BUFFER_BYTES, np.uint8).data
    fd = open_for_reading(file.location)
    try:
        if start:
            found = scan_ahead(buffer[: os.preadv(fd, [buffer], start)], max_record_bytes).ahead
            start += int(found[0][0]) if found else 0
        position, records = start, 0
        while position < stop:
            data = buffer[: os.preadv(fd, [buffer], position)]
            starts, end, reason = scan(data, 0, max_record_bytes)
            if count := int(starts.searchsorted(stop - position)):
                position += end if count == len(starts) else int(starts[count])
                records += count
                if backend == "native":  # The same steps, without waiting for the GIL at each.
                    position, count = kernels.fast_verify(
                        fd, buffer, position, stop, min(max_record_bytes, 1 << 62)
                    )
                    records += count
                continue
            size = (header_length(data) or 0) + FRAME_BYTES
            if reason != Stop.PARTIAL or size <= len(buffer) or position + size > file.size:
                break
            buffer = np.empty(size, np.uint8).data
        check_unchanged(file, status_of(fd))
        return VerifiedRange(start, position, records)
    finally:
        os.close(fd)
