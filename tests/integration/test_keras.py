"""Keras 3 on JAX, fed as docs/trainers.md shows."""

import json

import aiotfrec

from support import python

# A process of its own, as Keras fixes its back end on import.
PROGRAM = """
import json, os, sys
os.environ["KERAS_BACKEND"] = "jax"
sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it.
import aiotfrec, keras
from keras import ops

class Visits(keras.metrics.Metric):
    '''Notes how often the model got each record, and its place in the epoch.'''

    def __init__(self):
        super().__init__(name="visits")
        self.counts, self.places = (self.add_variable((50,), "zeros") for _ in range(2))

    def update_state(self, ids, predictions, sample_weight=None):
        rows = ops.one_hot(ops.reshape(ids, [-1]), 50)
        self.places.assign_add((ops.sum(self.counts) + ops.arange(len(rows))) @ rows)
        self.counts.assign_add(ops.sum(rows, axis=0))

    def result(self):
        return {"counts": self.counts.value, "places": self.places.value}

def pairs(batches):
    return ((batch["id"][:, None] / 50, batch["id"]) for batch in batches)

files, features = sys.argv[1], {"id": aiotfrec.FixedLenFeature([], "int64")}
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
model.compile("sgd", "mse", metrics=[Visits()])
with aiotfrec.stream(files, features, batch_size=8, shuffle=True, epochs=3, indexed=True) as train:
    fitted = model.fit(pairs(train), epochs=3, steps_per_epoch=len(train) // 3, shuffle=False, verbose=0)
tested = model.evaluate(pairs(aiotfrec.stream(files, features, batch_size=8)), return_dict=True, verbose=0)
print(json.dumps([fitted.history, tested], default=lambda array: array.tolist()))
"""


def test_each_epoch_has_every_record_once_in_a_new_order(need, tmp_path):
    need.module("jax")
    aiotfrec.write_shards(tmp_path / "train", ({"id": i} for i in range(50)), num_shards=3)

    fitted, tested = json.loads(python("-c", PROGRAM, tmp_path / "train-*").stdout)

    assert fitted["counts"] == [[1] * 50] * 3
    assert len(set(map(tuple, fitted["places"]))) == 3
    assert tested["counts"] == [1] * 50
