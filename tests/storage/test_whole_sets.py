"""A folder or a glob is one whole data set, or is refused; a list is read as it is given."""

import fnmatch
import os
import pickle
import random
import tracemalloc

import fsspec
import pytest

import aiotfrec
import aiotfrec.arrow
from aiotfrec import FileSetError, Mix, Shard, Shuffle, Source
from aiotfrec._cli import _run
from aiotfrec._listing.globbing import fitting_digits

from support import ID, batches, example, framed, head_and_state, ids, refused


def shards(numbers, name="t-{:05d}-of-00008"):
    return {name.format(number): number for number in numbers}


@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/t-*", "/t-0000[2-5]-of-00008", "/t-*[!4]-of-*"])
def test_a_missing_shard_that_would_have_matched(root, lay_out, pattern):
    lay_out(shards([0, 1, 2, 4, 5, 6, 7]))
    assert 3 not in ids(refused(root + pattern, "lacks 1 of its shards (t-00003-of-00008)"))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("t-0000[0-2]-of-00008", [0, 1, 2]),
        ("*[0246]-of-*", [0, 2, 4, 6]),
        ("t-00007*", [7]),
        ("**/*1-*", [1]),
    ],
)
def test_a_glob_may_select_shards(root, lay_out, pattern, expected):
    lay_out(shards([0, 1, 2, 4, 6, 7]))
    assert ids(f"{root}/{pattern}") == expected


def test_a_glob_that_matches_folders_takes_all_of_each(root, lay_out):
    lay_out({"a1/t-0-of-2": 0, "a1/t-1-of-2": 1, "a2/t-0-of-2": 2})
    assert ids(refused(f"{root}/a[12]", "a2 lacks 1 of its shards (t-1-of-2)")) == [0, 1, 2]


@pytest.mark.parametrize(
    "name", ["t_{0}-of-12", "t-{0:05d}-of-00012-{0:x}f.tfrecord", "disk{0}/t-{0:02d}-of-12"]
)
@pytest.mark.parametrize("first", [0, 1])
def test_other_ways_to_name_a_set(root, lay_out, tmp_path, name, first):
    lay_out(shards(range(first, first + 12), name))
    assert sorted(ids(f"{root}/**")) == list(range(first, first + 12))
    os.unlink(tmp_path / name.format(10))
    assert len(refused(f"{root}/**", "lacks 1 of its shards")) == 11


def test_a_part_of_a_set_that_counts_from_1(root, lay_out):
    lay_out(shards(range(1, 9)))
    assert ids(f"{root}/t-0000[0-2]*") == [1, 2]


def test_the_numbers_that_fit_are_those_that_fnmatch_finds():
    rng = random.Random(0)
    tokens = ["*", "*", "*", "?", "1", "0", "[0-3]", "[!5]", "[]1]", "[!]]", "[", "t-", "-of-", "9"]
    for _ in range(1500):
        wildcard, count = "".join(rng.choices(tokens, k=rng.randint(1, 5))), rng.randint(1, 2)
        numbers = map(str, range(10) if count == 1 else range(10, 100))
        expected = [number for number in numbers if fnmatch.fnmatchcase(f"t-0{number}-of-99", wildcard)]
        assert list(fitting_digits(wildcard, "t-0", count, "-of-99")) == expected, wildcard


def test_a_name_that_claims_millions_of_shards_costs_nothing(root, lay_out):
    lay_out({f"{stem}-0-of-9999999": 0 for stem in range(50)} | {"y-00000-of-9999999999": 1})
    tracemalloc.start()
    try:
        assert len(refused(root, "lacks 1000 or more")) == 51
        assert len(ids(f"{root}/*-0-of-*")) == 50
        with pytest.raises(FileNotFoundError, match="y-00001-of-9999999999"):
            ids(f"{root}/y@9999999999")
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "names",
    [
        ["t-00000-of-00001", "t-00000-of-00002", "t-00001-of-00002"],
        ["t-00000-of-00001.tfrecord", "t-00000-of-00001.tfrecord.gz"],
        ["t-00000-of-00001.tfrecord", "t.tfrecord-00000-of-00001"],
        ["t-00000-of-00001.tfrecord", "t.tfrecord"],
        ["a.tfrecord", "a.tfrecord.gz", "b.tfrecord", "b.tfrecord.gz"],
    ],
)
def test_data_that_is_there_twice(root, lay_out, names):
    lay_out({name: number for number, name in enumerate(names)})
    for files in (root, f"{root}/*", [root]):
        listed = refused(files, "versions of the same data")
        assert listed == [f"{root}/{name}" for name in names]
    assert ids(listed) == list(range(len(names)))


def test_different_sets_are_no_duplicates(root, lay_out):
    names = "a-0-of-1 b-0-of-1 c-0-of-1.images c-0-of-1.labels d/a-0-of-1 e-0-of-2 e-1-of-2"
    lay_out(dict.fromkeys(names.split(), 0))
    assert len(ids([f"{root}/**", f"{root}/a-0-of-1"])) == 8
    assert len(ids([f"{root}/e-0*", f"{root}/e-1*"])) == 2


