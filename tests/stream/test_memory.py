"""What a stream takes is bounded by its limits, whatever its records become when they are decoded."""

import contextlib
import gc
import io
import itertools
import resource
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import aiotfrec
from aiotfrec import (
    FixedLenFeature,
    FixedLenSequenceFeature,
    ImageFeature,
    Limits,
    Ragged,
    RawFeature,
    Shuffle,
    TensorFeature,
    VarLenFeature,
    stream,
)
from aiotfrec._buffers import BufferPool
from aiotfrec._cores import cgroup_quotas
from aiotfrec._format.protos import Tensor
from aiotfrec._io.memory import Memory

from support import ID, ids, make_files, python, wait_until, write

KIB, MIB = 1 << 10, 1 << 20


def filled(length):
    """A tensor of any length in a few bytes: its one value stands for all."""
    return Tensor(
        dtype=9, tensor_shape={"dim": [{"size": length}]}, int64_val=[7] * bool(length)
    ).SerializeToString()


def png():
    Image.new("L", (1, 1)).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def padded(dtype, **options):
    return FixedLenSequenceFeature([], dtype, allow_missing=True, **options)


# For each kind: the features, and the values of a record of some length.
KINDS = {
    "ragged": ({"x": VarLenFeature("int64")}, lambda n: {"x": [1] * n}),
    "padded with zeros": ({"x": padded("int64")}, lambda n: {"x": [1] * n}),
    "padded with -1": ({"x": padded("int64", default_value=-1)}, lambda n: {"x": [1] * n}),
    "padded bytes": ({"x": padded("bytes")}, lambda n: {"x": [b"ab"] * n}),
    "tiny bytes": ({"x": VarLenFeature("bytes")}, lambda n: {"x": [b"ab"] * n}),
    "cast": ({"x": padded("float16")}, lambda n: {"x": [0.5] * n}),
    "sparse": ({f"x{k}": VarLenFeature("int64") for k in range(60)}, lambda n: {f"x{n % 60}": 1}),
    "defaults": ({"x": FixedLenFeature([1000], "int64", [0] * 1000)}, lambda n: {}),
    "raw": ({"x": RawFeature([-1], "uint8")}, lambda n: {"x": bytes(n)}),
    "filled tensor": ({"x": TensorFeature([-1], "int64")}, lambda n: {"x": filled(n)}),
    "fixed filled tensor": ({"x": TensorFeature([1000], "int64")}, lambda n: {"x": filled(1000)}),
    "image": ({"x": ImageFeature((50, 50))}, lambda n, data=png(): {"x": data}),  # noqa: B008
}
LENGTHS = {
    "constant": lambda rng, row: 300,
    "uniform": lambda rng, row: int(rng.integers(1000)),
    "heavy tail": lambda rng, row: min(int(rng.pareto(0.5)), 2000),
    "one long row a batch": lambda rng, row: 2000 if row % 8 == 0 else 1,
    "suddenly long": lambda rng, row: 1500 if 300 <= row < 500 else 0,
}


def array_bytes(value):
    return array_bytes(value.values) + value.row_splits.nbytes if isinstance(value, Ragged) else value.nbytes


class Watch:
    """Follows the arrays that `Memory` has handed out for batches, and that are still alive."""

    def __init__(self, monkeypatch):
        self.alive, self.peak, self.memory = {}, 0, None
        create, numbers = Memory.__init__, itertools.count()

        def watched_empty(shape, dtype):
            array, number = BufferPool.empty(self.memory.arrays, shape, dtype), next(numbers)
            self.alive[number] = array.nbytes
            weakref.finalize(
                array if array.base is None or array.ndim == 1 else array.base, self.alive.pop, number
            )
            self.peak = max(self.peak, sum(self.alive.copy().values()))
            return array

        def watched_init(memory, *arguments):
            create(memory, *arguments)
            if not self.memory:  # The others share its pools.
                self.memory, memory.arrays.empty = memory, watched_empty

        monkeypatch.setattr(Memory, "__init__", watched_init)


