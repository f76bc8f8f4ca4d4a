"""PyTorch DDP over gloo, with checkpoints that resume on any number of ranks.

Usage: torchrun --nproc-per-node 2 torch_ddp.py DATA CHECKPOINT.pt
DATA holds train-* and test-* shards, as `python digits.py DATA FOLDER_OF_IDX_FILES` writes them.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from aiotfrec import FixedLenFeature, RawFeature
from aiotfrec.torch import TFRecordLoader

FEATURES = {"image_raw": RawFeature([784], "uint8"), "label": FixedLenFeature([], "int64")}


def train(data, checkpoint, epochs, features=FEATURES, after_step=None):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    loader = TFRecordLoader(data / "train-*", features, batch_size=64, shuffle=True, epochs=epochs)
    parts = {"model": model, "optimizer": optimizer, "dataset": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    loader.set_epoch(0)  # The run is one pass, so a checkpoint from its last batch leaves nothing to do.

    parallel = nn.parallel.DistributedDataParallel(model)
    for number, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(batch["image_raw"] / 255), batch["label"]).backward()
        optimizer.step()
        if number % 100 == 0 and dist.get_rank() == 0:  # At the same step all ranks have the same state.
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.unfinished")
            os.replace(f"{checkpoint}.unfinished", checkpoint)
        if after_step:
            after_step(batch, loader)

    counts = torch.zeros(2)
    with torch.no_grad():
        for batch in TFRecordLoader(data / "test-*", FEATURES, batch_size=1024, pad_remainder=True):
            right = (model(batch["image_raw"] / 255).argmax(1) == batch["label"])[batch["_mask"]]
            counts += torch.tensor([right.sum(), len(right)])
    dist.all_reduce(counts)
    if dist.get_rank() == 0:
        print(f"test accuracy: {counts[0] / counts[1]:.1%} of {counts[1]:.0f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    train(**vars(parser.parse_args()))
