import asyncio
import functools
import threading
import time

import numpy as np
import pytest

import aiotfrec
from aiotfrec import Limits, stream

from support import ID, batches, example, flat, head_and_state, ids, make_files, python, until_error, write

SMALL = Limits(buffer_bytes=1, readers=1, decoders=1, prefetch=1)


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [4, 0, 6])


async def test_async_for(files):
    source = stream(files, ID, batch_size=4, epochs=2, first_epoch=3)
    assert (source.epoch, source.step) == (None, None)
    seen = [(batch["id"].tolist(), source.epoch, source.step) async for batch in source]
    expected = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] * 2
    assert seen == list(zip(expected, [3, 3, 3, 4, 4, 4], range(6), strict=True))
    assert (source.stats().records, source.stats().bytes) == (
        20,
        2 * sum(file.stat().st_size for file in files),
    )


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"drop_remainder": True, "epochs": 2}, [4] * 4),
        ({"epochs": None, "steps": 5}, [4, 4, 2, 4, 4]),
        ({"steps": 9}, [4, 4, 2]),
        ({"steps": 0}, []),
        ({"epochs": 0}, []),
    ],
)
def test_epochs_steps_and_remainders(files, options, sizes, indexed):
    assert list(map(len, batches(files, batch_size=4, indexed=indexed, **options))) == sizes
    if indexed:
        with stream(files, ID, batch_size=4, indexed=True, **options) as source:
            assert len(source) == len(sizes)


@pytest.mark.parametrize("limits", [Limits(), SMALL, Limits(buffer_bytes=1 << 20, decoders=5, prefetch=9)])
@pytest.mark.parametrize(
    ("padding", "count", "batch_size"), [(0, 3000, 1), (900, 700, 64), (300_000, 7, 5), (50, 900, 8192)]
)
def test_limits_never_change_the_batches(tmp_path, limits, padding, count, batch_size):
    paths = make_files(tmp_path, [count] * 4, padding, ["none", "gzip", "zlib", "none"])
    features = ID | {"padding": aiotfrec.VarLenFeature("bytes")}
    got = list(stream(paths, features, batch_size=batch_size, limits=limits))
    assert flat(batch["id"].tolist() for batch in got) == list(range(4 * count))
    assert {len(batch["id"]) for batch in got[:-1]} <= {batch_size}
    assert all(
        row[0] == bytes([n % 251]) * padding
        for b in got
        for n, row in zip(b["id"], b["padding"], strict=True)
    )


def test_records_gives_any_payload(tmp_path):
    payloads = [b"", b"\xff not a proto", bytes(5000)]
    assert list(aiotfrec.records(write(tmp_path / "raw", payloads), batch_size=2)) == [
        payloads[:2],
        payloads[2:],
    ]


def test_batches_are_writable_contiguous_and_never_overwritten(tmp_path):
    paths = make_files(tmp_path, [300], padding=20_000)
    features = ID | {"padding": aiotfrec.RawFeature([100, 200], "uint8")}
    kept = []
    for batch in stream(paths, features, batch_size=8, epochs=8, limits=Limits(buffer_bytes=1 << 22)):
        assert type(batch) is dict
        assert all(array.flags.writeable and array.flags.c_contiguous for array in batch.values())
        kept.append((int(batch["id"][0]), batch["padding"][0, 5:7]))  # Only a view keeps the memory.
        batch["padding"][1:] = 255
        del kept[::7]
    assert all((view == number % 251).all() for number, view in kept)


@pytest.mark.parametrize("options", [{"batch_size": 11, "drop_remainder": True}, {"subset": slice(0)}])
def test_an_endless_stream_with_no_batch_raises(files, options):
    with pytest.raises(ValueError, match="gave no batch"):
        batches(files, epochs=None, **options)
    with pytest.raises(ValueError, match="gave no batch"):
        batches(files[1], epochs=None, shuffle=True)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 1.5},
        {"epochs": -1},
        {"steps": True},
        {"shuffle": 7},
        {"shard": (0, 2)},
        {"subset": slice(None, None, -1)},
        {"subset": slice(3), "indexed": False},
        {"compression": "lz4"},
        {"on_corrupt": "ignore"},
        {"transform": 3},
        {"limits": {}},
        {"state": "text"},
    ],
    ids=str,
)
def test_bad_options_are_named_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        stream("anything", ID, **options)


