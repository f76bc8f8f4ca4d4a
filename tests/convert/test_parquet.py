import itertools
import os
import re
import subprocess
import sys
from decimal import Decimal

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiotfrec
from aiotfrec import encode_example
from aiotfrec._dataset import sample, shuffle

from support import example, flat, flip, ids, write

TABLE = pa.table(
    {
        "id": range(200),
        "name": [None if number % 7 == 0 else f"é{number}" for number in range(200)],
        "raw": [b"\xff" * number for number in range(200)],
        "scores": pa.array([[None, [], [0.5, n]][n % 3] for n in range(200)], pa.list_(pa.float32())),
    }
)


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(TABLE, "in.parquet", row_group_size=64, write_page_checksum=True)


def save(path, **columns):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    pq.write_table(pa.table(columns), path)


def test_a_table_comes_back_equal(convert):
    assert "Wrote 200 records to 3 shards" in convert(
        "in.parquet out/t --shards 3 --compression gzip --index"
    )
    assert ids("out") == list(range(200))
    assert "Wrote 200 records to back.parquet" in convert("out back.parquet --text name --compression zstd")
    assert pq.read_table("back.parquet") == TABLE
    assert pq.read_metadata("back.parquet").row_group(0).column(0).compression == "ZSTD"


@pytest.mark.parametrize("memory_bytes", [1, 1 << 20])
def test_a_seed_gives_the_same_order_in_every_direction(convert, monkeypatch, memory_bytes):
    convert("in.parquet plain/t --shards 4")
    convert("plain a.tfrecord --shuffle 5")
    order = ids("a.tfrecord")
    assert order != sorted(order) == list(range(200))
    monkeypatch.setattr(shuffle, "_MEMORY_BYTES", memory_bytes)
    monkeypatch.setattr("aiotfrec._convert.tables._BATCH_BYTES", 8000)
    convert("in.parquet b.tfrecord --shuffle 5")
    convert("plain c.parquet --shuffle 5 --text name")
    convert("in.parquet d.parquet --shuffle 5")
    assert ids("b.tfrecord") == order
    assert pq.read_table("c.parquet") == pq.read_table("d.parquet") == TABLE.take(order)


def test_columns_that_a_sample_would_miss(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 1000)
    rows = [{"a": 1}] * 3000 + [{"a": [1, 2], "rare": 0.5}]
    write(tmp_path / "data", map(encode_example, rows))
    convert("data out.parquet")
    assert pq.read_table("out.parquet").to_pylist()[-2:] == [
        {"a": [1], "rare": None},
        {"a": [1, 2], "rare": 0.5},
    ]


def test_feature_lists(convert, tmp_path):
    write(tmp_path / "data", [aiotfrec.encode_sequence_example({"id": 1}, {"steps": [[1, 2], [3]]})])
    convert("data out.parquet")
    assert pq.read_table("out.parquet").to_pylist() == [{"id": 1, "steps": [[1, 2], [3]]}]


@pytest.mark.parametrize("options", ["", "--shuffle 1"])
def test_sequence_examples_come_back_the_same(convert, tmp_path, options):
    records = [
        aiotfrec.encode_sequence_example(
            {"id": n, "tags": ["a"] * (n + 1)} if n % 5 else {},
            {"steps": [[0.5] * (k + 1) for k in range(n % 4)], "words": [b"w"] * n} if n % 3 else {},
        )
        for n in range(30)
    ]
    write(tmp_path / "data", records)
    convert("data out.parquet --text words")
    convert(f"out.parquet back.tfrecord {options}")
    back = flat(aiotfrec.records("back.tfrecord"))
    assert sorted(back) == sorted(records) and (options or back == records)


def test_float32_is_an_explicit_cast(convert):
    save(
        "t/a.parquet", time=[1_700_000_000.25], ids=[[2.0**24 + 1]], n=[3], price=[Decimal("1.5")], name=["a"]
    )
    casts = "--float32 n --float32 price --float32 time"
    assert re.search("column 'ids', row 0.*--float32", convert(f"t out.tfrecord {casts}", 2))
    assert "'tim', but the columns are" in convert(f"t out.tfrecord {casts} --float32 tim", 2)
    assert "holds no numbers" in convert(f"t out.tfrecord {casts} --float32 name", 2)
    assert "only for" in convert(f"t out.parquet {casts}", 2)
    assert not os.path.exists("out.tfrecord")
    convert(f"t out.tfrecord {casts} --float32 ids")
    row = {"time": 1.7e9, "ids": 2.0**24, "n": 3.0, "price": 1.5, "name": "a"}
    (record,) = flat(aiotfrec.records("out.tfrecord"))
    assert aiotfrec.Example.FromString(record) == aiotfrec.Example.FromString(encode_example(row))


