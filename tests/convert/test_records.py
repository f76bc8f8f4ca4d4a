import collections
import errno
import gzip
import itertools
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import tempfile
import tracemalloc
from contextlib import closing, suppress

import fsspec
import numpy as np
import pytest

import aiotfrec
from aiotfrec._dataset import shuffle
from aiotfrec._format.framing.frame_batch import FrameBatch, FrameRows
from aiotfrec._writing.scratch import scratch_folder

from support import baseline, flat, flip, framed, is_back_to, write

PAYLOADS = [b"", *(b"%d," % number * (number % 40 + 1) for number in range(298)), b"\xff" * 70_000]


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for number, compression in enumerate(["none", "gzip", "zlib"]):
        write(tmp_path / f"in/part-{number}.tfrecord", PAYLOADS[100 * number :][:100], compression)


def read(files):
    return flat(aiotfrec.records(files))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def batch_of(payloads):
    return FrameBatch(memoryview(framed(*payloads)), np.cumsum([0] + [len(each) + 16 for each in payloads]))


def shuffled(batches, seed):
    with closing(shuffle.Shuffler(FrameRows(), seed, ".")) as shuffler:
        for batch in batches:
            shuffler.add(batch)
        for data, offsets in shuffler.shuffled():
            yield from (bytes(data[start + 12 : end - 4]) for start, end in itertools.pairwise(offsets))


def test_a_target_with_a_suffix_is_that_file(convert, tmp_path):
    before = baseline()
    assert convert("in new/all.tfrecord.gz --index") == "Wrote 300 records to new/all.tfrecord.gz\n"
    assert gzip.decompress((tmp_path / "new/all.tfrecord.gz").read_bytes()) == framed(*PAYLOADS)
    assert len(os.listdir("new")) == 2 and aiotfrec.count("new") == 300
    assert is_back_to(before)


@pytest.mark.parametrize(
    ("options", "first", "counts"),
    [
        ("", "t-00000-of-00001.tfrecord", [300]),
        (" --shards 4 --compression gzip", "t-00000-of-00004.tfrecord.gz", [75] * 4),
        (".tfrecord --shards 3 --index", "t-00000-of-00003.tfrecord", [100] * 3),
        (" --max-bytes 50000", "t-00000-of-00002.tfrecord", [299, 1]),
    ],
)
def test_sets(convert, options, first, counts):
    for _ in range(2):  # A set replaces itself.
        report = json.loads(convert(f"in/part-* out/t{options} --json"))
        assert (report["records"], report["files"][0]) == (300, f"out/{first}")
        assert [aiotfrec.count(path) for path in report["files"]] == counts
        assert read("out") == PAYLOADS


@pytest.mark.parametrize("options", ["", "--shards 2", "--shuffle 1", "--shuffle 1 --shards 2 --index"])
def test_an_empty_source(convert, tmp_path, options):
    (tmp_path / "empty").touch()
    assert "Wrote 0 records" in convert(f"empty out/t.tfrecord {options}")
    assert read("out") == []


@pytest.mark.parametrize("options", ["", "--shards 2", "--max-bytes 1000", "--shuffle 1"])
def test_damage_publishes_nothing(convert, tmp_path, options):
    flip(write(tmp_path / "in/part-3.tfrecord", [b"abc", b"def"]), -6)
    assert "part-3.tfrecord, record 1" in convert(f"in out/t.tfrecord {options}", status=1)
    assert contents(tmp_path / "out") == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in", "Missing argument 'TARGET'"),
        ("missing out", "No such file"),
        ("in/part-0.tfrecord in/part-1.tfrecord", "--force"),
        ("in/part-0.tfrecord in/part-1.tfrecord in/part-2.tfrecord", "--force"),
        ("in/part-0.tfrecord in/part-1.tfrecord in/part-2.tfrecord --shards 2", "--force"),
        ("in in/part-1.tfrecord --force", "part of SOURCE"),
        ("in link.tfrecord --force", "part of SOURCE"),
        ("set ./set/t --shards 1", "part of SOURCE"),
        ("set/t@1 set/t.tfrecord --shards 5", "part of SOURCE"),
        ("in notes.txt --force", "not a TFRecord file"),
        ("in notes.gz --force", "not a TFRecord file"),
        ("in notes --shards 1", "not a TFRecord file"),
        ("in notes.parquet --force", "not a Parquet file"),
        ("in set", "set/train"),
        ("in new/", "new/train"),
        ("in out --shards 2 --max-bytes 9", "not both"),
        ("in out.gz --compression zlib", "means gzip"),
        ("in out --compression zstd", "TFRecord has no zstd"),
        ("in out.zst", "cannot be compressed as .zst"),
        ("in out --text a", "--text is only"),
        ("in out --shuffle 1 --scratch missing", "--scratch"),
        ("in out.parquet --index", "for TFRecord"),
        ("in out.parquet --shards 2", "for TFRecord"),
        ("in out.parquet --compression zlib", "Parquet has no zlib"),
        ("in out.parquet.gz", "compressed inside"),
        ("in notes.parquet out", "mixes Parquet"),
    ],
)
def test_a_wrong_call_changes_nothing(convert, tmp_path, line, message):
    aiotfrec.write_shards("set/t", [b"a"])
    os.symlink("in/part-0.tfrecord", "link.tfrecord")
    for name in ("notes.txt", "notes.parquet", "notes-00000-of-00001.tfrecord"):
        (tmp_path / name).write_text("Some notes that took a day")
    (tmp_path / "notes.gz").write_bytes(gzip.compress(b"Some notes that took a day"))
    before = contents(tmp_path)
    assert message in convert(line, status=2)
    assert contents(tmp_path) == before


