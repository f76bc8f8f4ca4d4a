"""Telling from their first bytes what files and values are."""

import re
import zlib

from .block_codecs import block_codec
from .frames import HEADER_BYTES, header_length
from .inflate import WINDOW_BITS

_SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer, so run `git lfs pull`",
    rb"PK(\x03\x04|\x05\x06)": "a zip archive, so unpack it first",
    rb"\x1f\x8b\x08": "gzip data; unless it was compressed twice, use compression='auto'",
    rb"\x78[\x01\x5e\x9c\xda](?![\s\x20-\x7e]{8})": "zlib data; use compression='auto'",
    rb"\x28\xb5\x2f\xfd": "Zstandard data, so decompress it first",
    rb"BZh[1-9]": "bzip2 data, so decompress it first",
    rb"\xfd7zXZ\x00": "xz data, so decompress it first",
    rb"\xff\x06\x00\x00sNaPpY|\x82SNAPPY\x00": "Snappy data, so decompress it first",
    rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18|LZ4Block": "LZ4 data, so decompress it first",
    rb".{257}ustar": "a tar archive, so unpack it first",
    rb"PAR1": "a Parquet file",
    rb"ARROW1": "an Arrow file",
    rb"\x93NUMPY": "a numpy .npy file",
    rb"\x89HDF": "an HDF5 file",
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff[\xdb-\xef]": "a JPEG image",
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "a Riegeli or ArrayRecord file",
    rb"(?i)\s*<(!doctype html|html)": "an HTML page, perhaps from a failed download",
}


def detect_compression(head: bytes) -> str:
    """Return "none", "gzip" or "zlib" for a file that starts with `head`."""
    # The checksum comes first, because a record's length can look like any magic number.
    if header_length(head) is not None or len(head) < 2:
        return "none"
    if head.startswith(b"\x1f\x8b\x08"[: len(head)]):
        return "gzip"
    if head[0] & 0x8F != 0x08 or int.from_bytes(head[:2], "big") % 31:
        return "none"
    try:  # Two bytes prove little: text, or a damaged length, can start with them.
        first = zlib.decompressobj().decompress(head, HEADER_BYTES)
    except zlib.error:
        return "none"
    usual = head[0] == 0x78 and as_text(head) is None
    return "zlib" if usual or header_length(first) is not None else "none"


def starts_with_record(head: bytes) -> bool:
    """Say whether a file that starts with `head` is a TFRecord file: plain or compressed, perhaps empty."""
    if (compression := detect_compression(head)) == "none":
        return not head or header_length(head) is not None
    inflater = zlib.decompressobj(WINDOW_BITS[compression])
    try:
        first = inflater.decompress(head, HEADER_BYTES)
    except zlib.error:
        return False
    return header_length(first) is not None if first else inflater.eof and not inflater.unused_data


def as_text(data: bytes) -> str | None:
    """Decode bytes that look like text. They may be cut off in the middle of a character."""
    utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = data.decode("utf-16" if utf16 else "utf-8-sig", "replace")
    # A few undecodable bytes are accents in another encoding.
    if re.search(r"[\x00-\x08\x0e-\x1a]", text) or text.count("\ufffd") > len(text) // 8:
        return None
    return text


def not_a_tfrecord(head: bytes, sure: bool = True) -> str | None:
    """Say what a file with no valid first header is. Unless `sure`, None if that isn't plain to see."""
    for pattern, description in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            return f"not a TFRecord file; it is {description}"
    if codec := block_codec(head):
        return f"not a TFRecord file; it is {codec}, so write it again with gzip or no compression"
    if len(head) >= 4 and (text := as_text(head)) is not None:
        kind = "text"
        if text.lstrip()[:1] in ("{", "["):
            kind = "JSON text"
        elif re.search(r"[,;\t]", text):
            kind = "CSV or other text"
        return f"not a TFRecord file; it is {kind}"
    if not sure:
        return None
    return "not a TFRecord file, or its first header is damaged: the checksum of the length does not match"
