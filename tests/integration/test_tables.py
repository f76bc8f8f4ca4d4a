"""Tables with pandas, Polars, DuckDB and TensorFlow, and the public files of TFX."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiotfrec
import aiotfrec.arrow
from aiotfrec import FixedLenFeature, Schema, VarLenFeature
from aiotfrec._cli import _run

from support import python

COLUMNS = {"n": [1, None, 3], "s": ["a", "é" * 20, None], "v": [[0.5, 1.5], None, []]}


def round_trip(tmp_path, table, text=()):
    return aiotfrec.arrow.read(aiotfrec.arrow.write(tmp_path / "t", table), text=text).read_all().to_pydict()


def test_each_library_reads_the_penguins_in_one_line(public_files, need, tf):
    polars, duckdb, _ = map(need.module, ("polars", "duckdb", "pandas"))
    (path,) = (public_files / "tfx/penguin/Split-train").iterdir()
    examples = map(
        tf.train.Example.FromString, tf.data.TFRecordDataset(str(path), "GZIP").as_numpy_iterator()
    )
    species = [example.features.feature["species"].int64_list.value[0] for example in examples]
    assert set(species) == {0, 1, 2}
    assert aiotfrec.arrow.read(path).read_pandas()["species"].tolist() == species
    assert polars.DataFrame(aiotfrec.arrow.read(path))["species"].to_list() == species
    assert duckdb.from_arrow(aiotfrec.arrow.read(path)).select("species").fetchall() == list(zip(species))


@pytest.mark.parametrize(
    ("name", "feature", "expected"),
    [
        ("penguin", "species", FixedLenFeature([1], "int64")),
        ("transform", "company_xf", FixedLenFeature([1], "int64")),
        ("tfrecord_sequence", "s", VarLenFeature("bytes")),
    ],
)
def test_the_schemas_of_tfx_load_and_fit_their_data(public_files, name, feature, expected):
    folder = public_files / "tfx" / name
    schema = Schema.from_tfx(folder / "schema.pbtxt")
    features = schema.features | schema.sequence_features
    assert features[feature] == expected
    table = aiotfrec.arrow.read(folder / "Split-eval", schema).read_all()
    assert table.column_names == list(features) and table[feature].null_count < table.num_rows
    assert table.num_rows == sum(map(len, aiotfrec.records(folder / "Split-eval")))


def test_our_enums_are_those_of_tensorflow_metadata(need, tmp_path):
    messages = need.module("tensorflow_metadata.proto.v0.schema_pb2")
    schema = messages.Schema()
    for name, stage in messages.LifecycleStage.items():
        schema.feature.add(name=name, type=messages.INT, lifecycle_stage=stage).int_domain.min = -5
    (tmp_path / "schema.pbtxt").write_text(str(schema))
    assert set(Schema.from_tfx(tmp_path / "schema.pbtxt").features) == {"UNKNOWN_STAGE", "BETA", "PRODUCTION"}


def test_tensorflow_reads_what_was_written(tmp_path, tf):
    paths = aiotfrec.arrow.write(tmp_path / "t", pa.table(COLUMNS), num_shards=2, compression="gzip")
    features = {
        "n": tf.io.FixedLenFeature([], tf.int64, -1),
        "s": tf.io.FixedLenFeature([], tf.string, "none"),
        "v": tf.io.RaggedFeature(tf.float32),
    }
    batch = tf.io.parse_example(next(iter(tf.data.TFRecordDataset(paths, "GZIP").batch(9))), features)
    assert batch["n"].numpy().tolist() == [1, -1, 3]
    assert batch["s"].numpy().tolist() == [b"a", "é".encode() * 20, b"none"]
    assert batch["v"].to_list() == [[0.5, 1.5], [], []]


def test_writing_from_pandas(tmp_path, need):
    frame = need.module("pandas").DataFrame(COLUMNS).astype({"n": "Int64"})
    assert round_trip(tmp_path, frame, "s") == COLUMNS
    assert round_trip(tmp_path, frame.astype({"s": "category"}), "s") == COLUMNS
    assert round_trip(tmp_path, frame[["n"]].assign(x=[0.5, np.nan, 2]).iloc[[1, 2, 0]]) == {
        "n": [None, 3, 1],
        "x": [None, 2, 0.5],
    }
    for labels in (range(3), [5, 1, 2]):
        named = frame[["n"]].set_axis(labels).rename_axis("id")
        assert round_trip(tmp_path, named) == {"id": list(labels), "n": COLUMNS["n"]}
    assert round_trip(tmp_path, frame[["n"]].set_axis(list("abc")))["__index_level_0__"] == [b"a", b"b", b"c"]


def converted(*arguments):
    *_, target = arguments = list(map(str, arguments))
    assert _run(["convert", *arguments]) == 0
    return target


def test_a_named_index_is_kept_over_several_files(tmp_path, need):
    pandas = need.module("pandas")
    labels = [pandas.RangeIndex(101, 104), pandas.RangeIndex(30, 0, -10), pandas.Index([7, 5, 9])]
    frames = [pandas.DataFrame({"n": range(3)}, index.rename("id")) for index in labels]
    for count in (1, 2, 3):
        (folder := tmp_path / str(count)).mkdir()
        for number, frame in enumerate(frames[:count]):
            frame.to_parquet(folder / f"{number}.parquet", row_group_size=2)
        expected = pandas.concat(frames[:count]).reset_index()
        records = converted(folder, tmp_path / f"{count}.tfrecord")
        assert aiotfrec.arrow.read(records).read_pandas().equals(expected)
        shuffled = pandas.read_parquet(converted("--shuffle", 1, folder, tmp_path / f"{count}.parquet"))
        shuffled = shuffled.reset_index()[["id", "n"]]
        assert sorted(shuffled.values.tolist()) == sorted(expected.values.tolist())


def test_an_index_is_never_invented_or_paired_with_other_rows(tmp_path, need):
    pandas = need.module("pandas")
    frame = pandas.DataFrame({"n": [3, 1, 2]})
    table = pa.Table.from_pandas(frame.rename_axis("id"))
    frame.to_parquet(tmp_path / "a.parquet")
    frame.iloc[[0, 2, 1]].to_parquet(tmp_path / "b.parquet")
    pq.write_table(table[1:], tmp_path / "c.parquet")
    for name in "abc":
        records = converted(tmp_path / f"{name}.parquet", tmp_path / f"{name}.tfrecord")
        assert aiotfrec.arrow.read(records).schema.names == ["n"]
    for form in (table.sort_by("n"), table.to_reader()):
        with pytest.raises(ValueError, match=r"index 'id'.*reset_index"):
            round_trip(tmp_path, form)
    assert round_trip(tmp_path, table.replace_schema_metadata()) == {"n": [3, 1, 2]}


def test_indexes_of_other_forms(tmp_path, need):
    pandas = need.module("pandas")
    columns = {"a": [1, 2], "b": [5, 3], "c\0d": [7, 8]}
    frame = type("Frame", (pandas.DataFrame,), {})(columns)
    for indexed in (
        frame,
        frame.set_index(["a", "b"]),
        frame.set_index("a", append=True),
        frame.set_index("b", drop=False),
    ):
        assert round_trip(tmp_path, indexed) == columns
    with pytest.raises(ValueError, match="both named 'a'"):
        round_trip(tmp_path, frame.rename_axis("a"))


def test_ids_with_gaps_and_categories_in_some_files(tmp_path, need):
    pandas, polars, duckdb = map(need.module, ("pandas", "polars", "duckdb"))
    frame = pandas.DataFrame({"id": [123456789, None]})
    with pytest.raises(ValueError, match="Int64"):
        round_trip(tmp_path, frame)
    assert round_trip(tmp_path, frame.astype("Int64")) == {"id": [123456789, None]}
    (folder := tmp_path / "parts").mkdir()
    pandas.DataFrame({"s": ["a"]}, dtype="category").to_parquet(folder / "0.parquet")
    pandas.DataFrame({"s": ["b"]}).to_parquet(folder / "1.parquet")
    polars.DataFrame({"s": ["c"]}, {"s": polars.Categorical}).write_parquet(folder / "2.parquet")
    polars.DataFrame({"s": ["d"]}, {"s": polars.Enum(["d"])}).write_parquet(folder / "3.parquet")
    duckdb.sql("select 'e' as s").write_parquet(str(folder / "4.parquet"))
    records = converted(folder, tmp_path / "all.tfrecord")
    assert aiotfrec.arrow.read(records, text="s").read_all()["s"].to_pylist() == list("abcde")
    assert pandas.read_parquet(converted(folder, tmp_path / "all.parquet"))["s"].tolist() == list("abcde")


def test_the_tensors_of_each_library(tmp_path, need):
    polars, duckdb, data = map(need.module, ("polars", "duckdb", "ray.data.extensions"))
    values = np.arange(12).reshape(2, 2, 3)
    tables = [
        polars.DataFrame({"x": values}),
        duckdb.sql(f"select unnest({values.tolist()})::int[3][2] as x"),
        pa.table({"x": data.ArrowTensorArray.from_numpy(values)}),
    ]
    for table in tables:
        assert round_trip(tmp_path, table) == {"x": values.reshape(2, 6).tolist()}


def test_names_with_a_nul_are_not_cut(tmp_path, need):
    polars, duckdb = map(need.module, ("polars", "duckdb"))
    with pytest.raises(ValueError, match="rename"):
        round_trip(tmp_path, polars.DataFrame({"a\0b": [1]}))
    paths = aiotfrec.arrow.write(tmp_path / "t", pa.table({"a\0b": [1]}))
    for read in (polars.DataFrame, lambda reader: duckdb.from_arrow(reader).fetchall()):
        with pytest.raises(Exception, match="cut that name"):
            read(aiotfrec.arrow.read(paths))


def test_writing_from_polars(tmp_path, need):
    polars = need.module("polars")
    frame = polars.DataFrame(COLUMNS).with_columns(nothing=None)
    assert round_trip(tmp_path, frame, "s") == COLUMNS
    assert round_trip(tmp_path, frame.cast({"s": polars.Categorical}), "s") == COLUMNS
    words = polars.DataFrame({"w": [["x"], ["a", "b" * 20], None]})[1:]
    for kind in (polars.String, polars.Categorical):
        assert round_trip(tmp_path, words.cast(polars.List(kind)), "w") == {"w": [["a", "b" * 20], None]}


def test_writing_from_duckdb(tmp_path, need):
    duckdb = need.module("duckdb")
    assert round_trip(tmp_path, duckdb.from_arrow(pa.table(COLUMNS)), "s") == COLUMNS
    with pytest.raises(TypeError, match=r"column 'price'.*decimal"):
        round_trip(tmp_path, duckdb.sql("select 1.5 as price"))


def test_a_program_exits_after_a_query_that_stopped_early(tmp_path, need):
    need.module("duckdb")
    (path,) = aiotfrec.arrow.write(tmp_path / "t", pa.table({"n": range(100_000)}))
    reader = f"aiotfrec.arrow.read({path!r}, batch_size=100)"
    code = f"import aiotfrec.arrow, duckdb; print(duckdb.from_arrow({reader}).limit(1).fetchall())"
    assert python("-c", code).stdout == "[(0,)]\n"
