"""`cache=`: each byte is fetched once, and nothing that happens to the folder changes the records."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest
from bucket import fetched, serving, urls_of

import aiotfrec
from aiotfrec import Cache, DataLossError, Limits, Mix, Shard, Shuffle, Source, stream
from aiotfrec._cli import _run
from aiotfrec._storage.pieces import PieceFolder

import slowstore
from support import ID, example, flat, flip, ids, make_files, offset_of, wait_until, write

ALL = list(range(900))
SMALL = Limits(buffer_bytes=2 << 20)
SHUFFLE = Shuffle(window_bytes=1 << 20)
RANK = """
import json, sys, aiotfrec
urls, folder, rank, epochs = json.loads(sys.argv[1])
options = {"shuffle": True, "shard": aiotfrec.Shard(rank, 4, False), "epochs": epochs, "cache": folder}
batches = aiotfrec.stream(urls, {"id": aiotfrec.FixedLenFeature((), "int64")}, **options)
print(json.dumps([number for batch in batches for number in batch["id"].tolist()]))
"""


@pytest.fixture
def files(tmp_path):
    (tmp_path / "bucket").mkdir()
    kinds = ["none"] * 4 + ["gzip"]
    return make_files(tmp_path / "bucket", [400, 0, 3, 297, 200], padding=10_000, compression=kinds)


@pytest.fixture
def urls(store, files):
    return urls_of(store, files)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kept" / "here"


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


def pieces(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("limits", [None, SMALL], ids=["roomy", "tight"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": SHUFFLE},
        {"shuffle": SHUFFLE, "indexed": True},
        {"shuffle": Shuffle(window_bytes=1 << 20, run_bytes=1), "indexed": True},
        {"shuffle": True, "filter": lambda batch: batch["id"] % 2 == 0},
    ],
    ids=["in order", "shuffled", "indexed", "blocks", "rows"],
)
def test_three_epochs_and_the_index_fetch_the_files_once(store, files, urls, folder, options, limits):
    with stream(urls, ID, epochs=3, cache=folder, limits=limits, **options) as batches:
        got = flat(batch["id"].tolist() for batch in batches)
    size, stats = size_of(files), batches.stats()
    assert size <= stats.bytes <= fetched(store) <= 1.02 * size
    assert stats.cached_bytes >= 2 * size
    assert ids(urls, epochs=3, cache=folder, **options) == got
    assert fetched(store) <= len(urls)
    assert ids(urls, epochs=3, **options) == got


def test_pieces_of_any_shape_serve_reads_of_any_other(store, files, urls, folder, monkeypatch):
    monkeypatch.setattr("aiotfrec._storage.pieces.STRETCH_BYTES", 300_001)
    urls, size = urls[:4], size_of(files[:4])
    aiotfrec.count(urls)
    fetched(store)
    for seed in range(4):
        options = {"shuffle": Shuffle(seed, run_bytes=1), "shard": Shard(seed, 5)}
        assert ids(urls, cache=folder, **options) == ids(files[:4], **options)
    assert fetched(store) < size
    assert ids(urls, cache=folder, limits=Limits(buffer_bytes=700_000)) == ALL[:700]
    fetched(store)
    assert ids(urls, cache=folder) == ALL[:700]
    assert fetched(store) <= len(urls)


def test_every_reading_function_takes_it(store, files, urls, tmp_path):
    def take(folder):
        with aiotfrec.open_indexed(urls, ID, cache=folder) as data:
            assert data.take([899, 5])["id"].tolist() == [899, 5]

    readers = [
        take,
        lambda folder: aiotfrec.count(urls, cache=folder),
        lambda folder: aiotfrec.infer_features(urls, cache=folder),
        lambda folder: list(aiotfrec.records(urls, cache=os.fsencode(folder))),
        lambda folder: ids(Mix({"a": Source(urls, cache=Cache(folder)), "b": Source(files)})),
        lambda folder: _run(["count", "--cache", str(folder), *urls]),
    ]
    for number, read in enumerate(readers):
        shutil.rmtree(os.environ["AIOTFREC_CACHE_DIR"], ignore_errors=True)
        read(folder := tmp_path / str(number))
        fetched(store)
        assert ids(urls, cache=folder) == ALL
        assert fetched(store) <= len(urls), number


def cut(path, chance):
    path.write_bytes(path.read_bytes()[: chance.randrange(path.stat().st_size)])


HARMS = {
    "a bit": lambda path, chance: flip(path, chance.randrange(path.stat().st_size)),
    "the first byte": lambda path, _: flip(path, 0),
    "the last byte": lambda path, _: flip(path, -1),
    "zeros": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "cut": cut,
    "deleted": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    "options", [{}, {"on_corrupt": "skip"}, {"shuffle": SHUFFLE, "indexed": True, "on_corrupt": "skip"}]
)
@pytest.mark.exhaustive
def test_damaged_pieces_are_fetched_again(store, urls, folder, cache, harm, options):
    expected, chance = ids(urls, cache=folder, limits=SMALL, **options), random.Random(harm)
    for share in (1, 0.2):
        for path in pieces(folder):
            if chance.random() < share:
                HARMS[harm](path, chance)
        shutil.rmtree(cache, ignore_errors=True)
        with stream(urls, ID, cache=folder, limits=SMALL, **options) as batches:
            assert flat(batch["id"].tolist() for batch in batches) == expected
        assert batches.stats().skipped == 0
    assert ids(urls, cache=folder, limits=SMALL, **options) == expected
    fetched(store)
    assert ids(urls, cache=folder, limits=SMALL, **options) == expected
    assert fetched(store) <= len(urls)


@pytest.mark.skipif(aiotfrec.backend != "native", reason="only the native back end has jobs")
@pytest.mark.parametrize("padding", [1000, 70_000])
@pytest.mark.parametrize(
    "options", [{}, {"indexed": True}, {"shuffle": SHUFFLE}, {"shuffle": SHUFFLE, "indexed": True}]
)
@pytest.mark.exhaustive
def test_jobs_read_the_pieces_and_give_back_what_is_missing_or_damaged(
    tmp_path, folder, monkeypatch, options, padding
):
    monkeypatch.setattr("aiotfrec._storage.pieces.STRETCH_BYTES", 1_000_003)
    paths, loads, load = make_files(tmp_path, [5_000_000 // padding] * 2, padding), [], PieceFolder.load
    monkeypatch.setattr(PieceFolder, "load", lambda *call: loads.append(len(call[3])) or load(*call))
    with serving(tmp_path) as store:

        def read(**cached):
            source = stream(urls_of(store, paths), epochs=4, limits=SMALL, **options, **cached)
            return [(batch["id"].tolist(), list(batch["padding"])) for batch in source], source.stats()

        expected, _ = read()
        assert read(cache=folder)[0] == expected
        loads.clear()
        got, stats = read(cache=folder)
        assert (got, stats.bytes) == (expected, 0)
        assert sum(loads) < stats.cached_bytes / 2
        chance = random.Random(0)
        for harm, path in zip(HARMS.values(), chance.sample(pieces(folder), len(HARMS)), strict=True):
            harm(path, chance)
        assert read(cache=folder)[0] == expected


def test_damage_in_storage_is_still_reported(files, urls, folder):
    flip(files[0], offset_of(200, 10_000) + 500)
    for _ in range(2):
        with pytest.raises(DataLossError, match="record 200"):
            ids(urls, cache=folder)
        assert ids(urls, cache=folder, on_corrupt="skip") == ALL[:200] + ALL[201:]


def test_a_new_version_takes_the_old_ones_place(files, urls, folder):
    for first in (0, 1, 2):
        write(files[0], [example(number, 10_000) for number in range(first + 200, first + 500)])
        assert ids(urls[0], cache=folder) == list(range(first + 200, first + 500))
        assert size_of(pieces(folder)) == size_of(files[:1])


def test_a_file_without_a_version_is_not_kept(files, folder):
    class Nameless(slowstore.Handler):
        def send_header(self, name, value):
            if name not in ("ETag", "Last-Modified", "x-goog-generation"):
                super().send_header(name, value)

    with serving(files[0].parent, Nameless) as store:
        assert ids(urls_of(store, files), cache=folder) == ALL
    assert pieces(folder) == []


def test_a_mount_is_kept_and_the_caches_own_disk_is_not(files, folder, monkeypatch):
    assert ids(files, cache=folder) == ALL
    assert pieces(folder) == []
    monkeypatch.setattr("aiotfrec._storage.pieces.PieceFolder.open", lambda _: 0)  # another device
    assert ids(files, cache=folder) == ALL
    with stream(files, ID, cache=folder) as batches:
        assert flat(batch["id"].tolist() for batch in batches) == ALL
    assert (batches.stats().bytes, batches.stats().cached_bytes) == (0, size_of(files))
    times = files[2].stat().st_atime_ns, files[2].stat().st_mtime_ns
    os.utime(write(files[2], [example(number, 10_000) for number in (402, 401, 400)]), ns=times)
    assert ids(files[2], cache=folder) == [402, 401, 400]


def test_max_bytes_keeps_the_first_bytes_that_fit(store, files, urls, folder):
    for _ in range(2):
        assert ids(urls, cache=Cache(folder, 3_000_000), limits=SMALL, epochs=2) == ALL * 2
        assert 2_700_000 < size_of(kept := pieces(folder)) <= 3_000_000
        fetched(store)
        assert ids(urls, cache=Cache(folder, 3_000_000), limits=SMALL) == ALL
        assert fetched(store) < size_of(files) - 2_700_000
        assert set(pieces(folder)) >= set(kept)
        for path in folder.glob("*/"):  # Room that was made by hand is used again.
            if path.is_dir():
                shutil.rmtree(path)


def test_a_tenth_of_the_disk_is_left(urls, folder, monkeypatch, caplog):
    usage = shutil.disk_usage(folder.parents[1])

    def shrinking(_):
        used = size_of(path for path in pieces(folder) if not path.suffix)
        return usage._replace(total=20_000_000, used=16_000_000 + used, free=4_000_000 - used)

    monkeypatch.setattr(shutil, "disk_usage", shrinking)
    assert ids(urls, cache=folder, limits=Limits(buffer_bytes=1 << 20, readers=1)) == ALL
    assert 1_800_000 < size_of(pieces(folder)) < 2_400_000
    assert caplog.text.count("only a tenth of its disk is left") == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EIO])
@pytest.mark.parametrize("call", ["mkdir", "rename"])
def test_a_failing_disk_costs_only_time(urls, folder, monkeypatch, caplog, call, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, call, fail)
    assert ids(urls, cache=folder, epochs=2) == ALL * 2
    assert pieces(folder) == []
    assert caplog.text.count(os.strerror(code)) == 1


def test_the_folder_may_be_deleted_at_any_time(urls, folder):
    got = []
    for batch in stream(urls, ID, cache=folder, limits=SMALL, epochs=2):
        got += batch["id"].tolist()
        shutil.rmtree(folder, ignore_errors=True)
    assert got == ALL * 2


@pytest.mark.exhaustive
def test_four_processes_share_it_and_kills_leave_nothing_that_matters(store, files, urls, folder):
    def start(rank, epochs):
        call = [sys.executable, "-c", RANK, json.dumps([urls, str(folder), rank, epochs])]
        return subprocess.Popen(call, stdout=subprocess.PIPE)

    store.bytes_per_second = 2e6
    for count in (1, 2):
        with start(count, None) as process:
            wait_until(lambda count=count: len(pieces(folder)) >= count)
            process.send_signal(signal.SIGKILL)
    piece = next(path for path in pieces(folder) if not path.suffix)
    piece.rename(unfinished := piece.with_suffix(".0a1b2c3d"))
    store.bytes_per_second = 1e12
    fetched(store)
    ranks = [start(rank, 3) for rank in range(4)]
    assert sorted(flat(json.loads(process.communicate()[0]) for process in ranks)) == sorted(ALL * 3)
    assert fetched(store) <= 1.1 * size_of(files)
    assert not unfinished.exists()


def test_only_its_owner_can_read_it_and_it_holds_no_login(urls, folder):
    assert ids(f"{urls[0]}?signature=hush", cache=Cache(folder, 1 << 30)) == ALL[:400]
    for path in (folder, *folder.rglob("*")):
        assert not path.stat().st_mode & 0o077
        assert "hush" not in path.name
        assert path.is_dir() or b"hush" not in path.read_bytes()


def test_what_is_no_cache_is_refused(files, urls):
    with pytest.raises(ValueError, match=r"needs a folder of its own, but .* holds 'part-00"):
        ids(urls, cache=files[0].parent)
    with pytest.raises(ValueError, match="is a file"):
        ids(urls, cache=files[0])
    for wrong in (True, "", "s3://bucket/cache"):
        with pytest.raises(ValueError, match="cache must be a folder on a local disk"):
            stream(urls, cache=wrong)
    with pytest.raises(ValueError, match="max_bytes must be at least 0"):
        Cache("folder", -1)
