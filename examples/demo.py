"""Write digits as TFRecord shards, and train a classifier from a stream of them.

Usage: demo.py [FOLDER OF IDX FILES]
"""

import sys
import tempfile
import time

import uvloop

import aiotfrec

import digits
from softmax import Softmax


async def main(folder, work):
    data = digits.load(folder)
    for split, (images, labels) in data.items():
        paths = digits.write(f"{work}/{split}", images, labels)
        print(f"wrote {len(labels):,} {split} records in {len(paths)} shards")
    images, labels = data["train"]
    features = {
        "image_raw": aiotfrec.RawFeature(images.shape[1:], "uint8"),
        "label": aiotfrec.FixedLenFeature([], "int32"),
    }

    model = Softmax(images[0].size, int(labels.max()) + 1)
    start = time.perf_counter()
    async with aiotfrec.stream(
        f"{work}/train-*", features, batch_size=256, shuffle=True, epochs=None, steps=1500
    ) as batches:
        async for batch in batches:
            model.step(batch["image_raw"], batch["label"])
    speed = batches.stats().records / (time.perf_counter() - start)
    print(f"trained at {speed:,.0f} records per second on the {aiotfrec.backend} back end")

    right = 0
    async for batch in aiotfrec.stream(f"{work}/test-*", features, batch_size=1024):
        right += int((model.predict(batch["image_raw"]) == batch["label"]).sum())
    print(f"test accuracy: {right / len(data['test'][1]):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        uvloop.run(main(sys.argv[1] if sys.argv[1:] else None, work))
