"""The codec of `ImageFeature`: libjpeg-turbo for the ordinary JPEGs of a batch, and Pillow for the rest.

The first decodes only the box that is wanted, for a whole batch without the GIL. It leaves every file that
is unusual or broken to Pillow, so Pillow alone decides what is refused.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._buffers import Allowance
from ..._features import IMAGE_MODES, ImageFeature
from ..._native import turbo
from ..._ragged import Array
from ..codecs import ARRAY_BYTES, BadValueError, Codec
from .crops import Draws, boxes_of, needs_draws
from .pixels import MAX_PIXELS, Box, decode_image, require_pillow, to_pixels

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, kw_only=True)
class ImageCodec(Codec):
    """Decodes, crops, resizes and flips."""

    feature: ImageFeature
    factors: Array | None  # of `normalize`: each channel's scale, and each one's offset

    def fill(
        self, values: list[bytes], draws: Draws | None, out: Any, allowance: Allowance
    ) -> dict[int, str]:
        if not values:
            return {}
        problems = {}
        for index in self._left_by_turbo(values, draws, out):
            convert = partial(
                _pixels, self.feature, self.factors, None if draws is None else draws[index : index + 1]
            )
            try:
                out[index] = pixels = decode_image(convert, values[index])
            except BadValueError as error:
                problems[index] = str(error)
            else:
                allowance.charge(0 if self.shape else pixels.nbytes + ARRAY_BYTES)
        return problems

    def _left_by_turbo(self, values: list[bytes], draws: Draws | None, out: Any) -> Iterable[int]:
        """Decode what libjpeg-turbo takes, and return the indexes of the other values."""
        feature = self.feature
        if not (turbo and feature.size and feature.mode in ("RGB", "L") and feature.resample != "nearest"):
            return range(len(values))
        files, headers = tuple(values), np.empty((len(values), 3), np.int64)
        turbo.probe(files, headers)
        sizes, components = headers[:, :2], headers[:, 2]
        boxes = boxes_of(feature, np.maximum(sizes, 1), draws)
        # Pillow makes grey from red, green and blue, which is not quite a JPEG's own luma.
        channels = IMAGE_MODES[feature.mode]
        taken = (components > 0) & (components <= channels) & (sizes.prod(axis=1) <= MAX_PIXELS)
        boxes[~taken], done = 0, np.empty(len(values), bool)
        form = (
            feature.resample == "bicubic",
            feature.channels_first,
            b"" if self.factors is None else self.factors.tobytes(),
        )
        turbo.decode(files, boxes, out, (*feature.size, channels), form, done)
        return np.flatnonzero(~done).tolist()


def image_codec(feature: ImageFeature) -> ImageCodec:
    require_pillow()
    dtype: np.dtype[Any] = np.dtype(np.uint16 if feature.mode == "I;16" else np.uint8)
    factors = None
    if feature.normalize:
        mean, std = (np.broadcast_to(part, IMAGE_MODES[feature.mode]) for part in feature.normalize)
        factors = np.array([1 / np.iinfo(dtype).max / std, -mean / std], np.float32)
        dtype = factors.dtype
    decode = partial(decode_image, partial(_pixels, feature, factors, None))
    shape = feature.size and shape_of(feature, feature.size)
    return ImageCodec(
        decode, shape, dtype, slow=True, draws=needs_draws(feature), feature=feature, factors=factors
    )


def shape_of(feature: ImageFeature, size: tuple[int, int]) -> tuple[int, ...]:
    channels = IMAGE_MODES[feature.mode]
    return (channels, *size) if feature.channels_first else (*size, channels)


def _pixels(feature: ImageFeature, factors: Array | None, draws: Draws | None, image: "Image") -> Array:
    box = Box(*boxes_of(feature, np.array([image.size]), draws)[0].tolist())
    pixels = to_pixels(image, feature.mode, feature.size, box, feature.resample)
    if feature.channels_first:
        pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    if factors is not None:
        scales, offsets = factors[:, :, None, None] if feature.channels_first else factors
        pixels = pixels * scales
        pixels += offsets
    return pixels
