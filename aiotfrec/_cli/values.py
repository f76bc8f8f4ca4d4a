"""Records and values, for people."""

from typing import Any

import numpy as np

from .._format.codecs import BadValueError, parse_tensor
from .._format.decode.fallback import map_of
from .._format.framing.sniff import as_text
from .output import size_text

_SIGNATURES = {
    b"\x89PNG\r\n": "PNG",
    b"\xff\xd8\xff": "JPEG",
    b"GIF8": "GIF",
    b"\x1f\x8b\x08": "gzip",
    b"fLaC": "FLAC",
}


def values_of(feature: Any) -> list[Any]:
    kind = feature.WhichOneof("kind")
    values: list[Any] = getattr(feature, kind).value[:] if kind else []
    return values


def as_lists(message: Any) -> dict[str, list[Any]]:
    """Map each feature to its values, and each feature list to a list of those for each step."""
    lists = {name: values_of(feature) for name, feature in sorted(map_of(message, False).items())}
    for name, steps in sorted(map_of(message, True).items()):
        lists[f"{name} (feature list)" if name in lists else name] = list(map(values_of, steps.feature))
    return lists


def seems(value: bytes) -> str:
    """Guess what a bytes value is: "empty", "PNG", "JPEG", "tensor", "text", "binary" and a few more."""
    if not value:
        return "empty"
    for signature, name in _SIGNATURES.items():
        if value.startswith(signature):
            return name
    if tensor_type(value):
        return "tensor"
    head = value[:256]
    return (
        "text"
        if as_text(head) is not None and "\ufffd" not in head.decode(errors="replace")[:-1]
        else "binary"
    )


def tensor_type(value: bytes) -> tuple[str, list[int]] | None:
    if value[:1] != b"\x08" or value[2:3] != b"\x12":  # the tags of its dtype and its shape
        return None
    try:
        return parse_tensor(value)[1:]
    except BadValueError:
        return None


def brief(value: Any, width: int = 60) -> str:
    """Show a value, or the start of a list of them."""
    if isinstance(value, list):
        parts: list[str] = []
        while len(parts) < len(value) and (not parts or sum(map(len, parts)) + 2 * len(parts) < width - 24):
            parts.append(brief(value[len(parts)], width // 2 if len(value) > 1 else width))
        rest = f", ... {len(value):,} in all" if len(parts) < len(value) else ""
        return f"[{', '.join(parts)}{rest}]"
    if isinstance(value, float):
        return str(np.float32(value))
    if not isinstance(value, bytes):
        return str(value)
    kind = seems(value)
    if kind in ("text", "empty"):
        text = value[: 4 * width].decode(errors="replace")
        return repr(text) if len(text) <= width else f"{text[:width]!r}..."
    if kind == "binary" and len(value) <= 12:
        return repr(value)
    return f"<{kind}, {size_text(len(value))}>"
