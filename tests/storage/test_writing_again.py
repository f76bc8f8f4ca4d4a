"""Writing a set of shards over an older one."""

import os
import stat
from pathlib import Path

import pytest

import aiotfrec
from aiotfrec import DataLossError, write_shards
from aiotfrec._format.framing.index import parse_index, sample_digest
from aiotfrec._writing.atomic import AtomicFile, LocalDestination

from support import framed, ids, python

OLD, NEW = ([aiotfrec.encode_example({"id": first + n}) for n in range(3)] for first in (0, 10))


def shards_in(folder):
    return {path.read_bytes(): path for path in folder.glob("train-*.tfrecord")}


@pytest.mark.parametrize("place", ["disk", "url", "store"])
def test_no_kill_or_error_mixes_two_sets(tmp_path, place):
    python(str(Path(__file__).with_name("rewrite_with_faults.py")), str(tmp_path), place)
    old, new, seen = set(map(framed, OLD)), set(map(framed, NEW)), set()
    for folder in tmp_path.iterdir():
        shards = shards_in(folder)
        assert shards.keys() <= old or shards.keys() <= new, folder
        assert shards or place == "url", folder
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
    assert seen >= {(count, is_old) for count in (1, 2, 3) for is_old in (True, False)}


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
