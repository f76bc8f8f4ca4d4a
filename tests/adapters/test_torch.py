"""`TFRecordDataset` under the real `DataLoader`. These need only PyTorch and torchdata."""

import json
import traceback
from itertools import islice

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import aiotfrec
from aiotfrec import DataLossError, Ragged, Shard

from support import ID, batches, flat, flip, make_files, offset_of

pytestmark = pytest.mark.filterwarnings("default")  # PyTorch has many of its own.


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [40, 23, 40], padding=20_000, compression=["none", "gzip"])


def dataset_of(files, features=ID, **options):
    return aiotfrec.torch.TFRecordDataset(files, features, **{"batch_size": 5, "shuffle": True} | options)


def listed(loader):
    return [batch["id"].tolist() for batch in loader]


@pytest.mark.parametrize(("workers", "context"), [(0, None), (1, "fork"), (3, "fork"), (2, "spawn")])
def test_workers_change_neither_the_batches_nor_their_number(files, workers, context, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    options = {"epochs": 2, "steps": 19}
    dataset = dataset_of(files, **options)
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=workers, multiprocessing_context=context, persistent_workers=workers > 0
    )
    for epoch in (0, 4, 0):
        dataset.set_epoch(epoch)
        expected = batches(files, batch_size=5, shuffle=True, shard=Shard(1, 2), first_epoch=epoch, **options)
        got = listed(loader)
        assert (sorted(got[:11]), sorted(got[11:])) == (sorted(expected[:11]), sorted(expected[11:]))
        assert len(loader) == len(got) == 19
    assert len(flat(listed(dataset_of(files, shard=None)))) == 103


def test_tensors_share_memory_and_the_rest_survives(files):
    made = []
    batch = next(iter(dataset_of(files, transform=lambda batch: made.append(batch["id"]) or batch)))
    assert any(np.shares_memory(batch["id"].numpy(), array) for array in made)
    features = {"id": aiotfrec.VarLenFeature("int32"), "padding": aiotfrec.FixedLenFeature([], "bytes")}
    loader = torch.utils.data.DataLoader(dataset_of(files, features, shuffle=False), None, num_workers=2)
    batch = torch.utils.data._utils.pin_memory.pin_memory(next(iter(loader)))
    assert isinstance(batch["id"], Ragged)
    assert (batch["id"].tolist(), batch["padding"][1]) == ([[0], [1], [2], [3], [4]], b"\1" * 20_000)


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("taken", [0, 4, 21, 25, 42])
def test_stateful_data_loader(files, workers, taken):
    def loader():
        return StatefulDataLoader(dataset_of(files, epochs=2), None, num_workers=workers)

    first, second = loader(), loader()
    first.dataset.set_epoch(3)
    whole = listed(first)
    first.dataset.set_epoch(3)
    iterator = iter(first)
    head = [next(iterator)["id"].tolist() for _ in range(taken)]
    second.load_state_dict(first.state_dict())
    assert head + listed(second) == whole
    assert sorted(listed(second)) == sorted(listed(dataset_of(files, epochs=2, first_epoch=5)))


def test_another_world_size(files):
    seen = []
    for rank in range(2):
        iterator = iter(dataset := dataset_of(files, shard=Shard(rank, 2, even=False)))
        seen += listed(next(iterator) for _ in range(3))
    state = json.loads(json.dumps(dataset.state_dict()))
    for rank in range(3):
        resumed = dataset_of(files, shard=Shard(rank, 3, even=False), state=state)
        seen += listed(torch.utils.data.DataLoader(resumed, None, num_workers=rank))
    assert sorted(flat(seen)) == list(range(103))
    with pytest.raises(RuntimeError, match="the position is in the workers"):
        resumed.state_dict()

    old, new = (
        StatefulDataLoader(dataset_of(files, shard=Shard(0, size)), None, num_workers=2) for size in (2, 3)
    )
    next(iter(old))
    new.load_state_dict(old.state_dict())
    with pytest.raises(ValueError, match="save with num_workers=0"):
        listed(new)


def test_a_workers_error_has_file_and_record(files):
    flip(files[2], offset_of(7, 20_000, first=63) + 50)
    with pytest.raises(DataLossError, match=r"part-002\.tfrecord, record 7"):
        listed(torch.utils.data.DataLoader(dataset_of(files), None, num_workers=2))


def test_a_streams_state_from_a_later_first_epoch_is_not_an_empty_pass(files):
    with aiotfrec.stream(files, ID, batch_size=5, shuffle=True, indexed=True, first_epoch=5) as source:
        next(source)
    assert len(listed(dataset_of(files, state=source.state_dict()))) == 20
    with pytest.raises(ValueError, match="first_epoch"):  # as an older release saved it
        listed(dataset_of(files, state=source.state_dict() | {"first_epoch": None}))
    assert len(listed(dataset_of(files, state=source.state_dict(), first_epoch=5))) == 20


def assert_refused(loader, cure):
    with pytest.raises(RuntimeError, match=cure) as caught:
        listed(loader)
    # Break the traceback's cycles: if the garbage collector has to end the workers, each takes 5 seconds.
    traceback.clear_frames(caught.tb)
    del caught