def test_replacing_a_file(convert):
    convert("in/part-0.tfrecord all.tfrecord.gz")
    convert("in all.tfrecord.gz")  # No shell makes these two names from one pattern.
    assert read("all.tfrecord.gz") == PAYLOADS
    convert("in/part-0.tfrecord all.tfrecord.gz --force")
    assert read("all.tfrecord.gz") == PAYLOADS[:100]


@pytest.mark.parametrize(
    "line",
    ["in in/new --shards 2", "in/ ./in/all.tfrecord --force", "in/*.tfrecord in/new", "in in/a.parquet"],
)
def test_a_target_inside_the_source(convert, tmp_path, line):
    before = contents(tmp_path)
    assert "each record twice" in convert(line, status=2)
    assert contents(tmp_path) == before
    convert("in/part-* in/new --shards 2")
    assert read("in/new-*") == PAYLOADS


def test_a_prefix_names_one_set(convert):
    convert("in out/t --shards 2 --index")
    assert "A prefix names one set" in convert("in out/t.gz --shards 3 --force", status=2)
    convert("in out/t --shards 3")
    assert read("out") == PAYLOADS and len(os.listdir("out")) == 3


def test_urls(convert, tmp_path):
    url = f"memory://{tmp_path.name}"
    convert(f"in {url}/a/t --shards 2")
    convert(f"{url}/a {url}/b.tfrecord --shuffle 3")
    assert "part of SOURCE" in convert(f"{url}/a {url}/a/t --shards 2", status=2)
    assert read(f"{url}/b.tfrecord") == list(shuffled([batch_of(PAYLOADS)], 3))
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_scratch_files_stay_out_of_tmp(monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    assert [scratch_folder(path) for path in ("in/t", "t", "memory://a/t")] == ["in", ".", "/var/tmp"]


def test_a_full_scratch_disk_is_named(convert, monkeypatch, tmp_path):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shuffle, "_MEMORY_BYTES", 1)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    assert "in: No space left on device (for a scratch" in convert(
        "in out/t --shuffle 1 --scratch in", status=2
    )
    assert contents(tmp_path / "out") == {}


def test_a_seed_gives_one_order(convert, monkeypatch):
    convert("in out/t --shuffle 7 --shards 3")
    expected = read("out")
    assert expected != PAYLOADS and sorted(expected) == sorted(PAYLOADS)
    assert [PAYLOADS.index(payload) for payload in expected[:5]] == [
        119,
        112,
        13,
        267,
        105,
    ]  # in every version
    assert list(shuffled([batch_of(PAYLOADS)], 8)) != expected
    for memory_bytes, step in [(1, 1), (1, 64), (3000, 7), (50_000, 1), (1 << 30, 300)]:
        monkeypatch.setattr(shuffle, "_MEMORY_BYTES", memory_bytes)
        batches = [batch_of(PAYLOADS[start : start + step]) for start in range(0, 300, step)]
        assert list(shuffled(batches, 7)) == expected


def test_every_order_is_equally_likely():
    batch = batch_of([b"a", b"b", b"c", b"d"])
    seen = collections.Counter(tuple(shuffled([batch], seed)) for seed in range(2400))
    assert len(seen) == 24
    assert sum((count - 100) ** 2 / 100 for count in seen.values()) < 50  # chi-squared at p = 0.001


