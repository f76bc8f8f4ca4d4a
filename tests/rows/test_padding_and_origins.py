"""`pad_remainder` and `origin`, on row streams and on others."""

import numpy as np
import pytest

from aiotfrec import FixedLenFeature, Mix, Pack, Shard, Source, VarLenFeature, stream

from support import ID, flat, flip, make_files, offset_of, write

KINDS = {
    "plain": {},
    "filter": {"filter": lambda batch: batch["id"] >= 0},
    "flat_map": {"flat_map": lambda record: {"id": [record["id"]]}},
}
any_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def real(batches):
    return flat(batch["id"][batch["_mask"]].tolist() for batch in batches)


@pytest.mark.parametrize("kind", [KINDS["plain"], KINDS["filter"]], ids=["plain", "filter"])
def test_short_batches_get_zeros_empty_rows_and_empty_bytes(tmp_path, kind):
    features = {"id": VarLenFeature("int64"), "padding": FixedLenFeature([], "bytes")}
    features["absent"] = FixedLenFeature([2], "float32", [1, 1])
    kind = kind and {"filter": lambda batch: batch["id"].values >= 0}
    first, last = stream(make_files(tmp_path, [4], 1), features, batch_size=3, pad_remainder=True, **kind)
    assert (first["_mask"].tolist(), last["_mask"].tolist()) == ([True] * 3, [True, False, False])
    assert last["id"].tolist() == [[3], [], []]
    assert last["padding"].tolist() == [b"\3", b"", b""]
    assert last["absent"].tolist() == [[1, 1], [0, 0], [0, 0]]


@any_kind
@pytest.mark.parametrize("indexed", [False, True])
def test_evaluation_sees_each_record_once_in_equal_steps_and_resumes_anywhere(tmp_path, kind, indexed):
    files, seen = make_files(tmp_path, [2, 1]), []
    for rank in range(4):
        options = kind | {"shard": Shard(rank, 4), "indexed": indexed, "steps": 3, "batch_size": 2}
        source = stream(files, ID, pad_remainder=True, origin=True, **options)
        got, states = zip(*((batch, source.state_dict()) for batch in source), strict=True)
        assert len(source) == len(got) == 3
        for step, (batch, state) in enumerate(zip(got, states, strict=True), 1):
            shapes = {name: (column.shape, column.dtype.kind) for name, column in batch.items()}
            assert shapes == {
                "id": ((2,), "i"),
                "_mask": ((2,), "b"),
                "_file": ((2,), "O"),
                "_record": ((2,), "i"),
            }
            assert repr(
                list(stream(files, ID, pad_remainder=True, origin=True, state=state, **options))
            ) == repr(list(got[step:]))
        seen += real(got)
    assert sorted(seen) == [0, 1, 2]


def test_a_rank_without_a_row_learns_the_columns_from_any_source(files):
    def late(record):
        return {"deep": {"x": [np.ones(2, np.uint8)]}} if record["id"] == 99 else None

    mix = Mix({"a": Source(files[0]), "b": Source(files)})
    options = {"pack": Pack(4), "shard": Shard(0, 2), "pad_remainder": True, "steps": 1, "origin": True}
    (batch,) = source = stream(mix, ID, flat_map=late, **options)
    assert (batch["deep"]["x"].shape, batch["deep"]["x"].dtype, batch["_mask"].any()) == (
        (32, 4),
        np.uint8,
        False,
    )
    assert (batch["_source"].tolist(), source.stats().records) == ([""] * 32, 0)
    with pytest.raises(ValueError, match="no record gives a row"):
        list(stream(mix, ID, flat_map=lambda _: None, **options))


def test_a_skipped_record_of_an_indexed_stream_is_a_masked_row(tmp_path):
    (path,) = make_files(tmp_path, [4])
    flip(path, offset_of(1) + 14)
    for size, masks in ((1, [[True], [False], [True], [True]]), (2, [[True, False], [True, True]])):
        got = list(stream(path, ID, indexed=True, on_corrupt="skip", pad_remainder=True, batch_size=size))
        assert ([batch["_mask"].tolist() for batch in got], real(got)) == (masks, [0, 2, 3])


@any_kind
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"shuffle": True, "subset": slice(3, None, 2)}], ids=str
)
@pytest.mark.parametrize("mixed", [False, True])
def test_origins(files, tmp_path, kind, options, mixed):
    paths = [files[0], write(tmp_path / "empty", []), files[1]]
    source = Mix({"a": Source(paths[:2]), "b": Source(paths[2])}) if mixed else paths
    for batch in stream(source, ID, origin=True, **kind, **options):
        second = batch["id"] >= 40
        assert batch["_file"].tolist() == [str(files[int(which)]) for which in second]
        assert batch["_record"].tolist() == (batch["id"] - 40 * second).tolist()
        assert list(batch.get("_source", ())) == ["ab"[int(which)] for which in second if mixed]


@pytest.mark.parametrize(("option", "name"), [("origin", "_record"), ("pad_remainder", "_mask")])
def test_a_column_that_is_there_already(files, option, name):
    for options in (
        {"features": {name: FixedLenFeature([], "int64", 0)}},
        {"flat_map": lambda _: {name: [1]}},
    ):
        with pytest.raises(ValueError, match=f"{option} adds the column '{name}'"):
            list(stream(files, **options, **{option: True}))
