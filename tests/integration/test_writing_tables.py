"""Values and rows that come from pandas, Polars, Arrow and PyTorch."""

import pytest

from aiotfrec import encode_example, encode_sequence_example, write_shards

COLUMNS = {"a": [1, 2, 3], "b": [4, 5, 6]}


@pytest.mark.parametrize(
    ("module", "maker"), [("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")]
)
def test_a_table_is_a_sequence_of_its_rows_but_not_rows_to_write(need, tmp_path, module, maker):
    table = getattr(need.module(module), maker)(COLUMNS)
    expected = encode_sequence_example({}, {"x": [[1, 4], [2, 5], [3, 6]]})
    assert encode_sequence_example({}, {"x": table}) == expected
    for rows in (table, [table], need.module("pyarrow").table(table).to_reader()):
        with pytest.raises(TypeError, match=r"aiotfrec\.arrow\.write"):
            write_shards(tmp_path / "data", rows)


@pytest.mark.parametrize(
    ("module", "maker", "dtype"),
    [
        ("pandas", "Series", {"dtype": "Int64"}),
        ("pandas", "array", {"dtype": "uint8[pyarrow]"}),
        ("polars", "Series", {}),
        ("pyarrow", "array", {}),
    ],
)
def test_nulls_never_turn_integers_into_floats(need, module, maker, dtype):
    make = getattr(need.module(module), maker)
    assert encode_example({"x": make([1, 2], **dtype)}) == encode_example({"x": [1, 2]})
    with pytest.raises(ValueError, match=r"feature 'x'.*null"):
        encode_example({"x": make([1, None], **dtype)})


def test_the_missing_values_of_pandas(need, tmp_path):
    pandas = need.module("pandas")
    assert encode_example({"a": pandas.NA, "b": pandas.NaT}) == encode_example({"a": None, "b": None})
    write_shards(tmp_path / "series", pandas.Series([b"a", b"b"]))
    with pytest.raises(ValueError, match="'name' holds bytes or text in row 0 but floats in row 1"):
        write_shards(tmp_path / "data", pandas.DataFrame({"name": ["a", None]}).to_dict("records"))
    with pytest.raises(ValueError, match="'id': float32"):
        encode_example({"id": pandas.Series([123456789, None])})


def test_tensors_and_their_batches(need, tmp_path):
    torch = need.module("torch")
    assert encode_example({"x": torch.ones(2)}) == encode_example({"x": [1.0, 1.0]})
    with pytest.raises(RuntimeError, match="feature 'x'"):
        encode_example({"x": torch.ones(2, requires_grad=True)})
    (path,) = write_shards(tmp_path / "data", [{"x": 1, "name": "a"}] * 8)
    for batches in (
        torch.utils.data.DataLoader([{"x": 1}] * 8, batch_size=4),
        torch.utils.data.DataLoader([{"name": "a"}] * 8, batch_size=4),
        need.module("aiotfrec.torch").TFRecordLoader(path, batch_size=4),
        torch.utils.data.DataLoader(need.module("aiotfrec.torch").TFRecordDataset(path, batch_size=4), None),
    ):
        with pytest.raises(TypeError, match="a batch of 4 rows"):
            write_shards(tmp_path / "new", batches)
    write_shards(tmp_path / "new", torch.utils.data.DataLoader([{"x": torch.ones(4)}], batch_size=None))
