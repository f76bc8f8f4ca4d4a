"""One image, through Pillow: PNG, JPEG, BMP, WebP, or the first frame of a GIF."""

import importlib
import io
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..._errors import missing_extra
from ..._native import backend, kernels
from ..._ragged import Array
from ..codecs import BadValueError
from .metadata import without_metadata

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 26  # A small file can claim a huge image.
_LONG_SIDE = 1 << 15  # A side of twice this is first shrunk by averaging.
# By the names of Pillow's plugins. Going through `Image.open` would let a record pick any of its parsers.
_FORMATS = re.compile(
    rb"(?P<Png>\x89PNG)|(?P<Jpeg>\xff\xd8)|(?P<Bmp>BM)|(?P<Gif>GIF8)|(?P<WebP>RIFF.{4}WEBP)", re.S
)


class Box(NamedTuple):
    """A part of an image, how far a JPEG's decoder may shrink it, and whether to mirror it."""

    left: int
    top: int
    width: int
    height: int
    scale: int = 1
    mirrored: int = 0


def require_pillow() -> None:
    try:
        import PIL.JpegImagePlugin
        import PIL.PngImagePlugin  # noqa: F401
    except ImportError as error:
        raise missing_extra("Decoding images", "Pillow", "images") from error


def decode_image(convert: Callable[["Image"], Array], value: bytes) -> Array:
    """Open an image, and have `convert` load it. All that Pillow raises becomes a BadValueError."""
    if not (match := _FORMATS.match(value)):
        raise BadValueError(
            f"expected a PNG or JPEG image (or BMP, GIF or WebP), "
            f"found {len(value)} bytes that start {value[:8]!r}"
        )
    plugin = importlib.import_module(f"PIL.{match.lastgroup}ImagePlugin")
    try:
        with getattr(plugin, f"{match.lastgroup}ImageFile")(io.BytesIO(value)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadValueError(
                    f"the image claims {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS}"
                )
            image.decodermaxblock = len(value)  # One call, and so one wait for the GIL.
            return convert(image)
    except (BadValueError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise a dozen types.
        if len(bare := without_metadata(value)) < len(value):
            return decode_image(convert, bare)
        raise BadValueError(f"the image is broken: {error}") from error


def to_pixels(
    image: "Image",
    mode: str,
    size: tuple[int, int] | None = None,
    box: Box | None = None,
    resample: str = "bilinear",
) -> Array:
    """Return `[height, width, channels]`: with a `size`, of the `box` or else of the whole image."""
    left, top, width, height, scale, mirrored = box or Box(0, 0, *image.size)
    # Only a JPEG answers, and it may be decoded at 1/2, 1/4 or 1/8.
    if scale == 1 or not image.draft(None, (image.width // scale, image.height // scale)):
        scale = 1
    x, y = left // scale, top // scale
    touched = x, y, -(-(left + width) // scale), -(-(top + height) // scale)
    image = _as_stored(image, mode)
    image = _in_mode(image if touched == (0, 0, *image.size) else image.crop(touched), mode)
    inside = left / scale - x, top / scale - y, (left + width) / scale - x, (top + height) / scale - y
    if size is None:
        pixels = np.array(image)
    elif resample == "nearest" or mode == "P":  # A palette's indices cannot be blended.
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for new, old in zip(size, image.size[::-1], strict=True)
        )
        pixels = np.asarray(image)[rows[:, None], columns]
    else:
        pixels = _resized(image, size, inside, resample == "bicubic")
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    if mode == "I;16":
        pixels = np.rint(pixels).clip(0, 0xFFFF).astype(np.uint16)
    return np.ascontiguousarray(pixels[:, ::-1]) if mirrored else pixels


def _as_stored(image: "Image", mode: str) -> "Image":
    """Where Pillow reads a file otherwise than TensorFlow, follow TensorFlow."""
    from PIL import Image, ImageChops

    if image.mode == "CMYK" and "adobe" not in image.info:  # Only Adobe's programs store the inks inverted.
        return ImageChops.invert(image)
    if image.format == "GIF" and mode not in ("P", "I;16") and "transparency" in image.info:
        drawn = image.convert("RGBA")  # Its transparent pixels are never drawn.
        return Image.composite(drawn, Image.new("RGBA", image.size), drawn)
    if image.format == "BMP" and mode in ("RGBA", "LA"):
        _, _, start, (layout, *rows) = image.tile[0]  # type: ignore[attr-defined]
        if layout == "BGRX" and not image.info.get("compression"):  # Pillow takes its alpha for padding.
            return Image.frombytes("RGBA", image.size, image.fp.getvalue()[start:], "raw", "BGRA", *rows)  # type: ignore[attr-defined]
    return image


def _in_mode(image: "Image", mode: str) -> "Image":
    """Convert an image. For "I;16" the result has floats, and for "P" it may be grey."""
    from PIL import Image

    deep = image.mode.startswith("I")
    if mode == "P":
        if image.mode == "1":
            return image.convert("L").point([0] * 255 + [1])
        if image.mode not in ("P", "L"):
            raise BadValueError(
                f'mode "P" needs an image with a palette, or a grey one, but this is {image.mode}'
            )
        return image
    if mode == "I;16":
        if not deep and image.mode not in ("1", "L"):  # Pillow reads only 8 of a colour's 16 bits.
            raise BadValueError(f'mode "I;16" needs a grey image, but this is {image.mode}')
        levels = np.asarray(image if deep else image.convert("L"), np.float32) * (1 if deep else 257)
        return Image.frombytes("F", image.size, levels.tobytes())
    if deep:  # Pillow would clip 16-bit grey instead of scaling it.
        # Not `fromarray`: Pillow 11.3 to 12.3 crash when they lend pixels that they do not own.
        image = Image.frombytes("L", image.size, (np.asarray(image) >> 8).astype(np.uint8).tobytes())
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == mode else image.convert(mode)


def _resized(image: "Image", size: tuple[int, int], box: tuple[float, ...], cubic: bool) -> Array:
    from PIL.Image import Resampling

    # Pillow would weigh the colours by the last channel, which may be a depth.
    if image.mode in ("LA", "RGBA"):
        return np.dstack([_resized(band, size, box, cubic) for band in image.split()])
    # The first pass makes as many rows as the image has, and the filter as many weights as it is long.
    x, y = (max(old // max(_LONG_SIDE, 16 * new), 1) for old, new in zip(image.size, size[::-1], strict=True))
    if x * y > 1:
        image = image.reduce((x, y))
    left, top, right, bottom = box[0] / x, box[1] / y, box[2] / x, box[3] / y
    if backend == "native" and image.mode != "F" and image.size != size[::-1] and max(image.size) < 1 << 24:
        # Pillow's resize takes longer than its decoding. Ours gives the same pixels with vector code.
        pixels = np.empty((*size, len(image.mode)), np.uint8)
        kernels.resize(_lend(image), pixels, image.size, size[::-1], (left, top, right, bottom), cubic)
        return pixels
    # Across, then down, as the native one goes. Pillow's own order depends on its version.
    method = Resampling.BICUBIC if cubic else Resampling.BILINEAR
    image = image.resize((size[1], image.height), method, (left, 0, right, image.height))
    return np.asarray(image.resize(size[::-1], method, (0, top, size[1], bottom)))


def _lend(image: "Image") -> object:
    """Return the pixels, without a copy if Pillow can do that."""
    image.load()
    try:
        return image.__arrow_c_array__()[1]
    except (AttributeError, ValueError):  # Pillow is too old, or holds the image in several blocks.
        return image.tobytes()