def test_a_shuffle_through_scratch_files_mixes_all_of_the_data(monkeypatch):
    monkeypatch.setattr(shuffle, "_MEMORY_BYTES", 400_000)
    batches = [batch_of([b"%d" % n for n in range(start, start + 2000)]) for start in range(0, 40_000, 2000)]
    order = np.array(list(map(int, shuffled(batches, 0))))
    assert sorted(order) == list(range(40_000))
    # Where a record lands depends neither on where it was, nor on its neighbour before or after.
    places = order.argsort()
    for pair in ((np.arange(40_000), order), (order[::2], order[1::2]), (places[::2], places[1::2])):
        cells = np.histogram2d(*pair, bins=10)[0]
        assert ((cells - cells.mean()) ** 2 / cells.mean()).sum() < 127  # chi-squared at p = 0.001


@pytest.mark.parametrize(("record_bytes", "records"), [(0, 15_000), (1000, 450), (1_200_000, 1)])
@pytest.mark.exhaustive
def test_memory_and_descriptors_are_bounded(monkeypatch, record_bytes, records):
    monkeypatch.setattr(shuffle, "_MEMORY_BYTES", 1 << 20)
    batch = batch_of([bytes(record_bytes)] * records)
    repeats, descriptors, total = 8_000_000 // FrameRows().size(batch), len(os.listdir("/dev/fd")), 0
    tracemalloc.start()
    try:
        with closing(shuffle.Shuffler(FrameRows(), 0, ".")) as shuffler:
            for _ in range(repeats):
                shuffler.add(FrameBatch(memoryview(bytes(batch.data)), batch.offsets.copy()))
            for piece in shuffler.shuffled():
                total += len(piece.frames)
                assert len(os.listdir("/dev/fd")) <= descriptors + 3
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert total == repeats * len(batch.data)


def test_few_descriptors_are_enough():
    limit = resource.RLIMIT_NOFILE, (32, 32)
    code = f"import resource; resource.setrlimit{limit}; {SPILLING}; main()"
    subprocess.run(
        [sys.executable, "-c", code, "convert", "in", "out/t", "--shuffle=1", "--shards=60"], check=True
    )
    assert sorted(read("out")) == sorted(PAYLOADS)


SPILLING = (
    "from aiotfrec._cli import main; from aiotfrec._dataset import shuffle; shuffle._MEMORY_BYTES = 20_000"
)
# Forks a conversion for each line of input, which is killed at that file operation, counting from 1.
KILLER = f"""
import os, signal, sys
{SPILLING}
for line in sys.stdin:
    left = int(line)
    if not (child := os.fork()):
        def count(event, arguments):
            global left
            if event in ("open", "os.rename", "os.remove") and "out" in str(arguments[0]).split("/"):
                left -= 1
                if not left:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count)
        sys.stdout = open(os.devnull, "w")
        main()
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.parametrize("layout", ["--shards=3", "--max-bytes=20000"])
@pytest.mark.exhaustive
def test_a_kill_at_any_point_leaves_no_set_that_looks_whole(convert, tmp_path, layout):
    old, new = (list(shuffled([batch_of(PAYLOADS)], seed)) for seed in (1, 2))
    command = [sys.executable, "-c", KILLER, "convert", "in", "out/t", layout, "--shuffle=2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killer:
        for point in itertools.count(1):
            for path in tmp_path.glob("out/*-of-*"):
                path.unlink()
            convert(f"in out/t {layout} --shuffle 1")
            print(point, file=killer.stdin, flush=True)
            if (status := int(killer.stdout.readline())) == 0:
                break
            assert status == -signal.SIGKILL
            shards = sorted(map(str, tmp_path.glob("out/t-*")))
            looks_whole = any(f"-of-{len(shards):05d}" in shard for shard in shards)
            assert not looks_whole or read(shards) in (old, new), point
            assert all(name.startswith("t-") or name.endswith(".unfinished") for name in os.listdir("out"))
    assert point > 6 and read("out") == new


def test_progress_shows_on_a_terminal():
    code = f"{SPILLING}; from aiotfrec._cli import output; output._QUIET_SECONDS = 0; main()"
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", code, "convert", "in", "out/t", "--shuffle=1"]
    with (
        subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}),
        open(ours, "rb", 0) as terminal,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # Linux ends a terminal with EIO.
            while piece := terminal.read(4096):
                shown += piece
    assert b"Shuffling" in shown and b"Writing" in shown
