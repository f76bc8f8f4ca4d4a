"""Row streams, sources, padding and lists of states through `TFRecordDataset`."""

import itertools
import json
import pickle
import traceback
from functools import partial

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import aiotfrec
from aiotfrec import Mix, Pack, Shard, Shuffle, Source
from aiotfrec._format.decode.decoder import Decoder
from aiotfrec._spec.sources import PreparedSource
from aiotfrec.torch import TFRecordDataset

from support import ID, flat, make_files

pytestmark = pytest.mark.filterwarnings("default")  # PyTorch has many of its own.

ROWS = [10 * number + part for number in range(60) for part in range(number % 4)]


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [25, 10, 25], compression=["none", "gzip"])


def expand(record):
    return {"id": 10 * record["id"] + np.arange(record["id"] % 4)}


def as_tokens(record):
    return {"id": [expand(record)["id"]]}


def is_odd(batch):
    return batch["id"] % 2 == 1


def with_draw(batch, rng):
    return batch | {"draw": rng.integers(1 << 60, size=1)}


def rows_of(files, **options):
    defaults = {"flat_map": expand, "batch_size": 4, "shuffle": Shuffle(rows=8)}
    return TFRecordDataset(files, ID, **defaults | options)


def loader_of(dataset, workers, **options):
    return DataLoader(dataset, None, num_workers=workers, **options)


def listed(batches):
    return [batch["id"][batch.get("_mask", slice(None))].tolist() for batch in batches]


def assert_refused(loader, cure):
    with pytest.raises(ValueError, match=cure) as caught:
        listed(loader)
    # Break the traceback's cycles: if the garbage collector has to end the workers, each takes 5 seconds.
    traceback.clear_frames(caught.tb)
    del caught


def begun(make, world_size, taken, **options):
    """Return the rows of each rank's first batches, and the states of all ranks."""
    datasets = [make(shard=Shard(rank, world_size, even=False), **options) for rank in range(world_size)]
    seen = [flat(listed(itertools.islice(dataset, taken))) for dataset in datasets]
    return flat(seen), json.loads(json.dumps([dataset.state_dict() for dataset in datasets]))


def test_without_workers_the_batches_are_the_streams(files):
    mix = Mix({"odd": Source(files, 3, filter=is_odd), "all": Source(files[0])})
    options = {"flat_map": as_tokens, "pack": Pack(6), "shuffle": True, "epochs": None, "steps": 9}
    options |= {"batch_size": 4, "origin": True, "shard": Shard(1, 2)}
    dataset = pickle.loads(pickle.dumps(TFRecordDataset(mix, ID, **options)))
    dataset.set_epoch(2)
    assert len(dataset) == 9
    for got, expected in zip(dataset, aiotfrec.stream(mix, ID, first_epoch=2, **options), strict=True):
        assert got.keys() == expected.keys()
        assert all(got[name].tolist() == expected[name].tolist() for name in got)


