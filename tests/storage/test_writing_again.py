"""Writing a set of shards over an older one."""

import asyncio
import contextlib
import gc
import importlib
import itertools
import os
import stat
import sys
from pathlib import Path

import fsspec
import pytest

import aiotfrec
from aiotfrec import DataLossError, write_shards
from aiotfrec._format.framing.index import parse_index, sample_digest
from aiotfrec._writing.atomic import AtomicFile, LocalDestination
from aiotfrec._writing.no_rename import _try_rename

from support import framed, ids, python

OLD, NEW = ([aiotfrec.encode_example({"id": first + n}) for n in range(3)] for first in (0, 10))


def shards_in(folder):
    return {path.read_bytes(): path for path in folder.glob("train-*.tfrecord")}


@pytest.mark.parametrize(
    ("place", "count"), [("disk", 3), ("mount", 3), ("url", 3), ("store", 3), ("mount", 2), ("store", 1)]
)
@pytest.mark.exhaustive
def test_no_kill_or_error_mixes_two_sets(tmp_path, place, count):
    python(Path(__file__).with_name("rewrite_with_faults.py"), tmp_path, place, count)
    old, new, seen = set(map(framed, OLD)), set(map(framed, NEW[:count])), set()
    for folder in tmp_path.iterdir():
        shards = shards_in(folder)
        assert shards, folder
        if not (shards.keys() <= old or shards.keys() <= new):
            assert (count != 3, len(shards)) == (True, 2), folder  # One of each, under different names.
        for data, path in shards.items():
            if (sidecar := Path(f"{path}.aioidx")).exists():
                assert parse_index(sidecar.read_bytes(), len(data), sample_digest([data])), sidecar
        if (folder / "_FAILED").exists():
            assert shards.keys() == old, folder
            assert len(list(folder.glob("*.aioidx"))) == 3, folder
        elif folder.name.endswith("-0"):
            assert shards.keys() == new, folder
        if shards.keys() != new:
            assert old <= shards.keys() | {path.read_bytes() for path in folder.glob(".*.old.unfinished")}
        seen.add((len(shards), shards.keys() <= old))
    assert seen >= {(1, True), (2, True), (3, True)} | {(number + 1, False) for number in range(count)}


@pytest.fixture(params=["disk", "memory"])
def url(request, tmp_path):
    yield str(tmp_path) if request.param == "disk" else f"memory://{tmp_path}"
    with contextlib.suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm(str(tmp_path), recursive=True)


def content(url):
    fs, folder = fsspec.url_to_fs(url)
    return {os.path.basename(path): fs.cat_file(path) for path in fs.find(folder)}


def put(url, *names):
    fs, folder = fsspec.url_to_fs(url)
    fs.pipe({f"{folder}/{name}": b"other" for name in names})


def with_awrite_shards(*arguments):
    return asyncio.run(aiotfrec.awrite_shards(*arguments))


def with_arrow(prefix, rows, count):
    table = pytest.importorskip("pyarrow").table({"id": [10, 11, 12]})
    return importlib.import_module("aiotfrec.arrow").write(prefix, table, num_shards=count)


every_writer = pytest.mark.parametrize("write", [write_shards, with_awrite_shards, with_arrow])


@every_writer
@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
def test_a_set_replaces_the_old_one_of_its_prefix_and_nothing_else(url, caplog, write, before, after):
    others = [
        *(
            f"{stem}00000-of-00002.tfrecord"
            for stem in ("t[1]_", "t[1]-more-", "t1-", "at[1]-", "t[1]-0-of-1-")
        ),
        *("t[1].tfrecord", "t[1]-00000-of-00002.tfrecord.idx", "t[1]-00000-of-00002.json"),
    ]
    write_shards(f"{url}/t[1]", OLD, before, index=True)
    put(url, *others, "t[1]-5-of-7.tfrecord", "t[1]-00000-of-00009.tfrecord.aioidx")
    paths = write(f"{url}/t[1]", NEW, after)
    assert content(url).keys() == {*others, *map(os.path.basename, paths)}
    assert (ids(paths), caplog.text) == ([10, 11, 12], "")


@every_writer
@pytest.mark.parametrize("suffix", [".tfrecord.gz", ".tfrecords", ".parquet", ""])
def test_a_set_with_another_suffix_is_refused_before_any_row_is_taken(url, write, suffix):
    put(url, name := f"train-00000-of-00002{suffix}")
    with pytest.raises(FileExistsError, match=f"choose another prefix.*{name}"):
        write(f"{url}/train", map(pytest.fail, ["A row was taken."]), 2)
    assert content(url) == {name: b"other"}


