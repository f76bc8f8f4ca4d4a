"""An image's headers. No pixel depends on its metadata, but Pillow refuses some that others overlook."""

import re

_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_MODES = {0: "L", 4: "LA", 6: "RGBA"}  # by colour type
_JPEG_FRAME = re.compile(rb"\xff[\xc0-\xc2]\0.\x08....(?P<components>.)", re.S)
_JPEG_SCAN, _JPEG_APPLICATION, _JPEG_COMMENT = 0xDA, range(0xE0, 0xF0), 0xFE
# These two say which colour space the pixels are in, if they have at least this length.
_JPEG_COLOUR_SEGMENTS = {b"\xe0JFIF\0": 16, b"\xeeAdobe": 14}


def without_metadata(value: bytes) -> bytes:
    """Return a PNG or JPEG without its profiles, EXIF and text. Whatever is not understood stays."""
    if value.startswith(b"\x89PNG"):
        return _bare_png(value)
    return _bare_jpeg(value) if value.startswith(b"\xff\xd8") else value


def _bare_png(value: bytes) -> bytes:
    kept, at = [value[:8]], 8
    while (end := at + 12 + int.from_bytes(value[at : at + 4])) <= len(value):
        kind = value[at + 4 : at + 8]
        if kind in _PNG_PIXEL_CHUNKS or not (kind.isalpha() and kind[:1].islower()):
            kept.append(value[at:end])
        at = end
    return b"".join([*kept, value[at:]])


def _bare_jpeg(value: bytes) -> bytes:
    kept, at = [value[:2]], 2
    while at + 4 <= len(value) and value[at] == 0xFF and (marker := value[at + 1]) != _JPEG_SCAN:
        length = int.from_bytes(value[at + 2 : at + 4])
        if length < 2 or at + 2 + length > len(value):
            break
        gives_colour = length >= _JPEG_COLOUR_SEGMENTS.get(bytes([marker]) + value[at + 4 : at + 9], 1 << 16)
        if gives_colour or not (marker in _JPEG_APPLICATION or marker == _JPEG_COMMENT):
            kept.append(value[at : at + 2 + length])
        at += 2 + length
    return b"".join([*kept, value[at:]])


def stored_mode(value: bytes) -> tuple[str | None, bytes]:
    """Return the mode that keeps all of a PNG or JPEG, if there is one, and its palette."""
    if value.startswith(b"\xff\xd8"):
        frame = _JPEG_FRAME.search(_bare_jpeg(value))
        return "L" if frame and frame["components"] == b"\1" else "RGB", b""
    depth, colour_type = value[24:26].ljust(2)
    if depth == 16:
        return "I;16" if colour_type == 0 else None, b""
    if colour_type != 3:
        return _PNG_MODES.get(colour_type, "RGB"), b""
    bare = _bare_png(value)
    start = bare.find(b"PLTE", 33) + 4
    return "P", bare[start : start + int.from_bytes(bare[start - 8 : start - 4])]
