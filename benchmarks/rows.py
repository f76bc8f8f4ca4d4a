"""Row streams: packing, bucketing, tokenizing, filtering, episodes, wide mixes, and late resumes."""

import argparse
import multiprocessing
import os
import statistics
import sysconfig
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import aiotfrec
from aiotfrec import Bucket, FixedLenFeature, Mix, Pack, Shard, Shuffle, Source, VarLenFeature

from measure import memory_bytes, print_header, print_row
from workloads import TABULAR, WORKLOADS, Workload, log_uniform

IDS = {"ids": VarLenFeature("int64")}
PACKED_LENGTH, MAX_TOKENS = 2048, 4096
SHUFFLED_FRAMES = 100_000


def episodes(rng):
    for row in range(4000):
        steps = int(rng.integers(30, 171))
        yield {
            "image": [rng.bytes(1500) for _ in range(steps)],
            "state": rng.normal(size=(steps, 8)),
            "action": rng.normal(size=(steps, 7)),
            "label": row % 10,
        }


STEPS = {
    "image": VarLenFeature("bytes"),
    "state": VarLenFeature("float32"),
    "action": VarLenFeature("float32"),
}
EPISODES = Workload("episodes", episodes, 256, STEPS | {"label": FixedLenFeature([], "int64")})


def sentences(rng):
    for length in np.clip(rng.lognormal(4.5, 0.8, 200_000), 1, 2048).astype(int):
        yield {"ids": log_uniform(rng, 1, 50_257, length)}


