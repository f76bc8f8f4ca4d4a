"""Evening out the encodings that protobuf's two parsers read differently.

Free-threaded Python gets the one in pure Python. It takes a tag with padding for an unknown field, and so
loses values. It also keeps a map entry with an unknown field, which the one in C drops.
"""

from collections.abc import Iterable
from typing import Any

from .. import protos

_VARINT, _DELIMITED, _GROUP_START, _GROUP_END = 0, 2, 3, 4
_FIXED_BYTES = {1: 8, 5: 4, _GROUP_START: 0, _GROUP_END: 0}
_PARSER_IS_EVEN = protos.Example.FromString(b"\x8a\x00\x00").HasField("features")  # with a padded tag


def parse_all(kind: Any, records: Iterable[bytes | memoryview]) -> list[Any]:
    """Return a message of this class for each record, the same with either parser."""
    if not _PARSER_IS_EVEN:
        records = (_evened(bytes(record), kind.DESCRIPTOR) for record in records)
    return list(map(kind.FromString, records))


def _evened(record: bytes, descriptor: Any) -> bytes:
    """Return the record without padded tags and such entries; or, if it is damaged, as it is."""
    try:
        return _rewritten(record, descriptor)[0]
    except (LookupError, ValueError):
        return record


def _rewritten(data: bytes, descriptor: Any) -> tuple[bytes, bool]:
    """Also say whether each of the message's own fields is known."""
    parts: list[bytes] = []
    fields, position, groups, all_known = descriptor.fields_by_number, 0, 0, True
    while position < len(data):
        tag, start = _read_varint(data, position, 5)
        kind, field = tag & 7, None if groups else fields.get(tag >> 3)
        if kind == _DELIMITED:
            size, inside = _read_varint(data, start, 5)
            position = inside + size
        else:
            position = _read_varint(data, start, 10)[1] if kind == _VARINT else start + _FIXED_BYTES[kind]
        if position > len(data):
            raise ValueError("a field is cut short")
        groups += (kind == _GROUP_START) - (kind == _GROUP_END)
        all_known &= field is not None and kind == _DELIMITED
        if field is None or kind != _DELIMITED or field.message_type is None:
            parts += _varint(tag), data[start:position]
            continue
        inner, inner_known = _rewritten(data[inside:position], field.message_type)
        if inner_known or not field.message_type.GetOptions().map_entry:
            parts += _varint(tag), _varint(len(inner)), inner
    if groups:
        raise ValueError("a group has no end")
    return b"".join(parts), all_known


def _read_varint(data: bytes, start: int, most_bytes: int) -> tuple[int, int]:
    value = 0
    for index in range(most_bytes):
        value |= (data[start + index] & 0x7F) << 7 * index
        if data[start + index] < 0x80:
            return value, start + index + 1
    raise ValueError("a varint is too long")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
