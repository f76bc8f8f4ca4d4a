"""Tables, with pyarrow alone. tests/integration/test_tables.py has the other libraries."""

import datetime
import decimal
import gc
import io

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import aiotfrec
import aiotfrec.arrow
from aiotfrec import DataLossError, DecodeError, FixedLenFeature, VarLenFeature
from aiotfrec._format.encode.columns import FlatColumn, frame_rows
from aiotfrec._native import kernels
from aiotfrec._ragged import splits_of
from aiotfrec._tables.encode import frame_table

from support import ID, baseline, flip, is_back_to, make_files, offset_of, wait_until, write

TABLE = pa.table(
    {
        "blob": [b"\xff\0", None, b"", b"x" * 300],
        "id": [1, -(2**63), None, 2**63 - 1],
        "ids": [[1, 2], [], None, [3]],
        "name": ["Zoë", "", None, "b"],
        "score": pa.array([None, 0.0, float("inf"), -1.5], pa.float32()),
        "tags": [None, ["a", ""], [], ["é"]],
        "vector": pa.array([[0.5, 1], None, [2, 3], []], pa.list_(pa.float32())),
    }
)


def read_all(files, *arguments, **options):
    table = aiotfrec.arrow.read(files, *arguments, **options).read_all()
    table.validate(full=True)
    return table


def examples(tmp_path, rows):
    return write(tmp_path / "data", [aiotfrec.encode_example(row) for row in rows])


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("aiotfrec._dataset.sample.SAMPLE_BYTES", 1000)


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
@pytest.mark.parametrize("options", [{}, {"num_shards": 3, "index": True}, {"max_bytes": 900}])
def test_nulls_strings_and_lists_come_back_equal(tmp_path, options, batch_size):
    table = pa.concat_tables([TABLE] * 9).slice(3, 30)
    paths = aiotfrec.arrow.write(tmp_path / "t", table, compression="gzip", **options)
    assert read_all(paths, text=["name", "tags"], batch_size=batch_size).equals(table)


def test_nulls_stay_with_their_rows_when_records_are_shuffled_and_skipped(tmp_path):
    rows = [{"id": n, "odd": n if n % 2 else None, "s": b"\xff" if n % 7 == 0 else "a"} for n in range(500)]
    options = {"shuffle": aiotfrec.Shuffle(1, 2000), "on_corrupt": "skip", "batch_size": 9}
    got = read_all(examples(tmp_path, rows), text="s", **options).to_pylist()
    assert sorted(got, key=lambda row: row["id"]) == [row for row in rows if row["s"] == "a"]


def test_native_code_gets_the_same_batches(tmp_path):
    paths = aiotfrec.arrow.write(tmp_path / "t", TABLE)
    reader = aiotfrec.arrow.read(paths, text=["name", "tags"], batch_size=1)
    assert isinstance(reader, pa.RecordBatchReader)
    assert reader.read_next_batch().num_rows == 1
    assert pa.RecordBatchReader.from_stream(reader).read_all().equals(TABLE.slice(1))


def test_an_empty_list_in_a_plain_column_is_null(tmp_path):
    path = examples(tmp_path, [{"x": 1}, {"x": np.zeros(0, int)}, {"x": None}, {}])
    assert read_all(path).to_pydict() == {"x": [1, None, None, None]}
    assert read_all(path, {"x": VarLenFeature("int64")}).to_pydict() == {"x": [[1], [], None, None]}


def test_declared_features_give_the_types(tmp_path):
    png = io.BytesIO()
    Image.new("L", (2, 1), 9).save(png, "PNG")
    row = {"grid": [1, 2, 3, 4], "flag": 1, "raw": b"\0\1", "image": png.getvalue(), "steps": [1, 2]}
    features = {
        "grid": FixedLenFeature([2, 2], "int8"),
        "flag": FixedLenFeature([], "bool"),
        "word": FixedLenFeature([], "bytes", "none"),
        "raw": aiotfrec.RawFeature([-1], ">u2"),
        "image": aiotfrec.ImageFeature(mode="L"),
        "steps": aiotfrec.FixedLenSequenceFeature([2], "int64", True, lengths_key="n"),
    }
    table = read_all(examples(tmp_path, [row]), features, text=["word"])
    assert table.schema.field("grid").type == pa.list_(pa.list_(pa.int8(), 2), 2)
    expected = [[[1, 2], [3, 4]], True, "none", [1], [[[9], [9]]], [[1, 2]], 1]
    assert list(table.to_pylist()[0].values()) == expected


def test_feature_lists_are_lists_of_lists(tmp_path):
    lists = [{"s": [["a"], ["b", "c"]]}, {"s": []}, {}]
    path = write(tmp_path / "data", [aiotfrec.encode_sequence_example({"n": 1}, each) for each in lists])
    assert read_all(path, text="s")["s"].to_pylist() == [[["a"], ["b", "c"]], [], None]


