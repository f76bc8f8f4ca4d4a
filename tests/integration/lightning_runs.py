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
        strategy="ddp" if RANKS > 1 else "auto",
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=FOLDER,
        **{"max_epochs": 2} | options,
    )


def evaluation(**options):
    return TFRecordLoader(FILES, ID, batch_size=5, pad_remainder=True, **options)


def train_and_resume(name, validates=False, **options):
    def fit(*callbacks, checkpoint=None):
        model, loader = Model(), TFRecordLoader(FILES, ID, shuffle=True, **options)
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


def misuse_the_data_set():
    trainer().fit(Model(), DataLoader(TFRecordDataset(FILES, ID, batch_size=8, shuffle=True), None))
    endless = StatefulDataLoader(TFRecordDataset(FILES, ID, epochs=None), None)
    trainer(ModelCheckpoint(FOLDER / "endless", every_n_train_steps=1), max_steps=1).fit(Model(), endless)


def under_accelerate(**options):
    dataset = TFRecordDataset(FILES, ID, batch_size=4, **options)
    seen = [batch["id"].tolist() for batch in Accelerator(cpu=True).prepare(DataLoader(dataset, None))]
    return dataset, seen


torch.set_num_threads(1)
gc.freeze()  # Or each collection walks through all that has been imported.
logging.getLogger("aiotfrec").addHandler(logging.FileHandler(log := FOLDER / f"{RANK}.log"))
size, rows = 8 // RANKS, {"flat_map": twice, "gather_state": True, "batch_size": 16 // RANKS}
results = {
    "records": train_and_resume("records", batch_size=size),
    "validated": train_and_resume("validated", validates=True, batch_size=size),
    "endless rows": train_and_resume("endless rows", epochs=None, steps=3, **rows),
    "padded rows": train_and_resume("padded rows", pad_remainder=True, steps=4, **rows),
    "evaluation": [evaluate(subset=slice(21)), evaluate(subset=slice(21), flat_map=twice, steps=9)],
    "warnings": log.read_text(),
}
if RANKS == 1:
    misuse_the_data_set()
else:
    results["unsharded"] = {"seen": under_accelerate(shard=None)[1], "warnings": log.read_text()}
    under_accelerate()[0].state_dict()
results["misuse"] = log.read_text()
(FOLDER / f"{RANK}.json").write_text(json.dumps(results))
