"""`TFRecordLoader`, with the calls in the orders that trainers make them."""

import asyncio
import json
import pickle
from itertools import islice

import follow_model
import pytest
import torch
from hypothesis import given, settings

import aiotfrec
from aiotfrec import Shard
from aiotfrec._storage.local.mounts import ObjectMount
from aiotfrec.torch import TFRecordLoader

from support import ID, batches, flat, flip, make_files, offset_of

pytestmark = pytest.mark.filterwarnings("default")  # PyTorch has many of its own.


def not_third(batch):
    return batch["id"] % 3 != 0


KINDS = {
    "records": {},
    "padded": {"pad_remainder": True, "steps": 6},
    "rows": {"filter": not_third, "epochs": None, "steps": 4},
}


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [10, 3, 10])


def loader_of(files, features=ID, **options):
    return TFRecordLoader(files, features, **{"batch_size": 5, "shuffle": True} | options)


def listed(loader, count=None):
    return [batch["id"].tolist() for batch in islice(loader, count)]


def epoch_of(files, epoch, **options):
    return batches(files, batch_size=5, shuffle=True, shard=Shard(0, 1), first_epoch=epoch, **options)


@pytest.mark.parametrize("options", [{}, KINDS["padded"], {"filter": not_third}, {"indexed": False}])
def test_each_pass_is_the_next_epoch(files, options):
    loader = loader_of(files, **options)
    assert [listed(loader) for _ in range(3)] == [epoch_of(files, epoch, **options) for epoch in range(3)]
    assert (loader.epoch, loader.batches_done) == (3, 0)


@pytest.mark.parametrize("options", [{}, {"filter": not_third}])
@pytest.mark.parametrize("epochs", [[None] * 3, [0, 1, 2], [0, 0, 0], [0, 7, 3]])
def test_each_endless_pass_has_the_next_batches(files, options, epochs):
    loader, got = loader_of(files, epochs=None, steps=4, **options), []
    for epoch in epochs:
        if epoch is not None:
            loader.set_epoch(epoch)
        got += listed(loader)
    assert got == epoch_of(files, 0, epochs=None, steps=12, **options)


def test_an_endless_pass_that_a_trainer_cuts_short_is_followed_by_a_whole_one(files):
    loader = loader_of(files, epochs=None, steps=4)
    got = listed(loader, 3)
    loader.sampler.set_epoch(1)
    assert got + listed(loader) == epoch_of(files, 0, epochs=None, steps=7)


@pytest.mark.parametrize("kind", ["plain", "pack", "mix"])
@settings(max_examples=8)
@given(history=follow_model.histories)
def test_every_record_of_a_follow_comes_once(kind, history):
    follow_model.run_history(kind, history, TFRecordLoader)


def test_a_loader_resumes_with_batches_in_flight(files):
    async def call(batch):
        calls.append(None)
        await asyncio.sleep(60 * (len(calls) == 1))
        return batch

    calls, options = [], {"transform": call, "ordered": False}
    head = listed(loader := loader_of(files, **options), 2)
    resumed = loader_of(files, state=loader.state_dict(), **options)
    assert (resumed.batches_done, sorted(head + listed(resumed))) == (2, sorted(epoch_of(files, 0)))


def test_passes_of_several_epochs_do_not_overlap(files):
    loader = loader_of(files, epochs=2, first_epoch=3)
    assert listed(loader) + listed(loader) == epoch_of(files, 3, epochs=4)


def test_a_pass_starts_at_its_first_next_and_ends_with_its_last_batch(files):
    loader = loader_of(files)
    iterator = iter(loader)
    loader.sampler.set_epoch(4)
    assert listed(iterator, len(loader)) == epoch_of(files, 4)
    assert listed(loader, 2) == epoch_of(files, 5)[:2]
    assert listed(loader) == epoch_of(files, 5)  # The abandoned pass starts again.
    loader.set_epoch(5)
    assert listed(loader) == epoch_of(files, 5)


