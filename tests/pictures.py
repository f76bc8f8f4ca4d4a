"""Small images in many encodings, and damaged copies of them."""

import io

import numpy as np
from PIL import Image

JPEG_KINDS = {
    "4:2:0": ("RGB", {"subsampling": 2}),
    "4:2:2": ("RGB", {"subsampling": 1}),
    "4:4:4": ("RGB", {"subsampling": 0}),
    "progressive": ("RGB", {"progressive": True}),
    "restarts": ("RGB", {"restart_marker_blocks": 2}),
    "grey": ("L", {}),
    "progressive grey": ("L", {"progressive": True}),
    "CMYK": ("CMYK", {}),
    "RGB": ("RGB", {"keep_rgb": True}),
}


def encoded(pixels, kind="PNG", mode=None, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def jpeg(pixels, kind="4:2:0", **options):
    mode, usual = JPEG_KINDS[kind]
    return encoded(pixels, "JPEG", mode, quality=90, **usual, **options)


def scene(height, width):
    """Waves of a few lengths, and a little noise."""
    y, x = np.mgrid[:height, :width]
    waves = np.stack([np.sin(x / 9 + y / 23), np.cos(y / 7), np.sin((x - y) / 15)], axis=2)
    return (128 + 100 * waves + np.random.default_rng(0).normal(0, 4, waves.shape)).astype(np.uint8)


def coordinates(height, width):
    """Each pixel holds its own column and row, so a crop of it shows its box."""
    y, x = np.mgrid[:height, :width]
    return np.stack([x, y, 0 * x], axis=2).astype(np.uint8)


def damaged(value, rng):
    """Cut, overwrite, insert or drop a few bytes. Half of the changes hit the headers."""
    data = bytearray(value)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(len(data), rng.choice([200, len(data)])) or 1)
        new = rng.choice([rng.randbytes(1), b"\xff" + rng.randbytes(1), b"\xff", b"\0", b""])
        data[at : at + rng.choice([len(new)] * 6 + [0, 3, len(data)])] = new
    return bytes(data)