def test_one_longer_list_anywhere_in_the_sample_makes_a_list_column(tmp_path):
    rows = [{"x": [n] * (n % 2)} for n in range(900)] + [{"x": [1, 2]}]
    assert read_all(examples(tmp_path, rows))["x"][900].as_py() == [1, 2]


@pytest.mark.parametrize(
    ("late", "problem"),
    [
        ({"x": [1, 2]}, r"'x': expected at most 1 value, found 2.*'x': VarLenFeature\('int64'\)"),
        ({"x": 0.5}, r"'x': expected int64.*'x': VarLenFeature\('float32'\)"),
        ({"y": 0.5}, r"'y': has no column.*'y': VarLenFeature\('float32'\)"),
    ],
)
def test_a_record_that_the_sample_did_not_foresee_is_an_error(tmp_path, small_sample, late, problem):
    path = examples(tmp_path, [{"x": 1}] * 900 + [late])
    with pytest.raises(DecodeError, match=f"data, record 900, .*{problem}"):
        read_all(path)
    with pytest.raises(Exception, match="data, record 900"):
        pa.RecordBatchReader.from_stream(aiotfrec.arrow.read(path)).read_all()


def test_text_must_be_utf8_and_name_a_column_of_bytes(tmp_path):
    path = examples(tmp_path, [{"s": ["a"], "n": 1}, {"s": [b"\xc3", b"\xa9"]}])
    with pytest.raises(DecodeError, match=r"record 1, .*'s': is not UTF-8"):
        read_all(path, text=["s"])
    for name in ("n", "z"):
        with pytest.raises(ValueError, match=rf"text names '{name}'.*\['s'\]"):
            read_all(path, text=[name])


def test_damage_is_never_taken_for_the_end(tmp_path):
    (path,) = make_files(tmp_path, [100])
    flip(path, offset_of(50) + 14)
    reader = aiotfrec.arrow.read(path, ID, batch_size=10)
    assert [reader.read_next_batch().num_rows for _ in range(5)] == [10] * 5
    for _ in range(2):
        with pytest.raises(DataLossError, match="record 50"):
            reader.read_all()


def test_wrong_options_are_refused(tmp_path):
    with pytest.raises(TypeError, match="did you mean 'batch_size'"):
        aiotfrec.arrow.read(tmp_path, batchsize=1)
    with pytest.raises(TypeError, match="no transform"):
        aiotfrec.arrow.read(tmp_path, transform=len)


@pytest.mark.parametrize("how", ["close", "with", "drop"])
def test_closing_or_dropping_the_reader_stops_the_stream(tmp_path, how):
    files, before = make_files(tmp_path, [100]), baseline()
    reader = aiotfrec.arrow.read(files, epochs=None)
    reader.read_next_batch()
    if how == "close":
        reader.close()
    elif how == "with":
        with reader:
            pass
    else:
        del reader
        gc.collect()
    wait_until(lambda: is_back_to(before))


WORDS, LISTS = ["a", None, "b" * 20, "a"], [[1, 2], None, [3, 4], [5, 6]]
FORMS = [
    (pa.array([True, None, False, True]), [1, None, 0, 1]),
    (pa.array([0, None, 2**63 - 1, 1], pa.uint64()), None),
    (pa.array([0, None, -128, 1], pa.int8()), None),
    (pa.array([0, None, 0.1, -np.inf]), [0, None, np.float32(0.1).item(), -np.inf]),
    (pa.array(np.array([0, 0.5, 1, 2], np.float16)), [0, 0.5, 1, 2]),
    *((pa.array(WORDS, kind), None) for kind in (pa.large_string(), pa.string_view())),
    (pa.array(WORDS).dictionary_encode(), None),
    (pa.array(WORDS).dictionary_encode(null_encoding="encode"), None),
    (pa.DictionaryArray.from_arrays([0, 1, None, 2], pa.array(WORDS, pa.string_view())), None),
    (pa.RunEndEncodedArray.from_arrays([2, 3, 4], ["a", None, "b"]), None),
    (pa.array([b"ab", None, b"cd", b"ef"], pa.binary(2)), ["ab", None, "cd", "ef"]),
    (pa.array(["{}", None, "1", "[]"], pa.json_()), None),
    *((pa.array(LISTS, kind(pa.int32())), None) for kind in (pa.large_list, pa.list_view)),
    (pa.array(LISTS, pa.list_(pa.int32(), 2)), None),
    (pa.array([["a"], None, ["b", "a"], []], pa.list_(pa.dictionary(pa.int8(), pa.string()))), None),
    (pa.ListViewArray.from_arrays([2, 0, 1, 0], [1, 2, 2, 0], [7, 8, 9]), None),
    (
        pa.ListArray.from_arrays(
            [0, 1, 3, 5, 5], [1, 2, 3, 4, 5], mask=pa.array([False, True, False, False])
        ),
        None,
    ),
]


