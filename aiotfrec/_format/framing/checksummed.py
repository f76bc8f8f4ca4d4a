"""A sliding buffer that gives the checksum of any range in time that ignores its length."""

from functools import cache

from crc32c import crc32c

_STRIDE_BYTES = 16 * 1024
_POLYNOMIAL = 0x82F63B78  # bit-reversed: bit 31 is x^0


class ChecksummedBuffer:
    """Bytes `[base, end)` of a file, with the running CRC kept at regular marks."""

    def __init__(self, base: int) -> None:
        self.base = base
        self.data = bytearray()
        self._marks = [0]

    @property
    def end(self) -> int:
        return self.base + len(self.data)

    def slice(self, start: int, end: int) -> bytearray:
        return self.data[start - self.base : end - self.base]

    def append(self, data: memoryview) -> None:
        self.data += data
        for stop in range(len(self._marks) * _STRIDE_BYTES, len(self.data) + 1, _STRIDE_BYTES):
            self._marks.append(crc32c(self.data[stop - _STRIDE_BYTES : stop], self._marks[-1]))

    def forget_before(self, offset: int) -> None:
        strides = (offset - self.base) // _STRIDE_BYTES
        del self.data[: strides * _STRIDE_BYTES], self._marks[:strides]
        self.base += strides * _STRIDE_BYTES

    def crc(self, start: int, end: int) -> int:
        if end - start <= 4 * _STRIDE_BYTES:
            return crc32c(self.slice(start, end))
        # crc(a + b) == advance(crc(a), len(b)) ^ crc(b)
        return self._running(end) ^ _advance(self._running(start), end - start)

    def _running(self, offset: int) -> int:
        mark, extra = divmod(offset - self.base, _STRIDE_BYTES)
        return crc32c(self.slice(offset - extra, offset), self._marks[mark])


def _advance(crc: int, size: int) -> int:
    """Multiply by x^(8 * size), modulo the polynomial."""
    for power in range(size.bit_length()):
        if size >> power & 1:
            crc = _advance_by_power(crc, power)
    return crc


def _advance_by_power(crc: int, power: int) -> int:
    a, b, c, d = _tables(power)
    return a[crc & 255] ^ b[crc >> 8 & 255] ^ c[crc >> 16 & 255] ^ d[crc >> 24]


@cache
def _tables(power: int) -> list[list[int]]:
    """Tabulate, for each byte of a CRC, the effect of 2^power further bytes."""

    def advanced(crc: int) -> int:
        if power:
            return _advance_by_power(_advance_by_power(crc, power - 1), power - 1)
        for _ in range(8):
            crc = (crc >> 1) ^ (_POLYNOMIAL if crc & 1 else 0)
        return crc

    return [[advanced(byte << shift) for byte in range(256)] for shift in (0, 8, 16, 24)]
