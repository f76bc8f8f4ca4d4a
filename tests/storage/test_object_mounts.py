"""On an object store's mount each handle is read in order. Here a local disk is declared to be one."""

import errno
import os
import shutil
import threading
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

import aiotfrec
from aiotfrec import Limits, Shuffle, StorageError, stream
from aiotfrec._cli import _run
from aiotfrec._storage.local.mounts import ObjectMount, object_store_devices

from support import (
    ID,
    baseline,
    flat,
    flip,
    head_and_state,
    ids,
    is_back_to,
    make_files,
    offset_of,
    until_error,
    wait_until,
    write,
)

pytestmark = pytest.mark.usefixtures("no_backoff", "python_reads")
KIB, MIB = 1 << 10, 1 << 20
LIMITS = Limits(buffer_bytes=2 * MIB)
ALL = list(range(900))


class Handles:
    """Records, for each handle that is opened, the ranges that are read through it."""

    def __init__(self, monkeypatch):
        self.reads, self.most_at_once, self.fault = defaultdict(list), 0, lambda offset: None
        real_open, preadv, handle_of, busy = os.open, os.preadv, {}, set()

        def opened(path, *arguments, **keywords):
            fd = real_open(path, *arguments, **keywords)
            handle_of[fd] = object()
            return fd

        def read(fd, buffers, offset):
            self.reads[handle_of[fd]].append(entry := [offset, None])
            busy.add(threading.get_ident())
            self.most_at_once = max(self.most_at_once, len(busy))
            try:
                time.sleep(0.005)
                self.fault(offset)
                entry[1] = offset + preadv(fd, buffers, offset)
                return entry[1] - offset
            finally:
                busy.discard(threading.get_ident())

        monkeypatch.setattr(os, "open", opened)
        monkeypatch.setattr(os, "preadv", read)

    def each_was_read_in_order(self):
        return all(a[1] == b[0] for reads in self.reads.values() for a, b in pairwise(reads))

    def bytes(self):
        return sum(end - start for reads in self.reads.values() for start, end in reads)


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [400, 0, 3, 297, 200], padding=10_000, compression=["none"] * 4 + ["gzip"])


@pytest.fixture
def handles(tmp_path, monkeypatch, files):
    device = tmp_path.stat().st_dev
    monkeypatch.setattr(
        "aiotfrec._storage.local.backend.object_store_devices", lambda: {device: ObjectMount(256 * KIB, MIB)}
    )
    return Handles(monkeypatch)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"indexed": True},
        {"shuffle": Shuffle(window_bytes=MIB)},
        {"shuffle": Shuffle(window_bytes=MIB, run_bytes=1), "indexed": True},
        {"shuffle": Shuffle(window_bytes=MIB, run_bytes=MIB), "indexed": True},
    ],
    ids=["in order", "indexed", "shuffled", "blocks", "runs"],
)
@pytest.mark.parametrize(
    "limits", [LIMITS, Limits(buffer_bytes=256 * KIB, readers=1)], ids=["roomy", "tight"]
)
@pytest.mark.exhaustive
def test_each_handle_is_read_in_order_and_the_order_is_a_disks(files, monkeypatch, request, options, limits):
    aiotfrec.count(files)
    on_disk = stream(files, ID, epochs=2, **options)
    expected, before = flat(batch["id"].tolist() for batch in on_disk), baseline()
    handles = request.getfixturevalue("handles")
    aiotfrec.count(files)
    handles.reads.clear()
    assert ids(files, epochs=2, limits=limits, **options) == expected
    assert handles.each_was_read_in_order()
    assert handles.bytes() <= on_disk.stats().bytes
    wait_until(lambda: is_back_to(before))


def test_one_file_is_read_in_several_long_stripes_at_once(files, handles):
    assert ids(files[0], limits=LIMITS) == ALL[:400]
    assert handles.most_at_once >= 3
    assert 8 <= len(handles.reads) <= 16


