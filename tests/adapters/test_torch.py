"""`TFRecordDataset` under the real `DataLoader`. These need only PyTorch and torchdata."""

import json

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
    whole, iterator = listed(first), iter(first)
    head = [next(iterator)["id"].tolist() for _ in range(taken)]
    second.load_state_dict(first.state_dict())
    assert head + listed(second) == whole
    second.dataset.set_epoch(4)
    assert listed(second)[:21] != whole[:21]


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
    with pytest.raises(ValueError, match="first_epoch"):
        listed(dataset_of(files, state=source.state_dict()))
    assert len(listed(dataset_of(files, state=source.state_dict(), first_epoch=5))) == 20
