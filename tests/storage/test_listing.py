import errno
import glob
import os
import re

import pytest

import aiotfrec
from aiotfrec._listing.globbing import glob_path

from support import example, ids, refused, write


@pytest.fixture
def folder(tmp_path):
    for number in (2, 0, 1):
        write(tmp_path / f"train-0000{number}-of-00003", [example(number)])
    for name in ("_SUCCESS", ".hidden", "info.json", "schema.pbtxt", "stats.pb", "LICENSE", "labels.txt"):
        (tmp_path / name).write_text("not records")
    for name in ("train-00000-of-00003.aioidx", "train-00003.unfinished"):
        (tmp_path / name).write_text("ours")
    (tmp_path / "below").mkdir()
    write(tmp_path / "below" / "more[1].tfrecord", [example(3)])
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", [0, 1, 2]),
        ("train-*", [0, 1, 2]),
        ("train@3", [0, 1, 2]),
        ("train-0000[12]-of-?????", [1, 2]),
        ("**/*.tfrecord", [3]),
        ("b*/*", [3]),
        ("bel*", [3]),
        ("below/more[1].tfrecord", [3]),
    ],
)
def test_every_form(folder, pattern, expected, monkeypatch):
    assert (
        ids(folder / pattern)
        == ids(os.fsencode(folder / pattern))
        == ids(f"file://{folder / pattern}")
        == ids(f"file://localhost{folder / pattern}")
        == expected
    )
    monkeypatch.chdir(folder)
    assert ids(pattern or ".") == expected


@pytest.fixture
def tree(tmp_path):
    for number, name in enumerate(["a/b/x", "a/x", "c/d/x", "x", ".hidden/x", "a/.x"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / name, [example(number)])
    return tmp_path


@pytest.mark.parametrize(
    "pattern", ["**", "**/", "**/x", "a/**", "*/**/x", "**/b/*", "**/.x", "a**/x", "no/**"]
)
def test_globs_match_what_those_of_python_do(tree, pattern, monkeypatch):
    monkeypatch.chdir(tree)
    for whole in (pattern, f"{tree}/{pattern}"):
        expected = {path for path in glob.glob(whole, recursive=True) if os.path.exists(path)}
        assert set(glob_path(whole)) - {""} == expected


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("call", ["scandir", "listdir", "lstat"])
def test_no_failure_drops_a_folder_from_a_recursive_glob(tree, call, monkeypatch):
    real, calls, target = getattr(os, call), [], None

    def failing(path, **options):
        if str(path).startswith(str(tree)):
            calls.append(path)
            if len(calls) == target:
                raise OSError(errno.EIO, "injected")
        return real(path, **options)

    monkeypatch.setattr(os, call, failing)
    assert ids(tree / "**/x*") == [0, 1, 2, 3]
    assert calls
    for target in range(1, len(calls) + 1):  # noqa: B007
        calls.clear()
        assert ids(tree / "**/x*") == [0, 1, 2, 3]
        calls.clear()
        with pytest.raises(aiotfrec.StorageError, match="injected"):
            ids(tree / "**/x*", limits=aiotfrec.Limits(retries=0))


def test_a_list_keeps_its_order(folder):
    assert ids([folder / "below", folder / "train-00001-of-00003", str(folder / "train@3")]) == [
        3,
        1,
        0,
        1,
        2,
    ]


@pytest.mark.parametrize("prefix", ["data", "data.tfrecord", "data.tfrecord.gz", "v1.2"])
def test_written_shards_are_found_by_their_prefix(tmp_path, prefix):
    aiotfrec.write_shards(tmp_path / prefix, map(example, range(5)), 2)
    assert ids(f"{tmp_path / prefix}@2") == list(range(5))


@pytest.mark.parametrize("pattern", ["nothing", "nothing-*", "train@4", "train@0", "no/where/*", "empty"])
def test_no_match_names_the_pattern(folder, pattern):
    (folder / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match=re.escape(pattern)):
        ids([folder, folder / pattern])


def test_missing_shards_are_named(folder):
    (folder / "train-00001-of-00003").unlink()
    for files in (folder, folder / "train-*"):
        assert ids(refused(files, "lacks 1 of its shards (train-00001-of-00003)")) == [0, 2]
    with pytest.raises(FileNotFoundError, match="train-00001-of-00003"):
        ids(folder / "train@3")


def test_broken_links_and_pipes_are_not_passed_over(folder):
    (folder / "link").symlink_to(folder / "gone")
    with pytest.raises(FileNotFoundError, match="broken link"):
        ids(folder)
    os.mkfifo(folder / "pipe")
    with pytest.raises(aiotfrec.StorageError, match="pipe: not a regular file"):
        ids(folder / "pipe")


@pytest.mark.parametrize("files", [[], "", None, [3]])
def test_no_files(files):
    with pytest.raises(ValueError, match="files"):
        aiotfrec.records(files)
