"""Feed damaged JPEGs and wrong arguments to a build of the JPEG extension that has the sanitizers.

Whatever that build decodes, Pillow must decode too, to nearly the same pixels. It also writes the first
inputs of fuzz_jpeg.c.
"""

import contextlib
import random
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from aiotfrec._format.images.pixels import Box, decode_image, to_pixels

folder, seconds = Path(sys.argv[1]), float(sys.argv[2])
sys.path += [str(folder), str(Path(__file__).parent.parent)]

import turbo  # noqa: E402

from pictures import JPEG_KINDS, damaged, jpeg, scene  # noqa: E402

warnings.simplefilter("ignore")
rng = random.Random(0)
sound = [jpeg(scene(*size), kind) for kind in JPEG_KINDS for size in [(1, 1), (9, 17), (50, 70)]]
(folder / "corpus").mkdir(exist_ok=True)
for number, value in enumerate(sound):
    (folder / "corpus" / f"seed-{number}").write_bytes(value + rng.randbytes(8))


def some_box(width, height):
    left, top = rng.randrange(width), rng.randrange(height)
    scale = rng.choice([scale for scale in (1, 2, 4, 8) if scale <= min(width, height)])
    return Box(left, top, rng.randint(1, width - left), rng.randint(1, height - top), scale, rng.randrange(2))


def check_pixels():
    value, headers = damaged(rng.choice(sound), rng), np.empty((1, 3), np.int64)
    turbo.probe((value,), headers)
    width, height, components = headers[0].tolist()
    if not components or width * height > 1 << 20:
        return 0
    box, size = some_box(width, height), (rng.randint(1, 20), rng.randint(1, 20))
    cubic, planar, floats = (rng.random() < 0.5 for _ in range(3))
    out = np.empty((1, 3, *size) if planar else (1, *size, 3), np.float32 if floats else np.uint8)
    done, factors = np.empty(1, bool), np.float32([1, 1, 1, 0, 0, 0] * floats).tobytes()
    turbo.decode((value,), np.array([box]), out, (*size, 3), (cubic, planar, factors), done)
    out, resample = np.moveaxis(out, 1, 3) if planar else out, "bicubic" if cubic else "bilinear"
    if done[0]:
        (folder / "last.jpg").write_bytes(value)
        expected = decode_image(lambda image: to_pixels(image, "RGB", size, box, resample), value)
        assert np.abs(out[0] - expected.astype(int)).mean() < 2, (box, size, folder / "last.jpg")
    return int(done[0])


def call_wrongly():
    def number():
        return rng.choice([0, 1, 1, 2, 3, 3, 8, 50, -1, 1 << 24, (1 << 63) - 1, -(1 << 63)])

    files = tuple(rng.choice([*sound, b"", "text", None]) for _ in range(rng.randrange(3)))
    count, shape = (
        rng.choice([len(files)] * 5 + [0, 3]),
        rng.choice([(2, 3, 3), (number(), number(), number())]),
    )
    boxes = np.array([[number() for _ in range(6)] for _ in range(count)], np.int64)
    with contextlib.suppress(TypeError, ValueError):
        turbo.probe(files, np.empty((count, 3), np.int64))
    with contextlib.suppress(TypeError, ValueError):
        form = number(), number(), bytes(rng.choice([0, 0, 8, 24, 24, 25, 64]))
        out = np.empty(rng.choice([18, 72]) * count + 1, np.uint8)[rng.randrange(2) :]
        turbo.decode(files, boxes, out, shape, form, np.empty(count, bool))


end, tried, decoded = time.monotonic() + seconds, 0, 0
while time.monotonic() < end:
    tried, decoded = tried + 1, decoded + check_pixels()
    call_wrongly()
assert decoded
print(f"{tried} damaged files, of which {decoded} were decoded, and by Pillow alike")