@settings(max_examples=80)
@given(
    kind=st.sampled_from(list(KINDS)),
    lengths=st.sampled_from(list(LENGTHS)),
    batch_size=st.sampled_from([1, 8, 11]),
    prefetch=st.integers(1, 3),
    shuffle=st.sampled_from([False, Shuffle(window_bytes=300_000)]),
    indexed=st.booleans(),
)
@pytest.mark.exhaustive
def test_the_memory_handed_out_stays_within_the_budget(
    tmp_path_factory, kind, lengths, batch_size, prefetch, shuffle, indexed
):
    (features, values), rng = KINDS[kind], np.random.default_rng(0)
    rows = [aiotfrec.encode_example({"id": n} | values(LENGTHS[lengths](rng, n))) for n in range(800)]
    path = write(tmp_path_factory.mktemp("data") / "data", rows)
    limits, seen, largest = Limits(buffer_bytes=MIB, prefetch=prefetch), [], 0
    options = {"batch_size": batch_size, "shuffle": shuffle, "indexed": indexed, "limits": limits}
    with pytest.MonkeyPatch.context() as monkeypatch:
        watch = Watch(monkeypatch)
        for batch in stream(path, features | ID, **options):
            seen += batch["id"].tolist()
            largest = max(largest, sum(map(array_bytes, batch.values())))
    assert sorted(seen) == list(range(800))

    memory = watch.memory
    assert (
        memory.groups.peak < prefetch + 2
    )  # Small groups count as fractions, and the last is admitted whole.
    # The groups in flight, and the two that the caller's batch and an unfinished one are views of. A batch
    # that is padded in Python is there twice, and one of float16 is decoded as float32.
    assert watch.peak <= (prefetch + 3) * max(2 * memory.group_bytes, 3 * largest)
    if memory.heap:  # It also has the windows, and a slice or two for each thread.
        raw_bytes = memory.records.peak * 1.5 * bool(shuffle) + limits.decoders * 600 * KIB
        assert (
            memory.heap.peak_bytes() <= (prefetch + 3) * max(memory.job_limit(True), 3 * largest) + raw_bytes
        )
    # A budget admits one more read, or block, while anything is left of it.
    assert memory.records.peak <= memory.records.limit * (1.5 if shuffle else 1) + 300 * KIB


def peak_bytes(source, stalled):
    """Read everything, after a pause in which all buffers fill, and return the most that was allocated."""
    gc.collect()
    tracemalloc.start()
    try:
        with pytest.MonkeyPatch.context() as monkeypatch, contextlib.ExitStack() as stack:
            watch = Watch(monkeypatch)
            stack.enter_context(source)
            next(source)
            wait_until(lambda: source.stats().stages[stalled].fill == 1)
            for _ in source:
                pass
        heap = watch.memory.heap
        return tracemalloc.get_traced_memory()[1] + (heap.peak_bytes() if heap else 0)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["padded with zeros", "padded with -1", "tiny bytes", "filled tensor"])
def test_rows_that_suddenly_grow_are_decoded_a_few_at_a_time(tmp_path, kind):
    """This sees all allocations, also Python's objects. Decoded at once, the batches would take 40 MiB."""
    features, values = KINDS[kind]
    count, length = (4, 400) if kind == "tiny bytes" else (1, 20_000 if "tensor" in kind else 2500)
    long, short = (aiotfrec.encode_example(values(n)) for n in (length, 0))
    path = write(tmp_path / "data", [short] * 2048 + ([long] * count + [short] * (8 - count)) * 256)
    source = stream(path, features, batch_size=8, limits=Limits(buffer_bytes=8 * MIB, prefetch=2))
    assert peak_bytes(source, "decode") < 16 * MIB


