from typing import Any

from numpy.typing import NDArray

def probe(files: tuple[bytes, ...], headers: NDArray[Any], /) -> None:
    """Fill in each file's int64 (width, height, components); zeros if it is not an ordinary, whole JPEG."""

def decode(
    files: tuple[bytes, ...],
    boxes: NDArray[Any],
    out: NDArray[Any],
    shape: tuple[int, ...],
    done: NDArray[Any],
    /,
) -> None:
    """Decode a box of each file into uint8 `out[i]`, whose `shape` is (height, width, channels).

    A box is int64 (left, top, width, height, scale, mirrored), as in jpeg/decode.h. Bool `done[i]` says
    whether it worked.
    """
