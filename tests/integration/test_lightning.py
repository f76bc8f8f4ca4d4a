"""`TFRecordLoader` under the real Lightning. lightning_runs.py does the runs, and these tests judge them."""

import contextlib
import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import flat, make_files, python

# Each with an epoch's rows.
CASES = {
    "records": 24,
    "validated": 24,
    "data set": 24,
    "endless rows": 48,
    "padded rows": 48,
    "no length": 48,
}


@pytest.fixture(scope="module")
def launches(need, tmp_path_factory):
    """For each world size, the results of its ranks."""
    need(importlib.util.find_spec("lightning"), "lightning")
    need.loopback()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "NODE_RANK": "0"}
    folders, processes = {size: tmp_path_factory.mktemp("lightning") for size in (1, 2)}, {}
    with contextlib.ExitStack() as stack:
        for size, folder in folders.items():
            make_files(folder, [10, 4, 10])
            for rank in range(size):
                place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
                environment = os.environ | (address | place if size > 1 else {})
                call = [sys.executable, Path(__file__).with_name("lightning_runs.py"), folder]
                with (path := folder / f"{rank}.out").open("w") as output:
                    process = subprocess.Popen(call, env=environment, stdout=output, stderr=output)
                processes[path] = stack.enter_context(process)
                stack.callback(process.kill)
        for path, process in processes.items():
            assert process.wait(250) == 0, path.read_text()[-3000:]
    return {
        size: [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
        for size, folder in folders.items()
    }


@pytest.fixture(params=[1, 2], ids=["one process", "two ranks"])
def ranks(launches, request):
    return launches[request.param]


@pytest.mark.parametrize("case", CASES)
def test_an_epoch_has_every_row_once_and_epochs_differ(ranks, case):
    first, second = (
        flat(rows for rank in ranks for epoch, rows in rank[case]["seen"] if epoch == number)
        for number in (0, 1)
    )
    assert sorted(first) == sorted(second) == list(range(CASES[case]))
    assert first != second


@pytest.mark.parametrize("case", [*CASES, "unequal", "short passes"])
def test_every_checkpoint_resumes_exactly(ranks, case):
    for rank in ranks:
        whole = rank[case]
        steps = len(whole["seen"])
        names = [*(f"{step}-step" for step in range(1, steps + 1)), f"{steps // 2}-epoch", f"{steps}-epoch"]
        assert whole["resumed"] == {
            name: {"seen": whole["seen"][int(name.partition("-")[0]) :], "weight": whole["weight"]}
            for name in names
        }


def test_endless_passes_go_on_through_the_data(ranks):
    for rank in ranks:
        short, long = ([rows for _, rows in rank[case]["seen"]] for case in ("short passes", "endless rows"))
        assert short == long[:4]


def test_a_padded_evaluation_counts_every_row_once(ranks):
    for rank in ranks:
        assert rank["evaluation"] == [[sum(range(1, count + 1)), count] for count in (21, 42)]


def test_the_recipes_cause_no_warning(ranks):
    assert [rank["warnings"] for rank in ranks] == [""] * len(ranks)


def test_the_data_set_under_accelerate(launches):
    runs = [rank["unsharded"] for rank in launches[2]]
    assert sorted(flat(rows for run in runs for rows in run["seen"])) == list(range(24))
    for rank in launches[2]:
        assert re.search("Accelerate shards.*TFRecordLoader", rank["sharded twice"])
        assert re.search("Accelerate fetches a batch ahead.*TFRecordLoader", rank["unsharded"]["state"])


def test_ranks_that_share_a_model_get_the_same_batches(launches):
    zero, one = launches[2]
    assert zero["tensor parallel"] == one["tensor parallel"]
    assert [sorted(flat(epoch)) for epoch in zero["tensor parallel"]] == [list(range(24))] * 2
    assert zero["by group"] == one["by group"] == [list(range(24)), 1]
    assert zero["after that"] == one["after that"] == 3


LAUNCHED = """
import sys, lightning, torch, aiotfrec
from aiotfrec.torch import TFRecordLoader

class Model(lightning.LightningModule):
    def training_step(self, batch):
        print(*batch["id"].tolist(), file=log, flush=True)
        return self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

loader, model = TFRecordLoader("part-*", {"id": aiotfrec.FixedLenFeature([], "int64")}), Model()
model.weight, log = torch.nn.Parameter(torch.zeros(())), open("seen", "a")
assert len(loader) == 1
lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, logger=False).fit(model, loader)
"""


def test_a_length_before_fit_under_lightnings_own_launcher(need, tmp_path):
    need(importlib.util.find_spec("lightning"), "lightning")
    need.loopback()
    make_files(tmp_path, [10, 4, 10])
    (tmp_path / "train.py").write_text(LAUNCHED)
    python("train.py", cwd=tmp_path)
    assert sorted(map(int, (tmp_path / "seen").read_text().split())) == list(range(24))