@pytest.mark.parametrize(("array", "expected"), FORMS, ids=[str(array.type) for array, _ in FORMS])
def test_each_form_of_a_column_is_written(tmp_path, array, expected):
    expected = expected or array.to_pylist()
    table = pa.table({"x": pa.chunked_array([array.slice(1), array.slice(0, 0), array, array.slice(1, 1)])})
    text = ["x"] * ("'" in repr(expected))
    got = read_all(aiotfrec.arrow.write(tmp_path / "t", table), text=text)["x"].to_pylist()
    assert got == expected[1:] + expected + expected[1:2]


def test_a_null_leaves_its_key_out(tmp_path):
    table = pa.table({"a": [1, None], "nothing": [None, None], "untyped": [[], None]})
    (payloads,) = aiotfrec.records(aiotfrec.arrow.write(tmp_path / "t", table))
    assert payloads == [aiotfrec.encode_example({"a": 1}), aiotfrec.encode_example({})]


def test_no_rows(tmp_path):
    paths = aiotfrec.arrow.write(tmp_path / "t", TABLE.slice(0, 0), num_shards=2)
    assert len(paths) == 2 and read_all(paths).shape == (0, 0)
    assert read_all(paths, ID).equals(pa.table({"id": pa.array([], pa.int64())}))


@pytest.mark.parametrize(
    "value",
    [[[[1]]], {"a": 1}, decimal.Decimal("1.5"), datetime.datetime(2020, 1, 1), [datetime.date(2020, 1, 1)]],
)
def test_a_type_with_no_faithful_form_is_refused(tmp_path, value):
    with pytest.raises(TypeError, match="column 'x': an Example cannot hold"):
        aiotfrec.arrow.write(tmp_path / "t", pa.table({"x": [value]}))


@pytest.mark.parametrize(
    ("array", "problem"),
    [
        (pa.array([None] * 99 + [1e300]), r"1e\+300 does not fit"),
        (pa.array([[1.0, 2.0]] * 99 + [[-1e39]]), r"-1e\+39 does not fit"),
        (pa.array([1] * 99 + [2**63], pa.uint64()), "9223372036854775808 does not fit"),
        (pa.array([[]] * 99 + [["a", None]]), "None is inside a list"),
        (pa.array([[]] * 99 + [[None]]), "None is inside a list"),
    ],
)
def test_a_value_with_no_faithful_form_is_refused_and_leaves_no_file(tmp_path, array, problem):
    with pytest.raises(ValueError, match=f"column 'x', row 99: {problem}"):
        aiotfrec.arrow.write(tmp_path / "t", pa.table({"x": array}), max_bytes=100)
    assert not list(tmp_path.iterdir())


def test_what_is_no_table_of_named_columns_is_refused(tmp_path):
    with pytest.raises(ValueError, match="2 columns are named 'x'"):
        aiotfrec.arrow.write(tmp_path / "t", pa.table([[1], [2]], ["x", "x"]))
    with pytest.raises(TypeError, match="not dict"):
        aiotfrec.arrow.write(tmp_path / "t", {"x": [1]})
    with pytest.raises(ValueError, match="ChunkedArray is no table"):
        aiotfrec.arrow.write(tmp_path / "t", TABLE["id"])


def tensors(values):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(values)


@pytest.mark.parametrize("value", [2.0**24 + 1, -1_700_000_000.25])
@pytest.mark.parametrize(
    "make",
    [
        pa.array,
        lambda values: pa.array(values).dictionary_encode(),
        lambda values: pa.array([[0.1, value] for value in values]),
        lambda values: pa.array([[[], [value]] for value in values]),
        lambda values: tensors(np.repeat(values, 4).reshape(-1, 2, 2)),
    ],
)
def test_ids_and_times_are_not_rounded(tmp_path, make, value):
    with pytest.raises(ValueError, match=rf"column 'x', row 99: {value} would be rounded.*integer type"):
        aiotfrec.arrow.write(tmp_path / "t", pa.table({"x": make([0.1] * 99 + [value])}))
    assert not list(tmp_path.iterdir())
    aiotfrec.arrow.write(tmp_path / "t", pa.table({"x": make([0.1, 3.0, 2.0**24 + 0.5, 2.0**40, 1e30])}))


