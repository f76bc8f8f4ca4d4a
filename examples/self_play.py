"""Actors play noughts and crosses, and a learner trains on their games as they arrive, and on stored ones.

Usage: self_play.py RUN_FOLDER [--actors N] [--port N]    runs the learner, and N actors beside it
       self_play.py RUN_FOLDER --actor                    runs one actor
Kill any of them, and start it again. GET /stats tells how far training is. A file RUN_FOLDER/games/_SUCCESS
stops the learner, once it has learnt from every game.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from aiohttp import web

import aiotfrec
from aiotfrec import Follow, Mix, Source

from softmax import Softmax

# A game has a board after each move, where 1 and 2 are the players. A winner of 0 is a draw.
FEATURES = {"boards": aiotfrec.RawFeature([9, 9], "uint8"), "winner": aiotfrec.FixedLenFeature([], "int64")}
LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])


def open_games(run, state):
    fresh = Source(Follow(run / "games", poll_seconds=0.2, until="_SUCCESS"), weight=3)
    mix = Mix({"fresh": fresh, "stored": Source(run / "stored", weight=1)})
    return aiotfrec.stream(
        mix, FEATURES, flat_map=positions, shuffle=True, epochs=None, batch_size=64, state=state
    )


def positions(game):
    boards = game["boards"][game["boards"].any(axis=1)]
    return {"squares": one_hot(boards), "winner": np.full(len(boards), game["winner"])}


def one_hot(boards):
    return 255 * np.eye(3, dtype=np.uint8)[boards]


def play(model, rng):
    """Each player mostly takes the move after which the model likes its chances best."""
    boards, board = np.zeros((9, 9), np.uint8), np.zeros(9, np.uint8)
    for move in range(9):
        player = 1 + move % 2
        choices = board + player * np.eye(9, dtype=np.uint8)[board == 0]
        chances = model.logits(model.inputs(one_hot(choices)))[:, player]
        boards[move] = board = choices[np.argmax(chances + rng.gumbel(size=len(choices)))]
        if (board[LINES] == player).all(axis=1).any():
            return {"boards": boards.tobytes(), "winner": player}
    return {"boards": boards.tobytes(), "winner": 0}


def load(run):
    """Return the model, the stream's state, and how many of the positions so far each player has won."""
    model = Softmax(27, classes=3)
    if not (run / "checkpoint.npz").exists():
        return model, None, np.zeros(3, np.int64)
    with np.load(run / "checkpoint.npz") as saved:
        model.weights = saved["weights"]
        return model, json.loads(str(saved["state"])), saved["wins"]


def save(run, model, state, wins):
    """Write all into one file, at once."""
    np.savez(run / "unfinished.npz", weights=model.weights, state=json.dumps(state), wins=wins)
    os.replace(run / "unfinished.npz", run / "checkpoint.npz")


async def act(run):
    rng = np.random.default_rng()
    async with aiotfrec.AsyncShardWriter(run / "games/game", max_records=50, max_seconds=1) as writer:
        while not (run / "games/_SUCCESS").exists():
            model, _, _ = load(run)
            for _ in range(20):
                await writer.write(play(model, rng))
                await asyncio.sleep(0.005)  # as if it asked an inference server


async def learn(run, port):
    model, state, wins = load(run)
    if not (run / "stored").exists():
        games = [play(model, np.random.default_rng(seed)) for seed in range(200)]
        await aiotfrec.awrite_shards(run / "stored.new/game", games)
        os.replace(run / "stored.new", run / "stored")

    async with open_games(run, state) as batches, contextlib.AsyncExitStack() as stack:

        async def stats(request):
            return web.json_response({"step": batches.step} | dataclasses.asdict(batches.stats()))

        app = web.Application()
        app.add_routes([web.get("/stats", stats)])
        await (runner := web.AppRunner(app)).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port).start()
        print(f"serving on port {runner.addresses[0][1]}, after step {batches.step}", flush=True)
        # It saves only between steps, where the model and the stream's state agree.
        async for batch in batches:
            await asyncio.to_thread(model.step, batch["squares"], batch["winner"])
            wins = wins + np.bincount(batch["winner"], minlength=3)
            if batches.step % 10 == 0:
                await asyncio.to_thread(save, run, model, batches.state_dict(), wins)
        save(run, model, batches.state_dict(), wins)
    print(f"learnt from {wins.sum()} positions")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--actor", action="store_true")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--port", type=int, default=8080)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as actors:
        for _ in range(0 if arguments.actor else arguments.actors):
            actor = actors.enter_context(
                subprocess.Popen([sys.executable, __file__, arguments.run, "--actor"])
            )
            actors.callback(actor.terminate)
        asyncio.run(act(arguments.run) if arguments.actor else learn(arguments.run, arguments.port))
