"""A mix's schedule, its sizes, and sources that pause, end, come and go."""

import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aiotfrec import Limits, Mix, Shard, Shuffle, Source, stream
from aiotfrec._order import mixing
from aiotfrec._order.mixing import MixSchedule

from support import ID, baseline, batches, flat, head_and_state, ids, make_files

MIB = 1 << 20
WEIGHTS = st.lists(
    st.integers(1, 9) | st.floats(1e-4, 1e3) | st.floats(1e-300, 1e300), min_size=2, max_size=50
)


def worst_lag(picks, weights):
    given = np.cumsum(np.asarray(picks)[:, None] == np.arange(len(weights)), axis=0)
    return np.abs(given - np.outer(np.arange(1, len(picks) + 1), np.divide(weights, sum(weights)))).max()


def schedule(weights, counts, *place):
    return MixSchedule([(weight, count, None) for weight, count in zip(weights, counts, strict=True)], *place)


def rows_of(mix, **options):
    """Return the source and the id of each row, and the stream."""
    source = stream(mix, ID, origin=True, **options)
    return flat(zip(batch["_source"], batch["id"].tolist(), strict=True) for batch in source), source


def mix_of(files, **weights):
    return Mix({name: Source(files, weight) for name, weight in weights.items()})


@settings(max_examples=60)
@given(WEIGHTS, st.integers(1, 2000), st.integers(0, 2000), st.integers(0, 600))
@example([49] + [1] * 49, 8, 3, 100)
@example([2.0**-n for n in range(50)], 64, 63, 511)
@example([1] * 50, 7, 5, 49)
def test_the_schedule_is_within_2_rows_and_resumes_from_its_counts(weights, world_size, rank, cut):
    place = rank % world_size, world_size
    picks = schedule(weights, [0] * len(weights), *place).next(1500)
    assert worst_lag(picks, weights) <= 2
    resumed = schedule(weights, np.bincount(picks[:cut], minlength=len(weights)).tolist(), *place)
    twin = np.zeros(200, np.int64)
    mixing.schedule_mix(resumed._units, resumed._lags.copy(), twin)
    assert resumed.next(200).tolist() == twin.tolist() == picks[cut : cut + 200].tolist()


@pytest.mark.parametrize("world_size", [2, 3, 8, 64])
@pytest.mark.parametrize(
    "weights",
    [[999, 1], [791, 8, 1], [3167, 32, 1], [197, 2, 1], [0.7, 0.29, 0.007, 0.003], [900] + [1] * 49],
    ids=len,
)
def test_a_rare_source_does_not_come_to_all_ranks_in_one_step(weights, world_size):
    steps = [schedule(weights, [0] * len(weights), rank, world_size).next(6400) for rank in range(world_size)]
    steps = np.reshape(steps, (world_size, -1, 16))
    for source in np.flatnonzero(np.divide(weights, sum(weights)) < 0.011):
        assert 0 < (steps == source).any(axis=2).sum(axis=0).max() < world_size


def test_50_sources_keep_their_shares_with_the_threads_of_one(files):
    def run(weights):
        before = len(baseline()[0])
        mix = Mix({f"{n:02}": Source(files, weight) for n, weight in enumerate(weights)})
        with stream(mix, ID, epochs=None, origin=True, shuffle=True, shard=Shard(2, 3)) as source:
            picks = [int(name) for _ in range(60) for name in next(source)["_source"]]
            return picks, threading.active_count() - before, source.stats().sources

    weights = [1.1**n for n in range(50)]
    picks, threads, stats = run(weights)
    assert worst_lag(picks, weights) <= 2
    assert {int(name): figures.rows for name, figures in stats.items() if figures.rows} == Counter(picks)
    assert threads <= 3 * Limits().decoders + 8


def test_weights_count_rows_and_not_records(files):
    mix = Mix({"a": Source(files, flat_map=lambda record: {"id": [record["id"]] * 9}), "b": Source(files)})
    assert Counter(name for name, _ in rows_of(mix, steps=2)[0]) == {"a": 32, "b": 32}


