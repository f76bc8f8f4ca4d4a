"""`concurrency`, and `ordered=False` with its states."""

import asyncio
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from live import saved

import aiotfrec
from aiotfrec import Mix, Shard, Shuffle, Source
from aiotfrec._pipeline.finish import in_flight

from support import ID, make_files, until_error

KINDS = {
    "in order": {},
    "windows": {"shuffle": Shuffle(window_bytes=1, interleave=2), "indexed": False},
    "indexed": {"shuffle": True, "shard": Shard(1, 2), "pad_remainder": True, "steps": 40},
    "rows": {"shuffle": True, "flat_map": lambda record: {"id": [record["id"], -record["id"]]}},
    "mix": {},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return make_files(tmp_path_factory.mktemp("data"), [20, 13, 17], compression=["none", "gzip"])


def drawn(batch, rng):
    return [*batch["id"].tolist(), int(rng.integers(1 << 30))]


@pytest.mark.parametrize("ordered", [True, False])
async def test_so_many_coroutines_run_at_once(files, ordered):
    running, peak, full = 0, 0, asyncio.Event()

    async def call(batch):
        nonlocal running, peak
        running += 1
        if (peak := max(peak, running)) == 100:
            full.set()
        await full.wait()
        await asyncio.sleep(0.01)
        running -= 1
        return batch["id"].item()

    stream = aiotfrec.stream(
        files, ID, batch_size=1, epochs=5, transform=call, concurrency=100, ordered=ordered
    )
    got = [number async for number in stream]
    assert (peak, sorted(got), stream.step) == (100, sorted([*range(50)] * 5), 249)
    assert not ordered or got == [*range(50)] * 5


def test_so_many_plain_calls_run_at_once(files):
    together = threading.Barrier(25, timeout=20)
    places = aiotfrec.stream(files, ID, batch_size=1, transform=lambda _: together.wait(), concurrency=25)
    assert sorted(places) == sorted([*range(25)] * 2)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(
    cuts=st.lists(st.tuples(st.integers(0, 9), st.sets(st.integers(0, 14), max_size=4)), max_size=3),
    gap=st.sampled_from([0, 2, 256]),
    ordered=st.booleans(),
)
async def test_any_result_resumes_with_no_batch_lost_or_repeated(files, kind, cuts, gap, ordered):
    source = Mix({"a": Source(files[0], 2), "b": Source(files[1:])}) if kind == "mix" else files
    options = {"batch_size": 3, "epochs": 2, **KINDS[kind]}
    expected = list(aiotfrec.stream(source, ID, transform=drawn, **options))
    got, state = [], None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_flight, "_LONGEST_GAP", gap)
        for count, hanging in cuts:
            left = [result for result in expected if result not in got]

            async def call(batch, rng, left=left, hanging=hanging):
                await asyncio.sleep(60 * (left.index(result := drawn(batch, rng)) in hanging))
                return result

            arguments = {"transform": call, "concurrency": 6, "ordered": False, "state": state}
            async with aiotfrec.stream(source, ID, **arguments, **options) as stream:
                got += [await anext(stream) for _ in range(count)]
            state = saved(stream)
            assert stream.step == state["step"] == (len(got) - 1 if got else None)
    last = aiotfrec.stream(source, ID, transform=drawn, ordered=ordered, state=state, **options)
    assert (sorted(got + list(last)), last.step) == (sorted(expected), len(expected) - 1)


async def hung(files, count, **options):
    """Return the stream after so many results, while the call on the first batch hangs."""
    calls = []

    async def call(batch):
        calls.append(None)
        await asyncio.sleep(60 * (len(calls) == 1))
        return batch["id"].tolist()

    async with aiotfrec.stream(files, ID, batch_size=1, transform=call, ordered=False, **options) as stream:
        for _ in range(count):
            await anext(stream)
    return stream


async def test_a_call_that_hangs_holds_up_nothing_and_the_state_stays_small(files):
    stream = await hung(files, 3000, epochs=None, concurrency=2)
    state = saved(stream)
    assert (stream.stats().records, len(json.dumps(state)) < 3000) == (3000, True)
    with aiotfrec.stream(files, ID, batch_size=1, epochs=None, state=state) as resumed:
        assert [next(resumed)["id"].item() for _ in range(3)] == [0, 1, 2]
        assert resumed.step == 3002


async def test_a_transform_that_raises_loses_nothing(files):
    async def call(batch):
        await asyncio.sleep(0.05 * (batch["id"][0] == 5))
        return batch["id"].item() if batch["id"][0] != 5 else 1 / 0

    stream = aiotfrec.stream(files, ID, batch_size=1, transform=call, concurrency=4, ordered=False)
    got, error = until_error(stream, ZeroDivisionError)
    assert "batch 5 (epoch 0)" in error.__notes__[0]
    got += [batch["id"].item() for batch in aiotfrec.stream(files, ID, batch_size=1, state=saved(stream))]
    assert sorted(got) == list(range(50))


async def test_what_must_stay_the_same_while_batches_are_in_flight(files):
    state = saved(await hung(files, 5, shard=Shard(0, 2)))
    with pytest.raises(ValueError, match="batch_size=1"):
        aiotfrec.stream(files, ID, batch_size=2, shard=Shard(0, 2), state=state)
    for shard in (Shard(1, 2), None):
        with pytest.raises(ValueError, match="in flight"):
            aiotfrec.stream(files, ID, batch_size=1, shard=shard, state=state)
    state = saved(await hung(Mix({"a": Source(files[0]), "b": Source(files[1])}), 5))
    with pytest.raises(ValueError, match="weights"):
        aiotfrec.stream(Mix({"a": Source(files[0], 2), "b": Source(files[1])}), ID, batch_size=1, state=state)
    state["in_flight"]["reruns"][0]["steps"] = [99]
    with pytest.raises(ValueError, match="damaged"):
        aiotfrec.stream(files, ID, state=state)


def test_with_none_in_flight_all_states_resume_on_another_world_size(files):
    options = {"batch_size": 5, "transform": lambda batch: batch["id"].tolist(), "ordered": False}
    streams = [aiotfrec.stream(files, ID, shard=Shard(rank, 2), concurrency=1, **options) for rank in (0, 1)]
    got, states = [next(stream) for stream in streams], list(map(saved, streams))
    with pytest.raises(ValueError, match="all states"):
        aiotfrec.stream(files, ID, state=states[0], **options)
    got += aiotfrec.stream(files, ID, state=states, **options | {"batch_size": 7})
    assert sorted(number for batch in got for number in batch) == list(range(50))


@pytest.mark.parametrize(
    "options", [{"concurrency": 4}, {"ordered": False}, {"transform": len, "concurrency": 0}]
)
def test_what_is_refused(options):
    with pytest.raises(ValueError, match="concurrency"):
        aiotfrec.stream("a", **options)
