"""PNG and JPEG, through Pillow."""

import io
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import missing_extra
from .._features import IMAGE_CHANNELS, ImageFeature
from .._native import backend, kernels
from .._ragged import Array
from .codecs import BadValueError, Codec

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 26  # A small file can claim a huge image.


def require_pillow() -> None:
    try:
        import PIL.JpegImagePlugin
        import PIL.PngImagePlugin  # noqa: F401
    except ImportError as error:
        raise missing_extra("Decoding images", "Pillow", "images") from error


def image_codec(feature: ImageFeature) -> Codec:
    require_pillow()
    shape = feature.size and (*feature.size, IMAGE_CHANNELS[feature.mode])
    convert = partial(to_pixels, mode=feature.mode, size=feature.size)
    return Codec(partial(decode_image, convert), shape, np.dtype(np.uint8), slow=True)


def decode_image(convert: Callable[["Image"], Array], value: bytes) -> Array:
    """Open an image, and have `convert` load it. All that Pillow raises becomes a BadValueError."""
    from PIL.JpegImagePlugin import JpegImageFile
    from PIL.PngImagePlugin import PngImageFile

    if not value.startswith((b"\x89PNG", b"\xff\xd8")):
        raise BadValueError(
            f"expected a PNG or JPEG image, found {len(value)} bytes that start {value[:8]!r}"
        )
    try:
        with (PngImageFile if value[0] == 0x89 else JpegImageFile)(io.BytesIO(value)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadValueError(
                    f"the image claims {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS}"
                )
            image.decodermaxblock = len(value)  # One call, and so one wait for the GIL.
            return convert(image)
    except (BadValueError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise a dozen types.
        raise BadValueError(f"the image is broken: {error}") from error


def to_pixels(image: "Image", mode: str, size: tuple[int, int] | None = None) -> Array:
    """Return uint8 `[height, width, channels]`."""
    from PIL import Image

    box: Any = None
    if size and (draft := image.draft(None, size[::-1])):  # JPEG can decode at 1/2, 1/4 or 1/8.
        box = draft[1]
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    if image.mode != mode:
        image = image.convert(mode)
    if (
        size
        and backend == "native"
        and "A" not in mode
        and image.size != size[::-1]
        and max(image.size) < 1 << 24
    ):
        # Pillow's resize takes longer than its decoding. Ours gives the same pixels with vector code.
        pixels = np.empty((*size, len(mode)), np.uint8)
        kernels.resize(_lend(image), pixels, image.size, size[::-1], box[2:] if box else image.size)
        return pixels
    if size:
        # Across, then down, as the native one goes. Pillow's own order depends on its version.
        right, bottom = box[2:] if box else image.size
        image = image.resize((size[1], image.height), Image.Resampling.BILINEAR, (0, 0, right, image.height))
        image = image.resize(size[::-1], Image.Resampling.BILINEAR, (0, 0, size[1], bottom))
    pixels = np.asarray(image) if size else np.array(image)  # Stacking copies the former.
    return pixels.reshape(image.height, image.width, -1)


def _lend(image: "Image") -> object:
    """Return the pixels, without a copy if Pillow can do that."""
    image.load()
    try:
        return image.__arrow_c_array__()[1]
    except (AttributeError, ValueError):  # Pillow is too old, or holds the image in several blocks.
        return image.tobytes()
