"""What the writers make of odd rows and values."""

import asyncio

import numpy as np
import pytest

import aiotfrec
from aiotfrec import encode_example, encode_sequence_example, write_shards

from support import ID, flat, ids, make_files


def with_writer(path, rows):
    with aiotfrec.TFRecordWriter(path) as writer:
        for row in rows:
            writer.write(row)


def with_async_writer(path, rows):
    async def write():
        async with aiotfrec.AsyncTFRecordWriter(path) as writer:
            for row in rows:
                await writer.write(row)

    asyncio.run(write())


def with_awrite_shards(path, rows):
    asyncio.run(aiotfrec.awrite_shards(path, rows))


every_writer = pytest.mark.parametrize(
    "write", [with_writer, with_async_writer, write_shards, with_awrite_shards]
)


@every_writer
@pytest.mark.parametrize("form", [dict, lambda row: aiotfrec.Example.FromString(encode_example(row))])
@pytest.mark.parametrize("values", [(0, 0.5), (0.5, 0), ("a", float("nan")), (np.array([]), [1])], ids=repr)
def test_a_feature_that_changes_its_kind_is_refused(tmp_path, write, form, values):
    rows = [{"id": 1, "x": value} for value in (None, values[0], *[[]] * 500, values[1])]
    with pytest.raises(ValueError, match=r"'x' holds .* in row 1 but .* in row 502.* one type in all rows"):
        write(tmp_path / "data", map(form, rows))
    assert not list(tmp_path.iterdir())
    write(tmp_path / "data", map(encode_example, rows))
    assert flat(aiotfrec.records(tmp_path)) == list(map(encode_example, rows))


def test_a_sequence_that_changes_its_kind_is_refused(tmp_path):
    def rows(*steps):
        encoded = (encode_sequence_example({"x": "text"}, {"x": step}) for step in steps)
        return map(aiotfrec.SequenceExample.FromString, encoded)

    write_shards(tmp_path / "data", rows([1], [], [None, 2]))
    with pytest.raises(ValueError, match="sequence 'x' holds integers in row 0 but floats in row 1"):
        write_shards(tmp_path / "data", rows([1], [None, 0.5]))


@every_writer
def test_an_empty_array_takes_the_kind_of_the_earlier_rows(tmp_path, write):
    write(tmp_path / "data", [{"x": np.array(tokens)} for tokens in ([1], [], [2])])
    (batch,) = aiotfrec.stream(tmp_path, {"x": aiotfrec.VarLenFeature("int64")})
    assert [row.tolist() for row in batch["x"]] == [[1], [], [2]]


def test_a_refused_row_sets_no_kind(tmp_path):
    others = {f"new{number}": 1 for number in range(20)}
    with aiotfrec.TFRecordWriter(tmp_path / "data") as writer:
        writer.write({"id": 0})
        with pytest.raises(ValueError, match="'id' holds integers"):
            writer.write({**others, "id": 0.5})
        writer.write({**dict.fromkeys(others, "text"), "id": 1})
    assert ids(tmp_path) == [0, 1]


@every_writer
def test_a_name_with_a_nul_is_written_whole(tmp_path, write):
    write(tmp_path / "data", [{"a": "text", "a\0b": 1, "a\0c": 0.5}])
    (batch,) = aiotfrec.stream(tmp_path)
    assert {name: column[0] for name, column in batch.items()} == {"a": b"text", "a\0b": 1, "a\0c": 0.5}


@every_writer
def test_an_error_names_the_feature_and_the_row(tmp_path, write):
    with pytest.raises(ValueError, match=r"(?s)'x': 1e\+300 does not fit float32.*row 1 of"):
        write(tmp_path / "data", [{"x": 1.0}, {"x": 1e300}])
    assert not list(tmp_path.iterdir())


def in_progress_bar(rows):
    return type("Bar", (), {"iterable": rows, "__iter__": lambda _: iter(rows)})()


def in_data_loader(rows):
    parts = {"dataset": [], "batch_sampler": [], "__iter__": lambda _: iter(rows)}
    return type("DataLoader", (), parts)()


@pytest.mark.parametrize("write", [write_shards, with_awrite_shards])
@pytest.mark.parametrize("wrap", [iter, in_progress_bar, in_data_loader])
def test_a_stream_of_batches_is_refused(tmp_path, write, wrap):
    paths, new = make_files(tmp_path, [12]), tmp_path / "new"
    with pytest.raises(TypeError, match=r"a batch of 4 rows.*aiotfrec convert.*encode_example"):
        write(new / "data", wrap(aiotfrec.stream(paths, ID, batch_size=4)))
    with pytest.raises(TypeError, match="each item of each batch"):
        write(new / "data", aiotfrec.records(paths))
    assert not list(new.glob("*"))
    write(new / "data", wrap(aiotfrec.stream(paths, ID, batch_size=1)))
    assert ids(new) == list(range(12))
    write(new / "data", map(encode_example, aiotfrec.stream(paths, ID, batch_size=4)))
    assert len(flat(aiotfrec.records(new))) == 3


@every_writer
def test_a_batch_is_known_by_its_ragged_column(tmp_path, write):
    features = ID | {"padding": aiotfrec.VarLenFeature("bytes")}
    (batch,) = aiotfrec.stream(make_files(tmp_path, [3]), features)
    with pytest.raises(TypeError, match="a batch of 3 rows"):
        write(tmp_path / "data", [batch])
    write(tmp_path / "data", [{**batch, "id": 1}, {"tokens": np.arange(3), "mask": np.ones(3, bool)}])


MASKED = np.ma.array([1, 2], mask=[False, True])


@pytest.mark.parametrize(
    "value",
    [
        -1e39,
        [1, np.inf, 1e300],
        np.array(1e300),
        MASKED,
        [MASKED],
        [1, np.ma.masked],
        1j,
        np.timedelta64(1, "s"),
    ],
    ids=range(8),
)
def test_a_value_that_would_change_is_refused(value):
    with pytest.raises((ValueError, TypeError), match="feature 'x'"):
        encode_example({"x": value})
    with pytest.raises((ValueError, TypeError), match="feature 'x'"):
        encode_sequence_example({}, {"x": [value]})


def test_values_at_the_edge_are_kept():
    floats = [np.inf, -np.inf, np.nan, float(np.finfo("f4").max), 1e-300]
    assert encode_example({"x": floats}) == encode_example({"x": np.array([*floats[:4], 0], "f4")})
    assert encode_example({"x": MASKED[:1], "y": MASKED[1]}) == encode_example({"x": 1, "y": None})
    with pytest.raises(TypeError, match="sequence 'x'"):
        encode_sequence_example({}, {"x": {"a": [1]}})
