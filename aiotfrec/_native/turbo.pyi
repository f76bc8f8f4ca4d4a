from typing import Any

from numpy.typing import NDArray

def probe(files: tuple[bytes, ...], headers: NDArray[Any], /) -> None:
    """Fill in each file's int64 (width, height, components); zeros if it is not an ordinary, whole JPEG."""

def decode(
    files: tuple[bytes, ...],
    boxes: NDArray[Any],
    out: NDArray[Any],
    shape: tuple[int, ...],
    form: tuple[bool, bool, bytes],
    done: NDArray[Any],
    /,
) -> None:
    """Decode a box of each file into `out[i]`. `shape` is (height, width, channels).

    `form` says whether to use the cubic filter, and whether the channels come first. Unless its bytes are
    empty, they are each channel's float32 scale and then its offset, and `out` is float32 and not uint8.
    A box is int64 (left, top, width, height, scale, mirrored), as in jpeg/decode.h. Bool `done[i]` says
    whether it worked.
    """
