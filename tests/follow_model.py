"""A model of `Follow`: whatever arrives or is deleted, and wherever runs are cut, each record comes once."""

import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from live import Folder, saved

import aiotfrec
from aiotfrec import Mix, Pack, Shard, Shuffle, Source
from aiotfrec._order.rounds import RoundFiles, name_key

from support import ID, example, write

KINDS = "plain", "filter", "pack", "mix"
STORED = 1_000_000
FILES = st.lists(
    st.tuples(st.text("abz", min_size=1, max_size=3), st.integers(1, 7), st.booleans()), max_size=5
)
RUNS = st.fixed_dictionaries(
    {
        "before": FILES,  # those that arrive while no stream runs
        "meanwhile": FILES,
        "cuts": st.lists(st.integers(0, 12), min_size=1, max_size=3),  # the batches that each rank takes
        "deletes": st.booleans(),
    }
)
histories = st.tuples(
    st.lists(RUNS, min_size=1, max_size=4),
    st.sampled_from([False, True, Shuffle(window_bytes=1, interleave=2)]),
    st.integers(1, 3),
    st.integers(1, 3),
)


def run_history(kind, history, open_stream):
    """`open_stream` is `aiotfrec.stream`, or a loader's class."""
    runs, shuffle, batch_size, last_world_size = history
    with tempfile.TemporaryDirectory() as root:
        folder, got, states = Folder(Path(root, "live")), Counter(), None
        folder.count = 1  # 0 is padding.
        stored = write(Path(root, "stored"), map(example, range(STORED, STORED + 9)))
        options = {"shuffle": shuffle, "batch_size": batch_size, "epochs": None}
        files, features = folder.follow(), ID
        if kind == "filter":
            options["filter"] = lambda batch: batch["id"] % 3 > 0
        elif kind == "pack":
            features, options["pack"] = {"tokens": aiotfrec.VarLenFeature("int64")}, Pack(3)
        elif kind == "mix":
            files = Mix({"fresh": Source(files, 2), "stored": Source(stored, 1)})

        def wanted(numbers):
            copies = {"filter": lambda n: n % 3 > 0, "pack": lambda n: 1 + n % 3}.get(kind, lambda n: 1)
            return +Counter({number: copies(number) for number in numbers})

        def add(new):
            for name, count, gzipped in new:  # Names sort anywhere, and some files are older than all before.
                unique = f"{name}-{folder.count}"
                folder.add(unique, count, compression="gzip" if gzipped else "none", age=100 * len(name))

        def give_each_rank(rows, world_size):
            """So that no rank waits for ever. Under `pack`, three rows fill at least one."""
            for rank in range(world_size):
                names = (f"own-{folder.count}-{number}" for number in range(1000))
                folder.add(next(name for name in names if name_key(name) % world_size == rank), 3 * rows + 3)

        def receive(batch):
            values = np.asarray(batch["tokens" if kind == "pack" else "id"]).ravel().tolist()
            got.update(value for value in values if 0 < value < STORED)

        def opened(world_size):
            shards = (Shard(rank, world_size, even=False) for rank in range(world_size))
            return [open_stream(files, features, shard=shard, state=states, **options) for shard in shards]

        done = set()
        for run in runs:
            add(run["before"])
            streams = opened(world_size := len(run["cuts"]))
            ranks = list(map(iter, streams))
            give_each_rank(batch_size, world_size)
            for batches, cut in zip(ranks, run["cuts"], strict=True):
                for _ in range(min(cut, 1)):
                    receive(next(batches))
            add(run["meanwhile"])
            time.sleep(0.012)
            give_each_rank(batch_size * max(run["cuts"]), world_size)
            for batches, cut in zip(ranks, run["cuts"], strict=True):
                for _ in range(cut - 1):
                    receive(next(batches))
            states = list(map(saved, streams))
            for batches in ranks:
                batches.close()
            for name in done & _outside_open_rounds(states, folder) if run["deletes"] else ():
                (folder.path / name).unlink(missing_ok=True)
            done = {name for name, ids in folder.ids.items() if wanted(ids) and wanted(ids) <= got}
        folder.end()
        for stream in opened(last_world_size):
            for batch in stream:
                receive(batch)
        assert got == wanted(range(1, folder.count))


def _outside_open_rounds(states, folder):
    positions = (source["position"] for state in states for source in state["sources"].values())
    rounds = (leg["files"] for position in positions if "taken" in position for leg in position["legs"])
    return folder.ids.keys() - {name for text in rounds for name, _ in RoundFiles.load(text).files}
