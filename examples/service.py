"""A web service that trains while it serves, saves on SIGTERM, and resumes from there.

Usage: service.py 'DATA/train-*' CHECKPOINT.npz [--port N]
POST /predict takes {"image": [784 pixel values]}. GET /stats tells how far training is.
"""

import argparse
import asyncio
import copy
import dataclasses
import json
import os
import signal
from pathlib import Path

import numpy as np
import uvloop
from aiohttp import web

import aiotfrec

from softmax import Softmax

FEATURES = {
    "image_raw": aiotfrec.RawFeature([28, 28], "uint8"),
    "label": aiotfrec.FixedLenFeature([], "int32"),
}


class Trainer:
    def __init__(self, files, checkpoint):
        self.checkpoint, self.model, state = checkpoint, Softmax(28 * 28), None
        if checkpoint.exists():
            with np.load(checkpoint) as saved:
                self.model.weights, state = saved["weights"], json.loads(str(saved["state"]))
        self.batches = aiotfrec.stream(
            files, FEATURES, batch_size=128, shuffle=True, epochs=None, state=state
        )
        self.state = self.batches.state_dict()

    async def train(self):
        # The stream counts a batch as soon as we have it, and a cancellation may come during the step.
        # So the step works on a copy, and the model and the state are replaced together once it is done.
        async for batch in self.batches:
            model = copy.deepcopy(self.model)
            await asyncio.to_thread(model.step, batch["image_raw"], batch["label"])
            self.model, self.state = model, self.batches.state_dict()

    def save(self):
        """Write both into one file, all at once."""
        unfinished = self.checkpoint.with_suffix(".unfinished.npz")
        np.savez(unfinished, weights=self.model.weights, state=json.dumps(self.state))
        os.replace(unfinished, self.checkpoint)

    async def predict(self, request):
        try:
            (label,) = self.model.predict((await request.json())["image"])
        except (ValueError, KeyError, TypeError):
            raise web.HTTPBadRequest(text='send {"image": [784 pixel values]}') from None
        return web.json_response({"label": int(label)})

    async def stats(self, request):
        progress = {"epoch": self.batches.epoch, "step": self.batches.step}
        return web.json_response(progress | dataclasses.asdict(self.batches.stats()))


async def main(arguments):
    trainer = Trainer(arguments.files, arguments.checkpoint)
    app = web.Application()
    app.add_routes([web.post("/predict", trainer.predict), web.get("/stats", trainer.stats)])
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        async with trainer.batches, aiotfrec.Coordinator() as coordinator:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, coordinator.request_stop)
            await web.TCPSite(runner, "127.0.0.1", arguments.port).start()
            print(f"serving on port {runner.addresses[0][1]}, after step {trainer.batches.step}", flush=True)
            coordinator.spawn(trainer.train())
            await coordinator.wait_for_stop()
    finally:
        trainer.save()
        await runner.cleanup()
    print(f"saved step {trainer.state['step']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--port", type=int, default=8080)
    uvloop.run(main(parser.parse_args()))
