"""A `Follow` that real writers feed, and the example of self-play."""

import contextlib
import json
import re
import subprocess
import sys
import time
import urllib.request

import numpy as np
from live import Folder, rest, take

import aiotfrec

from support import ROOT, example, wait_until


def test_tensorflow_writes_in_place(tf, tmp_path):
    folder, got = Folder(tmp_path), []
    with folder.stream(folder.follow(settle_seconds=3)) as stream:
        for number, compression in enumerate(["", "GZIP"]):
            with tf.io.TFRecordWriter(str(tmp_path / f"part-{number}"), compression) as writer:
                for record in range(10 * number, 10 * number + 10):
                    writer.write(example(record, 100_000))
                    writer.flush()
                    time.sleep(0.02)  # Several listings see each size.
        got += take(stream, 15)
        folder.end()
        assert got + rest(stream) == list(range(20))


def test_self_play_survives_kills_of_the_learner_and_an_actor(tmp_path):
    from self_play import FEATURES, load, positions

    def start(*flags):
        call = [sys.executable, ROOT / "examples/self_play.py", tmp_path, *flags]
        process = running.enter_context(subprocess.Popen(call, stdout=subprocess.PIPE, text=True))
        running.callback(process.kill)
        return process

    def learner_past(step):
        learner = start("--actors", "0", "--port", "0")
        url = f"http://127.0.0.1:{re.search(r'port ([0-9]+)', learner.stdout.readline())[1]}/stats"

        def is_past():
            with urllib.request.urlopen(url) as reply:
                return (json.load(reply)["step"] or 0) > step

        wait_until(is_past, 100)
        return learner

    with contextlib.ExitStack() as running:
        actors = [start("--actor") for _ in range(2)]
        for step in (25, 55):
            learner_past(step).kill()
            actors.pop(0).kill()
            actors.append(start("--actor"))
        learner = learner_past(85)
        for actor in actors:
            actor.kill()
            actor.wait()
        (tmp_path / "games/_SUCCESS").touch()
        assert learner.wait(100) == 0

    # It has learnt from each published position once, and from the stored ones that the state counts.
    model, state, wins = load(tmp_path)
    rows = {name: source["rows"] for name, source in state["sources"].items()}
    options = {"flat_map": positions, "batch_size": 1 << 20}
    (fresh,) = aiotfrec.stream(tmp_path / "games", FEATURES, **options)
    assert (rows["fresh"], wins.sum()) == (len(fresh["winner"]), sum(rows.values()))
    assert (wins >= np.bincount(fresh["winner"])).all()
    assert (model.predict(fresh["squares"]) == fresh["winner"]).mean() > 0.5