def test_a_shuffle_of_tiny_records_counts_their_bookkeeping(tmp_path):
    path = write(tmp_path / "data", [b""] * 500_000)
    limits, shuffle = Limits(buffer_bytes=MIB), Shuffle(window_bytes=2 * MIB)
    # What the first stream of a process imports is not its memory.
    list(aiotfrec.records(write(tmp_path / "first", [b""] * 2), shuffle=shuffle))
    source = aiotfrec.records(path, batch_size=1000, shuffle=shuffle, limits=limits)
    # A window of these takes 2.5 times its size, so two do not fit their budget.
    # Without the GIL, Python frees later: it takes 8.5 to 11 MiB, and 13.5 with a second window.
    assert peak_bytes(source, "decode") < (12 if "t" in sys.abiflags else 8) * MIB


@pytest.mark.parametrize("kind", ["padded with zeros", "padded with -1", "ragged", "defaults"])
def test_running_out_of_memory_names_the_file_and_the_feature(tmp_path, monkeypatch, kind):
    if aiotfrec.backend == "native" and kind != "padded with -1":
        pytest.skip("jobs have memory of their own, which the next test exhausts")
    features, values = KINDS[kind]
    path, empty = write(tmp_path / "data", [aiotfrec.encode_example(values(1000))] * 32), BufferPool.empty

    def scarce(pool, shape, dtype=np.uint8):
        return np.empty(1 << 60, np.uint8) if np.prod(shape) == 32_000 else empty(pool, shape, dtype)

    monkeypatch.setattr(BufferPool, "empty", scarce)
    with pytest.raises(MemoryError, match=f"^{path}: feature 'x': "):
        list(stream(path, features))


@pytest.mark.skipif(
    sys.platform != "linux" or aiotfrec.backend != "native", reason="it limits a job's memory"
)
@pytest.mark.parametrize(
    "feature",
    [
        "FixedLenSequenceFeature([], 'int64', allow_missing=True)",
        "FixedLenFeature([1 << 20], 'int64', np.zeros(1 << 20, int))",
    ],
    ids=["padded", "defaults"],
)
def test_a_job_that_runs_out_of_memory_names_the_file_and_the_feature(tmp_path, feature):
    path = write(tmp_path / "data", [aiotfrec.encode_example({"x": [1] * (1 << 20)})] + [b""] * 4095)
    code = f"""
import resource, numpy as np, aiotfrec
resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
try:
    list(aiotfrec.stream({str(path)!r}, dict(x=aiotfrec.{feature}), batch_size=4096))
except MemoryError as error:
    print(error)
"""
    assert python("-c", code).stdout.startswith(f"{path}: feature 'x': ")


def test_many_shuffled_streams_fit_a_low_limit_on_open_files(tmp_path):
    make_files(tmp_path, [12] * 70, padding=30_000)
    code = f"""
import resource, aiotfrec
resource.setrlimit(resource.RLIMIT_NOFILE, (128, {resource.getrlimit(resource.RLIMIT_NOFILE)[1]}))
limits = aiotfrec.Limits(buffer_bytes=1 << 20, retries=0)
options = dict(shuffle=aiotfrec.Shuffle(window_bytes=1 << 20), limits=limits)
streams = [aiotfrec.records({str(tmp_path)!r}, **options) for _ in range(4)]
print(sum(len(batch) for batches in zip(*streams) for batch in batches))
"""
    assert python("-c", code).stdout == f"{4 * len(ids(tmp_path))}\n"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [2]),
        ("0::/a/b\n", {"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "max 100000\n"}, [4]),
        ("0::/not/mounted/here\n", {"cpu.max": "5000 100000\n"}, [1]),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/\n",
            {"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            [3],
        ),
        ("2:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
        (None, {}, []),
    ],
)
def test_the_cpu_quota_of_a_cgroup(tmp_path, membership, files, expected):
    for name, text in (files | ({"self": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_quotas(str(tmp_path / "self"), str(tmp_path))) == expected
