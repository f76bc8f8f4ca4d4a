"""A tiny language model on two corpora, packed and mixed 3 to 1, that resumes on any number of ranks.

Usage: torchrun --nproc-per-node 3 language_model.py FOLDER
The corpora, which it writes to FOLDER, are source files and help topics that come with Python.
Kill it, and start it again with another --nproc-per-node.
"""

import argparse
import asyncio
import os
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import aiotfrec
from aiotfrec import FixedLenFeature, Mix, Pack, Source
from aiotfrec.torch import TFRecordLoader

LENGTH, WIDTH, HEADS = 128, 64, 4
CHECKPOINT_STEPS = 20


def write_corpora(folder):
    """Write a record for each paragraph."""
    code = [path.read_text("utf-8") for path in sorted(Path(asyncio.__file__).parent.glob("*.py"))]
    for name, texts in {"code": code, "prose": topics.values()}.items():
        paragraphs = [{"text": part} for text in texts for part in text.split("\n\n")]
        aiotfrec.write_shards(folder / name / "train", paragraphs, 4)


def tokenize(records):
    """Give a token for each byte. A real tokenizer's `encode_batch` goes here."""
    return {"tokens": [np.frombuffer(text, np.uint8).astype(np.int64) for text in records["text"]]}


def make_loader(folder, **options):
    return TFRecordLoader(
        Mix({"code": Source(folder / "code", 3), "prose": Source(folder / "prose", 1)}),
        {"text": FixedLenFeature([], "bytes")},
        map=tokenize,
        pack=Pack(LENGTH, overflow="split"),
        shuffle=True,
        batch_size=8,
        gather_state=True,
        **options,
    )


class Model(nn.Module):
    """One transformer layer, to which the segments of a packed row are separate texts."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, batch):
        """Return the loss of predicting each token from the earlier ones of its segment."""
        tokens, segments = batch["tokens"], batch["tokens_segment_ids"]
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        inputs = self.tokens(tokens) + self.positions(batch["tokens_positions"])
        logits = self.head(self.layer(inputs, ~visible.repeat_interleave(HEADS, 0)))
        has_next = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] > 0)  # Segment 0 is padding.
        return nn.functional.cross_entropy(logits[:, :-1][has_next], tokens[:, 1:][has_next])


def save(checkpoint, model, optimizer, loader):
    """Each rank has a position of its own, so the checkpoint holds a list of them all."""
    states = loader.state_dict()
    if dist.get_rank() == 0:
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loader": states}
        torch.save(saved, f"{checkpoint}.unfinished")
        os.replace(f"{checkpoint}.unfinished", checkpoint)


def train(folder, steps, after_step=None):
    dist.init_process_group("gloo")
    checkpoint = folder / "checkpoint.pt"
    if dist.get_rank() == 0 and not checkpoint.exists():
        write_corpora(folder)
    dist.barrier()

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    loader = make_loader(folder, epochs=None, steps=steps)  # Endless, so no rank runs out before another.
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in {"model": model, "optimizer": optimizer, "loader": loader}.items():
            part.load_state_dict(saved[name])
    loader.set_epoch(0)  # The run is one pass, so a checkpoint from its last batch leaves nothing to do.

    parallel = nn.parallel.DistributedDataParallel(model)
    for done, batch in enumerate(loader, loader.batches_done + 1):
        optimizer.zero_grad()
        loss = parallel(batch)
        loss.backward()
        optimizer.step()
        if done % CHECKPOINT_STEPS == 0 or done == steps:
            save(checkpoint, model, optimizer, loader)
            if dist.get_rank() == 0:
                print(f"step {done}: loss {loss.item():.2f}", flush=True)
        if after_step:
            after_step(done, batch, loss.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    train(**vars(parser.parse_args()))
