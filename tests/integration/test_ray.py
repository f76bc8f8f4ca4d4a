import io
import os
import re

import numpy as np
import pytest
from PIL import Image

import aiotfrec

import pages
import servers
from support import ID, ROOT, flip, make_files, offset_of, python, write


def test_the_example(need, fashion):
    need.loopback(), need.module("ray")
    printed = python(ROOT / "examples/ray_statistics.py", fashion / "train-*").stdout
    features = {
        "image_raw": aiotfrec.RawFeature([784], "uint8"),
        "label": aiotfrec.FixedLenFeature([], "int64"),
    }
    (batch,) = aiotfrec.stream(fashion / "train-*", features, batch_size=60_000)
    expected = [("6000", f"{batch['image_raw'][batch['label'] == label].mean():.2f}") for label in range(10)]
    assert re.findall(r"(\d+) images, mean brightness ([\d.]+)", printed) == expected


@pytest.fixture(scope="module")
def ray(need):
    need.loopback()
    ray = need.module("ray")
    ray.init(**servers.RAY_OPTIONS)
    yield ray
    ray.shutdown()


def test_split_files_give_every_record(ray, tmp_path):
    make_files(tmp_path, [3, 900, 0, 500, 2], padding=10_000, compression=["none", "none", "none", "gzip"])
    rows = aiotfrec.ray.read_tfrecords(tmp_path, override_num_blocks=8).take_all()
    assert sorted(row["id"] for row in rows) == list(range(1405))


def test_a_task_whose_worker_dies_is_retried(ray, tmp_path):
    paths, marker = make_files(tmp_path, [900, 900], padding=20_000), tmp_path / "died"

    def die_once(batch):
        if 1500 in batch["id"] and not marker.exists():
            marker.touch()
            os._exit(1)
        return batch

    rows = (
        aiotfrec.ray.read_tfrecords(paths, ID, override_num_blocks=2)
        .map_batches(die_once, batch_size=None)
        .take_all()
    )
    assert marker.exists()
    assert sorted(row["id"] for row in rows) == list(range(1800))


def test_kinds_of_column(ray, tmp_path):
    def record(n):
        Image.new("RGB", (n, 2)).save(image := io.BytesIO(), "PNG")
        context = {
            "matrix": np.full((2, 2), n),
            "ragged": [0.5] * n,
            "names": [b"a\0", b"b"],
            "image": image.getvalue(),
        }
        return aiotfrec.encode_sequence_example(context, {"steps": np.ones((n, 2), int)})

    features = {
        "matrix": aiotfrec.FixedLenFeature([2, 2], "int32"),
        "ragged": aiotfrec.VarLenFeature("float32"),
        "names": aiotfrec.FixedLenFeature([2], "bytes"),
        "image": aiotfrec.ImageFeature(),
    }
    lists = {"steps": aiotfrec.FixedLenSequenceFeature([2], "int64", lengths_key="n")}
    path = write(tmp_path / "data", [record(1), record(2)])
    row = aiotfrec.ray.read_tfrecords(path, features, sequence_features=lists, override_num_blocks=1).take(1)[
        0
    ]
    assert row.pop("image").shape == (2, 1, 3)
    assert row.pop("matrix").tolist() == [[1, 1], [1, 1]]
    assert row == {"ragged": [0.5], "names": [b"a\0", b"b"], "steps": [[1, 1]], "n": 1}


def test_the_trainers_page_and_the_adapters_signatures(ray, need, tmp_path, monkeypatch):
    need.module("torch"), need.module("jax")
    monkeypatch.chdir(tmp_path)
    pages.run(pages.NEEDS_FRAMEWORKS, tmp_path)
    assert pages.listed_api("aiotfrec.torch", "aiotfrec.ray", "aiotfrec.jax") == pages.actual_api(
        "aiotfrec.torch", "aiotfrec.ray", "aiotfrec.jax"
    )


def test_a_tasks_error_has_file_and_record(ray, tmp_path):
    (path,) = make_files(tmp_path, [900], padding=10_000)
    flip(path, offset_of(777, 10_000) + 50)
    with pytest.raises(Exception, match=r"part-000\.tfrecord, record 777"):
        aiotfrec.ray.read_tfrecords(path, ID, override_num_blocks=4).take_all()
    assert aiotfrec.ray.read_tfrecords(path, ID, on_corrupt="skip", override_num_blocks=4).count() == 899