def test_whole_data_set_jobs_read_in_order_too(files, handles):
    assert aiotfrec.count(files, limits=LIMITS) == 900
    assert "id" in aiotfrec.infer_features(files, limits=LIMITS).features
    assert _run(["verify", *map(str, files)]) == _run(["index", *map(str, files)]) == 0
    assert handles.each_was_read_in_order()


def test_indexing_takes_its_samples_from_the_bytes_that_pass(files, cache, request):
    files = files[:4]  # A small gzip file is read whole for its sample.

    def bound():
        return head_and_state(files, 1, indexed=True, limits=LIMITS)[1]["files"]

    on_disk, handles = bound(), request.getfixturevalue("handles")
    shutil.rmtree(cache)
    handles.reads.clear()
    aiotfrec.count(files, limits=LIMITS)
    assert handles.bytes() == sum(map(os.path.getsize, files))
    assert bound() == on_disk


def test_an_index_is_found_without_samples_and_a_stale_one_is_noticed(tmp_path, handles):
    (path,) = aiotfrec.write_shards(tmp_path / "data", [bytes(1000)] * 2000, 1, index=True)
    handles.reads.clear()
    assert (aiotfrec.count(path), len(handles.reads)) == (2000, 2)  # the sidecar, and one header
    write(Path(path), [bytes(15_984)] * 125 + [bytes(31_984)])
    assert os.path.getsize(path) == 2000 * 1016
    for cached in (False, True):
        handles.reads.clear()
        assert aiotfrec.count(path) == 126
        assert (handles.bytes() < 100_000) == cached


def test_a_transient_failure_is_retried_and_a_lasting_one_follows_the_records_before_it(files, handles):
    before, failures = baseline(), [errno.ESTALE] * 3

    def fault(offset):
        if offset > MIB and (failures or offset > 3 * MIB):
            raise OSError(failures.pop() if failures else errno.EIO, "injected")

    handles.fault = fault
    got, error = until_error(stream(files[0], ID, batch_size=1, limits=LIMITS), StorageError)
    assert flat(batch["id"].tolist() for batch in got) == ALL[: len(got)]
    assert 3 * MIB // 10_100 <= len(got) < 400
    assert (error.path, failures) == (str(files[0]), [])
    wait_until(lambda: is_back_to(before))


def test_damage_is_skipped_and_an_early_end_closes_every_handle(files, handles):
    before = baseline()
    flip(files[0], offset_of(150, 10_000) + 1)
    assert ids(files, on_corrupt="skip", limits=LIMITS) == [n for n in ALL if n != 150]
    assert ids(files, steps=1, limits=LIMITS) == ALL[:32]
    wait_until(lambda: is_back_to(before))


def test_mounts_are_known_by_their_type_their_source_or_the_environment(tmp_path, monkeypatch):
    (table := tmp_path / "mountinfo").write_text(
        "21 1 254:0 / / rw,relatime shared:1 - ext4 /dev/vda rw\n"
        "30 21 0:41 / /mnt/gcs rw,nosuid shared:7 master:2 - fuse.gcsfuse bucket rw,user_id=0\n"
        "31 21 0:42 / /mnt/s3 rw - fuse mountpoint-s3 rw\n"
        "32 21 0:43 / /mnt/ssh rw - fuse.sshfs rclone rw\n"
        "33 21 0:44 / /mnt/our\\040own rw - fuse.other  rw\n"
    )
    assert set(object_store_devices(str(table))) == {os.makedev(0, 41), os.makedev(0, 42)}
    monkeypatch.setenv("AIOTFREC_OBJECT_STORE_MOUNTS", "/elsewhere:/mnt/our own/")
    assert set(object_store_devices(str(table))) == {os.makedev(0, minor) for minor in (41, 42, 44)}
    assert not object_store_devices(str(tmp_path / "missing"))