@pytest.mark.parametrize(("workers", "context", "indexed"), [(4, "fork", False), (2, "spawn", True)])
def test_persistent_workers_give_each_row_of_a_mix_once(files, workers, context, indexed):
    mix = Mix({"odd": Source(files, 3, filter=is_odd), "all": Source(files)})
    dataset = rows_of(mix, origin=True, indexed=indexed)
    loader = loader_of(dataset, workers, multiprocessing_context=context, persistent_workers=True)
    passes = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        passes.append(flat(zip(batch["_source"], batch["id"].tolist(), strict=True) for batch in loader))
    expected = [("all", row) for row in ROWS] + [("odd", row) for row in ROWS if row // 10 % 2]
    assert sorted(passes[0]) == sorted(passes[1]) == expected
    assert passes[0] == passes[2] != passes[1]


@pytest.mark.parametrize("steps", [0, 2, 7])
def test_workers_share_the_steps(files, steps):
    loader = loader_of(rows_of(files, epochs=None, steps=steps, shard=Shard(1, 2)), 3)
    assert len(loader) == len(listed(loader)) == steps


@pytest.mark.parametrize("kept", [None, slice(1, 3)])
def test_padded_ranks_with_workers_give_each_row_once(files, kept):
    seen = []
    for rank in range(2):
        dataset = rows_of(files, shard=Shard(rank, 2), steps=20, pad_remainder=True, subset=kept)
        batches = list(loader_of(dataset, 3))
        assert [len(batch["id"]) for batch in batches] == [4] * len(dataset) == [4] * 20
        seen += flat(listed(batches))
    assert sorted(seen) == ([10, 20, 21] if kept else ROWS)


def test_a_worker_whose_steps_leave_rows_out_raises(files):
    few, enough = (rows_of(files, steps=steps, pad_remainder=True, shuffle=False) for steps in (23, 24))
    assert_refused(loader_of(few, 2), "pass more steps")
    assert sorted(flat(listed(loader_of(enough, 2)))) == ROWS


def test_only_ranks_call_for_the_rule_on_unequal_counts(files, monkeypatch):
    with pytest.raises(TypeError, match="only if steps fixes it"):
        len(rows_of(files))
    with pytest.raises(ValueError, match=r"Shard\(even=True\)"):
        rows_of(files, shard=Shard(0, 2, even=True))
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert_refused(loader_of(rows_of(files), 2), "ranks get different numbers of batches")


@pytest.mark.parametrize(("workers", "taken"), [(0, 5), (3, 0), (3, 5), (3, 22), (2, 30)])
@pytest.mark.parametrize("flat_map", [expand, None])
def test_stateful_data_loader(files, workers, taken, flat_map):
    def loader():
        options = {"flat_map": flat_map, "shuffle": True, "steps": 31, "pad_remainder": True}
        return StatefulDataLoader(rows_of(files, transform=with_draw, **options), None, num_workers=workers)

    def described(batches):
        return [(listed([batch]), batch["draw"].item()) for batch in batches]

    first, second = loader(), loader()
    first.dataset.set_epoch(3)
    whole = described(first)
    first.dataset.set_epoch(3)
    iterator = iter(first)
    head = described(itertools.islice(iterator, taken))
    second.load_state_dict(first.state_dict())
    assert head + described(second) == whole
    assert len(whole) == 31


@pytest.mark.parametrize(("old", "new", "workers"), [(3, 2, 0), (2, 2, 0), (2, 2, 2), (2, 1, 2), (1, 1, 3)])
@pytest.mark.parametrize("flat_map", [expand, None])
def test_the_states_of_all_ranks_resume_in_any_layout(files, old, new, workers, flat_map):
    def make(**options):
        shuffle = Shuffle(rows=flat_map and 8)
        return rows_of(files, flat_map=flat_map, shuffle=shuffle, steps=33, pad_remainder=True, **options)

    seen, states = begun(make, old, 3, first_epoch=4)
    for rank in range(new):
        dataset = make(shard=Shard(rank, new, even=False))
        dataset.load_state_dict(states if old > 1 else states[0])
        batches = listed(loader_of(dataset, workers))
        assert len(batches) == 30
        seen += flat(batches)
    assert sorted(seen) == (ROWS if flat_map else list(range(60)))


def test_workers_that_began_from_a_list_resume_again(files):
    def make(**options):
        return rows_of(files, epochs=None, steps=12, **options)

    states = begun(make, 2, 4)[1]
    first, second = (StatefulDataLoader(make(state=states), None, num_workers=3) for _ in range(2))
    iterator = iter(first)
    next(iterator)
    second.load_state_dict(first.state_dict())
    rest = listed(iterator)
    assert listed(second) == rest
    assert len(rest) == 7


def test_a_later_epoch_drops_a_list_of_states(files):
    dataset = rows_of(files, state=begun(lambda **options: rows_of(files, **options), 2, 3)[1])
    dataset.set_epoch(1)
    assert listed(dataset) == listed(rows_of(files, first_epoch=1))


def test_states_that_do_not_fit_name_the_cure(files):
    def make(world_size=2, **options):
        return rows_of(files, **{"shard": Shard(0, world_size), "epochs": None, "steps": 9} | options)

    states, later = begun(make, 2, 1)[1], begun(make, 2, 1, first_epoch=1)[1]
    for dataset, workers, cure in [
        (make(3, state=states[0]), 0, "pass the states of all ranks"),
        (make(state=states[0]), 2, "pass the states of all ranks, as a list, or use num_workers=0"),
        (make(state=states[:1]), 0, "incomplete"),
        (make(3, state=[states[0], later[1]]), 0, "different passes"),
    ]:
        assert_refused(loader_of(dataset, workers), cure)
    with pytest.raises(ValueError, match="but this one has none"):
        TFRecordDataset(files, ID, state=states)

    old, new = (StatefulDataLoader(make(size), None, num_workers=2) for size in (2, 3))
    next(iter(old))
    new.load_state_dict(old.state_dict())
    assert_refused(new, "save with num_workers=0")
    of_workers = list(loader_of(dataset := make(steps=2), 2, collate_fn=lambda _: dataset.state_dict()))
    with pytest.raises(ValueError, match="save with num_workers=0"):
        make(state=of_workers)


@pytest.mark.parametrize(("epochs", "steps"), [(2, None), (2, 5), (2, 21), (0, 2)])
def test_workers_change_no_padded_batch_of_a_record_stream(files, epochs, steps):
    options = {"epochs": epochs, "steps": steps, "pad_remainder": True, "origin": True, "batch_size": 4}
    options |= {"shard": Shard(1, 2), "shuffle": True, "transform": with_draw}

    def described(batches):
        return sorted([(name, column.tolist()) for name, column in batch.items()] for batch in batches)

    loader = loader_of(TFRecordDataset(files, ID, **options), 3)
    expected = described(aiotfrec.stream(files, ID, **options))
    assert described(loader) == expected
    assert len(loader) == len(expected) == (steps or 16)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sources_own_options_and_decoder_are_used(files, workers):
    dataset = pickle.loads(
        pickle.dumps(
            TFRecordDataset(
                PreparedSource(files[:1], make_decoder=partial(Decoder, ID), subset=slice(5, None)),
                batch_size=4,
            )
        )
    )
    batches = list(loader_of(dataset, workers))
    assert (len(dataset), batches[0].keys()) == (5, {"id"})
    assert sorted(flat(listed(batches))) == list(range(5, 25))
