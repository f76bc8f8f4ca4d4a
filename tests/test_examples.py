import gzip
import re

import numpy as np

from support import ROOT, python


def output(name, *arguments):
    return python("-W", "error", ROOT / "examples" / f"{name}.py", *arguments).stdout


def test_queue_basics():
    assert output("queue_basics") == "3\n[0.2, 0.3, 1.1]\n"


def test_queue_runner():
    *numbers, end = output("queue_runner").splitlines()
    assert (list(map(int, numbers)), end) == (list(range(1, 11)), "stopped: True")


def test_read_up_to():
    assert output("read_up_to") == "[3 1 4 1 5 9]\n[784 784 784 784 784 784]\n(6, 784)\n"


def test_five_steps():
    lines = output("five_steps").splitlines()
    items = " ".join(lines).split()
    assert len(lines) == 5
    assert sorted(items) == [f"{file}.{row}" for file in range(4) for row in range(5)] != items


def test_matrices():
    matrices = (np.arange(12).reshape(2, 2, 3) / 4).tolist()
    expected = [f"{name} {matrix}" for matrix in matrices for name in ("flat float32", "raw float64")]
    assert output("matrices").splitlines() == expected


def test_imagenet_input():
    assert output("imagenet_input") == "trained on 256 crops of (224, 224, 3)\n50 of 50 right\n"


def test_demo():
    printed = python(ROOT / "examples/demo.py").stdout
    assert float(re.search(r"records per second.*\ntest accuracy: ([\d.]+)%", printed)[1]) > 93


def test_demo_on_idx_files(tmp_path):
    labels = np.arange(600, dtype=np.uint8) % 3
    images = np.eye(3, 12, dtype=np.uint8)[labels].reshape(-1, 3, 4) * 255
    for split, pack, suffix in (("train", gzip.compress, ".gz"), ("t10k", bytes, "")):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            (tmp_path / f"{split}-{name}-ubyte{suffix}").write_bytes(pack(data))
    assert "test accuracy: 100.0%" in output("demo", tmp_path)
