"""The readers that are compared. Each is made for a workload, and yields each batch's labels."""

import asyncio
import itertools
import json
import os
import queue
import shutil
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import aiotfrec
from aiotfrec import ImageFeature, RawFeature, VarLenFeature

from workloads import DATA, ROOT


def open_stream(workload, files, epochs, reader=aiotfrec.stream, **options):
    usual = {"features": workload.features, "sequence_features": workload.sequence_features or None}
    usual |= {"batch_size": workload.batch_size, "shuffle": workload.shuffled}
    return reader(files, epochs=epochs, **usual | options)


class Ours:
    """Our defaults, under `async for` on asyncio's own loop."""

    variants = ("",)

    def __init__(self, workload, files, **options):
        self.workload, self.files, self.options = workload, files, options

    def run(self, variant, epochs, consume):
        async def main():
            async for batch in open_stream(self.workload, self.files, epochs, **self.options):
                consume(batch["label"])

        asyncio.run(main())


class PlainFor(Ours):
    """Our defaults, under plain `for`."""

    def run(self, variant, epochs, consume):
        for batch in open_stream(self.workload, self.files, epochs, **self.options):
            consume(batch["label"])


class TfData:
    """Batched before parsing, and prefetched; serial, or interleaving whole batches, raw or parsed."""

    def __init__(self, workload, files, widths=(0, 2, 8, 16), buffers=(None, 2 << 20)):
        import tensorflow as tf

        self.tf, self.workload, self.files = tf, workload, files
        self.variants = list(itertools.product(widths, buffers))  # Width 0 is serial.
        if not workload.shuffled and len(files) <= 100:
            self.variants += [(width, buffer, True) for width, buffer in self.variants if width]
        if "image" in workload.features:  # Here the decoding calls matter, and the reading does not.
            self.variants = [(0, None, False, calls) for calls in (tf.data.AUTOTUNE, 2, 4, 16)]

    def spec(self, feature):
        tf = self.tf
        if isinstance(feature, RawFeature | ImageFeature):
            return tf.io.FixedLenFeature([], tf.string)
        dtype = tf.string if feature.dtype == object else tf.as_dtype(feature.dtype)
        if isinstance(feature, VarLenFeature):
            return tf.io.RaggedFeature(dtype)  # Faster than VarLenFeature's sparse indices.
        return getattr(tf.io, type(feature).__name__)(feature.shape, dtype)

    def parse(self, records):
        tf, workload = self.tf, self.workload
        specs = {name: self.spec(feature) for name, feature in workload.features.items()}
        if workload.sequence_features:
            lists = {name: self.spec(feature) for name, feature in workload.sequence_features.items()}
            context, steps, lengths = tf.io.parse_sequence_example(records, specs, lists)
            return context | steps | {"steps": next(iter(lengths.values()))}
        batch = tf.io.parse_example(records, specs)
        for name, feature in workload.features.items():
            if isinstance(feature, RawFeature):
                batch[name] = tf.reshape(tf.io.decode_raw(batch[name], feature.dtype), [-1, *feature.shape])
            elif isinstance(feature, VarLenFeature):  # Plain tensors cost less in Python.
                batch[name], batch["row_splits"] = batch[name].values, batch[name].row_splits
        return batch

    def decode_image(self, number, example):
        """Decode only the crop, with the default, fast DCT, and resize it without antialiasing."""
        tf, feature, jpeg = self.tf, self.workload.features["image"], example["image"]
        if not feature.crop:
            return example | {"image": tf.image.resize(tf.io.decode_jpeg(jpeg, 3), feature.size)}
        shape = tf.image.extract_jpeg_shape(jpeg)
        if isinstance(feature.crop, aiotfrec.RandomCrop):
            corner, sides, _ = tf.image.stateless_sample_distorted_bounding_box(
                shape,
                tf.zeros([1, 0, 4]),
                seed=[number, 0],  # With stateful random operations, the calls would not overlap.
                min_object_covered=0,
                aspect_ratio_range=feature.crop.ratio,
                area_range=feature.crop.area,
                max_attempts=10,
                use_image_if_no_bounding_boxes=True,
            )
            window = tf.concat([corner[:2], sides[:2]], 0)
        else:
            side = tf.cast(feature.crop.fraction * tf.cast(tf.reduce_min(shape[:2]), tf.float32), tf.int32)
            window = tf.concat([(shape[:2] - side) // 2, [side, side]], 0)
        image = tf.image.decode_and_crop_jpeg(jpeg, window, 3)
        if feature.flip:  # Before the resize, while the pixels are bytes.
            image = tf.image.stateless_random_flip_left_right(image, [number, 1])
        image = tf.image.resize(image, feature.size, feature.resample)
        if feature.normalize:
            mean, std = np.float32(feature.normalize)
            image = image * (1 / 255 / std) - mean / std
        return example | {"image": tf.transpose(image, [2, 0, 1]) if feature.channels_first else image}

    def dataset(self, epochs, width, buffer_size, parse_early=False, image_calls=None):
        tf, workload = self.tf, self.workload
        auto = tf.data.AUTOTUNE
        compression = "GZIP" if workload.compression == "gzip" else ""
        names = tf.data.Dataset.from_tensor_slices(self.files)

        def read(name):
            return tf.data.TFRecordDataset(name, compression, buffer_size)

        def batches(name):
            data = read(name).batch(workload.batch_size)
            return data.map(self.parse) if parse_early else data

        def interleave(source, function):
            return source.interleave(function, width, num_parallel_calls=width, deterministic=False)

        if workload.shuffled:
            # A buffer of as many records as our default window holds.
            size = sum(map(os.path.getsize, self.files)) / aiotfrec.count(self.files)
            records = (
                interleave(names, lambda name: read(name).batch(256)).unbatch() if width else read(names)
            )
            records = records.shuffle(int(aiotfrec.Shuffle().window_bytes / size))
            data = records.batch(workload.batch_size).repeat(epochs).map(self.parse, auto)
        elif width:
            data = interleave(names.repeat(epochs), batches)
            if len(self.files) > 100:  # Each file is less than a batch.
                data = data.rebatch(workload.batch_size)
            if not parse_early:
                data = data.map(self.parse, auto)
        else:
            data = read(names.repeat(epochs)).batch(workload.batch_size).map(self.parse, auto)
        if "image" in workload.features:
            data = (
                data.unbatch()
                .enumerate()
                .map(self.decode_image, image_calls, deterministic=False)
                .batch(workload.batch_size)
            )
        return data.prefetch(auto)

    def run(self, variant, epochs, consume):
        for batch in self.dataset(epochs, *variant):
            consume(batch["label"].numpy())


class TfdsFolder:
    """The same files as a folder of TensorFlow Datasets."""

    variants = ("",)

    def __init__(self, workload, files):
        self.workload, self.folder = workload, DATA / f"{workload.data}-tfds"
        self.folder.mkdir(exist_ok=True)
        for number, path in enumerate(files):
            shutil.copy(path, self.folder / f"photos-train.tfrecord-{number:05d}-of-{len(files):05d}")
        split = {"name": "train", "shardLengths": list(map(aiotfrec.count, files))}
        features = {"image": {"image": {"shape": {"dimensions": [-1, -1, 3]}}}, "label": {"classLabel": {}}}
        described = {"pythonClassName": "", "featuresDict": {"features": features}}
        (self.folder / "dataset_info.json").write_text(json.dumps({"name": "photos", "splits": [split]}))
        (self.folder / "features.json").write_text(json.dumps(described))

    def run(self, variant, epochs, consume):
        options = {"decode_images": {"image": self.workload.features["image"]}, "epochs": epochs}
        for batch in aiotfrec.tfds.stream(self.folder, batch_size=self.workload.batch_size, **options):
            consume(batch["label"])


class Dali:
    """DALI on the processor: its reader, its decoder that crops, and its antialiased resize with the flip."""

    variants = (os.cpu_count(), 2 * os.cpu_count())  # threads

    def __init__(self, workload, files):
        sys.path.append(str(ROOT / "build/dali"))
        self.workload, self.files, self.records = workload, files, aiotfrec.count(files)
        self.folder, self.pipelines = tempfile.TemporaryDirectory(), {}
        self.indexes = [f"{self.folder.name}/{number}.idx" for number in range(len(files))]
        for path, index in zip(files, self.indexes, strict=True):
            sizes = [len(payload) + 16 for batch in aiotfrec.records(path) for payload in batch]
            np.savetxt(index, np.stack([np.cumsum(sizes) - sizes, sizes], axis=1), "%d")

    def pipeline(self, threads):
        from nvidia.dali import fn, pipeline_def, tfrecord

        feature = self.workload.features["image"]

        @pipeline_def(batch_size=self.workload.batch_size, num_threads=threads, device_id=None)
        def graph():
            features = {
                "image": tfrecord.FixedLenFeature((), tfrecord.string, ""),
                "label": tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
            }
            example = fn.readers.tfrecord(path=self.files, index_path=self.indexes, features=features)
            image = fn.decoders.image_random_crop(
                example["image"], random_area=feature.crop.area, random_aspect_ratio=feature.crop.ratio
            )
            height, width = feature.size
            mirrored = fn.random.coin_flip()
            return fn.resize_crop_mirror(image, size=[height, width], mirror=mirrored), example["label"]

        return graph()

    def run(self, threads, epochs, consume):
        pipeline = self.pipelines[threads] = self.pipelines.get(threads) or self.pipeline(threads)
        for _ in range(epochs * self.records // self.workload.batch_size):
            consume(pipeline.run()[1].as_array())


class TfRecordPackage:
    """The `tfrecord` package's loader, with batches stacked by numpy. It verifies no checksum."""

    variants = ("",)

    def __init__(self, workload, files):
        from tfrecord.reader import tfrecord_loader

        self.loader, self.workload, self.files = tfrecord_loader, workload, files

    def run(self, variant, epochs, consume):
        workload = self.workload
        compression = "gzip" if workload.compression == "gzip" else None
        names = list(workload.features)
        loaders = (
            self.loader(path, None, names, compression_type=compression) for path in self.files * epochs
        )
        rows = itertools.chain.from_iterable(loaders)
        while some := list(itertools.islice(rows, workload.batch_size)):
            batch = {name: self.stack(workload.features[name], [row[name] for row in some]) for name in names}
            consume(batch["label"])

    @staticmethod
    def stack(feature, values):
        if isinstance(feature, RawFeature):
            return np.frombuffer(b"".join(values), feature.dtype).reshape(-1, *feature.shape)
        return values if feature.dtype == object else np.concatenate(values)


class Limit:
    """Only reading, inflating and checksumming the bytes, on all cores."""

    variants = (256 << 10, 1 << 20)

    def __init__(self, workload, files):
        self.compressed, self.files = workload.compression == "gzip", files

    def run(self, variant, epochs, consume):
        from crc32c import crc32c
        from isal import isal_zlib

        local = threading.local()

        def read(path):
            buffer = local.__dict__.setdefault("buffer", memoryview(bytearray(variant)))
            inflater = isal_zlib.decompressobj(31)
            with open(path, "rb", buffering=0) as file:
                while count := file.readinto(buffer):
                    crc32c(inflater.decompress(buffer[:count]) if self.compressed else buffer[:count])

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(read, self.files * epochs))


class RawReads:
    """64 threads that only read ranges of 1 MiB, in order."""

    variants = ("",)

    def __init__(self, workload, files):
        self.files = files

    def run(self, variant, epochs, consume):
        with ThreadPoolExecutor(64) as pool:
            buffers = queue.SimpleQueue()
            for _ in range(64):
                buffers.put(bytearray(1 << 20))

            def read(job):
                buffer = buffers.get()
                os.preadv(job[0], [buffer], job[1])
                buffers.put(buffer)

            def ranges(path):
                fd = os.open(path, os.O_RDONLY)
                return [(fd, at) for at in range(0, os.fstat(fd).st_size, 1 << 20)]

            for _ in range(epochs):
                for start in range(0, len(self.files), 512):
                    files = list(pool.map(ranges, self.files[start : start + 512]))
                    list(pool.map(read, itertools.chain.from_iterable(files)))
                    list(pool.map(os.close, [jobs[0][0] for jobs in files]))


class RangedGets:
    """64 plain ranged GETs of 1 MiB at a time, through s3fs."""

    variants = ("",)

    def __init__(self, workload, files, storage_options):
        import s3fs

        self.fs = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": 64}, **storage_options)
        sizes = self.fs.sizes(files)
        self.ranges = [
            (path, at, min(at + (1 << 20), size))
            for path, size in zip(files, sizes, strict=True)
            for at in range(0, size, 1 << 20)
        ]

    def run(self, variant, epochs, consume):
        todo = iter(self.ranges * epochs)

        async def work():
            for path, start, end in todo:
                await self.fs._cat_file(path, start=start, end=end)

        async def main():
            await asyncio.gather(*(work() for _ in range(64)))

        asyncio.run_coroutine_threadsafe(main(), self.fs.loop).result()
