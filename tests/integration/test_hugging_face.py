"""The real Accelerate and `transformers.Trainer`, on one rank and on two; see hugging_face_rank.py."""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys

import pytest

import aiotfrec

import pages
from support import ROOT

each_world_size = pytest.mark.parametrize("ranks", [1, 2])
each_framework = pytest.mark.parametrize("framework", ["accelerate", "trainer"])
each_kind = pytest.mark.parametrize("kind", ["records", "rows"])
each_training = pytest.mark.parametrize(
    "training",
    ["accelerate records", "accelerate rows", "trainer records", "trainer rows", "trainer endless"],
)


@pytest.fixture(scope="module")
def seen(need, tmp_path_factory):
    """For each world size, what each of its ranks saw."""
    need.loopback()
    for name in ("accelerate", "transformers"):
        need(importlib.util.find_spec(name), name)  # Importing them here too would take seconds.
    folder = tmp_path_factory.mktemp("hugging-face")
    aiotfrec.write_shards(folder / "train", [{"labels": n} for n in range(12)], 3, index=True)
    aiotfrec.write_shards(folder / "test", [{"labels": n} for n in range(9)], 2, index=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    common = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    group = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    launches = [(1, {}), *((2, group | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01")]
    with contextlib.ExitStack() as stack:
        running = {}
        for number, (ranks, variables) in enumerate(launches):
            (output := folder / str(ranks)).mkdir(exist_ok=True)
            log = folder / f"{number}.log"
            call = [sys.executable, ROOT / "tests/integration/hugging_face_rank.py", folder, output]
            file = stack.enter_context(log.open("w"))
            process = subprocess.Popen(call, env=common | variables, stdout=file, stderr=file)
            running[log] = stack.enter_context(process)
            stack.callback(process.kill)
        failed = [log.read_text()[-3000:] for log, process in running.items() if process.wait(250)]
    assert not failed, "\n\n".join(failed)
    return {
        ranks: [json.loads((folder / f"{ranks}/{rank}.json").read_text()) for rank in range(ranks)]
        for ranks in (1, 2)
    }


@each_world_size
@each_training
def test_an_epoch_has_every_row_once_in_a_new_order(seen, ranks, training):
    runs = [rank[training][0]["batches"] for rank in seen[ranks]]
    assert [len(batches) for batches in runs] == [6] * ranks
    first, second = (
        [row for batches in runs for batch in batches[start : start + 3] for row in batch] for start in (0, 3)
    )
    expected = [*range(12), *(() if "records" in training else range(100, 112))]
    assert sorted(first) == sorted(second) == expected
    assert first != second


@each_world_size
@each_training
def test_a_checkpoint_at_every_step_resumes_exactly(seen, ranks, training):
    for rank in seen[ranks]:
        whole, *resumed = rank[training]
        assert whole["weight"] != 0.5
        steps = range(1, 6 if "endless" in training else 7)
        assert resumed == [whole | {"batches": whole["batches"][step:]} for step in steps]


@each_world_size
def test_the_trainer_resumes_with_gradient_accumulation(seen, ranks):
    for rank in seen[ranks]:
        whole, *resumed = rank["accumulated"]
        assert whole["batches"] == rank["trainer records"][0]["batches"]
        assert resumed == [whole | {"batches": whole["batches"][taken:]} for taken in (2, 3, 5, 6)]


@each_world_size
@each_framework
@each_kind
def test_evaluation_counts_every_row_once_and_no_padding(seen, ranks, framework, kind):
    labels = range(7 if kind == "rows" else 9)
    for rank in seen[ranks]:
        result = rank[f"{framework} {kind} evaluation"]
        assert result["rows"] == [[label, label / 2] for label in labels]
        assert result["loss"] == pytest.approx(sum((label / 2 + 1) ** 2 for label in labels) / len(labels))


def test_the_trainer_resumes_a_row_stream_on_another_world_size(seen):
    before = [rank["trainer endless"][0]["batches"][0] for rank in seen[2]]
    after = seen[1][0]["from two ranks"]["batches"]
    assert sorted(row for batch in before + after for row in batch) == [*range(12), *range(100, 112)]


@each_world_size
def test_a_checkpoint_on_sigterm_resumes_exactly(seen, ranks):
    for rank in seen[ranks]:
        assert [name for _, name, _ in rank["preempted"]] == ["checkpoint-1", "checkpoint-1", "checkpoint-2"]
        for kind, name, resumed in rank["preempted"]:
            whole = rank[f"trainer {kind}"][0]
            assert resumed == whole | {"batches": whole["batches"][int(name[-1]) :]}


def test_a_packed_batch_has_the_loss_of_its_documents_one_by_one(seen):
    alone, packed = zip(*seen[1][0]["packed losses"], strict=True)
    assert packed == pytest.approx(alone, rel=1e-5)


def test_tensor_parallel_ranks_get_the_same_batches_and_count_them_once(seen):
    zero, one = (rank["tensor parallel"] for rank in seen[2])
    assert zero == one
    assert (len(zero["batches"]), zero["evaluated"]) == (2, 6)


def test_ignore_data_skip_starts_the_epoch_again(seen):
    (alone,) = seen[1]
    assert alone["not skipped"]["batches"] == alone["trainer records"][0]["batches"][3:5]


@pytest.mark.parametrize(
    ("case", "cure"),
    [
        ("no length", "epochs=None"),
        ("padding", "pad_remainder only for evaluation"),
        ("no mask", "must keep `_mask`"),
        ("batch metrics", "eval_accumulation_steps"),
        ("other length", "lose or repeat batches; ignore_data_skip=True"),
        ("no state", "is unknown; ignore_data_skip=True"),
    ],
)
def test_the_trainer_refuses_what_would_go_wrong(seen, case, cure):
    assert cure in seen[1][0]["refusals"][case]


def test_the_recipes_run_and_are_short(seen):
    assert {"accelerate-run/custom_checkpoint_0.pkl", "trainer-run/checkpoint-8"} <= set(seen[1][0]["page"])
    assert max(len(block.splitlines()) for block in pages.blocks(pages.NEEDS_HUGGING_FACE)) < 15