def test_plain_transforms_overlap_and_keep_their_order(files):
    second_has_run = threading.Event()

    def transform(batch):
        number = int(batch["id"][0])
        assert number or second_has_run.wait(20)
        second_has_run.set()
        return number or None

    assert list(stream(files, ID, batch_size=1, transform=transform, limits=Limits(decoders=2))) == [
        None,
        *range(1, 10),
    ]


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial, lambda f: lambda batch: f(batch)])
async def test_coroutine_transforms_run_on_the_callers_loop(files, wrap):
    second_has_run = asyncio.Event()

    async def transform(batch):
        if batch["id"][0] == 0:
            await second_has_run.wait()
        second_has_run.set()
        return int(batch["id"][0]), asyncio.get_running_loop()

    got = [item async for item in stream(files, ID, batch_size=2, transform=wrap(transform))]
    assert got == [(number, asyncio.get_running_loop()) for number in range(0, 10, 2)]


def test_coroutine_transforms_work_under_plain_for(files):
    async def transform(batch):
        await asyncio.sleep(0)
        return len(batch["id"])

    assert list(stream(files, ID, batch_size=8, transform=transform)) == [8, 2]


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (KeyError, KeyError),
        (SystemExit, SystemExit),
        (StopIteration, RuntimeError),
        (StopAsyncIteration, RuntimeError),
    ],
)
def test_a_transforms_error_comes_after_the_batches_before_it(files, raised, seen):
    def transform(batch):
        if batch["id"][0] == 6:
            raise raised
        return int(batch["id"][0])

    assert until_error(stream(files, ID, batch_size=2, transform=transform), seen)[0] == [0, 2, 4]


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "indexed": True}], ids=str)
@pytest.mark.parametrize("limits", [Limits(), Limits(buffer_bytes=1)], ids=["roomy", "tight"])
def test_a_transforms_error_names_its_batch_and_files(tmp_path, options, limits):
    paths = make_files(tmp_path, [4] * 6)
    whole = [batch["id"].tolist() for batch in stream(paths, ID, batch_size=3, epochs=2, **options)]
    for step in (0, 1, 9):

        def transform(batch, wanted=whole[step]):
            return 1 / (batch["id"].tolist() != wanted)

        more = {"state": head_and_state(paths, step // 8 * 8, batch_size=3, **options)[1], "limits": limits}
        source = stream(paths, ID, batch_size=3, epochs=2, transform=transform, **options | more)
        (note,) = until_error(source, ZeroDivisionError)[1].__notes__
        assert f"batch {step} (epoch {step // 8})" in note
        assert [path for path in paths if str(path) in note] == sorted({paths[n // 4] for n in whole[step]})


def test_an_unknown_option_is_named(files):
    with pytest.raises(TypeError, match="'batchsize'; did you mean 'batch_size'"):
        stream(files, ID, batchsize=3)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "indexed": True}], ids=str)
def test_rng_resumes_exactly(files, options):
    def draws(**more):
        return list(stream(files, ID, batch_size=3, transform=lambda _, rng: rng.random(), **options, **more))

    whole = draws(epochs=2)
    assert len(set(whole)) == 8
    assert draws(first_epoch=1) == whole[4:]
    for taken in range(8):
        state = head_and_state(files, taken, batch_size=3, epochs=2, **options)[1]
        assert draws(epochs=2, state=state, limits=SMALL) == whole[taken:]


def test_reading_ahead_is_bounded(tmp_path):
    paths = make_files(tmp_path, [400] * 4, padding=20_000)
    calls = []
    limits = Limits(buffer_bytes=1 << 20, prefetch=2)
    with stream(paths, ID, batch_size=4, transform=calls.append, limits=limits) as source:
        for taken in range(1, 200):
            next(source)
            assert len(calls) <= taken + 2
            time.sleep(0.05 * (taken % 50 == 0))  # Every stage fills.
            ahead = 2 * limits.prefetch  # batches that are decoded, and as many that are transformed
            assert source.stats().bytes <= (taken + ahead) * 4 * 20_100 + limits.buffer_bytes


def test_a_record_larger_than_the_budget_is_admitted(tmp_path):
    path = write(tmp_path / "big", [example(0), example(1, 20_000_000), example(2)])
    assert ids(path, limits=Limits(buffer_bytes=1 << 20)) == [0, 1, 2]


def test_the_portable_back_end_says_so_once(files, monkeypatch):
    monkeypatch.setenv("AIOTFREC_BACKEND", "portable")
    code = f"import aiotfrec as a; [list(a.records({str(files[0])!r})) for _ in 'ab']; print(a.backend)"
    result = python("-c", code)
    assert (result.stdout, result.stderr.count("portable back end")) == ("portable\n", 1)


def test_len_needs_an_index_and_an_end(files):
    for source in (stream(files, ID), stream(files, ID, indexed=True, epochs=None)):
        assert source
        with pytest.raises(TypeError, match="indexed, finite"):
            len(source)
    assert np.array_equal(next(stream(files, ID, indexed=True))["id"], np.arange(10))
