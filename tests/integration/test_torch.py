import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import aiotfrec
from aiotfrec import DataLossError, Ragged, Shard

from support import ID, batches, flat, flip, make_files, offset_of


@pytest.fixture
def torch(need):
    return need.module("torch")


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [40, 23, 40], padding=20_000, compression=["none", "gzip"])


def dataset_of(files, features=ID, **options):
    return aiotfrec.torch.TFRecordDataset(files, features, **{"batch_size": 5, "shuffle": True} | options)


def listed(loader):
    return [batch["id"].tolist() for batch in loader]


@pytest.mark.parametrize(("workers", "context"), [(0, None), (1, "fork"), (3, "fork"), (2, "spawn")])
def test_workers_change_neither_the_batches_nor_their_number(torch, files, workers, context, monkeypatch):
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


def test_tensors_share_memory_and_the_rest_survives(torch, files):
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
def test_stateful_data_loader(need, torch, files, workers, taken):
    need.module("torchdata")
    from torchdata.stateful_dataloader import StatefulDataLoader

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


def test_another_world_size(need, torch, files):
    from torchdata.stateful_dataloader import StatefulDataLoader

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


def test_a_workers_error_has_file_and_record(torch, files):
    flip(files[2], offset_of(7, 20_000, first=63) + 50)
    with pytest.raises(DataLossError, match=r"part-002\.tfrecord, record 7"):
        listed(torch.utils.data.DataLoader(dataset_of(files), None, num_workers=2))


DRIVER = """
import json, os, signal, sys
from pathlib import Path
import aiotfrec, torch_ddp

data, work, last_step = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
log = open(work / f"{os.environ['WORLD_SIZE']}-{os.environ['RANK']}.log", "w")

def after_step(batch, dataset):
    state = dataset.state_dict()
    print(json.dumps([state["epoch"], state["step"], batch["id"].tolist()]), file=log, flush=True)
    if state["step"] == last_step:
        os.kill(os.getpid(), signal.SIGKILL)

features = torch_ddp.FEATURES | {"id": aiotfrec.FixedLenFeature([], "int64")}
torch_ddp.train(data, work / "checkpoint.pt", 2, features, after_step)
"""


def test_ddp_killed_on_two_ranks_and_resumed_on_three(need, torch, fashion, tmp_path):
    need.loopback()
    (tmp_path / "driver.py").write_text(DRIVER)
    examples = str(Path(__file__).parents[2] / "examples")

    def run(ranks, last_step):
        launch = (
            f"-m torch.distributed.run --nnodes 1 --nproc-per-node {ranks} --master-addr 127.0.0.1".split()
        )
        call = [sys.executable, *launch, tmp_path / "driver.py", fashion, tmp_path, str(last_step)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": examples}
        return subprocess.run(call, env=environment, capture_output=True, text=True, timeout=250)

    assert run(2, 230).returncode != 0
    saved_step = torch.load(tmp_path / "checkpoint.pt")["dataset"]["step"]
    result = run(3, -1)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"test accuracy: ([\d.]+)% of 10000", result.stdout)[1]) >= 80
    epochs = [[], []]
    for log in tmp_path.glob("*.log"):
        for epoch, step, numbers in map(json.loads, log.read_text().splitlines()):
            epochs[epoch] += numbers if log.name.startswith("3") or step <= saved_step else []
    assert saved_step == 199
    left_out = (60_000 - 200 * 2 * 64) % 3  # what even ranks cannot share
    assert len(epochs[0]) == len(set(epochs[0])) == 60_000 - left_out
    assert sorted(epochs[1]) == list(range(60_000))
