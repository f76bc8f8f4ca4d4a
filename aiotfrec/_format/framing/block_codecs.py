"""Recognising Snappy and LZ4 in the block forms of Hadoop and TensorFlow, which have no magic number.

TensorFlow writes each block as its stored size (4 bytes, big-endian) and its bytes. Hadoop, and so
Spark, puts the size before compression in front of that. The sizes must fit each other and the start
of the block, so that a damaged TFRecord header is not taken for either.
"""

from .frames import HEADER_BYTES, header_length

_MAX_BLOCK_BYTES = 1 << 30
_MIN_SPLIT_BYTES = 1 << 15  # Hadoop cuts a large write into blocks of about its buffer's size.


def block_codec(head: bytes) -> str | None:
    """Describe a file that starts with `head`, if it has one of these forms."""
    first, second = int.from_bytes(head[:4], "big"), int.from_bytes(head[4:8], "big")
    if not 0 < first <= _MAX_BLOCK_BYTES:
        return None
    size = _snappy_size(head[8:], second)
    if size == first or _MIN_SPLIT_BYTES <= size < first:
        return "Snappy data in Hadoop's block form"
    if _snappy_size(head[4:], first):
        return "Snappy data in TensorFlow's block form"
    if first // 255 < second <= first + first // 255 + 16 and _starts_lz4(head[8:], second):
        return "LZ4 data in Hadoop's block form"
    return None


def _snappy_size(block: bytes, stored: int) -> int:
    """Return the size that a Snappy block decompresses to, or 0 if this cannot be one."""
    size = 0
    for position, byte in enumerate(block[:-1][:5]):  # a varint
        size |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            fits = size // 22 < stored <= 32 + size + size // 6  # At best, 3 bytes stand for 64.
            return size if fits and _starts_snappy(block[position + 1 :]) else 0
    return 0


def _starts_snappy(elements: bytes) -> bool:
    """The first element is a literal. It holds a record's header, or a copy from it follows."""
    if elements[0] & 3:
        return False
    literals = (elements[0] >> 2) + 1
    if literals >= HEADER_BYTES:  # Above 60, it is the number of bytes that hold the length.
        return header_length(elements, 1 + max(literals - 60, 0)) is not None
    copy = elements[1 + literals : 3 + literals]
    has_zero = 0 in elements[1 : 1 + literals]  # All that can repeat this early is the top of the length.
    return has_zero and len(copy) == 2 and bool(copy[0] & 3) and 0 < copy[1] <= literals


def _starts_lz4(block: bytes, stored: int) -> bool:
    """An LZ4 block starts with literals. Those hold a record's header, or a copy from them follows."""
    if not block or not (literals := block[0] >> 4):
        return False
    position, more = 1, literals == 15
    while more and position < len(block):
        literals, more = literals + block[position], block[position] == 255
        position += 1
    end = position + literals
    if literals >= HEADER_BYTES:
        return end <= stored and header_length(block, position) is not None
    return end < stored and 0 < int.from_bytes(block[end : end + 2], "little") <= literals
