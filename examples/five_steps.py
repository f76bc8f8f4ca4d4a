"""The classic input pipeline, built by hand. `aiotfrec.stream` does the same in one call."""

import tempfile

import uvloop

import aiotfrec
from aiotfrec import FixedLenFeature, inputs

FEATURES = {"file": FixedLenFeature([], "int64"), "row": FixedLenFeature([], "int64")}


async def main(folder):
    # 1. Write the files.
    rows = [{"file": file, "row": row} for file in range(4) for row in range(5)]
    paths = await aiotfrec.awrite_shards(f"{folder}/data", rows, num_shards=4)

    async with aiotfrec.Coordinator() as coordinator:
        # 2. Queue their names.
        names = inputs.string_input_producer(paths, coordinator, num_epochs=1, seed=0)

        def producer_with(reader):
            async def produce():
                _, record = await reader.read(names)
                return aiotfrec.parse_single_example(record, FEATURES)  # 4. Decode.

            return produce

        # 3. Two readers share the names.
        producers = [producer_with(inputs.TFRecordReader()) for _ in range(2)]

        # 5. Shuffle and batch.
        batches = inputs.shuffle_batch(
            producers, coordinator, batch_size=4, capacity=16, min_after_dequeue=8, seed=0
        )
        async for batch in batches:
            print(*(f"{file}.{row}" for file, row in zip(batch["file"], batch["row"], strict=True)))


with tempfile.TemporaryDirectory() as folder:
    uvloop.run(main(folder))
