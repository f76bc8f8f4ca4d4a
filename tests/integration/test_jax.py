"""`aiotfrec.jax` on two processes, and resumed on one. jax_rank.py does the runs."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import aiotfrec

import pages
from support import ID, ROOT, flat, make_files


@pytest.fixture(scope="module")
def launches(need, tmp_path_factory):
    need.loopback(), need.module("jax"), need.module("orbax.checkpoint")
    make_files(folder := tmp_path_factory.mktemp("jax"), [20, 8, 20])
    aiotfrec.write_shards(folder / "data/train", [{"label": n} for n in range(64 * 40)], 4)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    for count in (2, 1):
        with contextlib.ExitStack() as stack:
            running = []
            for number in range(count):
                call = [
                    sys.executable,
                    ROOT / "tests/integration/jax_rank.py",
                    folder,
                    *map(str, (count, number, port)),
                ]
                running.append(
                    stack.enter_context(subprocess.Popen(call, env=os.environ | {"PYTHONPATH": paths}))
                )
                stack.callback(running[-1].kill)
            assert [process.wait(200) for process in running] == [0] * count
    return [json.loads((folder / f"{name}.json").read_text()) for name in ("2-0", "2-1", "1-0")]


@pytest.mark.parametrize("kind", ["records", "rows"])
@pytest.mark.parametrize(("first_axis", "readers"), [("data", 2), ("model", 1)])
def test_each_record_comes_once_across_a_resume_on_one_process(launches, first_axis, readers, kind):
    zero, one, alone = (launch[f"{first_axis} {kind}"] for launch in launches)
    assert zero == one and zero["states"] == readers
    assert sorted(flat(zero["batches"] + alone["batches"])) == list(range(48))


def test_from_env_knows_the_job(launches):
    assert [launch["shard"] for launch in launches] == [[0, 2], [1, 2], [0, 1]]


def test_the_recipe_resumes_through_orbax_and_is_short(launches):
    assert [launch["recipe"][0] for launch in launches] == [19, 19, 39]
    assert launches[-1]["recipe"][1] == sum(range(64 * 40))
    assert len(pages.blocks(pages.NEEDS_JAX)[1].splitlines()) < 15


async def doubled(batch):
    return {"id": 2 * batch["id"]}


def test_a_coroutine_transform_and_padding(need, tmp_path):
    jax = need.module("jax")
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    options = {"sharding": sharding, "batch_size": 4, "pad_remainder": True}
    batches = list(aiotfrec.jax.stream(make_files(tmp_path, [5]), ID, transform=doubled, **options))
    assert isinstance(batches[0]["id"], jax.Array)
    assert [batch["id"].tolist() for batch in batches] == [[0, 2, 4, 6], [8, 0, 0, 0]]


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"drop_remainder": False}, "drop_remainder=True"),
        ({"drop_remainder": False, "epochs": None}, "drop_remainder=True"),
        ({"shard": aiotfrec.Shard(0, 1)}, "leave out shard"),
        ({"sharding": "data"}, "NamedSharding"),
        ({"bucket": aiotfrec.Bucket(9)}, "use pack"),
        ({"features": {"padding": aiotfrec.FixedLenFeature([], "bytes")}}, "'padding' holds bytes"),
        ({"features": {"id": aiotfrec.VarLenFeature("int64")}}, "'id' is a Ragged.*to_dense"),
        ({"transform": lambda batch: {"id": batch["id"][1:]}}, "must keep"),
        ({"transform": lambda batch: {"id": batch["id"] + np.int64(1 << 40)}}, "jax_enable_x64"),
    ],
)
def test_what_is_refused(need, tmp_path, options, cure):
    jax = need.module("jax")
    usual = {
        "features": ID,
        "sharding": jax.sharding.SingleDeviceSharding(jax.devices()[0]),
        "drop_remainder": True,
    }
    with pytest.raises(ValueError, match=cure):
        next(aiotfrec.jax.stream(make_files(tmp_path, [40]), **usual | options))
