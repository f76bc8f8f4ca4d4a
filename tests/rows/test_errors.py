"""Bad input to a row stream gets an error that names its place, and nothing is left running."""

import asyncio
import gc
import re
import weakref

import numpy as np
import pytest

from aiotfrec import DataLossError, FixedLenFeature, Limits, Mix, Pack, Shard, Shuffle, Source, stream

from support import ID, baseline, flip, ids, is_back_to, make_files, offset_of, until_error, wait_until, write


def everything(batch):
    return batch["id"] >= 0


def nothing(batch):
    return batch["id"] < 0


def one_row(record):
    return {"id": [record["id"]]}


def failure(source, kind=ValueError):
    error = until_error(source, kind)[1]
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


@pytest.mark.parametrize(
    "mask",
    [
        lambda batch: everything(batch)[1:],
        lambda batch: everything(batch)[:, None],
        lambda batch: batch["id"] % 2,
        lambda batch: True,
        lambda batch: None,
        lambda batch: batch,
    ],
)
def test_a_wrong_mask(files, mask):
    text = failure(stream(Mix({"web": Source(files, filter=mask)}), ID))
    assert re.search(
        r"source 'web', .*part-000.tfrecord, [^/]*records? .*filter must return a boolean mask", text
    )


@pytest.mark.parametrize(
    ("result", "problem"),
    [
        ({"id": [1], "more": [1, 2]}, "one length.*'more': 2"),
        ({"id": np.ones(1, np.int32)}, "'id' is int32.*int64"),
        ({"id": np.ones((1, 2), np.int64)}, r"'id' is int64 with shape \[2\]"),
        ({"id": [[1]]}, "'id' is a Ragged"),
        ({"id": [1], "more": {"inner": [1]}}, "'more/inner' is there"),
        ({"other": [1]}, "'id' is missing"),
        ({"id": 1}, "'id'.*put it in a list"),
        ({"id": b"text"}, "'id'.*put it in a list"),
        ({"id": [b"text", 1]}, "'id'.*strings and other"),
        ({"id": [[1], [0.5]]}, "'id'.*different dtypes"),
        ({"id": [np.ones((2, 2)), np.ones((2, 3))]}, "'id'.*differ only in their first size"),
        ([{"id": 1}], "dict of columns, not a list"),
    ],
)
@pytest.mark.parametrize("limits", [Limits(), Limits(buffer_bytes=1)], ids=["roomy", "tight"])
def test_wrong_columns(files, result, problem, limits):
    source = Source(files, flat_map=lambda record: result if record["id"] == 57 else one_row(record))
    text = failure(stream(Mix({"web": source}), ID, limits=limits))
    assert re.search(f"source 'web', .*part-001.tfrecord, record 17: .*{problem}", text)


@pytest.mark.parametrize(
    ("features", "problem"),
    [
        ({"id": FixedLenFeature([], "int32")}, "'id' is int32"),
        ({"id": FixedLenFeature([1], "int64")}, r"'id' is int64 with shape \[1\]"),
        (ID | {"padding": FixedLenFeature([], "bytes")}, "'padding' is there"),
    ],
)
def test_sources_that_disagree_fail_before_the_first_batch(files, features, problem):
    source = stream(Mix({"a": Source(files), "b": Source(files, 1e-6, features=features)}), ID)
    with pytest.raises(ValueError, match=f"source 'b' must give the columns of source 'a'.*{problem}"):
        next(source)


@pytest.mark.parametrize("function", ["filter", "flat_map"])
@pytest.mark.parametrize(
    "kind", [KeyError, SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError]
)
def test_an_exception_comes_out_with_a_note(files, function, kind):
    raised = []

    def fail(value):
        if np.any(value["id"] == 57):
            raised.append(kind("mine"))
            raise raised[-1]
        return (everything if function == "filter" else one_row)(value)

    before = baseline()
    mix = Mix({"a": Source(files), "b": Source(files, **{function: fail})})
    would_pass_unseen = kind in (StopIteration, asyncio.CancelledError)
    error = until_error(stream(mix, ID, shuffle=True), RuntimeError if would_pass_unseen else kind)[1]
    assert (error.__cause__ if would_pass_unseen else error) in raised
    (note,) = error.__notes__
    assert re.search(f"{function} raised this on source 'b', .*part-001.tfrecord, ", note)
    assert note.endswith("record 17") or (function == "filter" and not issubclass(kind, Exception))
    wait_until(lambda: is_back_to(before))


def test_a_source_that_cannot_be_read_is_named(files):
    assert "source 'b'" in failure(stream(Mix({"a": Source(files), "b": Source("missing")}), ID), OSError)
    flip(files[0], offset_of(20) + 14)
    got, error = until_error(
        stream(Mix({"a": Source(files[1]), "b": Source(files[0])}), ID, batch_size=1), DataLossError
    )
    assert "source 'b'" in error.__notes__[0]
    assert [int(batch["id"][0]) for batch in got if batch["id"][0] < 40] == list(range(20))


