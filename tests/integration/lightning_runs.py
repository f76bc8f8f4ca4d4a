"""Train, resume and evaluate under Lightning, and write down what this rank saw.

Usage: lightning_runs.py FOLDER, once for each rank. Starting is slow, so one launch does every case.
"""

import gc
import json
import logging
import os
import sys
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import aiotfrec
from aiotfrec.torch import TFRecordDataset, TFRecordLoader

FOLDER, RANK, RANKS = Path(sys.argv[1]), int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1))
FILES, ID = FOLDER / "part-*.tfrecord", {"id": aiotfrec.FixedLenFeature([], "int64")}


def twice(record):
    return {"id": [2 * record["id"], 2 * record["id"] + 1]}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen, self.totals, self.result = [], torch.zeros(2), None

    def training_step(self, batch):
        batch = {"id": torch.cat([part["id"] for part in batch])} if isinstance(batch, list) else batch
        rows = batch["id"][batch["_mask"]] if "_mask" in batch else batch["id"]
        self.seen.append([self.current_epoch, rows.tolist()])
        return (self.weight - rows.sum()) ** 2

    def validation_step(self, batch):
        self.totals += torch.stack([(batch["id"] + 1)[batch["_mask"]].sum(), batch["_mask"].sum()])

    def on_validation_epoch_end(self):
        self.result = self.trainer.strategy.reduce(self.totals.clone(), reduce_op="sum").tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(*callbacks, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=FOLDER,
        **{"max_epochs": 2, "strategy": "ddp" if RANKS > 1 else "auto"} | options,
    )


def evaluation(**options):
    return TFRecordLoader(FILES, ID, batch_size=5, pad_remainder=True, **options)


def shuffled(**options):
    return TFRecordLoader(FILES, ID, shuffle=True, **options)


def unequal(batch_size):
    return [shuffled(batch_size=batch_size), shuffled(batch_size=batch_size, subset=slice(16))]


def stateful(**options):
    return StatefulDataLoader(TFRecordDataset(FILES, ID, shuffle=True, **options), None)


def train_and_resume(name, validates=False, make=shuffled, **options):
    def fit(*callbacks, checkpoint=None):
        model, loader = Model(), make(**options)
        trainer(*callbacks).fit(model, loader, evaluation() if validates else None, ckpt_path=checkpoint)
        return {"seen": model.seen, "weight": model.weight.item()}

    saving = {"dirpath": FOLDER / name, "save_top_k": -1, "auto_insert_metric_name": False}
    whole = fit(
        ModelCheckpoint(filename="{step}-step", every_n_train_steps=1, **saving),
        ModelCheckpoint(filename="{step}-epoch", every_n_epochs=1, **saving),
    )
    return whole | {
        "resumed": {path.stem: fit(checkpoint=path) for path in sorted(saving["dirpath"].iterdir())}
    }


def evaluate(**options):
    trainer().validate(model := Model(), evaluation(**options), verbose=False)
    return model.result


class Split(Model):
    def configure_model(self):
        pass


def tensor_parallel():
    strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    trainer(strategy=strategy, max_epochs=1).fit(model := Split(), loader := shuffled(batch_size=8))
    # Outside the trainer, only its device mesh tells.
    return [[rows for _, rows in model.seen], [batch["id"].tolist() for batch in loader]]


def by_group():
    groups = [torch.distributed.new_group([rank]) for rank in range(RANKS)]
    loader = shuffled(shard=groups[RANK], gather_state=True)
    return [sorted(next(iter(loader))["id"].tolist()), len(loader.state_dict())]


def refusal(action):
    try:
        action()
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "it was accepted"


def under_accelerate(**options):
    dataset = TFRecordDataset(FILES, ID, batch_size=4, **options)
    batches = iter(Accelerator(cpu=True).prepare(DataLoader(dataset, None)))
    first, refused = next(batches), refusal(dataset.state_dict)
    return {"seen": [batch["id"].tolist() for batch in (first, *batches)], "state": refused}


torch.set_num_threads(1)
gc.freeze()  # Or each collection walks through all that has been imported.
logging.getLogger("aiotfrec").addHandler(logging.FileHandler(log := FOLDER / f"{RANK}.log"))
size, rows = 8 // RANKS, {"flat_map": twice, "batch_size": 16 // RANKS}
results = {
    "records": train_and_resume("records", batch_size=size),
    "validated": train_and_resume("validated", validates=True, batch_size=size),
    "endless rows": train_and_resume("endless rows", epochs=None, steps=3, **rows),
    "padded rows": train_and_resume("padded rows", pad_remainder=True, steps=4, gather_state=True, **rows),
    "no length": train_and_resume("no length", pad_remainder=True, **rows),
    "short passes": train_and_resume("short passes", epochs=None, steps=2, **rows),
    "unequal": train_and_resume("unequal", make=unequal, batch_size=size),
    "data set": train_and_resume("data set", make=stateful, batch_size=size),
    "evaluation": [evaluate(subset=slice(21)), evaluate(subset=slice(21), flat_map=twice, steps=9)],
}
if RANKS > 1:
    results["unsharded"], results["sharded twice"] = under_accelerate(shard=None), refusal(under_accelerate)
    results["by group"], results["tensor parallel"] = by_group(), tensor_parallel()
    results["after that"] = len(shuffled(batch_size=4))
results["warnings"] = log.read_text()
(FOLDER / f"{RANK}.json").write_text(json.dumps(results))
