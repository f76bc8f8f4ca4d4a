"""Hold native jobs against the portable back end: the same batches, errors and states from random files.

    python tests/native/fuzz_jobs.py EXTENSION SECONDS [FIRST_SEED]

This process makes each case and reads it on the portable back end. A child reads it with EXTENSION, a build
of the kernels under gcc's sanitizers. The files of a case that differs are left behind.
"""

import collections
import hashlib
import importlib.util
import itertools
import logging
import os
import pickle
import random
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IS_CHILD = sys.argv[1] == "--child"
os.environ["AIOTFREC_BACKEND"] = "native" if IS_CHILD else "portable"
if IS_CHILD:
    spec = importlib.util.spec_from_file_location("aiotfrec._native.kernels", sys.argv[2])
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np  # noqa: E402

import aiotfrec  # noqa: E402
from aiotfrec._io import ranges  # noqa: E402
from aiotfrec._pipeline.read import ordering  # noqa: E402

from support import framed  # noqa: E402

BYTES, FLOAT, INT64 = 1, 2, 3
DTYPES = {
    BYTES: ["bytes"],
    FLOAT: ["float32", "float32", "float64"],
    INT64: ["int64"] * 4 + ["int32", "uint8"],
}
BITS = {"int64": [6, 7, 8, 14, 28, 49, 56, 57, 64], "int32": [7, 21, 31], "uint8": [7, 8]}


def varint(value, spare=0):
    digits = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1) + 7 * spare, 7)]
    return bytes([digit | 128 for digit in digits[:-1]] + digits[-1:])


def field(number, data):
    return bytes([number << 3 | 2]) + varint(len(data)) + data


