"""Writing on a FUSE mount that has the rules of Mountpoint for S3."""

import contextlib
import os
import subprocess
import sys

import pytest

import aiotfrec
from aiotfrec import DataLossError, TFRecordWriter, awrite_shards, write_shards
from aiotfrec._cli import _run

import emulators
from support import example, ids, make_files, wait_until

ROWS = [example(number, 30_000) for number in range(40)]


@pytest.fixture(scope="module")
def program(need, tmp_path_factory):
    need.loopback(), need.program("fusermount3"), need.program("cc"), need.program("pkg-config")
    return emulators.build_no_rename_fs(tmp_path_factory.mktemp("fuse"))


@pytest.fixture
def bucket(tmp_path):
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


@pytest.fixture
def mount(program, bucket, tmp_path):
    (target := tmp_path / "mount").mkdir()
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            emulators.no_rename_mount(program, bucket, target, **settings)
        )


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("options", [{"num_shards": 3}, {"max_bytes": 400_000, "compression": "gzip"}])
async def test_shards_and_sidecars_equal_local_ones(mount, bucket, tmp_path, options):
    folder = mount()
    write_shards(tmp_path / "disk/train", ROWS, index=True, **options)
    paths = write_shards(folder / "a/train", iter(ROWS), index=True, **options)
    await awrite_shards(folder / "b/train", ROWS, index=True, **options)
    assert content(bucket / "a") == content(bucket / "b") == content(tmp_path / "disk")
    assert ids(paths) == list(range(40))
    with pytest.raises(OSError, match="not implemented"):
        os.rename(paths[0], folder / "other")


def test_index_and_repair(mount, bucket):
    make_files(bucket, [5])
    folder = mount()
    assert _run(["index", str(folder)]) == 0
    assert _run(["repair", str(folder), "-o", str(folder / "new")]) == 0
    assert sorted(os.listdir(bucket)) == ["new", "part-000.tfrecord", "part-000.tfrecord.aioidx"]
    assert ids(folder / "new") == list(range(5))


def test_an_error_leaves_nothing(mount, bucket):
    folder = mount()
    with pytest.raises(TypeError):
        write_shards(folder / "train", [*ROWS, "text"], max_bytes=100_000)
    assert os.listdir(bucket) == []


def test_a_file_is_replaced_only_where_that_is_allowed(mount, bucket):
    (bucket / "data").write_bytes(b"old")
    with pytest.raises(PermissionError, match="allow-overwrite"), TFRecordWriter(mount() / "data") as writer:
        writer.write(ROWS[0])
    assert content(bucket) == {"data": b"old"}


def test_a_set_that_cannot_be_replaced_stays(mount, bucket):
    write_shards(bucket / "train", ROWS[:3], 3, index=True)
    old = content(bucket)
    with pytest.raises(PermissionError, match="allow-overwrite"):
        write_shards(mount() / "train", ROWS[3:6], 3)
    assert content(bucket) == old


@pytest.mark.parametrize("count", [1, 2])
def test_a_set_that_cannot_be_deleted_gets_no_second_one(mount, bucket, count):
    write_shards(bucket / "train", ROWS[:3], count)
    old = content(bucket)
    with pytest.raises(PermissionError, match="cannot be deleted"):
        write_shards(mount() / "train", ROWS[3:6], 3)
    assert content(bucket) == old


def test_a_set_is_replaced_by_one_with_another_number_of_shards(mount, bucket):
    folder = mount(ALLOW_CHANGES=1)
    for count in (2, 1, 3):
        write_shards(folder / "train", ROWS[:count], count, index=True)
        assert (ids(bucket), len(os.listdir(bucket))) == (list(range(count)), 2 * count)


def test_a_failed_rewrite_leaves_a_set_with_its_last_shard_missing(mount, bucket):
    write_shards(bucket / "train", ROWS[:3], 3)
    folder = mount(ALLOW_CHANGES=1, FAIL_AT=200_000)
    with pytest.raises(OSError, match="00001-of-00003"):
        write_shards(folder / "train", [ROWS[3], bytes(500_000), ROWS[5]], 3)
    assert os.listdir(bucket) == ["train-00001-of-00003.tfrecord"]
    assert ids(write_shards(folder / "train", ROWS[6:9], 3)) == [6, 7, 8]


def test_a_failed_copy_is_aborted(mount, bucket):
    (bucket / "old").write_bytes(b"old")
    folder = mount(ALLOW_CHANGES=1, FAIL_AT=200_000)
    for name in ("old", "new"):
        writer = TFRecordWriter(folder / name)
        writer.write(bytes(500_000))
        with pytest.raises(OSError, match=f"Input/output error.*{name}"):
            writer.close()
    with pytest.raises(OSError, match="00001-of-00002"):
        write_shards(folder / "train", [b"small", bytes(500_000)], 2)
    assert content(bucket) == {"old": b"old"}
    with TFRecordWriter(folder / "old") as writer:
        writer.write(ROWS[7])
    assert ids(bucket) == [7]


def test_a_kill_during_the_copy_leaves_a_file_that_reads_as_damaged(mount, bucket, tmp_path):
    folder = mount(STALL_AT=1)
    # Framed, each record fills 1 KiB, so a write of any round size would end between two.
    code = f"import aiotfrec; aiotfrec.write_shards({str(folder / 'train')!r}, [bytes(1008)] * 5000, 1)"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            wait_until(lambda: (tmp_path / "pending").exists() and (tmp_path / "pending").stat().st_size, 60)
        finally:
            process.kill()
            (tmp_path / "resume").touch()
    wait_until(lambda: os.listdir(bucket))
    with pytest.raises(DataLossError):
        list(aiotfrec.records(bucket))
