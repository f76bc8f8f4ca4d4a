"""One process of test_jax.py. Usage: jax_rank.py FOLDER PROCESSES NUMBER PORT"""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import aiotfrec.jax

import pages
from support import ID

FOLDER, (PROCESSES, NUMBER, PORT) = Path(sys.argv[1]), map(int, sys.argv[2:])
jax.config.update("jax_num_cpu_devices", 4 // PROCESSES)
if PROCESSES > 1:
    address = f"127.0.0.1:{PORT}"
    jax.distributed.initialize(
        address, PROCESSES, NUMBER, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
os.chdir(FOLDER)
KINDS = {
    "records": {"drop_remainder": True},
    "rows": {"filter": lambda batch: batch["id"] >= 0, "epochs": None},
}


def widened(batch, rng):
    return batch | {"wide": batch["id"][:, None] * np.arange(4)}


def run(axes, kind, steps):
    """Go on from the states of the launch before, and return the global batches."""
    sharding = NamedSharding(Mesh(np.reshape(jax.devices(), (2, 2)), axes), PartitionSpec("data", "model"))
    path = Path(f"{axes[0]}-{kind}.json")
    options = {"state": json.loads(path.read_text()) if path.exists() else None, **KINDS[kind]}
    seen = []
    with aiotfrec.jax.stream(
        "part-*", ID, sharding=sharding, batch_size=8, shuffle=True, transform=widened, **options
    ) as batches:
        for batch in islice(batches, steps):
            assert batch["wide"].sharding == sharding
            whole = process_allgather(batch, tiled=True)
            assert (whole["wide"] == whole["id"][:, None] * np.arange(4)).all()
            # Devices that hold the same rows must agree, whichever of them the gathering has asked.
            assert all(
                (part.data == whole["id"][part.index]).all() for part in batch["id"].addressable_shards
            )
            seen.append(whole["id"].tolist())
        states = aiotfrec.jax.gather_state(batches)
    if not NUMBER:
        path.write_text(json.dumps(states))
    return {"batches": seen, "states": len(states)}


results = {
    f"{axes[0]} {kind}": run(axes, kind, 3)
    for axes in (("data", "model"), ("model", "data"))
    for kind in KINDS
}
shard = aiotfrec.Shard.from_env()
exec(pages.blocks(pages.NEEDS_JAX)[0], names := {})
exec(pages.blocks(pages.NEEDS_JAX)[1].replace("steps=20", f"steps={40 // PROCESSES}"), names)
results |= {"shard": [shard.rank, shard.world_size], "recipe": [names["batches"].step, int(names["model"])]}
Path(f"{PROCESSES}-{NUMBER}.json").write_text(json.dumps(results))