def test_a_set_with_another_suffix_that_appears_meanwhile_is_refused(url):
    def rows():
        yield NEW[0]
        write_shards(f"{url}/train.gz", OLD, 2)

    with pytest.raises(FileExistsError):
        write_shards(f"{url}/train", rows())
    assert (ids(url), len(content(url))) == ([0, 1, 2], 2)


def test_a_set_can_be_its_own_source(url):
    write_shards(f"{url}/train", OLD, 2)
    write_shards(f"{url}/train", itertools.chain.from_iterable(aiotfrec.records(url)), 3)
    assert (ids(url), len(content(url))) == ([0, 1, 2], 3)


def interrupt_at(point):
    """Raise KeyboardInterrupt at a line of the writers, counted as they run. The result empties then."""
    lines, left = itertools.count(), [point]

    def trace(frame, event, _):
        if "aiotfrec/_writ" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == point:
            left.pop()
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    return left


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.exhaustive
def test_ctrl_c_at_any_line_leaves_one_set_and_no_hidden_file(url, monkeypatch, count):
    monkeypatch.setattr(os, "fsync", int)
    write_shards(f"{url}/train", NEW[:count], count, index=True)
    new, tracer = content(url), sys.gettrace()
    write_shards(f"{url}/train", OLD[:2], 2, index=True)
    old = content(url)

    def interrupted_write(point):
        """A tracer that raises can leave an exception as being handled. A generator keeps that to itself."""
        left = interrupt_at(point)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                write_shards(f"{url}/train", NEW[:count], max_bytes=1, index=True)
        finally:
            sys.settrace(tracer)
        yield left

    for point in itertools.count(count, 11 if "://" in url else 3):
        _try_rename.cache_clear()
        (left,) = interrupted_write(point)
        now = content(url)
        assert now in (old, new), point
        assert "://" in url or len(os.listdir(url)) == len(now), point
        if left:
            break
        if now == new:
            write_shards(f"{url}/train", OLD[:2], 2, index=True)
    assert point > 500
    gc.collect()


@pytest.mark.parametrize("again", range(12))
def test_a_second_ctrl_c_does_not_stop_the_clean_up(tmp_path, monkeypatch, again):
    def interrupting(real):
        def call(*paths):
            real(*paths)
            if presses or paths[-1].endswith("00001-of-00003.tfrecord"):
                presses.append(len(presses) in (0, again + 1))
                if presses[-1]:
                    raise KeyboardInterrupt

        return call

    write_shards(tmp_path / "train", OLD, 2, index=True)
    old, presses = content(tmp_path), []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(os, "replace", interrupting(os.replace))
        patch.setattr(os, "unlink", interrupting(os.unlink))
        write_shards(tmp_path / "train", NEW, 3, index=True)
    assert content(tmp_path) == old


def test_a_rewrite_keeps_permissions_and_leaves_no_backup(tmp_path):
    paths = write_shards(tmp_path / "train", OLD, 3, index=True)
    for path in paths:
        os.chmod(path, 0o640)
    assert write_shards(tmp_path / "train", NEW, max_bytes=1) == paths
    assert sorted(map(str, tmp_path.iterdir())) == paths
    assert {stat.S_IMODE(os.stat(path).st_mode) for path in paths} == {0o640}
    assert ids(paths) == [10, 11, 12]


def test_a_folder_in_the_way_is_found_before_anything_is_replaced(tmp_path):
    *kept, last = write_shards(tmp_path / "train", OLD, 3)
    os.unlink(last)
    os.mkdir(last)
    with pytest.raises(IsADirectoryError, match="00002-of-00003"):
        write_shards(tmp_path / "train", NEW, max_bytes=1)
    assert (ids(kept), len(os.listdir(tmp_path))) == ([0, 1], 3)


def refuse(*_):
    raise PermissionError


def test_a_login_that_can_only_write_marks_the_set_as_damaged(tmp_path, monkeypatch):
    paths = write_shards(tmp_path / "train", OLD, 3)
    for name in ("names", "back_up", "remove"):
        monkeypatch.setattr(LocalDestination, name, refuse)

    def publish(self, sample=(), real=AtomicFile.publish):
        if self._path == paths[1]:
            with pytest.raises(DataLossError, match="00002-of-00003"):
                list(aiotfrec.records(paths))
            checked.append(self)
        return real(self, sample)

    checked = []
    monkeypatch.setattr(AtomicFile, "publish", publish)
    assert ids(write_shards(tmp_path / "train", NEW, 3)) == [10, 11, 12]
    assert checked
