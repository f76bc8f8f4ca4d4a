"""One rank of test_hugging_face.py. Imports take most of the time, so one launch runs every case.

It is given the folder of the data and one for its output, and writes what it saw there as `RANK.json`.
"""

import contextlib
import gc
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from accelerate import Accelerator
from transformers import DistributedConfig, LlamaConfig, LlamaForCausalLM, TrainerCallback, TrainingArguments

from aiotfrec import FixedLenFeature, Pack
from aiotfrec.torch import TFRecordLoader
from aiotfrec.transformers import TFRecordTrainer

import pages
from support import wait_until

DATA, OUTPUT = map(Path, sys.argv[1:])
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FEATURES = {"labels": FixedLenFeature([], "int64")}  # A record's label is its number.


def two_rows(record):
    return {"labels": np.array([0, 100]) + record["labels"]}


def training_loader(kind, **options):
    """Return a loader of the 12 records, with 3 batches in an epoch."""
    if kind != "records":
        steps = None if kind == "endless" else 3
        options |= {"flat_map": two_rows, "epochs": None, "steps": steps, "batch_size": 8 // RANKS}
    options.setdefault("batch_size", 4 // RANKS)
    return TFRecordLoader(DATA / "train-*", FEATURES, shuffle=True, **options)


def evaluation_loader(kind, **options):
    """Return a loader of 9 records. On two ranks, some batches are partly padding and some wholly."""
    rows = {"filter": lambda batch: batch["labels"] < 7, "steps": 3} if kind == "rows" else {}
    return TFRecordLoader(DATA / "test-*", FEATURES, batch_size=4, pad_remainder=True, **rows, **options)


class Model(torch.nn.Module):
    """Like a language model, it divides its loss by `num_items_in_batch`, which counts all ranks."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5]))
        self.seen = []

    def forward(self, labels, **options):
        assert options.keys() <= {"num_items_in_batch"}
        self.seen.append(labels.tolist())
        logits = self.weight * labels
        loss = (logits - labels - 1).square().sum() / options.get("num_items_in_batch", len(labels))
        return {"loss": loss, "logits": logits}

    def result(self):
        return {"batches": self.seen, "weight": self.weight.item()}


def accelerate_training(kind, folder, resume=None):
    accelerator, model = Accelerator(cpu=True), Model()
    loader = training_loader(kind, gather_state=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    prepared, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(resume)
    step = int(resume.name.removeprefix("checkpoint-")) if resume else 0
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            accelerator.backward(prepared(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            accelerator.save_state(folder / f"checkpoint-{step}")
    accelerator.wait_for_everyone()
    return model.result()


def accelerate_evaluation(kind):
    accelerator, model, labels, logits = Accelerator(cpu=True), Model(), [], []
    for batch in accelerator.prepare(evaluation_loader(kind)):
        results = model(batch["labels"])["logits"], batch["labels"], batch["_mask"]
        all_logits, all_labels, mask = accelerator.gather_for_metrics(results)
        logits += all_logits[mask].tolist()
        labels += all_labels[mask].tolist()
    loss = np.square(np.array(logits) - labels - 1).mean()
    return {"rows": sorted(zip(labels, logits, strict=True)), "loss": loss}


def make_trainer(folder, loader=None, arguments=(), **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = {"num_train_epochs": 2, "save_steps": 1, "learning_rate": 0.01} | quiet | dict(arguments)
    return TFRecordTrainer(Model(), TrainingArguments(folder, **arguments), train_dataset=loader, **options)


def trainer_training(kind, folder, resume=None, **arguments):
    trainer = make_trainer(folder, training_loader(kind), arguments)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return trainer.model.result()


def trainer_evaluation(kind):
    rows = []

    def keep_rows(results):
        rows[:] = sorted(zip(results.label_ids.tolist(), results.predictions.tolist(), strict=True))
        return {}

    loader = evaluation_loader(kind)
    trainer = make_trainer(OUTPUT / "evaluation", eval_dataset={"test": loader}, compute_metrics=keep_rows)
    predicted = trainer.predict(loader).predictions.tolist()
    loss = trainer.evaluate()["eval_test_loss"]
    assert sorted(predicted) == [logit for _, logit in rows]
    return {"rows": rows, "loss": loss}


def whole_and_resumed(train, name, kind, steps=6, **arguments):
    """Return a run of two epochs, and then one from each of its checkpoints."""
    folder = OUTPUT / f"{name}-{kind}"
    checkpoints = [folder / f"checkpoint-{step}" for step in range(1, steps + 1)]
    whole = train(kind, folder, **arguments)
    return [whole, *(train(kind, OUTPUT / "resumed", path, **arguments) for path in checkpoints)]


def resumed_from_two_ranks():
    """Finish the epoch that the launch of two ranks began, which runs at the same time."""
    theirs = OUTPUT.parent / "2/trainer-endless"
    wait_until((theirs / "checkpoint-2").exists, 100)  # Then the first is whole.
    return trainer_training("endless", OUTPUT / "shrunk", theirs / "checkpoint-1", max_steps=3)


def preempted(kind, hook):
    """Have SIGTERM ask for a checkpoint just before one of the Trainer's hooks, in its second step."""

    def preempt(args, state, control, **_):
        if state.global_step == 1:
            manager = next(
                each.jit_manager for each in first.callback_handler.callbacks if hasattr(each, "jit_manager")
            )
            manager.kill_wait = 0
            os.kill(os.getpid(), signal.SIGTERM)
            wait_until(lambda: manager.is_checkpoint_requested)

    folder, arguments = OUTPUT / f"preempted-{kind}-{hook}", {"enable_jit_checkpoint": True, "save_steps": 99}
    first, callback = make_trainer(folder, training_loader(kind), arguments), TrainerCallback()
    setattr(callback, hook, preempt)
    first.callback_handler.callbacks.insert(0, callback)
    first.train()
    first.accelerator.wait_for_everyone()
    earliest = min(folder.glob("checkpoint-*"))
    return [earliest.name, trainer_training(kind, OUTPUT / "resumed", earliest)]


def documents(record):
    return {"input_ids": [np.arange(2 + record["labels"] % 5) + record["labels"]]}


def language_trainer(model, **arguments):
    def loader(**options):
        return TFRecordLoader(DATA / "train-*", FEATURES, flat_map=documents, pack=Pack(8), **options)

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return TFRecordTrainer(
        model,
        TrainingArguments(OUTPUT / "language", **quiet | arguments),
        train_dataset=loader(epochs=None, steps=1, batch_size=6, shuffle=True),
        eval_dataset=loader(pad_remainder=True),
    )


def small_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, initializer_range=0.5, **sizes))


