"""The box that is cut from each image. Resumed runs depend on these rules, so they must never change."""

import numpy as np
from numpy.typing import NDArray

from ..._features import CenterCrop, ImageFeature, RandomCrop

_ATTEMPTS = 10
# A record's draws, each from 0 to 1: whether to flip; the box's place; and each attempt's area and ratio.
DRAWS = 3 + 2 * _ATTEMPTS
_FLIP, _PLACE, _AREAS, _RATIOS = 0, slice(1, 3), slice(3, None, 2), slice(4, None, 2)
# Decoding at a smaller scale is a cruder filter than resizing, so some shrinking is left to the resize.
# It also blends pixels across the box's edge, which matters if few are left.
_SCALE_MARGIN, _LEAST_SCALED_SIDE = 2, 64

Ints = NDArray[np.int64]
Draws = NDArray[np.float64]


def needs_draws(feature: ImageFeature) -> bool:
    return feature.flip or isinstance(feature.crop, RandomCrop)


def boxes_of(feature: ImageFeature, sizes: Ints, draws: Draws | None) -> Ints:
    """Return (left, top, width, height, scale, mirrored) for images whose `sizes` are (width, height).

    `scale` is how far a JPEG's decoder may shrink the image first: by 1, 2, 4 or 8.
    """
    boxes = np.zeros((len(sizes), 6), np.int64)
    corners, sides = boxes[:, :2], boxes[:, 2:4]
    sides[:], boxes[:, 4] = sizes, 1
    if feature.flip:
        assert draws is not None
        boxes[:, 5] = draws[:, _FLIP] < 0.5
    if feature.size is None:
        return boxes
    wanted = np.array(feature.size[::-1])
    if isinstance(feature.crop, CenterCrop):
        largest = (sizes / wanted).min(axis=1, keepdims=True) * wanted
        sides[:] = np.rint(largest * feature.crop.fraction).clip(1, sizes)
        corners[:] = (sizes - sides) // 2
    elif feature.crop:
        assert draws is not None
        shares, found = _random_shares(feature.crop, sizes[:, :1] / sizes[:, 1:], draws)
        sides[:] = np.rint(shares * sizes).clip(1, sizes)
        corners[:] = np.where(found, draws[:, _PLACE] * (sizes - sides + 1), (sizes - sides) // 2)
    if feature.resample == "bilinear":
        least = np.maximum(wanted * _SCALE_MARGIN, _LEAST_SCALED_SIDE) if feature.crop else wanted
        most = (sides // least).min(axis=1)
        needed = [2, 8, 32] if feature.crop else [2, 4, 8]  # At 1/4 and 1/8, subsampled colours blur too.
        boxes[:, 4] = 1 << np.searchsorted(needed, most, "right")
    return boxes


def _random_shares(crop: RandomCrop, aspects: Draws, draws: Draws) -> tuple[Draws, NDArray[np.bool_]]:
    """Return each box's share of the width and the height, and whether an attempt fitted.

    Nothing is rounded here, so a mask at another resolution gets the box of its picture.
    """
    (least, most), (narrowest, widest) = crop.area, crop.ratio
    areas = least + (most - least) * draws[:, _AREAS]
    ratios = narrowest * (widest / narrowest) ** draws[:, _RATIOS] / aspects
    attempts = np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2))
    fits = attempts.max(axis=2) <= 1
    first, found = attempts[np.arange(len(fits)), fits.argmax(axis=1)], fits.any(axis=1)[:, None]
    nearest = aspects.clip(narrowest, widest) / aspects  # the largest box with a ratio that is allowed
    return np.where(found, first, np.minimum(np.hstack([nearest, 1 / nearest]), 1)), found
