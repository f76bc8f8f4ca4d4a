"""Sources that would convert to other rows or columns than they hold."""

import glob
import os
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiotfrec

from support import example, ids, write


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, *numbers):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"id": numbers}), name)
    else:
        write(Path(name), map(example, numbers))


def expanded(pattern):
    return " ".join(sorted(glob.glob(pattern)))


@pytest.mark.parametrize("suffix", [".tfrecord", ".parquet"])
@pytest.mark.parametrize("present", [[0, 1, 3], [1]])
def test_a_set_that_lacks_a_shard(convert, suffix, present):
    for number in present:
        save(f"in/t-{number}-of-4{suffix}", number)
    for source in ("in", "in/*", expanded("in/*")):
        assert "t-2-of-4" in convert(f"{source} out.tfrecord", status=2)
    assert not os.path.exists("out.tfrecord")
    convert("in/t-1-* out.tfrecord")
    assert ids("out.tfrecord") == [1]


def test_shards_of_a_whole_set_may_be_named(convert):
    paths = aiotfrec.write_shards("in/t", map(example, range(3)), 3)
    convert(f"{paths[1]} one.tfrecord")
    convert(f"{paths[2]} {paths[0]} two.tfrecord")
    assert ids(["one.tfrecord", "two.tfrecord"]) == [1, 2, 0]


def test_shards_whose_names_end_in_hashes(convert):
    save("in/t-00000-of-00002-9f2c.parquet", 0)
    save("in/t-00001-of-00002-01ab.parquet", 1)
    convert(f"{expanded('in/*')} out.tfrecord")
    assert ids("out.tfrecord") == [0, 1]


def test_twins_in_a_shells_list(convert):
    save("in/a.tfrecord", 0)
    save("in/a.tfrecords", 0)
    assert "versions of the same data" in convert(f"{expanded('in/*')} out.tfrecord", status=2)


@pytest.mark.parametrize("target", ["out.tfrecord", "out.parquet"])
def test_partitions_of_records_keep_their_column_or_are_refused(convert, target):
    for number in range(2):
        save(f"in/label={number}/part", number)
        save(f"kept/id={number}/part", number)
    for source in ("in", "in/*", "in/**", expanded("in/*"), expanded("in/*/*")):
        assert "'label', so that column would be lost" in convert(f"{source} {target}", status=2)
    assert "1 record" in convert(f"in/label=1 one-{target}")
    assert "2 records" in convert(f"kept {target}")


def test_no_partition_is_passed_over(convert):
    save("in/day=1/a.parquet", 1)
    save("in/day=2/a.tfrecord", 2)
    assert "mixes Parquet" in convert("in out.tfrecord", status=2)
    save("in/a.parquet", 0)
    assert "passes over day=1, day=2" in convert("in out.tfrecord", status=2)


@pytest.mark.parametrize(
    ("log", "kind"),
    [("_delta_log/0.json", "Delta"), (".hoodie/1.commit", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
@pytest.mark.parametrize("inner", ["", "data/day=1/"])
def test_a_table_with_a_log_is_refused(convert, tmp_path, monkeypatch, log, kind, inner):
    for name in "ab":
        save(f"t/{inner}{name}.parquet", 1)
    save(f"t/{log}")
    Path(f"t/{log}").write_text("{}\n")
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put("t", url, recursive=True)
    sources = [
        f"t/{inner}",
        "t/**/*.parquet",
        expanded(f"t/{inner}*"),
        f"t/{inner}a.parquet",
        f"{url}/{inner}*.parquet",
    ]
    for source in sources:
        assert f"{kind} table" in convert(f"{source} out.tfrecord", status=2)
    monkeypatch.chdir(f"t/{inner}")
    assert f"{kind} table" in convert("a.parquet out.tfrecord", status=2)


def test_any_other_folder_of_metadata_is_no_log(convert):
    save("t/a.parquet", 1)
    save("t/metadata/notes")
    assert "1 record" in convert("t out.tfrecord")
