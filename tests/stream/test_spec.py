"""`StreamSpec`: what it answers without I/O."""

import inspect
import pickle

import pytest

import aiotfrec
from aiotfrec import Pack, Shard
from aiotfrec._spec.stream_spec import StreamSpec

from support import ID, make_files


@pytest.mark.parametrize(
    "options",
    [{}, {"indexed": True}, {"shard": Shard(1, 3)}, {"shuffle": True}, {"filter": lambda b: b["id"] > 1}],
)
def test_an_endless_stream_has_the_length_of_its_steps(tmp_path, options):
    assert len(aiotfrec.stream(tmp_path / "absent", ID, epochs=None, steps=7, **options)) == 7
    files = make_files(tmp_path, [5, 5])
    assert len(list(aiotfrec.stream(files, ID, epochs=None, steps=7, batch_size=2, **options))) == 7


def test_records_shows_only_the_options_that_it_takes():
    shown, of_stream = (inspect.signature(each).parameters for each in (aiotfrec.records, aiotfrec.stream))
    refused = {"flat_map": len, "pack": Pack(4), "pad_remainder": True, "origin": True}
    refused |= {"map": len, "bucket": aiotfrec.Bucket(4)}
    assert of_stream.keys() - shown.keys() == {*refused, "features", "sequence_features"}
    for name, value in refused.items():
        with pytest.raises(ValueError, match=f"{name} needs columns"):
            aiotfrec.records("a", **{name: value})


def test_a_spec_never_changes_and_pickles():
    spec = StreamSpec(iter(["a", "b"]), ID, None, {"batch_size": 5, "shard": Shard(1, 2)})
    with pytest.raises(AttributeError, match="never changes"):
        spec.batch_size = 6
    copy = pickle.loads(pickle.dumps(spec.replace(steps=3)))
    assert (copy.batch_size, copy.steps, spec.steps, copy.source.files.patterns) == (5, 3, None, ("a", "b"))
    assert copy.start == spec.start
