"""Ctrl-C at every point of `next`, and threads that share a stream."""

import asyncio
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiotfrec import Limits, stream

from support import ID, baseline, batches, flat, is_back_to, make_files, wait_until

OPTIONS = {"batch_size": 4, "epochs": 3, "shuffle": True}


async def unchanged(batch):
    return batch


def interrupted_at(point, source):
    """Call `next`, with a KeyboardInterrupt at one of the points where Python handles a signal.

    Those are the start of a function, and the return from C. Return the batch if there are too few points.
    """
    points = itertools.count()

    def interrupt(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith("aiotfrec")
        if ours and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        return next(source)
    except KeyboardInterrupt:
        return None
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("transform", [None, dict, unchanged], ids=["none", "plain", "coroutine"])
@pytest.mark.parametrize("taken", [0, 1, 2])
@pytest.mark.exhaustive
def test_ctrl_c_at_any_point_of_next_loses_nothing(tmp_path, transform, taken):
    paths = make_files(tmp_path, [8])
    whole, before = batches(paths, **OPTIONS), baseline()
    for point in itertools.count():
        with stream(paths, ID, transform=transform, limits=Limits(prefetch=1), **OPTIONS) as source:
            got = [next(source)["id"].tolist() for _ in range(taken)]
            wait_until(lambda: not taken or source._output.can_take())
            if interrupted_at(point, source):
                break
            assert got + batches(paths, state=source.state_dict(), **OPTIONS) == whole
            assert source.stats().records == 4 * taken
            assert got + [batch["id"].tolist() for batch in source] == whole
    assert point > 5
    wait_until(lambda: is_back_to(before))


@pytest.fixture
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("transform", [None, dict])
def test_threads_that_share_a_stream_get_each_record_once(tmp_path, frequent_switches, transform):
    paths, before = make_files(tmp_path, [300, 300]), baseline()

    def consume(number):
        async def on_a_loop():
            got = []
            while batch := await anext(source, None):
                got.append(batch)
            return got

        gate.wait()
        got = asyncio.run(on_a_loop()) if number % 2 else list(iter(lambda: next(source, None), None))
        return flat(batch["id"].tolist() for batch in got)

    for _ in range(10):
        source, gate = stream(paths, ID, batch_size=2, transform=transform), threading.Barrier(4)
        with ThreadPoolExecutor(4) as pool:
            assert sorted(flat(pool.map(consume, range(4)))) == list(range(600))
        assert (source.step, source.stats().records) == (299, 600)
    wait_until(lambda: is_back_to(before))