@pytest.mark.parametrize(
    "reading", [{}, {"indexed": True, "shuffle": True}, {"shard": Shard(1, 3, False)}], ids=str
)
@pytest.mark.parametrize(
    "barren",
    [
        {"filter": nothing},
        {"flat_map": lambda _: None},
        {"flat_map": lambda _: {"id": [[]]}, "pack": Pack(4)},
    ],
    ids=["filter", "flat_map", "pack"],
)
def test_a_source_that_never_gives_a_row(files, barren, reading):
    mix = Mix({"web": Source(files)})
    assert re.search("source 'web' gave no row", failure(stream(mix, ID, epochs=None, **barren, **reading)))
    assert not list(stream(mix, ID, epochs=3, **barren, **reading))


@pytest.mark.parametrize("shard", [None, Shard(1, 3)])
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("flat_map", [None, one_row])
def test_an_empty_source(files, tmp_path, indexed, shard, flat_map):
    mix = Mix({"full": Source(files), "void": Source(write(tmp_path / "void", []))})
    options = {"indexed": indexed, "flat_map": flat_map}
    assert "source 'void' is empty" in failure(stream(mix, ID, epochs=None, shard=shard, **options))
    assert ids(mix, **options) == list(range(100))


def test_epochs_without_a_row_are_passed_over(tmp_path):
    def seldom(record, rng):
        return one_row(record) if rng.random() < 0.02 else None

    assert len(ids(make_files(tmp_path, [3]), flat_map=seldom, epochs=None, batch_size=1, steps=8)) == 8


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: stream("a", filter=everything, shard=Shard(0, 2, True), epochs=None), "even=True"),
        (lambda: stream("a", filter=everything, shard=Shard(0, 2)), "epochs=None.*pad_remainder.*even=False"),
        (lambda: stream("a", filter=everything, shard=Shard(0, 2), steps=3), "pad_remainder"),
        (lambda: stream("a", filter=everything, shuffle=Shuffle(rows=5)), "Shuffle.rows"),
        (lambda: stream("a", shuffle=Shuffle(rows=5)), "Shuffle.rows"),
        (lambda: stream("a", pad_remainder=True, drop_remainder=True), "drop_remainder"),
        (lambda: stream("a", {}, flat_map=one_row), "features"),
        (lambda: stream("a", filter=3), "filter"),
        (lambda: stream("a", flat_map=asyncio.sleep), "flat_map"),
        (lambda: stream("a", pack=128), "pack"),
        (lambda: stream(Source("a", 0)), "weight"),
        (lambda: stream(Source("a", subset=3)), "subset"),
        (lambda: Shuffle(rows=0), "rows"),
        (lambda: Source("a", -1), "weight"),
        (lambda: Source("a", float("nan")), "weight"),
        (lambda: Source("a", "3"), "weight"),
        (lambda: Mix({}), "Mix"),
        (lambda: Mix({"a": "files"}), "Source"),
        (lambda: Mix({1: Source("a")}), "names"),
        (lambda: Mix({"a": Source("a", 0)}), "weight"),
        (lambda: Pack(0), "length"),
        (lambda: Pack({}), "length"),
        (lambda: Pack({"a": 1.5}), "'a'"),
        (lambda: Pack(4, overflow="drop"), "overflow"),
        (lambda: Pack(4, concatenate=True, max_segments=2), "max_segments"),
        (lambda: Pack({"a": 4, "b": 5}, overflow="split"), "one length"),
    ],
)
def test_a_broken_rule_names_its_option(make, word):
    with pytest.raises(ValueError, match=word):
        make()


def test_only_steps_give_a_length(files):
    assert len(stream(files, ID, filter=everything, epochs=None, steps=7)) == 7
    assert len(stream(files, ID, filter=everything, pad_remainder=True, steps=7)) == 7
    for options in ({}, {"steps": 7}, {"epochs": None}, {"indexed": True}):
        with pytest.raises(TypeError, match="steps"):
            len(stream(files, ID, filter=everything, **options))


class Trainer:
    def __init__(self, files, where):
        functions = {"filter": self.keep, "flat_map": self.tokenize}
        own, shared = (functions, {}) if where == "source" else ({}, functions)
        mix = Mix({name: Source(files, **own) for name in "abc"})
        self.batches = stream(mix, ID, epochs=None, pack=Pack(8), shuffle=True, **shared)

    def keep(self, batch):
        return everything(batch)

    def tokenize(self, record):
        return {"tokens": [[1, 2, 3]]}


@pytest.mark.parametrize("where", ["source", "stream"])
@pytest.mark.parametrize("taken", [0, 3])
@pytest.mark.parametrize("closed", [False, True])
def test_a_stream_that_is_closed_or_dropped_with_its_owner_stops(files, where, taken, closed):
    before, trainer = baseline(), Trainer(files, where)
    trainer.batches.__enter__()
    for _ in range(taken):
        next(trainer.batches)
    if closed:
        trainer.batches.close()
        wait_until(lambda: is_back_to(before))
    alive = weakref.ref(trainer)
    del trainer
    wait_until(lambda: gc.collect() < 0 or (not alive() and is_back_to(before)))


@pytest.mark.parametrize("function", ["filter", "flat_map"])
def test_a_failed_attempt_frees_its_model_without_a_collection(files, function):
    alive = weakref.WeakSet()

    def attempt():
        model = Trainer.__new__(Trainer)
        alive.add(model)
        list(stream(Mix({"a": Source(files), "b": Source(files, **{function: lambda _: 1 / 0})}), ID))

    gc.disable()
    try:
        try:
            attempt()
        except ZeroDivisionError:
            assert len(alive) == 1
        assert not list(alive)
    finally:
        gc.enable()