def test_the_splits_of_a_tfds_folder(root, lay_out):
    lay_out({"toy-train.tfrecord-00000-of-00001": 0, "toy-validation.tfrecord-00000-of-00001": 1})
    assert ids(root) == [0, 1]
    lay_out({"dataset_info.json": b'{"name": "toy"}'})
    assert ids(f"{root}/*train*") == [0]
    for files in (root, f"{root}/*"):
        assert ids(refused(files, f"aiotfrec.tfds.stream({root!r}, split)")) == [0, 1]


def test_partitions_that_are_passed_over(root, lay_out):
    lay_out({"a": 0, "lr=1/notes.txt": b"text"})
    assert ids(root) == [0]
    lay_out({"day=1/hour=2/a": 1})
    for files in (root, f"{root}/*"):
        assert ids(refused(files, "passes over day=1;")) == [0]
    assert ids([root, f"{root}/day=1/*"]) == ids(f"{root}/**") == [0, 1]


def test_a_partition_is_not_read_by_its_namesake(root, lay_out):
    lay_out({"a/day=1/x": 0, "b/x": 1, "b/day=1/x": 2})
    assert ids(refused([f"{root}/a/day=1", f"{root}/b"], "passes over day=1")) == [0, 1]


@pytest.mark.parametrize(
    "pattern", ["d", "d/*", "d/*.tfrecord", "*", "**", "*/t-00001-of-00002.tfrecord", "d/t@2"]
)
@pytest.mark.parametrize("left", [1, 3])
def test_a_shard_that_its_sidecar_contradicts(root, tmp_path, lay_out, pattern, left):
    aiotfrec.write_shards(tmp_path / "d/t", map(example, range(4)), 2, index=True)
    whole, name = ids(f"{root}/{pattern}"), "d/t-00001-of-00002.tfrecord"
    lay_out({name: framed(*[example(7)] * left)})
    assert ids(refused(f"{root}/{pattern}", "run `aiotfrec index`")).count(7) == left
    lay_out({f"{name}.aioidx": (tmp_path / f"{name}.aioidx").read_bytes()[:-1]})  # A broken one says nothing.
    assert len(ids(f"{root}/{pattern}")) == len(whole) - 2 + left


@pytest.mark.parametrize("pattern", ["d", "d/*", "d/t@2", "./d/../d/t@2"])
def test_a_sidecar_is_found_by_a_relative_path(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    paths = aiotfrec.write_shards("d/t", map(example, range(4)), 2, index=True)
    os.truncate(paths[1], os.path.getsize(paths[1]) // 2)
    assert ids(refused(pattern, "run `aiotfrec index`")) == [0, 1, 2]
    assert _run(["verify", *paths]) == 1


@pytest.mark.parametrize(
    "read",
    [
        aiotfrec.count,
        aiotfrec.infer_features,
        aiotfrec.arrow.read,
        lambda files: len(aiotfrec.open_indexed(files)),
        lambda files: list(aiotfrec.records(files, on_corrupt="skip")),
        lambda files: list(aiotfrec.stream(Mix({"a": Source(files)}))),
    ],
)
def test_every_reader_refuses(root, lay_out, read):
    lay_out({"t-0-of-2": 0})
    with pytest.raises(FileSetError, match="list of files is read as it is given") as caught:
        read(root)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, ValueError) and isinstance(error, aiotfrec.TFRecordError)
    assert (str(error), error.files) == (str(caught.value), [f"{root}/t-0-of-2"])
    assert FileSetError(str(error)).files == []


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": Shuffle(1)}, {"shuffle": Shuffle(1), "shard": Shard(1, 2)}]
)
def test_a_saved_run_goes_on_from_the_errors_files(root, lay_out, options):
    names = ["_SUCCESS", "t-0-of-3", "t-2-of-3", "u[1]"]
    lay_out({name: framed(*map(example, range(9 * n, 18 * n))) for n, name in enumerate(names)})
    listed, options = [f"{root}/{name}" for name in names], {**options, "batch_size": 2, "epochs": 2}
    head, state = head_and_state(listed, 5, **options)
    rest = batches(refused(f"{root}/*", "t-1-of-3"), state=state, **options)
    assert head + rest == batches(listed, **options)


def test_the_errors_files_keep_a_login_but_do_not_show_it():
    folder = "memory://user:hunter2@whole-sets"
    fsspec.filesystem("memory").pipe(f"{folder}/t-0-of-2", framed(example(5)))
    with pytest.raises(FileSetError) as caught:
        aiotfrec.count(folder)
    error = pickle.loads(pickle.dumps(caught.value))
    assert "hunter2" not in f"{error} {error!r} {error.args} {vars(error)} {error.files[:1]}"
    assert ids(error.files) == [5]


def test_a_dict_is_no_list_of_files():
    with pytest.raises(ValueError, match=r"aiotfrec\.Mix"):
        aiotfrec.stream({"a": 0.9, "b": 0.1}, ID)
    with pytest.raises(ValueError, match=r"not \[\(.https://\*\*\*., 1\)\]$"):
        aiotfrec.count([("https://user:hunter2@host/a", 1)])