class Column:
    """A feature, and random values for it. An `odd` value may be unusual, or wrong."""

    def __init__(self, rng, key, layout, large):
        self.rng, self.key, self.layout, self.large = rng, key, layout, large
        self.kind = BYTES if large or layout == "raw" else rng.choice([INT64, INT64, FLOAT, BYTES])
        self.dtype, self.optional = rng.choice(DTYPES[self.kind]), layout != "raw" and rng.random() < 0.4
        self.bits = rng.sample(BITS.get(self.dtype, [0, 0]), rng.randint(1, 2))
        self.count, self.longest = rng.randint(2, 5), rng.choice([2, 9, 9, 150])

    def feature(self):
        default = {BYTES: b"none", FLOAT: 0.5, INT64: 7}[self.kind] if self.optional else None
        if self.layout == "scalar":
            return aiotfrec.FixedLenFeature([], self.dtype, default)
        if self.layout == "vector":
            return aiotfrec.FixedLenFeature([self.count], self.dtype, default and [default] * self.count)
        if self.layout == "raw":
            return aiotfrec.RawFeature([self.count], "int16")
        if self.layout == "padded":
            return aiotfrec.FixedLenSequenceFeature([], self.dtype, allow_missing=True)
        return aiotfrec.VarLenFeature(self.dtype)

    def text(self):
        rng = self.rng
        if self.layout == "raw":
            return rng.randbytes(2 * self.count)
        size = rng.choice([0, 16_380, 40_000, 90_000]) * self.large + rng.randrange(12)
        if rng.random() < 0.3:  # Frames in a payload look like the place where a range begins.
            return framed(*[b"", rng.randbytes(5)] * (1 + size // 2000)).ljust(size, b"x")
        return rng.randbytes(size)

    def values(self, odd):
        rng, oddity = self.rng, self.rng.randrange(6) if odd else None
        count = {"scalar": 1, "raw": 1, "vector": self.count}.get(self.layout) or rng.randrange(self.longest)
        count = rng.randrange(3) if oddity == 0 else count
        kind = rng.randint(1, 3) if oddity == 1 else self.kind
        if kind == BYTES:
            return field(kind, b"".join(field(1, self.text()) for _ in range(count)))
        if kind == FLOAT:
            parts = [struct.pack("<f", rng.uniform(-9, 9)) for _ in range(count)]
        else:
            sizes = [64] if oddity == 2 else self.bits
            parts = [varint(rng.getrandbits(rng.choice(sizes)), oddity == 3) for _ in range(count)]
        if oddity == 4:  # not packed
            return field(kind, b"".join((b"\x0d" if kind == FLOAT else b"\x08") + part for part in parts))
        return b"" if oddity == 5 else field(kind, field(1, b"".join(parts)) if parts else b"")

    def entry(self, odd=False):
        key, rng = bytearray(self.key.encode()), self.rng
        if odd and key and rng.random() < 0.3:
            key[rng.randrange(len(key))] = ord("?")
        if self.layout == "steps":
            value = b"".join(field(1, self.values(odd)) for _ in range(rng.randrange(3)))
        else:
            value = self.values(odd)
        return field(1, field(1, bytes(key)) + field(2, value))


def make_columns(rng):
    layouts = ["scalar"] * rng.choice([1, 8, 60]) + ["vector", "ragged", "raw", "steps"]
    layouts += ["padded"] * (rng.random() < 0.1)
    columns, large = [], rng.random() < 0.2
    for number in range(rng.choice([1, 2, 4, 8, 25])):
        # Long keys differ only in the middle, which a template does not see.
        key = "k" * rng.choice([0, 1, 6, 13, 13, 30]) + str(number) + "e" * rng.choice([0, 0, 5, 23])
        is_large = large and rng.random() < 1 / (number + 1)
        layout = rng.choice(["scalar", "scalar", "vector"] if is_large else layouts)
        columns.append(Column(rng, key, layout, is_large))
    rng.shuffle(columns)
    return columns


def make_record(rng, columns, odd):
    """Most records have the keys of the one before, in the same order."""
    oddity, victim = rng.randrange(3) if odd else None, rng.choice(columns)
    kept = [column for column in columns if not column.optional or rng.random() < 0.9]
    kept += [victim] * (oddity == 0)
    if rng.random() < 0.1:
        kept.insert(rng.randrange(len(kept) + 1), kept.pop() if kept else victim)
    entries = [(c.layout == "steps", c.entry(oddity == 1 and c is victim)) for c in kept]
    context, lists = (b"".join(entry for is_list, entry in entries if is_list == side) for side in (0, 1))
    record = bytearray(field(1, context) + (field(2, lists) if lists else b""))
    if oddity == 2:
        record[rng.randrange(min(len(record), 400))] ^= 1 << rng.randrange(8)
    return bytes(record)


def make_case(seed, folder):
    rng = random.Random(seed)
    columns = make_columns(rng)
    usual = [make_record(rng, columns, False) for _ in range(12 if any(c.large for c in columns) else 40)]
    mean, paths = sum(map(len, usual)) / len(usual) + 16, []
    # Files are indexed side by side, so it is chance which of several bad ones an error would name.
    indexed, files = rng.random() < 0.15, rng.choice([1, 1, 2, 5])
    for number in range(files):
        count = min(
            int(rng.choice([0, 3e3, 4e4, 1.5e5]) * (1 + mean / 4000) / mean), 1500 // len(columns) + 50
        )
        payloads = rng.choices(usual, k=count)
        for _ in range(rng.choice([0, 0, 1, 4]) if payloads else 0):
            payloads[rng.randrange(count)] = make_record(rng, columns, True)
        data = bytearray(framed(*payloads))
        if data and rng.random() < 0.2 and not (indexed and number != files // 2):
            at = rng.choice(
                [rng.randrange(len(data)), len(framed(*payloads[: count // 2])) + rng.randrange(12)]
            )
            damage = [bytes([data[at] ^ 4]) + data[at + 1 :], b"", data[at + 9 :], bytes(20) + data[at:]]
            data[at:] = rng.choice(damage)
        paths.append(folder / f"part-{number}.tfrecord")
        paths[-1].write_bytes(data)
    wanted = [column for column in columns if rng.random() < 0.85] or columns
    shuffle = aiotfrec.Shuffle(seed, rng.choice([1 << 16, 1 << 20]), rng.randint(1, 3))
    options = {
        "files": paths,
        "features": {c.key: c.feature() for c in wanted if c.layout != "steps"},
        "sequence_features": {c.key: c.feature() for c in wanted if c.layout == "steps"},
        "batch_size": rng.choice([1, 2, 5] if mean > 4000 else [7, 32, 100, 1100]),
        "epochs": rng.choice([1, 1, 2]),
        "drop_remainder": rng.random() < 0.2,
        "origin": rng.random() < 0.2,
        "on_corrupt": rng.choice(["raise", "skip", "skip"]),
        "shuffle": rng.random() < 0.25 and shuffle,
        "indexed": indexed,
        "limits": aiotfrec.Limits(
            decoders=rng.randint(1, 3),
            buffer_bytes=rng.choice([1 << 20, 1 << 23, 1 << 27, 1 << 27]),
            max_record_bytes=rng.choice([1 << 30] * 15 + [int(2 * mean)] * (not indexed)),
        ),
    }
    # Small files then have many ranges, and jobs take over again soon after giving up.
    return options, rng.choice([5000, 20_000, 1 << 19]), rng.choice([1, 10_000, 1 << 23])


def plain(value):
    if isinstance(value, aiotfrec.Ragged):
        return plain(value.values), plain(value.row_splits)
    if isinstance(value, np.ndarray):
        data = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return value.dtype.str, value.shape, hashlib.md5(data).hexdigest()
    return {key: plain(part) for key, part in value.items()}


def read(options, first_bytes, pause_bytes):
    """Return each batch with the state after it, and last how the stream ended."""
    ordering._FIRST_BYTES, ranges._LEAST_PAUSE_BYTES = first_bytes, pause_bytes
    events = []
    try:
        with aiotfrec.stream(**options) as source:
            events.extend((plain(batch), source.state_dict()) for batch in source)
            return [*events, ("end", source.stats().records, source.stats().skipped)]
    except aiotfrec.TFRecordError as error:
        return [*events, ("error", type(error).__name__, str(error))]


def send(value, pipe):
    pickle.dump(value, pipe)
    pipe.flush()


def serve():
    counts, note_taken = collections.Counter(), ranges.JobPolicy.note_taken

    def noting(policy, size, records):
        counts.update({"jobs": 1, "records read by jobs": records})
        note_taken(policy, size, records)

    ranges.JobPolicy.note_taken = noting
    while sys.stdin.buffer.peek(1):
        counts.clear()
        send((read(*pickle.load(sys.stdin.buffer)), counts), sys.stdout.buffer)


def compare(child, counts, seed, *case):
    expected = read(*case)
    send(case, child.stdin)
    try:
        found, taken = pickle.load(child.stdout)
    except EOFError:
        sys.exit(f"seed {seed}: the native side has died on {case}")
    for number, (one, other) in enumerate(itertools.zip_longest(expected, found)):
        if one != other:
            sys.exit(f"seed {seed}, batch {number} of {case}\nportable: {one}\nnative:   {other}")
    counts.update(taken, streams=1, batches=len(found) - 1, errors=int(found[-1][0] == "error"))
    return [state for _, state in expected[:-1]]


def main(extension, seconds, first_seed="0"):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    sanitized = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    call, pipe = [sys.executable, __file__, "--child", extension], subprocess.PIPE
    root, counts = Path(tempfile.mkdtemp(prefix="fuzz-jobs-")), collections.Counter()
    os.environ["AIOTFREC_CACHE_DIR"], deadline = str(root / "cache"), time.monotonic() + float(seconds)
    with subprocess.Popen(call, stdin=pipe, stdout=pipe, env=os.environ | sanitized) as child:
        for seed in itertools.count(int(first_seed)):
            (folder := root / str(seed)).mkdir()
            options, *sizes = make_case(seed, folder)
            if states := compare(child, counts, seed, options, *sizes):
                compare(child, counts, seed, options | {"state": random.Random(seed).choice(states)}, *sizes)
            shutil.rmtree(folder)
            counts["cases"] += 1
            if time.monotonic() > deadline and counts["cases"] >= 5:
                break
    shutil.rmtree(root)
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    assert counts["jobs"] and not child.returncode


logging.disable()
serve() if IS_CHILD else main(*sys.argv[1:])