def test_a_source_that_has_given_its_epochs_drops_out(files, caplog):
    rows, source = rows_of(mix_of(files, a=4, b=2, c=1), epochs=2)
    for name in "abc":
        assert [number for owner, number in rows if owner == name] == list(range(100)) * 2
    assert "source 'a' has given its epochs" in caplog.text
    assert worst_lag(["bc".index(name) for name, _ in rows[352:490]], [2, 1]) <= 2
    assert source.epoch == 1


def test_the_epoch_is_the_lowest_of_the_sources_that_are_not_paused(files):
    mix = Mix(mix_of(files, a=3, b=1).sources | {"paused": Source("missing", 0)})
    source = rows_of(mix, epochs=None, batch_size=100, steps=5)[1]
    figures = {name: (stats.rows, stats.epoch) for name, stats in source.stats().sources.items()}
    assert (source.epoch, figures) == (1, {"a": (375, 3), "b": (125, 1), "paused": (0, 0)})


def test_an_order_depends_on_the_name_and_not_on_the_place_or_the_scale(files):
    def order(name, **weights):
        return [
            number for owner, number in rows_of(mix_of(files, **weights), shuffle=True)[0] if owner == name
        ]

    assert order("m", a=1, m=1) == order("m", m=5, z=1) != order("a", a=1, m=1)
    for scale in (1, 2.0**900, 2.0**-1070):
        assert ids(mix_of(files, a=scale, b=3 * scale)) == ids(mix_of(files, b=3, a=1))


def test_sizes_are_divided_by_weight_and_then_stay(files):
    def sizes(state):
        return {name: source["sizes"] for name, source in state["sources"].items()}

    state = head_and_state(mix_of(files, a=192, b=63, c=1, d=0), 1, shuffle=True)[1]
    expected = {"a": [96 * MIB, 48, 6144], "b": [63 * MIB // 2, 16, 2016], "c": [2 * MIB, 2, 1024]}
    assert sizes(state) == expected
    state = head_and_state(mix_of(files, c=1, d=1), 1, shuffle=True, state=state)[1]
    assert sizes(state) == expected | {"d": [64 * MIB, 32, 4096]}
    assert sizes(head_and_state(mix_of(files, a=1, b=9), 1, shuffle=Shuffle(0, 500, 1))[1])["a"][:2] == [
        500,
        1,
    ]


def test_shares_count_from_the_last_change_and_a_source_that_returns_repeats_nothing(files):
    state, rows = None, []
    for steps, weights in enumerate(
        [{"a": 9, "b": 1}, {"b": 1, "c": 2}, {"a": 1, "b": 0, "c": 1}, {"a": 1, "b": 5}], 1
    ):
        got, source = rows_of(mix_of(files, **weights), steps=steps, batch_size=37, state=state)
        assert worst_lag([list(weights).index(name) for name, _ in got], list(weights.values())) <= 2
        rows, state = rows + got, source.state_dict()
    for name in "abc":
        numbers = [number for owner, number in rows if owner == name]
        assert numbers == list(range(len(numbers)))


def test_a_source_that_dropped_out_returns_with_more_epochs(files):
    head, source = rows_of(mix_of(files, a=9, b=1), steps=5)
    tail = rows_of(mix_of(files, a=9, b=1), epochs=2, state=source.state_dict())[0]
    assert Counter(head + tail) == {(name, number): 2 for name in "ab" for number in range(100)}


@pytest.mark.parametrize("indexed", [False, True])
def test_with_fewer_records_than_ranks_each_gets_its_turn(tmp_path, indexed):
    mix = mix_of(make_files(tmp_path, [1, 1]), a=1)
    for rank in range(5):
        got = batches(mix, shard=Shard(rank, 5), indexed=indexed, epochs=None, steps=2, batch_size=2)
        assert Counter(flat(got)) == {0: 2, 1: 2}


def test_a_batch_may_be_far_larger_than_the_data(files):
    mix = mix_of(files, a=1, b=2)
    assert batches(mix, batch_size=1 << 40) == [ids(mix)]
