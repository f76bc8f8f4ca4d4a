"""Write digits as Examples, then read six at once, parse them and decode their pixels."""

import tempfile

import numpy as np
import uvloop
from PIL import Image, ImageDraw

import aiotfrec
from aiotfrec import FixedLenFeature, inputs

FEATURES = {
    "pixels": FixedLenFeature([], "int64"),
    "label": FixedLenFeature([], "int64"),
    "image_raw": FixedLenFeature([], "bytes"),
}


def drawn(digit):
    image = Image.new("L", (28, 28))
    ImageDraw.Draw(image).text((11, 8), str(digit), fill=255)
    return np.asarray(image)


async def main(path):
    async with aiotfrec.AsyncTFRecordWriter(path) as writer:
        for digit in (3, 1, 4, 1, 5, 9, 2, 6):
            image = drawn(digit)
            await writer.write({"pixels": image.size, "label": digit, "image_raw": image.tobytes()})

    async with aiotfrec.Coordinator() as coordinator:
        names = inputs.string_input_producer([path], coordinator)
        _, records = await inputs.TFRecordReader().read_up_to(names, 6)
    batch = aiotfrec.parse_example(records, FEATURES)
    images = aiotfrec.decode_raw(batch["image_raw"], "uint8")
    print(batch["label"])
    print(batch["pixels"])
    print(images.shape)


with tempfile.TemporaryDirectory() as folder:
    uvloop.run(main(f"{folder}/digits.tfrecord"))