@pytest.mark.parametrize("steps", [None, 12])
def test_an_endless_pass_goes_on(files, steps):
    loader = loader_of(files, epochs=None, steps=steps)
    seen = listed(loader, 3) + listed(loader, 4)
    loader = pickle.loads(pickle.dumps(loader))
    loader.set_epoch(0 if steps else 1)
    assert seen + listed(loader, 5) == epoch_of(files, 0, epochs=None, steps=12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tells_epoch", [False, True])
def test_a_state_from_any_step_resumes_exactly(files, kind, tells_epoch):
    loader, whole, saved = loader_of(files, **KINDS[kind]), [], []
    for epoch in range(2):
        for batch in loader:
            whole.append(batch["id"].tolist())
            saved.append((epoch, json.dumps(loader.state_dict())))
    for taken, (epoch, state) in enumerate(saved, 1):
        resumed, rest = loader_of(files, **KINDS[kind], state=json.loads(state)), []
        assert resumed.state_dict() == json.loads(state)
        assert (resumed.epoch, resumed.batches_done) == divmod(taken, len(loader))
        for number in range(epoch if tells_epoch else resumed.epoch, 2):
            if tells_epoch:
                resumed.set_epoch(number)
            rest += listed(resumed)
        assert rest == whole[taken:]


def test_a_used_loader_goes_back_to_a_state(files):
    loader = loader_of(files)
    head, state = listed(loader, 2), loader.state_dict()
    loader.set_epoch(3)
    listed(loader)
    loader.load_state_dict(state)
    assert (head + listed(loader), listed(loader)) == (epoch_of(files, 0), epoch_of(files, 1))


def test_the_epoch_advances_after_a_resume_on_another_world_size(files):
    old = [loader_of(files, shard=Shard(rank, 2, even=False)) for rank in range(2)]
    seen = listed(old[0], 2) + listed(old[1], 2)
    loader = loader_of(files, shard=Shard(0, 1, even=False), state=[each.state_dict() for each in old])
    assert sorted(flat(seen + listed(loader, 1))) == list(range(23))
    assert loader.epoch == 1


def test_without_a_process_group_the_gathered_state_is_a_list_of_one(files):
    loader = loader_of(files, gather_state=True, **KINDS["rows"])
    head, (state,) = listed(loader, 1), loader.state_dict()
    assert head + listed(loader_of(files, state=[state], **KINDS["rows"])) == epoch_of(
        files, 0, **KINDS["rows"]
    )


def test_tensors_and_ragged_move_to_the_device(files):
    features = {"id": aiotfrec.VarLenFeature("int64"), "padding": aiotfrec.VarLenFeature("bytes")}
    batch = next(iter(loader_of(files, features, device="meta", pad_remainder=True)))
    assert batch["id"].values.is_meta and batch["id"].row_splits.is_meta and batch["_mask"].is_meta
    assert batch["padding"].dtype == object
    assert isinstance(next(iter(loader_of(files)))["id"], torch.Tensor)


@pytest.mark.parametrize("rank", [0, 1])
def test_all_ranks_refuse_a_batch_of_no_rows_at_the_start(files, rank):
    options = {"batch_size": 11, "shuffle": False, "shard": Shard(rank, 2)}
    with pytest.raises(ValueError, match="pad_remainder=True"):
        next(iter(loader_of(files, **options)))
    assert list(map(len, listed(loader_of(files, pad_remainder=True, **options)))) == [11, 11]


def test_a_batch_whose_records_were_all_skipped(files):
    flip(files[0], offset_of(2) + 14)
    options = {"batch_size": 1, "shuffle": False, "on_corrupt": "skip"}
    assert listed(loader_of(files, **options)) == [[number] for number in range(23) if number != 2]
    with pytest.raises(ValueError, match="skipped"):
        listed(loader_of(files, shard=Shard(0, 2, even=True), **options))


def test_a_length_under_lightnings_launcher_needs_no_rank(files, monkeypatch):
    for name, value in {"NODE_RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    assert len(loader_of(files, batch_size=1)) == 5


def test_repr(files):
    loader = loader_of(files, shard=Shard(1, 2))
    listed(loader, 1)
    assert repr(loader) == (
        f"<TFRecordLoader files={str(files[0])!r} and 2 more batch_size=5 shuffle=True rank=1/2 "
        "epoch=0 batches_done=1>"
    )
    assert "secret" not in repr(loader_of("http://me:secret@127.0.0.1/train?token=secret"))
    assert "['a']" in repr(loader_of(aiotfrec.Mix({"a": aiotfrec.Source(files)})))


def test_bad_arguments_show_at_once(files):
    with pytest.raises(TypeError, match="did you mean 'batch_size'"):
        loader_of(files, batchsize=3)
    with pytest.raises(ValueError, match="state must be"):
        loader_of(files, state=3)
    with pytest.raises(ValueError, match="epoch"):
        loader_of(files).set_epoch(-1)


@pytest.mark.parametrize("options", [{}, KINDS["rows"]])
@pytest.mark.parametrize("spawned", [False, True])
def test_a_look_at_a_batch_before_the_ranks_begin_changes_nothing(files, monkeypatch, options, spawned):
    listed(loader := loader_of(files, **options), 1)
    if spawned:
        loader = pickle.loads(pickle.dumps(loader))
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert listed(loader) == batches(files, batch_size=5, shuffle=True, shard=Shard(1, 2), **options)


@pytest.mark.parametrize(("here", "run_bytes"), [("2", 64 << 20), ("1", None)])
def test_ranks_that_share_a_machine_get_long_runs_on_a_mount(files, monkeypatch, here, run_bytes):
    devices = {files[0].stat().st_dev: ObjectMount(None, 1 << 30)}
    monkeypatch.setattr("aiotfrec._storage.local.backend.object_store_devices", lambda: devices)
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": here}.items():
        monkeypatch.setenv(name, value)
    loader = TFRecordLoader(files, ID, shuffle=True)
    next(iter(loader))
    assert loader.state_dict()["order"].get("run_bytes") == run_bytes