def packed_losses():
    """Return the loss of an evaluation and of a step, each beside that of its documents one by one."""

    def alone(loader):
        batch = next(iter(loader))
        rows = zip(batch["input_ids"], batch["input_ids_segment_ids"], strict=True)
        texts = [ids[segments == n][None] for ids, segments in rows for n in range(1, segments.max() + 1)]
        losses = [model(text, labels=text).loss.item() for text in texts]
        return np.average(losses, weights=[text.numel() - 1 for text in texts])

    model = small_model()
    first, second = (language_trainer(model, num_train_epochs=1, learning_rate=0) for _ in range(2))
    return [
        [alone(first.eval_dataset), second.evaluate()["eval_loss"]],
        [alone(first.train_dataset), second.train().training_loss],
    ]


def tensor_parallel():
    if not RANK:
        small_model().save_pretrained(OUTPUT / "llama")
    torch.distributed.barrier()
    model, seen = (
        LlamaForCausalLM.from_pretrained(OUTPUT / "llama", distributed_config=DistributedConfig(tp_size=2)),
        [],
    )
    model.register_forward_pre_hook(
        lambda _, __, inputs: seen.append(inputs["input_ids"].tolist()), with_kwargs=True
    )
    with mock.patch.object(Accelerator, "multi_device", True):  # It refuses to split a model among CPUs.
        trainer = language_trainer(model, num_train_epochs=2)
    trainer.train()
    return {"batches": seen[:], "evaluated": len(trainer.predict(trainer.eval_dataset).predictions)}


def refusal(action, *arguments):
    try:
        action(*arguments)
    except ValueError as error:
        return str(error)
    return "it was accepted"


def refusals():
    folder, checkpoint = OUTPUT / "refused", OUTPUT / "trainer-records/checkpoint-1"
    without_length = training_loader("records", flat_map=two_rows)
    by_batch = make_trainer(folder, arguments={"batch_eval_metrics": True})
    without_mask = evaluation_loader("records", transform=lambda batch: {"labels": batch["labels"]})
    found = {
        "no mask": refusal(make_trainer(folder).evaluate, without_mask),
        "no length": refusal(make_trainer(folder, without_length, {"max_steps": 2}).train),
        "padding": refusal(make_trainer(folder, evaluation_loader("records")).train),
        "batch metrics": refusal(by_batch.evaluate, evaluation_loader("records")),
        "other length": refusal(
            make_trainer(folder, training_loader("records", batch_size=1)).train, str(checkpoint)
        ),
    }
    (checkpoint / "tfrecord_loader.json").unlink()
    return found | {"no state": refusal(trainer_training, "records", folder, checkpoint)}


def run_page():
    """Run the page twice, so that the second time its recipes find their checkpoints."""
    (folder := OUTPUT / "page").mkdir()
    with contextlib.chdir(folder):
        pages.run(pages.NEEDS_HUGGING_FACE, folder)
        exec("\n".join(pages.blocks(pages.NEEDS_HUGGING_FACE)), {})
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*-run/*"))


def main():
    gc.freeze()  # Each training collects garbage, and would search all that was imported.
    seen = {}
    for kind in ("records", "rows"):
        seen[f"accelerate {kind}"] = whole_and_resumed(accelerate_training, "accelerate", kind)
        seen[f"accelerate {kind} evaluation"] = accelerate_evaluation(kind)
    for kind in ("records", "rows"):
        seen[f"trainer {kind}"] = whole_and_resumed(trainer_training, "trainer", kind)
        seen[f"trainer {kind} evaluation"] = trainer_evaluation(kind)
    # Not from the last step: with any data that has no length, the Trainer would then take one more.
    seen["trainer endless"] = whole_and_resumed(trainer_training, "trainer", "endless", steps=5, max_steps=6)
    seen["accumulated"] = whole_and_resumed(
        trainer_training, "accumulated", "records", steps=4, gradient_accumulation_steps=2
    )
    cases = [("records", "on_step_begin"), ("rows", "on_pre_optimizer_step"), ("rows", "on_optimizer_step")]
    seen["preempted"] = [[kind, *preempted(kind, hook)] for kind, hook in cases]
    if RANKS > 1:
        seen["tensor parallel"] = tensor_parallel()
    else:
        seen["packed losses"] = packed_losses()
        checkpoint = OUTPUT / "trainer-records/checkpoint-4"
        seen["not skipped"] = trainer_training("records", OUTPUT / "anew", checkpoint, ignore_data_skip=True)
        seen["refusals"] = refusals()
        seen["page"] = run_page()
        seen["from two ranks"] = resumed_from_two_ranks()
    (OUTPUT / f"{RANK}.json").write_text(json.dumps(seen))


main()
