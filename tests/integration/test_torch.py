import json
import os
import re
import subprocess
import sys
from pathlib import Path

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


def test_ddp_killed_on_two_ranks_and_resumed_on_three(need, fashion, tmp_path):
    torch = need.module("torch")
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
