"""`map`, and what any function's results become."""

import numpy as np
import pytest

import aiotfrec
import aiotfrec.arrow
from aiotfrec import FixedLenSequenceFeature, Mix, Pack, Source, stream

from support import ID, flat, ids, make_files, until_error


def test_it_runs_in_bulk_after_filter_and_before_flat_map(tmp_path):
    sizes = []

    def doubled(batch):
        sizes.append(len(batch["id"]))
        return {"twice": batch["id"] * 2}

    got = ids(
        make_files(tmp_path, [3000]),
        filter=lambda batch: batch["id"] % 3 == 0,
        map=doubled,
        flat_map=lambda row: {"id": [row["twice"], row["twice"] + 1]},
    )
    assert got == flat([2 * n, 2 * n + 1] for n in range(0, 3000, 3))
    assert sum(sizes) == 1000 > 4 * len(sizes)


def test_a_source_has_its_own_and_rows_keep_their_origins(files):
    mix = Mix({"a": Source(files[0], map=lambda batch: {"id": -batch["id"]}), "b": Source(files[0])})
    (batch,) = stream(mix, ID, map=lambda batch: {"id": batch["id"] + 100}, origin=True, batch_size=80)
    assert (
        batch["id"].tolist()
        == np.where(batch["_source"] == "a", -batch["_record"], batch["_record"] + 100).tolist()
    )
    assert aiotfrec.arrow.read(mix.sources["a"]).read_all()["id"].to_pylist() == [-n for n in range(40)]


def test_it_sees_padded_features_as_filter_does(tmp_path):
    files = aiotfrec.write_shards(tmp_path / "t", [{"t": [1] * (n % 7)} for n in range(900)])
    features = {"t": FixedLenSequenceFeature([], "int64", allow_missing=True)}
    (batch,) = stream(files, features, map=lambda batch: {"sum": batch["t"].sum(axis=1)}, batch_size=900)
    assert batch["sum"].tolist() == [n % 7 for n in range(900)]


def test_an_error_names_the_record(files):
    source = stream(files, ID, map=lambda batch: {"id": [1 // (int(n) - 45) for n in batch["id"]]})
    assert until_error(source, ZeroDivisionError)[1].__notes__[0].endswith("part-001.tfrecord, record 5")


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda batch: None, "one row for each"),
        (lambda batch: {"id": [*batch["id"], 1]}, "one row for each"),
        (lambda batch: [1], "map must return a dict"),
        (lambda batch, rng=None: batch, "map gets no rng"),
        (3, "map must be a plain function"),
    ],
)
def test_a_wrong_map(files, function, problem):
    with pytest.raises(ValueError, match=problem):
        ids(files, map=function)


def test_arrays_of_one_trailing_shape_are_a_ragged(files):
    def frames(batch):
        return {"mel": [np.full((n % 3, 80), n, "f") if n % 3 else [] for n in batch["id"]]}

    (batch,) = stream(files, ID, map=frames, batch_size=100)
    assert [(row.shape, row.sum()) for row in batch["mel"]] == [
        ((n % 3, 80), n % 3 * 80 * n) for n in range(100)
    ]
    with pytest.raises(ValueError, match="differ only in their first size"):
        ids(files, flat_map=lambda _: {"mel": [np.ones((2, 80)), np.ones((2, 40))]})


def test_pack_takes_any_array_whose_second_axis_is_the_sequence(files, tmp_path):
    (batch,) = stream(
        files, ID, flat_map=lambda record: {"t": np.ones((1, record["id"] % 4), "i")}, pack=Pack(150)
    )
    assert batch["t"].tolist() == [[1] * 150]
    cut = aiotfrec.write_shards(tmp_path / "cut", [{"t": [2] * 4}] * 3)
    assert next(stream(cut, pack=Pack(12)))["t_segment_ids"].tolist() == [[1] * 4 + [2] * 4 + [3] * 4]


def test_a_source_of_equally_long_documents_is_packed_beside_others(tmp_path):
    documents = {"web": [[1] * n for n in (2, 3, 4)], "books": [[2] * 4] * 3}
    sources = {
        name: Source(aiotfrec.write_shards(tmp_path / name, [{"t": row} for row in rows]))
        for name, rows in documents.items()
    }
    (batch,) = stream(Mix(sources), pack=Pack(8))
    assert np.bincount(batch["t"].ravel())[1:].tolist() == [9, 12]


def test_the_records_of_flat_map_may_give_arrays_of_different_lengths(files):
    batch = next(stream(files, ID, flat_map=lambda record: {"mel": [np.zeros((record["id"], 80), "f")]}))
    assert [row.shape for row in batch["mel"]] == [(n, 80) for n in range(32)]


@pytest.mark.parametrize(
    "values", [[2**63 + 1, 5], [[2**64 - 1, 0]], [2**60 + 1, 0.5], [np.uint64(2**60 + 1), np.int64(1)]]
)
def test_large_integers_never_become_floats(files, values):
    with pytest.raises(ValueError, match=r"would become floats.*np\.uint64"):
        ids(files, flat_map=lambda _: {"id": values})
    assert ids(files, flat_map=lambda _: {"id": [1e30, 1]})[:2] == [1e30, 1]