def test_ids_are_not_rounded_for_being_floats_in_another_file(convert):
    save("t/a.parquet", id=[2**24 + 1])
    save("t/b.parquet", id=[1.0])
    assert "would be rounded" in convert("t out.tfrecord", 2)
    save("t/a.parquet", id=[2**53 + 1])
    assert "a.parquet does not fit" in convert("t out.parquet", 2)


WORDS = pa.array(["a", "b"])
ENCODINGS = [
    WORDS,
    WORDS.cast(pa.large_string()),
    WORDS.dictionary_encode(),
    pa.DictionaryArray.from_arrays(pa.array([0, 1], pa.int8()), WORDS, ordered=True),
]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(ENCODINGS, 2)))
def test_a_column_that_is_categorical_in_only_some_files(convert, first, second):
    for name, words in (("a", first), ("b", second)):
        save(f"t/{name}.parquet", word=words, words=pa.ListArray.from_arrays([0, 2, 2], words))
    convert("t direct.parquet")
    convert("t out.tfrecord")
    convert("out.tfrecord back.parquet --text word --text words")
    expected = {"word": ["a", "b"] * 2, "words": [["a", "b"], []] * 2}
    assert (
        pq.read_table("direct.parquet").to_pydict() == pq.read_table("back.parquet").to_pydict() == expected
    )


def test_categories_of_all_files_may_outgrow_their_codes(convert):
    for name in "ab":
        words = [f"{name}{number}" for number in range(100)]
        save(f"t/{name}.parquet", word=pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), words))
    for options in ("", "--shuffle 1"):
        convert(f"t out.parquet --force {options}")
        assert len(set(pq.read_table("out.parquet")["word"].to_pylist())) == 200


def test_tensors_and_names_with_a_nul(convert):
    values = np.arange(12).reshape(2, 3, 2).transpose(0, 2, 1)
    columns = {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values), "x\0y": [1, 2]}
    save("t/a.parquet", **columns)
    save("t/b.parquet", other=[3])
    convert("t out.tfrecord")
    convert("out.tfrecord back.parquet")
    expected = {"other": [None, None, 3], "x": [*values.reshape(2, 6).tolist(), None], "x\0y": [1, 2, None]}
    assert pq.read_table("back.parquet").to_pydict() == expected


@pytest.mark.parametrize("pattern", ["spark", "spark/*", "spark/*.parquet"])
def test_a_folder_of_files_whose_columns_differ(convert, tmp_path, pattern):
    save("spark/part-0.snappy.parquet", id=pa.array([0], pa.int32()), x=[1])
    save("spark/part-1.snappy.parquet", x=[0.5], id=[1], y=[7])
    (tmp_path / "spark/_SUCCESS").touch()
    (tmp_path / "spark/.part-0.snappy.parquet.crc").write_bytes(b"crc")
    convert(f"{pattern} out.tfrecord")
    convert("out.tfrecord out.parquet")
    assert pq.read_table("out.parquet").to_pydict() == {"id": [0, 1], "x": [1.0, 0.5], "y": [None, 7]}


@pytest.mark.parametrize("pattern", ["run=1/t", "run=1/t/", "run=1/t/*/*/*.parquet"])
def test_partition_folders_become_columns(convert, pattern):
    save("run=1/t/label=3/city=San%20Jose/a.parquet", id=[0, 1])
    save("run=1/t/label=__HIVE_DEFAULT_PARTITION__/city=007/a.parquet", id=[2])
    convert(f"{pattern} out.parquet")
    expected = {"id": [0, 1, 2], "label": [3, 3, None], "city": ["San Jose", "San Jose", "007"]}
    assert pq.read_table("out.parquet").to_pydict() == expected


