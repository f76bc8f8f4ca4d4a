import contextlib
import json
import re
import subprocess
import sys
import urllib.request

import numpy as np

import aiotfrec

from support import ROOT, python, wait_until


def test_jax(need, fashion):
    need.module("jax")
    assert float(re.search(r"([\d.]+)%", python(ROOT / "examples/jax_prefetch.py", fashion).stdout)[1]) >= 78


@contextlib.contextmanager
def service(files, checkpoint):
    call = [sys.executable, ROOT / "examples/service.py", files, checkpoint, "--port", "0"]
    with subprocess.Popen(call, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = re.search(r"port (\d+)", process.stdout.readline())[1]

            def ask(path, body=None):
                with urllib.request.urlopen(
                    f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode()
                ) as reply:
                    return json.load(reply)

            yield ask
        finally:
            process.terminate()
        assert process.stdout.read().startswith("saved step")
    assert process.returncode == 0


def test_the_service_serves_saves_and_resumes(fashion, tmp_path):
    from service import FEATURES
    from softmax import Softmax

    files, checkpoint = fashion / "train-*", tmp_path / "checkpoint.npz"
    tests = next(aiotfrec.stream(fashion / "test-*", FEATURES, batch_size=40))
    for _ in range(2):
        with service(files, checkpoint) as ask:
            wait_until(lambda: ask("/stats")["records"] > 40_000, 100)
            labels = [
                ask("/predict", {"image": image.ravel().tolist()})["label"] for image in tests["image_raw"]
            ]
        assert (labels == tests["label"]).mean() > 0.6

    # Stopped twice, it has learnt just what one run of as many steps learns.
    saved, model = np.load(checkpoint), Softmax(784)
    steps = json.loads(str(saved["state"]))["step"] + 1
    assert steps * 128 > 80_000
    for batch in aiotfrec.stream(files, FEATURES, batch_size=128, shuffle=True, epochs=None, steps=steps):
        model.step(batch["image_raw"], batch["label"])
    assert np.allclose(model.weights, saved["weights"], atol=1e-4)