def forking(dataset, workers, kind=torch.utils.data.DataLoader, **options):
    return kind(
        dataset, None, num_workers=workers, multiprocessing_context="fork" if workers else None, **options
    )


@pytest.mark.parametrize("before", [0, 1])
def test_set_epoch_after_iter_applies_and_the_state_moves(files, before):
    dataset = dataset_of(files, first_epoch=2 * before)
    iterator = iter(forking(dataset, 0))
    head = listed(islice(iterator, before))
    dataset.set_epoch(2)
    head += listed(islice(iterator, 3))
    rest = listed(dataset_of(files, state=dataset.state_dict()))
    assert head + rest == batches(files, batch_size=5, shuffle=True, indexed=True, first_epoch=2)


def test_set_epoch_after_workers_have_begun_is_refused(files):
    iterator = iter(forking(dataset := dataset_of(files), 2))
    next(iterator)
    dataset.set_epoch(1)
    assert_refused(iterator, "call it before iter")


@pytest.mark.parametrize("workers", [(2, 2), (2, 3), (2, 0), (0, 2)])
def test_a_loaded_state_applies_to_one_pass(files, workers):
    listed(islice(dataset := dataset_of(files), 15))
    dataset.load_state_dict(state := dataset.state_dict())
    assert [len(listed(forking(dataset, count))) for count in workers] == [6, 21]
    dataset.load_state_dict(state)
    assert len(listed(forking(dataset, 2))) == 6


def test_a_state_that_persistent_workers_cannot_get_is_refused(files):
    listed(islice(dataset := dataset_of(files), 20))
    state = dataset.state_dict()
    listed(loader := forking(dataset, 2, persistent_workers=True))
    dataset.load_state_dict(state)
    with pytest.raises(RuntimeError, match="persistent workers"):
        listed(loader)
    assert len(listed(forking(dataset, 2))) == 1


@pytest.mark.parametrize("finishes", [False, True])
def test_a_stateful_loader_must_finish_its_saved_epoch(files, finishes):
    first, second = (forking(dataset_of(files), 2, StatefulDataLoader) for _ in range(2))
    listed(islice(first, 21))
    second.load_state_dict(first.state_dict())
    assert not finishes or not listed(second)
    second.dataset.set_epoch(1)
    if finishes:
        assert sorted(listed(second)) == sorted(listed(dataset_of(files, first_epoch=1)))
    else:
        assert_refused(second, "asks for a later epoch")


PASSES = {
    "epochs": {},
    "steps": {"epochs": None, "steps": 9},
    "steps of rows": {"epochs": None, "steps": 9, "filter": lambda batch: batch["id"] >= 0, "indexed": True},
}


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (2, False), (2, True)])
def test_each_pass_has_new_data_and_a_look_is_no_pass(files, kind, workers, persistent):
    loader = forking(dataset_of(files, **PASSES[kind]), workers, persistent_workers=persistent)
    looked = [] if workers else listed(islice(loader, 1))
    assert not workers or next(iter(loader))
    got = [listed(loader) for _ in range(3)]
    got[0] = looked * (kind != "epochs") + got[0]
    if kind == "steps of rows" and workers > 1:  # They act as ranks, which take 5 and 4 batches in each pass.
        ranks = [PASSES[kind] | {"shard": Shard(rank, 2, False), "steps": 15 - 3 * rank} for rank in (0, 1)]
        expected = [batches(files, batch_size=5, shuffle=True, **options) for options in ranks]
        assert [flat(each[rank::2] for each in got) for rank in (0, 1)] == expected
    else:
        whole = batches(
            files, batch_size=5, shuffle=True, **PASSES[kind] | {"epochs": 3, "steps": None, "indexed": True}
        )
        size = len(loader)
        assert list(map(sorted, got)) == [sorted(whole[at : at + size]) for at in (0, size, 2 * size)]


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [4, None])
def test_a_stateful_loader_goes_on_with_the_following_passes(files, kind, workers, taken):
    first, second = (
        forking(dataset_of(files, **PASSES[kind]), workers, StatefulDataLoader) for _ in range(2)
    )
    listed(first)
    listed(islice(iterator := iter(first), taken))
    second.load_state_dict(first.state_dict())
    expected = [listed(iterator)] * bool(taken) + [listed(first)]
    assert [listed(second) for _ in expected] == expected


def test_an_endless_pass_that_workers_have_left_unfinished_is_refused(files):
    listed(islice(loader := forking(dataset_of(files, epochs=None), 2), 12))
    assert_refused(loader, "read each pass to its end")


def test_small_and_large_tensors_from_workers_arrive_alike(files):
    def transform(batch):
        large, halves = np.full(1 << 21, 7, np.uint8), torch.ones(2, dtype=torch.bfloat16)
        return {"nested": batch, "large": large, "halves": halves, "scalar": np.array(3.0)}

    (batch,) = forking(dataset_of(files, shuffle=False, steps=1, transform=transform), 1)
    assert type(batch) is type(batch["nested"]) is dict
    assert batch["nested"]["id"].add_(1).tolist() == [1, 2, 3, 4, 5]
    assert batch["large"].is_shared() and not batch["nested"]["id"].is_shared()
    assert (batch["large"].min(), batch["halves"].sum(), batch["scalar"].shape) == (7, 2, ())