def texts(_):
    """The modules of Python's own library, in pieces of a few thousand characters."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text("utf-8")
        yield from ({"text": text[at : at + 3000]} for at in range(0, len(text), 3000))


SENTENCES = Workload("sentences", sentences, 0, IDS)
TEXTS = Workload("texts", texts, 16, {"text": FixedLenFeature([], "bytes")})


def compare(title, unit, contenders, rounds):
    """Let the contenders take turns. Each returns how many units it went through; the first is ours."""
    rates = {name: [] for name in contenders}
    for _ in range(1 + rounds):  # The first round warms up.
        for name, run in contenders.items():
            start = time.perf_counter()
            rates[name].append(run() / (time.perf_counter() - start))
    medians = {name: statistics.median(found[1:]) for name, found in rates.items()}
    print_header(title, f"{unit}/s", "The first, as a multiple")
    for name, rate in medians.items():
        print_row(name, f"{rate:,.0f}", f"{next(iter(medians.values())) / rate:.2f}")


def packing(rounds):
    import grain

    files, epochs, paddings = WORKLOADS["tokens"].files(), 3, {}
    tokens = sum(len(batch["ids"].values) for batch in aiotfrec.stream(files, IDS, batch_size=4096))
    # Grain gets rows that are already decoded and in memory, so it only packs and batches.
    decoded = [{"ids": row} for row in next(aiotfrec.stream(files, IDS, batch_size=8192))["ids"]]

    def ours(batch_size, **options):
        with aiotfrec.stream(files, IDS, batch_size=batch_size, epochs=epochs, **options) as batches:
            cells = sum(batch["ids"].size for batch in batches if "pack" in options)
        if cells:
            paddings["aiotfrec"] = 1 - epochs * tokens / cells
        return epochs * tokens

    def theirs(kind, bins):
        rows = grain.MapDataset.source(decoded).to_iter_dataset(grain.ReadOptions(0, 0))
        packed = kind(rows, length_struct={"ids": PACKED_LENGTH}, num_packing_bins=bins, shuffle_bins=False)
        cells, given = (
            sum(batch["ids"].size for batch in packed.batch(16)),
            sum(len(row["ids"]) for row in decoded),
        )
        paddings[f"Grain's {kind.__name__}, {bins} bins"] = 1 - given / cells
        return given

    contenders = {"packed": partial(ours, 16, pack=Pack(PACKED_LENGTH)), "not packed": partial(ours, 64)}
    for kind in (grain.experimental.FirstFitPackIterDataset, grain.experimental.BestFitPackIterDataset):
        for bins in (128, 1024):
            contenders[f"Grain's {kind.__name__}, {bins} bins"] = partial(theirs, kind, bins)
    compare("Packing 32 to 1,024 tokens into 2,048", "Tokens", contenders, rounds)
    print_header("Packer", "Padding")
    for name, share in paddings.items():
        print_row(name, f"{share:.2%}")


def bucketing(rounds):
    import tensorflow as tf

    files, fills, rows = SENTENCES.files(), {}, aiotfrec.count(SENTENCES.files())
    tokens = sum(len(batch["ids"].values) for batch in aiotfrec.stream(files, IDS, batch_size=4096))

    def counted(name, shapes):
        shapes = list(shapes)
        if sum(shape[0] for shape in shapes) != rows:
            raise SystemExit(f"{name} did not give each of the {rows} rows once")
        fills[name] = tokens / (len(shapes) * MAX_TOKENS)
        return tokens

    def ours():
        batches = aiotfrec.stream(files, IDS, bucket=Bucket(MAX_TOKENS), shuffle=True)
        return counted("aiotfrec", (batch["ids"].shape for batch in batches))

    def theirs(name, parallel, parse_batches):
        spec = {"ids": tf.io.RaggedFeature(tf.int64)}
        data = tf.data.TFRecordDataset(files, num_parallel_reads=parallel).shuffle(8192, seed=0)
        if parse_batches:
            data = data.batch(256).map(lambda some: tf.io.parse_example(some, spec)["ids"], parallel)
            data = data.unbatch().map(tf.identity)  # The map turns the rows' type from ragged to plain.
        else:
            data = data.map(lambda one: tf.io.parse_single_example(one, spec)["ids"], parallel)
        longest = np.unique(np.geomspace(8, 2048, 60).astype(int)).tolist()  # steps of a tenth
        sizes = [MAX_TOKENS // length for length in longest]
        data = data.bucket_by_sequence_length(tf.size, [length + 1 for length in longest[:-1]], sizes)
        return counted(name, (batch.shape for batch in data.prefetch(tf.data.AUTOTUNE)))

    contenders = {"aiotfrec": ours}
    for mode, parallel in (("serial", None), ("parallel", tf.data.AUTOTUNE)):
        for parsing, parse_batches in (("one by one", False), ("in batches", True)):
            name = f"tf.data, {mode}, parsed {parsing}"
            contenders[name] = partial(theirs, name, parallel, parse_batches)
    compare("Log-normal lengths into batches of 4,096 tokens", "Tokens", contenders, rounds)
    print_header("Bucketing", "Share of the budget that holds tokens")
    for name, fill in fills.items():
        print_row(name, f"{fill:.1%}")


def tokenizing(rounds):
    from tokenizers import Tokenizer

    files, tokenizer = TEXTS.files() * 3, Tokenizer.from_pretrained("openai-community/gpt2")
    documents = [text.decode() for batch in aiotfrec.stream(files, batch_size=4096) for text in batch["text"]]

    def in_bulk(records):
        encodings = tokenizer.encode_batch([text.decode() for text in records["text"]])
        return {"ids": [encoding.ids for encoding in encodings]}

    def one_by_one(record):
        return {"ids": [tokenizer.encode(record["text"].decode()).ids]}

    def ours(**function):
        pack = Pack(PACKED_LENGTH, overflow="split")
        batches = aiotfrec.stream(files, TEXTS.features, batch_size=TEXTS.batch_size, pack=pack, **function)
        return sum(np.count_nonzero(batch["ids_segment_ids"]) for batch in batches)

    def alone(size):
        parts = (tokenizer.encode_batch(documents[at : at + size]) for at in range(0, len(documents), size))
        return sum(len(encoding.ids) for part in parts for encoding in part)

    contenders = {"map and Pack": partial(ours, map=in_bulk)}
    contenders |= {f"encode_batch alone, {size} at a time": partial(alone, size) for size in (64, 1024)}
    contenders["flat_map and Pack"] = partial(ours, flat_map=one_by_one)
    compare("GPT-2's tokenizer", "Tokens", contenders, rounds)


def filtering(rounds):
    workload, epochs = WORKLOADS["tabular"], 10
    files = workload.files()

    def ours(share, **options):
        batches = aiotfrec.stream(files, TABULAR, batch_size=workload.batch_size, epochs=epochs, **options)
        return sum(len(batch["label"]) for batch in batches) / share

    half = partial(ours, 0.5, filter=lambda batch: batch["label"] == 1)
    compare(
        "Tabular", "Records read", {"a filter that keeps half": half, "no filter": partial(ours, 1)}, rounds
    )


def frames_of(episode):
    state = episode["state"].reshape(-1, 8)
    labels = np.full(len(state), episode["label"])
    return {
        "image": episode["image"],
        "state": state,
        "action": episode["action"].reshape(-1, 7),
        "label": labels,
    }


def framing(rounds):
    import tensorflow as tf

    files, counts = EPISODES.files(), set()

    def counted(labels):
        parts = [(len(part), int(part.sum())) for part in labels]
        counts.add(total := tuple(map(sum, zip(*parts, strict=True))))
        if len(counts) > 1:
            raise SystemExit(f"the contenders disagree on the frames and the sum of their labels: {counts}")
        return total[0]

    def ours():
        options = {"batch_size": EPISODES.batch_size, "shuffle": Shuffle(rows=SHUFFLED_FRAMES)}
        batches = aiotfrec.stream(files, EPISODES.features, flat_map=frames_of, **options)
        return counted(batch["label"] for batch in batches)

    def parse(record):
        spec = {
            "image": tf.io.FixedLenSequenceFeature([], tf.string, allow_missing=True),
            "state": tf.io.FixedLenSequenceFeature([8], tf.float32, allow_missing=True),
            "action": tf.io.FixedLenSequenceFeature([7], tf.float32, allow_missing=True),
            "label": tf.io.FixedLenFeature([], tf.int64),
        }
        episode = tf.io.parse_single_example(record, spec)
        return episode | {"label": tf.fill(tf.shape(episode["image"]), episode["label"])}

    def theirs(parallel):
        data = tf.data.TFRecordDataset(files, num_parallel_reads=parallel).map(
            parse, num_parallel_calls=parallel
        )
        data = data.flat_map(tf.data.Dataset.from_tensor_slices).shuffle(SHUFFLED_FRAMES, seed=0)
        data = data.batch(EPISODES.batch_size).prefetch(tf.data.AUTOTUNE)
        return counted(batch["label"].numpy() for batch in data)

    contenders = {"aiotfrec": ours, "tf.data, serial": partial(theirs, None)}
    contenders["tf.data, parallel"] = partial(theirs, tf.data.AUTOTUNE)
    compare("Episodes to 100,000 shuffled frames", "Frames", contenders, rounds)


def mix_costs(name, sources, options):
    """Run in a new process. Return the peak growth in MiB, threads and descriptors, and the rows a second."""
    workload = WORKLOADS[name]
    mix = Mix({f"source {number}": Source(workload.files() * 8) for number in range(sources)})
    features = IDS if "pack" in options else workload.features
    before, threads, descriptors, rows = memory_bytes("VmRSS"), 0, 0, 0
    start = time.perf_counter()
    with aiotfrec.stream(
        mix, features, batch_size=workload.batch_size, epochs=None, shuffle=True, **options
    ) as batches:
        while time.perf_counter() < start + 10:
            rows += workload.batch_size * len(list(islice(batches, 20)))
            threads = max(threads, threading.active_count() - 1)
            descriptors = max(descriptors, len(os.listdir("/dev/fd")))
    return (
        (memory_bytes("VmHWM") - before) >> 20,
        threads,
        descriptors,
        int(rows / (time.perf_counter() - start)),
    )


def mixing(_):
    print_header("A shuffled, endless mix", "Sources", "Peak growth, MiB", "Threads", "Descriptors", "Rows/s")
    for name, options in [("mnist-gzip", {}), ("blobs", {}), ("tokens", {"pack": Pack(PACKED_LENGTH)})]:
        for sources in (1, 50):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                costs = process.submit(mix_costs, name, sources, options).result()
            print_row(name + ", packed" * bool(options), sources, *(f"{cost:,}" for cost in costs))


def resuming(rounds):
    files = WORKLOADS["tokens"].files()
    mix = Mix({"a": Source(files[:6], 3), "b": Source(files[6:])})
    options = {
        "batch_size": 1,
        "epochs": None,
        "shuffle": True,
        "shard": Shard(0, 2),
        "pack": Pack(PACKED_LENGTH),
    }
    states, seconds = {}, {10: [], 1_000_000: []}
    with aiotfrec.stream(mix, IDS, **options) as batches:
        for step, _ in enumerate(islice(batches, max(seconds)), 1):
            if step in seconds:
                states[step] = batches.state_dict()
    for _ in range(3 * rounds):
        for step, state in states.items():
            start = time.perf_counter()
            with aiotfrec.stream(mix, IDS, state=state, **options) as batches:
                next(batches)
                seconds[step].append(time.perf_counter() - start)
    print_header("A packed mix, resumed at step", "To the first batch, ms")
    for step, found in seconds.items():
        print_row(f"{step:,}", f"{1000 * statistics.median(found):.0f}")


def main():
    parts = packing, bucketing, tokenizing, filtering, mixing, resuming, framing
    sections = {section.__name__: section for section in parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    for name in arguments.sections or sections:
        sections[name](arguments.rounds)


if __name__ == "__main__":
    main()