def test_no_rows(convert):
    pq.write_table(TABLE[:0], "empty.parquet")
    assert "Wrote 0 records" in convert("empty.parquet empty.tfrecord --shuffle 1")
    assert "Wrote 0 records" in convert("empty.tfrecord out.parquet")
    assert pq.read_table("out.parquet").num_rows == 0


def test_urls(convert, tmp_path):
    url = f"memory://{tmp_path.name}"
    convert(f"in.parquet {url}/a.tfrecord")
    convert(f"{url}/a.tfrecord {url}/b.parquet --text name")
    convert(f"{url}/*.parquet c.parquet")
    assert pq.read_table("c.parquet") == TABLE
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.mark.parametrize("position", [100, -2])
@pytest.mark.parametrize("target", ["t.parquet", "t.tfrecord"])
def test_damaged_parquet_publishes_nothing(convert, tmp_path, position, target):
    flip(tmp_path / "in.parquet", position)
    assert "in.parquet: damaged" in convert(f"in.parquet out/{target}", status=1)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("junk old.parquet", 1, "not Examples"),
        ("data old.parquet --text padding", 1, "not UTF-8"),
        ("data old.parquet --text missing", 2, "'missing'"),
        ("dates/a.parquet out.tfrecord", 2, "column 'when'"),
        ("dates old.parquet", 2, "b.parquet does not fit"),
        ("in.parquet out.tfrecord --text name", 2, "--text is only"),
        ("in.parquet old.parquet", 2, "--force"),
    ],
)
def test_a_failure_leaves_the_older_file(convert, tmp_path, line, status, message):
    write(tmp_path / "junk", [b"junk"])
    write(tmp_path / "data", [example(200, padding=1)])
    save("dates/a.parquet", when=pa.array([1], pa.date32()))
    save("dates/b.parquet", when=[[1]])
    pq.write_table(TABLE[:1], "old.parquet")
    before = sorted(os.listdir())
    assert message in convert(line, status)
    assert sorted(os.listdir()) == before and pq.read_table("old.parquet") == TABLE[:1]


def test_without_pyarrow_the_extra_is_named():
    code = "import sys; sys.modules['pyarrow'] = None; from aiotfrec._cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "convert", "in.parquet", "out"], capture_output=True)
    assert result.returncode == 2 and b"aiotfrec[arrow]" in result.stderr


def test_only_short_values_get_statistics_and_dictionaries(convert):
    rows = [{"id": n, "image": os.urandom(5000), "tokens": range(2000)} for n in range(3)]
    aiotfrec.write_shards("long/t", rows, num_shards=1)
    convert("long long.parquet")
    group = pq.read_metadata("long.parquet").row_group(0)
    columns = [group.column(number) for number in range(3)]
    assert [column.is_stats_set for column in columns] == [True, False, True]
    assert [column.has_dictionary_page for column in columns] == [True, False, True]


def test_long_records_after_short_ones_do_not_make_one_row_group(convert, monkeypatch):
    monkeypatch.setattr("aiotfrec._convert.tables._BATCH_BYTES", 50_000)
    monkeypatch.setattr("aiotfrec._convert.parquet._ROW_GROUP_BYTES", 200_000)
    rows = [{"id": n, "data": b"" if n < 300 else os.urandom(20_000)} for n in range(350)]
    aiotfrec.write_shards("uneven/t", rows, num_shards=3)
    convert("uneven uneven.parquet")
    metadata = pq.read_metadata("uneven.parquet")
    assert max(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)) < 300_000
    assert pq.read_table("uneven.parquet").to_pylist() == rows


@pytest.mark.parametrize("target", ["out.parquet", "out.tfrecord"])
def test_large_rows_are_shuffled_as_small_ones_are(convert, monkeypatch, target):
    convert(f"in.parquet usual-{target} --shuffle 3")
    monkeypatch.setattr(shuffle, "_MEMORY_BYTES", 5000)
    monkeypatch.setattr(shuffle, "_LARGE_ROW_BYTES", 1)
    monkeypatch.setattr("aiotfrec._convert.parquet._MAX_BATCH_ROWS", 1)
    convert(f"in.parquet {target} --shuffle 3")
    read = pq.read_table if target.endswith("parquet") else ids
    assert read(target) == read(f"usual-{target}")