@pytest.mark.parametrize("permutation", [None, (0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 1, 0)])
def test_a_tensor_is_stored_flat_in_its_logical_order(tmp_path, permutation):
    stored = np.arange(20 * 24).reshape(20, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=permutation and list(permutation))
    rows = [None if row == 12 else values.ravel().tolist() for row, values in enumerate(stored)]
    column = pa.ExtensionArray.from_storage(kind, pa.array(rows, kind.storage_type))
    expected = [
        row and values.transpose(permutation or (0, 1, 2)).ravel().tolist()
        for row, values in zip(rows, stored, strict=True)
    ]
    paths = aiotfrec.arrow.write(tmp_path / "t", pa.table({"x": column})[1:])
    assert read_all(paths)["x"].to_pylist() == expected[1:]


def test_transposed_arrays_come_back_or_are_refused(tmp_path):
    values = np.arange(48).reshape(2, 2, 3, 4)
    paths = aiotfrec.arrow.write(tmp_path / "t", pa.table({"x": tensors(values.swapaxes(1, 3))}))
    assert read_all(paths)["x"].to_pylist() == values.swapaxes(1, 3).reshape(2, -1).tolist()
    with pytest.raises(TypeError, match=r"column 'x'.*ascontiguousarray"):
        aiotfrec.arrow.write(tmp_path / "t", pa.table({"x": tensors(values.transpose(0, 3, 1, 2))}))


@pytest.mark.parametrize(
    "field",
    [
        pa.field("x", pa.list_(pa.list_(pa.int8(), 2), 2)),
        pa.field("x", pa.list_(pa.list_(pa.int8(), 2))),
        pa.field(
            "x",
            pa.list_(pa.list_(pa.int8())),
            metadata={"ARROW:extension:name": "datasets.features.features.Array2DExtensionType"},
        ),
    ],
)
def test_other_tensors_are_stored_flat(tmp_path, field):
    table = pa.table({"x": [None, [[1, 2], [3, 4]]]}, pa.schema([field]))
    assert read_all(aiotfrec.arrow.write(tmp_path / "t", table))["x"].to_pylist() == [None, [1, 2, 3, 4]]


def test_a_list_of_lists_is_a_feature_list(tmp_path):
    steps = [[[b"a"], [], [b"b", b""]], None, []] * 9
    table = pa.table({"id": [1, None, 3] * 9, "tags": [[0.5, 1.5], [], None] * 9, "steps": steps})
    table = table.cast(table.schema.set(1, pa.field("tags", pa.list_(pa.float32()))))[1:]
    assert read_all(aiotfrec.arrow.write(tmp_path / "t", table)).to_pydict() == table.to_pydict()
    with pytest.raises(ValueError, match="row 1: None is inside a list"):
        aiotfrec.arrow.write(tmp_path / "t", pa.table({"x": [[[1], [2]], [[3], None]]}))


@pytest.mark.parametrize("form", [pa.table, pa.record_batch, lambda columns: pa.table(columns).to_reader()])
def test_a_name_with_a_nul_stays_whole_or_is_refused(tmp_path, form):
    columns = {"a": [1], "a\0b": [2], "c\0d": [3]}
    paths = aiotfrec.arrow.write(tmp_path / "t", form(columns))
    assert read_all(paths).to_pydict() == columns
    with pytest.raises(OSError, match="cut that name"):
        pa.RecordBatchReader.from_stream(aiotfrec.arrow.read(paths)).read_all()


def test_frames_come_in_small_slices_even_from_a_dictionary():
    column = pa.DictionaryArray.from_arrays(np.zeros(400, np.int8), ["x" * 100_000])
    sizes = [len(frames) for frames, _ in frame_table(pa.table({"x": column}))]
    assert sum(sizes) > 40e6 and max(sizes) < 5e6


VALUES = {
    "int64_list": st.integers(-(2**63), 2**63 - 1),
    "float_list": st.floats(width=32, allow_nan=False),
    "bytes_list": st.integers(0, 300).map(bytes),
}


@pytest.mark.skipif(kernels is None, reason="needs the C extension")
@given(
    st.data(),
    st.integers(0, 4),
    st.dictionaries(
        st.text(max_size=3) | st.integers(95, 130).map("k".__mul__), st.sampled_from(list(VALUES)), max_size=3
    ),
)
def test_both_encoders_give_the_same_bytes(data, rows, kinds):
    columns = []
    for name, kind in kinds.items():
        cells = [data.draw(st.none() | st.lists(VALUES[kind], max_size=20)) for _ in range(rows)]
        values = [value for cell in cells for value in cell or ()]
        if kind == "bytes_list":
            arrays = np.frombuffer(b"".join(values), np.uint8), splits_of(list(map(len, values)))
        else:
            arrays = (np.array(values, np.int64 if kind == "int64_list" else np.float32),)
        present = np.array([cell is not None for cell in cells], bool)
        columns.append(
            FlatColumn(name, kind, present, splits_of([len(cell or ()) for cell in cells]), *arrays)
        )
    native, portable = (frame_rows(columns, rows, engine) for engine in ("native", "portable"))
    assert native[0] == portable[0] and native[1].tolist() == portable[1].tolist()
