import json
import os
import re
import subprocess
import sys
from collections import Counter

import numpy as np

import aiotfrec

from support import ROOT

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


def torchrun(ranks, driver, folder, *arguments):
    (folder / "driver.py").write_text(driver)
    launch = f"-m torch.distributed.run --nnodes 1 --nproc-per-node {ranks} --master-addr 127.0.0.1".split()
    call = [sys.executable, *launch, folder / "driver.py", *map(str, arguments)]
    paths = os.pathsep.join(filter(None, [str(ROOT / "examples"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    return subprocess.run(call, env=environment, capture_output=True, text=True, timeout=250)


def test_ddp_killed_on_two_ranks_and_resumed_on_three(need, fashion, tmp_path):
    torch = need.module("torch")
    need.loopback()

    def run(ranks, last_step):
        return torchrun(ranks, DRIVER, tmp_path, fashion, tmp_path, last_step)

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


LANGUAGE_DRIVER = """
import json, os, signal, sys
from pathlib import Path
import language_model

work, last_step = Path(sys.argv[1]), int(sys.argv[2])
log = open(work / f"{os.environ['WORLD_SIZE']}-{os.environ['RANK']}.log", "w")

def after_step(step, batch, loss):
    columns = {name: column.tolist() for name, column in batch.items()}
    print(json.dumps([step, loss, columns]), file=log, flush=True)
    if step == last_step:
        os.kill(os.getpid(), signal.SIGKILL)

language_model.train(work, 50, after_step)
"""


def segments_of(batch):
    rows = zip(np.asarray(batch["tokens"], np.uint8), np.asarray(batch["tokens_segment_ids"]), strict=True)
    return [tokens[ids == number].tobytes() for tokens, ids in rows for number in range(1, ids.max() + 1)]


def test_a_language_model_killed_on_three_ranks_and_resumed_on_two(need, tmp_path):
    torch = need.module("torch")
    need.loopback()
    from language_model import LENGTH, make_loader

    killed = torchrun(3, LANGUAGE_DRIVER, tmp_path, tmp_path, 27)
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert [state["step"] for state in torch.load(tmp_path / "checkpoint.pt")["loader"]] == [19] * 3
    result = torchrun(2, LANGUAGE_DRIVER, tmp_path, tmp_path, -1)
    assert result.returncode == 0, result.stderr

    seen, losses = Counter(), {step: [] for step in range(1, 51)}
    for log in tmp_path.glob("*.log"):
        for line in log.read_text().splitlines()[: 20 if log.name.startswith("3") else None]:
            step, loss, batch = json.loads(line)
            seen.update(segments_of(batch))
            losses[step].append(loss)
    assert list(map(len, losses.values())) == [3] * 20 + [2] * 30
    first, resumed, last = (
        np.mean([losses[step] for step in range(start, start + 5)]) for start in (1, 21, 46)
    )
    assert last < resumed < first - 1

    # What it trained on, and what its last checkpoint has left of the first epoch, make up the corpora.
    states = torch.load(tmp_path / "checkpoint.pt")["loader"]
    rest = make_loader(tmp_path, state=states)
    rest.set_epoch(0)
    for batch in rest:
        seen.update(segments_of(batch))
    corpora = aiotfrec.stream([tmp_path / "code", tmp_path / "prose"], batch_size=1000)
    texts = [text for batch in corpora for text in batch["text"]]
    assert seen == Counter(text[at : at + LENGTH] for text in texts for at in range(0, len(text), LENGTH))


def test_the_language_model_keeps_packed_segments_apart(need):
    torch = need.module("torch")
    from language_model import Model

    def loss(*texts, padding=0):
        columns = {
            "tokens": [token for text in texts for token in text],
            "tokens_segment_ids": [number for number, text in enumerate(texts, 1) for _ in text],
            "tokens_positions": [position for text in texts for position in range(len(text))],
        }
        return model({name: torch.tensor([row + [0] * padding]) for name, row in columns.items()})

    model = Model()
    torch.testing.assert_close(loss(b"first", b"other", padding=3), (loss(b"first") + loss(b"other")) / 2)
