import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import aiotfrec
from aiotfrec import AsyncShardWriter, ShardWriter

from support import baseline, example, ids, is_back_to, python, wait_until


def shards(folder):
    return [ids(path) for path in sorted(folder.glob("[!.]*"))]


@pytest.mark.parametrize("limit", [{"max_records": 2}, {"max_bytes": 2 * (len(example(0)) + 16) - 1}])
def test_a_shard_appears_as_soon_as_it_is_full(tmp_path, limit):
    folder = tmp_path / "new/folder"
    with ShardWriter(folder / "games.tfrecord.gz", **limit) as writer:
        for number, count in enumerate([0, 1, 1, 2, 2]):
            writer.write(example(number))
            assert len(shards(folder)) == count
        writer.flush()
        writer.flush()
        writer.write(example(5))
    writer.close()
    assert shards(folder) == [[0, 1], [2, 3], [4], [5]]
    assert all(name.startswith("games-") and name.endswith(".tfrecord.gz") for name in os.listdir(folder))
    assert next(folder.iterdir()).read_bytes().startswith(b"\x1f\x8b")
    with pytest.raises(ValueError, match="is closed"):
        writer.write(example(6))


async def test_a_shard_appears_in_time_with_no_further_call(tmp_path):
    before = baseline()
    with ShardWriter(tmp_path / "a", max_seconds=0.05) as plain:
        async with AsyncShardWriter(tmp_path / "b", max_seconds=0.05) as other:
            for number in range(2):
                plain.write({"id": number})
                await other.write({"id": number})
                wait_until(
                    lambda count=2 * number + 2: len(shards(tmp_path)) == count
                )  # The loop is blocked.
    assert shards(tmp_path) == [[0], [1]] * 2
    wait_until(lambda: is_back_to(before))


async def test_tasks_threads_and_writers_share_a_prefix(tmp_path):
    with (
        ShardWriter(tmp_path / "a", max_records=7, max_seconds=0.001) as plain,
        ThreadPoolExecutor(4) as pool,
    ):
        written = pool.map(plain.write, (example(number, 20_000) for number in range(200)))
        async with AsyncShardWriter(tmp_path / "a", max_records=70) as writer:
            await asyncio.gather(*(writer.write(example(number, 20_000)) for number in range(200, 400)))
        list(written)
    assert sorted(ids(tmp_path)) == list(range(400))
    assert sorted(len(shard) for shard in shards(tmp_path) if shard[0] >= 200) == [60, 70, 70]


async def test_an_error_or_a_cancellation_keeps_the_records_before_it(tmp_path):
    with pytest.raises(TypeError, match="not int"), ShardWriter(tmp_path / "a") as plain:
        list(map(plain.write, [{"id": 0}, 7]))

    async def actor():
        async with AsyncShardWriter(tmp_path / "b") as writer:
            await writer.write({"id": 1})
            written.set()
            await asyncio.sleep(60)

    written, task = asyncio.Event(), asyncio.create_task(actor())
    await written.wait()
    task.cancel()
    await asyncio.wait([task])
    assert shards(tmp_path) == [[0], [1]]


@pytest.mark.parametrize("in_time", [False, True])
def test_a_failure_is_raised_once_and_costs_only_its_shard(tmp_path, monkeypatch, caplog, in_time):
    def full(_):
        raise OSError(28, "No space left on device")

    with ShardWriter(tmp_path / "a", max_seconds=0.01 if in_time else None) as writer:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            writer.write({"id": 0})
            wait_until(lambda: not in_time or "No space left" in caplog.text)
            with pytest.raises(OSError, match=r"No space left(.|\n)*1 records, is lost"):
                writer.flush()
        writer.write({"id": 1})
    assert (shards(tmp_path), len(os.listdir(tmp_path))) == ([[1]], 1)


def test_an_exit_publishes_a_fork_repeats_nothing_and_a_kill_loses_the_open_shard(tmp_path):
    start = f"import aiotfrec, os, sys; w = aiotfrec.ShardWriter({str(tmp_path / 'a')!r}, max_records=2)\n"
    python("-c", start + "w.write({'id': 0})\nif os.fork(): os.wait()\nelse: w.write({'id': 1})")
    assert sorted(shards(tmp_path)) == [[0], [1]]
    code = start + "for n in range(2, 5): w.write({'id': n, 'x': bytes(2 << 20)})\nos.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert sorted(ids(tmp_path)) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [ShardWriter, AsyncShardWriter])
@pytest.mark.parametrize(
    ("prefix", "options", "problem"),
    [
        ("games/", {}, "must end in a name"),
        ("a.zst", {}, "cannot be compressed"),
        ("a", {"max_records": 0}, "max_records"),
        ("a", {"max_seconds": 0}, "max_seconds"),
    ],
)
def test_what_is_refused(kind, prefix, options, problem):
    with pytest.raises(ValueError, match=problem):
        kind(prefix, **options)


async def test_the_writers_of_one_file_make_its_folder(tmp_path):
    with aiotfrec.TFRecordWriter(tmp_path / "a/b/file") as plain:
        plain.write({"id": 0})
    async with aiotfrec.AsyncTFRecordWriter(tmp_path / "a/c/file") as writer:
        await writer.write({"id": 1})
    assert ids(tmp_path / "a/*/file") == [0, 1]
