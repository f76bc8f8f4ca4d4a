"""A stream that has failed, or that nobody refers to, lets go of its threads and of its caller."""

import asyncio
import gc
import weakref

import pytest

import aiotfrec
from aiotfrec import DataLossError, DecodeError, FixedLenFeature, stream

from support import ID, baseline, flip, is_back_to, make_files, offset_of, python, until_error, wait_until

FAILURES = (DataLossError, DecodeError, FileNotFoundError, ZeroDivisionError)


class Model:
    pass


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [300, 300], padding=500, compression=["none", "gzip"])


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


def collected(condition):
    wait_until(lambda: gc.collect() < 0 or condition())


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"indexed": True}], ids=str)
@pytest.mark.parametrize("failure", ["damaged", "missing", "undecodable", "transform"])
@pytest.mark.parametrize("closed", [False, True])
def test_a_failed_attempt_frees_its_model_without_a_collection(files, no_gc, options, failure, closed):
    alive = weakref.WeakSet()
    if failure == "damaged":
        flip(files[0], offset_of(200, 500) + 50)

    def attempt():
        model = Model()
        source = stream(
            "missing" if failure == "missing" else files,
            {"id": FixedLenFeature([], "float32")} if failure == "undecodable" else ID,
            transform=(lambda _: 1 / 0) if failure == "transform" else None,
            **options,
        )
        alive.update([model, source])
        try:
            list(source)
        finally:
            if closed:
                source.close()

    try:
        attempt()
    except FAILURES:
        assert len(alive) == 2
    else:
        pytest.fail("the stream should have failed")
    assert not list(alive)


def test_a_failed_indexed_data_set_is_freed(files):
    alive = weakref.WeakSet()

    def attempt():
        alive.add(data := aiotfrec.open_indexed("missing"))
        len(data)

    with pytest.raises(FileNotFoundError):
        attempt()
    collected(lambda: not alive)


class Trainer:
    def __init__(self, files, method):
        self.batches = stream(files, ID, epochs=None, transform=getattr(self, method))

    def plain(self, batch):
        return batch

    async def coroutine(self, batch):
        return batch


@pytest.mark.parametrize("method", ["plain", "coroutine"])
@pytest.mark.parametrize("taken", [0, 3])
async def test_a_stream_whose_transform_is_a_method_of_its_owner_stops(files, method, taken):
    before, trainer = baseline(), Trainer(files, method)
    await trainer.batches.__aenter__()
    for _ in range(taken):
        await anext(trainer.batches)
    alive = weakref.ref(trainer)
    del trainer
    async with asyncio.timeout(20):
        while alive() or not is_back_to(before):
            gc.collect()
            await asyncio.sleep(0.01)


def test_the_error_of_a_scripts_transform_keeps_its_frames_locals(files):
    code = f"""
import traceback, aiotfrec
try:
    next(aiotfrec.records({str(files[0])!r}, transform=lambda batch: 1 / 0))
except ZeroDivisionError as error:
    print(*[*traceback.walk_tb(error.__traceback__)][-1][0].f_locals)
"""
    assert python("-c", code).stdout == "batch\n"


def test_an_error_that_cannot_be_copied_comes_out_as_itself_and_is_remembered(files):
    class PickyError(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")

    def transform(_):
        raise PickyError(code=7)

    source = stream(files, ID, transform=transform)
    assert str(until_error(source, PickyError)[1]) == "code 7"
    with pytest.raises(RuntimeError, match=r"has failed.*code 7"):
        next(source)
