"""Ray Data's read tasks, run in this process. These need only Ray: no cluster, and no network."""

import pickle

import pyarrow as pa
import pytest
from test_sources_everywhere import nested

import aiotfrec.ray
from aiotfrec import DataLossError, FixedLenFeature, VarLenFeature

from support import ID, flip, make_files, offset_of, write

pytestmark = pytest.mark.filterwarnings("default")  # Ray has many of its own.


def read_tasks(files, features=ID, parallelism=8, **options):
    """Return the tasks as a worker gets them."""
    source = aiotfrec.ray.TFRecordDatasource(files, features, **options)
    return pickle.loads(pickle.dumps(source.get_read_tasks(parallelism)))


def column(tasks, name="id"):
    return [value for task in tasks for table in task() for value in table[name].to_pylist()]


@pytest.mark.parametrize("features", [ID, None], ids=["declared", "inferred"])
def test_large_files_are_split_and_tasks_can_be_repeated(tmp_path, features):
    make_files(tmp_path, [3, 900, 0, 500, 2], padding=10_000, compression=["none", "none", "none", "gzip"])
    tasks = read_tasks(tmp_path, features)
    assert len(tasks) >= 6
    assert column(tasks) == column(tasks) == list(range(1405))


def test_damage_in_the_middle_of_a_split_file(tmp_path):
    (path,) = make_files(tmp_path, [900], padding=10_000)
    flip(path, offset_of(777, 10_000) + 50)
    with pytest.raises(DataLossError, match=r"part-000\.tfrecord, record 777"):
        column(read_tasks(path))
    assert column(read_tasks(path, on_corrupt="skip")) == [n for n in range(900) if n != 777]


def test_a_task_refuses_a_file_that_has_changed_since_planning(tmp_path):
    tasks = read_tasks(make_files(tmp_path, [10]))
    make_files(tmp_path, [11])
    with pytest.raises(ValueError, match="size of part-000"):
        column(tasks)


def test_variable_lengths_become_lists_without_padding(tmp_path):
    rows = [[1], [], [2, 3, 4]]
    path = write(tmp_path / "data", [aiotfrec.encode_example({"x": row}) for row in rows])
    for feature in (
        VarLenFeature("int64"),
        aiotfrec.FixedLenSequenceFeature([], "int64", allow_missing=True),
    ):
        assert column(read_tasks(path, {"x": feature}), "x") == rows


def test_a_schema_serves_as_features(tmp_path):
    assert column(read_tasks(make_files(tmp_path, [3]), aiotfrec.Schema(ID))) == [0, 1, 2]


def test_unknown_keywords_are_refused(tmp_path):
    with pytest.raises(TypeError, match="'override_num_block'; did you mean 'override_num_blocks'"):
        aiotfrec.ray.read_tfrecords(tmp_path, override_num_block=2)
    with pytest.raises(TypeError, match=r"'shuffle'; the options are .*num_cpus"):
        aiotfrec.ray.read_tfrecords(tmp_path, shuffle=True)
    with pytest.raises(TypeError, match="'on_corupt'; did you mean 'on_corrupt'"):
        aiotfrec.ray.TFRecordDatasource(tmp_path, on_corupt="skip")


def test_the_types_of_columns(tmp_path):
    record = aiotfrec.encode_sequence_example({"name": "a", "names": ["a", "b"]}, {"steps": [[1, 2]]})
    features = {"name": FixedLenFeature([], "bytes"), "names": FixedLenFeature([2], "bytes")}
    lists = {"steps": aiotfrec.FixedLenSequenceFeature([2], "int64")}
    (task,) = read_tasks(write(tmp_path / "data", [record]), features, sequence_features=lists)
    (table,) = task()
    steps = pa.large_list(pa.large_list(pa.int64()))
    assert table.schema.types == [pa.large_binary(), pa.large_list(pa.large_binary()), steps]


def test_a_source_brings_its_own_options(tmp_path):
    files = make_files(tmp_path, [3, 2], compression="gzip")
    assert column(read_tasks(aiotfrec.Source(files, features=ID), {"x": VarLenFeature("int64")})) == [
        *range(5)
    ]
    with pytest.raises(DataLossError):
        column(read_tasks(aiotfrec.Source(files, compression="none")))


def test_a_source_with_its_own_decoder(tmp_path):
    assert column(read_tasks(nested(make_files(tmp_path, [3, 2])), None), "outer/id") == [3, 4]


@pytest.mark.parametrize("field", [{"filter": len}, {"flat_map": len}, {"subset": slice(2)}])
def test_a_field_that_tasks_cannot_apply_is_named(field):
    with pytest.raises(ValueError, match=f"the {next(iter(field))} of a Source"):
        read_tasks(aiotfrec.Source("a", **field))
