"""Verifying many checksums with one call, which can then go without the GIL.

Data that is followed by its own CRC, XORed with `_RESET`, leaves the CRC's register as it was at the
start. So a chain of such pairs has the CRC of no bytes, which is 0. One wrong pair always changes that.
Several can cancel out with a chance of 2^-32, which is also that of one checksum to miss damage.
"""

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

MASK_DELTA = 0xA282EAD8
_RESET = 0x9BE09BAB  # the four bytes whose CRC is 0


def bulk_crc_matches(data: memoryview, start: int, places: NDArray[np.int64]) -> bool:
    """Say whether the masked checksum at each place is that of the bytes since the one before, or `start`.

    The checksums are overwritten meanwhile, so no other thread may be using `data`.
    """
    words = np.ndarray(len(data) - 3, "<u4", data, strides=1)  # one at each byte
    stored = words[places]
    rotated = stored - np.uint32(MASK_DELTA)
    words[places] = (rotated >> 17 | rotated << 15) ^ np.uint32(_RESET)
    try:
        return crc32c(data[start : int(places.max()) + 4]) == 0
    finally:
        words[places] = stored
