"""What the writers make of odd rows and values."""

import asyncio

import numpy as np
import pytest

import aiotfrec
from aiotfrec import encode_example, encode_sequence_example, write_shards

from support import ID, flat, make_files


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
@pytest.mark.parametrize("values", [(0, 0.5), (0.5, 0), ("a", float("nan")), ([1], np.array([]))], ids=repr)
def test_a_feature_that_changes_its_kind_gets_one_warning(tmp_path, caplog, write, values):
    rows = [{"id": 1, "x": value} for value in (None, values[0], [], values[1], values[1], values[0])]
    write(tmp_path / "data", rows)
    (message,) = caplog.messages
    assert all(part in message for part in (str(tmp_path), "'x'", "row 1 ", "row 3,"))
    assert flat(aiotfrec.records(tmp_path)) == list(map(encode_example, rows))


@every_writer
def test_an_error_names_the_feature_and_the_row(tmp_path, write):
    with pytest.raises(ValueError, match=r"(?s)'x': 1e\+300 does not fit float32.*row 1 of"):
        write(tmp_path / "data", [{"x": 1.0}, {"x": 1e300}])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("write", [write_shards, with_awrite_shards])
@pytest.mark.parametrize(("batch_size", "warnings"), [(1, 0), (4, 1)])
def test_a_stream_of_batches_gets_one_warning(tmp_path, caplog, write, batch_size, warnings):
    paths = make_files(tmp_path, [12])
    write(tmp_path / "new" / "data", aiotfrec.stream(paths, ID, batch_size=batch_size))
    assert caplog.text.count("aiotfrec convert") == warnings
    assert len(flat(aiotfrec.records(tmp_path / "new"))) == 12 // batch_size
    with pytest.raises(TypeError, match="each item of each batch"):
        write(tmp_path / "other", aiotfrec.records(paths))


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
