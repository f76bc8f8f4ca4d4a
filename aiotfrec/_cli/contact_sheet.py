"""A grid of a data set's first images."""

import io
import math
import os
from itertools import islice, zip_longest

from .._format.codecs import BadValueError
from .._format.images.pixels import decode_image, require_pillow, to_pixels
from .._shown import visible
from .._storage.urls import public
from .._writing.atomic import write_whole
from .output import complain

_CELL, _GAP, _CAPTION = 128, 6, 14  # pixels
_MOST = 64


def check_target(path: str) -> None:
    """Refuse to replace anything but a PNG. After `--images data/*`, the target is the first shard."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if file.read(8) != b"\x89PNG\r\n\x1a\n":
                raise ValueError(f"{path} exists and is not a PNG image; --images takes the file to write")


def draw_sheet(images: dict[str, list[bytes]], path: str) -> int:
    """Draw some of each feature's images into a PNG file, and return how many."""
    require_pillow()
    from PIL import Image, ImageDraw

    in_turn = zip_longest(*([(name, data) for data in some] for name, some in images.items()))
    cells = []
    for name, data in islice(filter(None, (item for row in in_turn for item in row)), _MOST):
        try:
            image = Image.fromarray(decode_image(lambda image: to_pixels(image, "RGB"), data))
        except BadValueError as error:
            complain(f"feature {name!r}: {error}", "warning")
            continue
        scale = _CELL / max(image.size)
        size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        cells.append(
            (name, image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR))
        )
    if not cells:
        raise ValueError(f"no PNG or JPEG was found, so {public(path)} was not written")

    columns = math.ceil(math.sqrt(len(cells)))
    width, height = _CELL + _GAP, _CELL + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (columns * width + _GAP, math.ceil(len(cells) / columns) * height + _GAP), "white"
    )
    for number, (name, image) in enumerate(cells):
        left, top = _GAP + number % columns * width, _GAP + number // columns * height
        sheet.paste(image, (left, top))
        caption = visible(name).encode("ascii", "replace").decode()[-22:]
        ImageDraw.Draw(sheet).text((left, top + image.height + 1), caption, fill="black")
    sheet.save(encoded := io.BytesIO(), "PNG")
    write_whole(path, encoded.getvalue())
    return len(cells)
