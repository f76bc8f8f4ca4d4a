import asyncio
import json
import os
import shutil
import time

import pytest
from live import Folder, rest, saved, take

import aiotfrec
from aiotfrec import Follow, Limits, Mix, Pack, Shard, Shuffle, Source, StorageError
from aiotfrec._pipeline.read import arrivals, rounds

from support import ID, baseline, example, framed, head_and_state, is_back_to, until_error, wait_until, write

SMALL = Limits(buffer_bytes=1 << 16, prefetch=1)  # So that it reads little ahead.
TOKENS = {"tokens": aiotfrec.VarLenFeature("int64")}


@pytest.fixture
def listings(monkeypatch):
    """Return a function that waits for so many more whole listings."""
    done, look = [], arrivals.Arrivals._look

    async def counted(self):
        await look(self)
        done.append(None)

    def wait(count=2):
        goal = len(done) + count + 1
        wait_until(lambda: len(done) >= goal)

    monkeypatch.setattr(arrivals.Arrivals, "_look", counted)
    return wait


async def times_out(stream, seconds=0.1):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(stream), seconds)


async def test_it_waits_for_a_missing_folder_and_a_full_batch(folder, caplog):
    before = baseline()
    async with folder.stream(batch_size=4) as stream:
        await times_out(stream)
        folder.add("a")
        await times_out(stream)
        folder.add("b")
        assert (await anext(stream))["id"].tolist() == [0, 1, 2, 3]
        await times_out(stream)
    assert caplog.text.count("waiting for files to arrive") == 1
    wait_until(lambda: is_back_to(before))


@pytest.mark.parametrize("pattern", ["", "*", "**", "*.tfrecord*"])
def test_age_is_the_listing_then_the_time_then_the_name(folder, pattern):
    first = folder.add("z.tfrecord", age=200) + folder.add("y.tfrecord", compression="gzip")
    for name in ("notes.txt", "x.tfrecord.tmp", "_x.tfrecord.crc", "z.tfrecord.aioidx"):
        (folder.path / name).write_text("no records")
    with folder.stream(folder.follow(pattern), epochs=1) as stream:
        assert take(stream, 6) == first
        late = folder.add("a.tfrecord", age=900)
        assert (take(stream, 3), stream.epoch) == (late, 1)
        folder.end()
        assert rest(stream) == []


def test_names_in_subfolders_with_odd_characters_and_a_spelt_ending(tmp_path, monkeypatch):
    folder = Folder(tmp_path / "run[1]")
    expected = folder.add("a/game.pb") + folder.add("b/game.pb")
    monkeypatch.chdir(tmp_path)
    with folder.stream(Follow("run[1]/*/*.pb", poll_seconds=0.005, until="_SUCCESS"), origin=True) as stream:
        assert take(stream, 5) == expected[:5]
        monkeypatch.chdir("/")
        folder.add("c/game.pb", 1)
        folder.end()
        origins = [(batch["_file"][0], batch["_record"][0]) for batch in stream]
    assert origins == [(str(folder.path / "b/game.pb"), 2), (str(folder.path / "c/game.pb"), 0)]


def test_a_file_counts_once_it_has_settled(folder, listings, caplog):
    folder.add("young", age=0)
    (folder.path / "empty").touch()
    with folder.stream(folder.follow(settle_seconds=60)) as stream:
        listings()
        with aiotfrec.ShardWriter(folder.path / "games") as writer:
            writer.write({"id": 7})
        assert take(stream, 1) == [7]
        with (folder.path / "young").open("ab") as file:
            file.write(framed(example(8)))
        os.utime(folder.path / "young", (time.time() - 61,) * 2)
        assert take(stream, 4) == [0, 1, 2, 8]
    assert caplog.text.count("settle_seconds=60") == 1


def test_a_clock_that_is_ahead_delays_a_file_only_by_settle_seconds(folder):
    folder.add("a", age=-3600)
    with folder.stream(folder.follow(settle_seconds=0.05)) as stream:
        assert take(stream, 3) == [0, 1, 2]


def test_the_marker_ends_it_after_all_files_however_few_or_young(folder, listings, monkeypatch):
    monkeypatch.setattr(rounds, "_MOST_NEW_FILES", 2)
    with folder.stream(folder.follow(min_new=9), batch_size=4) as stream:
        for name in "abcde":
            folder.add(name, age=100 * (name < "e"))
        listings()
        assert stream.stats().sources[""].files_waiting == 4
        folder.end()
        assert (rest(stream), stream.epoch) == (list(range(15)), 2)
    assert stream.stats().sources[""].files_waiting == 0
    assert rest(folder.stream(state=saved(stream))) == []


def test_replay_has_the_newest_files_in_each_round(folder):
    a, b, c = (folder.add(name) for name in "abc")
    follow = folder.follow(newest=2, min_new=2)
    with folder.stream(follow) as stream:
        assert take(stream, 6) == b + c
        d = folder.add("1", age=500)
    with folder.stream(follow, state=saved(stream)) as stream:
        e = folder.add("0", age=400)
        assert take(stream, 6) == d + e
        folder.end()
        assert take(stream, 1) == d[:1]
    with folder.stream(follow, state=saved(stream)) as stream:
        assert (rest(stream), stream.epoch) == (d[1:] + e, 2)
    assert rest(folder.stream(follow, state=saved(stream))) == [] != a


@pytest.mark.parametrize("shuffle", [False, True])
def test_replay_gives_each_rank_all_files_in_an_order_of_its_own(folder, shuffle):
    for name in "abcdef":
        folder.add(name)
    follow = folder.follow(newest=4, min_new=0, until=None)
    got = [take(folder.stream(follow, shuffle=shuffle, shard=Shard(rank, 2)), 24) for rank in (0, 1)]
    assert got[0] != got[1]
    assert all(sorted(ids[at : at + 12]) == list(range(6, 18)) for ids in got for at in (0, 12))


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"shuffle": True, "pack": Pack(3, overflow="split")}]
)
def test_replay_goes_on_when_files_are_deleted(folder, options, caplog):
    def stream(**more):
        follow = folder.follow(newest=3, min_new=0, until=None)
        return aiotfrec.stream(follow, TOKENS, batch_size=1, limits=SMALL, **options, **more)

    def tokens(batch):
        return set(getattr(batch["tokens"], "values", batch["tokens"]).ravel().tolist()) - {0}

    for name in "abc":
        folder.add(name, 20)
    with stream() as first:
        next(first)
    for name in "ab":
        (folder.path / name).unlink()
    with stream(state=saved(first)) as second:
        assert {token for _ in range(60) for token in tokens(next(second))} == set(folder.ids["c"])
        (folder.path / "c").unlink()
        new = folder.add("d")
        next(batch for batch in second if tokens(batch) & set(new))
    assert (second.stats().skipped, "skipped" in caplog.text) == (0, False)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_file_that_is_deleted_before_it_is_read(folder, listings, shuffle):
    def run(**options):
        with folder.stream(folder.follow(min_new=3), shuffle=shuffle, **options) as stream:
            listings()
            (folder.path / "b").unlink()
            listings()
            folder.end()
            return rest(stream), stream.stats().skipped

    folder.add("a"), folder.add("b")
    with pytest.raises(StorageError, match=r"live/b: No such file.*on_corrupt"):
        run()
    (folder.path / "_SUCCESS").unlink()
    folder.add("b")
    got, skipped = run(on_corrupt="skip")
    assert (sorted(got), skipped) == ([0, 1, 2], 1)


def test_a_resume_needs_only_the_files_that_the_open_round_has_left(folder):
    for name in "abcd":
        folder.add(name)
    with folder.stream() as stream:
        take(stream, 4)
    folder.end()
    (folder.path / "a").unlink()
    assert rest(folder.stream(state=saved(stream))) == list(range(4, 12))
    (folder.path / "c").unlink()
    got, error = until_error(folder.stream(state=saved(stream)), FileNotFoundError)
    assert (rest(got), error.path) == ([4, 5], str(folder.path / "c"))
    assert rest(folder.stream(state=saved(stream), on_corrupt="skip")) == [4, 5, 9, 10, 11]


def test_a_shuffle_window_that_has_lost_a_file_is_refused_even_under_skip(folder):
    folder.add("a"), folder.add("b")
    with folder.stream(shuffle=True) as stream:
        take(stream, 2)
    (folder.path / "b").unlink()
    with pytest.raises(ValueError, match="live/b was deleted"):
        next(folder.stream(shuffle=True, state=saved(stream), on_corrupt="skip"))


@pytest.mark.parametrize("change", ["grown", "same size"])
def test_a_file_that_changes_after_it_has_counted(folder, change):
    folder.add("a"), folder.add("b")
    path = folder.path / "a"
    content = path.read_bytes()
    with folder.stream() as stream:
        take(stream, 6)
        if change == "grown":
            path.write_bytes(content + framed(example(99)))
        else:
            folder.add("a")
            assert path.stat().st_size == len(content)
        with pytest.raises(StorageError, match=r"live/a: the file changed.*settle_seconds"):
            next(stream)
    later = folder.add("c")
    folder.end()
    with pytest.raises(StorageError, match=r"live/a: the file changed.*restore"):
        rest(folder.stream(state=saved(stream)))
    path.write_bytes(content)
    assert rest(folder.stream(state=saved(stream))) == later


def test_a_change_is_found_among_many_files(folder, monkeypatch):
    monkeypatch.setattr(arrivals, "_CHECKED_IF_FAST", 2)
    monkeypatch.setattr(arrivals, "_CHECKED_IF_SLOW", 2)
    for number in range(20):
        folder.add(f"{number:02}", 1)
    with folder.stream() as stream:
        take(stream, 20)
        folder.add("09", 2)
        with pytest.raises(StorageError, match="live/09"):
            next(stream)


def test_a_file_that_grows_before_its_turn_arrives_anew_on_resume(folder):
    folder.add("a"), folder.add("b"), folder.add("c")
    with folder.stream() as stream:
        take(stream, 2)
    with (folder.path / "b").open("ab") as file:
        file.write(framed(example(9)))
    folder.end()
    assert rest(folder.stream(state=saved(stream))) == [2, 6, 7, 8, 3, 4, 5, 9]


def test_a_failed_listing_is_an_error_and_loses_nothing(folder, monkeypatch, no_backoff):
    def broken(path):
        raise OSError(5, "Input/output error")

    folder.add("a")
    with folder.stream() as stream, monkeypatch.context() as patch:
        take(stream, 2)
        patch.setattr(os, "listdir", broken)
        got, error = until_error(stream, StorageError)
    assert rest(got) == [2] and f"{folder.path}: Input/output error" in str(error)
    folder.add("b")
    folder.end()
    assert rest(folder.stream(state=saved(stream))) == [3, 4, 5]


@pytest.mark.parametrize("pattern", ["", "*"])
def test_a_mount_that_drops_makes_it_forget_nothing(folder, listings, tmp_path, pattern):
    folder.add("a")
    with folder.stream(folder.follow(pattern)) as stream:
        take(stream, 3)
        folder.path.rename(tmp_path / "away")
        listings()
        folder.path.mkdir()
        listings(3)
        (tmp_path / "away").rename(folder.path)
        folder.add("b")
        folder.end()
        assert rest(stream) == [3, 4, 5]


def test_the_state_takes_8_bytes_for_each_file_that_is_still_there(folder, listings, tmp_path):
    for number in range(300):
        folder.add(f"old-{number}", 1)
    with folder.stream() as stream:
        take(stream, 300)
        folder.add("b")
        take(stream, 3)
        many = len(json.dumps(saved(stream)))
        for path in folder.path.glob("old-*"):
            path.unlink()
        listings()
        folder.add("c")
        take(stream, 1)
    assert many - len(json.dumps(saved(stream))) == pytest.approx(299 * 8 * 4 / 3, abs=20)
    moved = Folder(shutil.copytree(folder.path, tmp_path / "copy", copy_function=shutil.copy))
    moved.end()
    assert rest(moved.stream(state=saved(stream))) == [304, 305]


@pytest.mark.parametrize("shuffle", [False, Shuffle(window_bytes=1 << 20, interleave=2)])
def test_a_resume_finishes_the_open_round_in_the_same_order(folder, shuffle):
    for name in "abc":
        folder.add(name, 30, padding=40_000)
    with folder.stream(shuffle=shuffle) as stream:
        take(stream, 41)
        state, expected = saved(stream), take(stream, 49)
    new = folder.add("0", age=999)
    folder.end()
    got = rest(folder.stream(shuffle=shuffle, state=state))
    assert (got[:49], sorted(got[49:])) == (expected, new)


async def test_a_mix_waits_for_it_and_ends_with_it(folder, tmp_path):
    stored = write(tmp_path / "stored", map(example, range(1000, 1010)))
    mix = Mix({"fresh": Source(folder.follow(), 1), "stored": Source(stored, 3)})
    got = []
    async with folder.stream(mix, batch_size=4, epochs=None) as stream:
        for count in (200, 1, 2):  # However far it has come, a few rows do not wait for more.
            folder.add(f"file-{count}", count)
            got += [(await anext(stream))["id"].tolist() for _ in range(count)]
            await times_out(stream, 0.05)
        assert stream.stats().sources["fresh"].rows == 203
        folder.end()
        assert all(number >= 1000 for number in rest(stream))
    assert [[number for number in batch if number < 1000] for batch in got] == [[n] for n in range(203)]


def test_a_filter_that_passes_nothing_waits_for_new_files(folder, caplog):
    folder.add("a", 600)
    follow = folder.follow(newest=2, min_new=0, until=None)
    with folder.stream(follow, filter=lambda batch: batch["id"] >= 600) as stream:
        wait_until(lambda: "gave no row" in caplog.text)

        def is_idle():
            before = stream.stats().bytes
            time.sleep(0.1)
            return stream.stats().bytes == before

        wait_until(is_idle)
        folder.add("b")
        assert take(stream, 6) == [600, 601, 602] * 2


def test_records_and_a_rank_with_no_file(folder):
    folder.add("a")
    folder.end()
    assert [len(batch) for batch in aiotfrec.records(folder.follow(), batch_size=2)] == [2, 1]
    streams = [folder.stream(shard=Shard(rank, 2, False), pad_remainder=True, steps=3) for rank in (0, 1)]
    assert sorted(sum(int(batch["_mask"].sum()) for batch in stream) for stream in streams) == [0, 3]


def test_objects_at_urls_count_at_once(folder):
    fs = pytest.importorskip("fsspec").filesystem("memory")
    root = f"memory://{folder.path.parent.name}"
    with folder.stream(Follow(f"{root}/*/part-*", poll_seconds=0.005, until="_SUCCESS")) as stream:
        for number, name in enumerate(("b/part-1", "a/part-1")):
            fs.pipe(f"{root}/{name}", framed(example(number), example(number)))
            assert take(stream, 1 + number) == [0, 1][: 1 + number]
    fs.pipe(f"{root}/_SUCCESS", b"")
    assert rest(folder.stream(Follow(f"{root}/*/part-*", until="_SUCCESS"), state=saved(stream))) == [1]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: Follow(["a", "b"]), "one folder or glob"),
        (lambda: Follow("a", min_new=0), "min_new must be at least 1"),
        (lambda: Follow("a", newest=0), "newest must be at least 1"),
        (lambda: Follow("a", poll_seconds=0), "poll_seconds"),
        (lambda: Follow("a", settle_seconds=-1), "settle_seconds"),
        (lambda: Follow("a", until="x/done"), "name in the top folder"),
        (lambda: aiotfrec.stream(Follow("a")), "needs features"),
        (lambda: aiotfrec.stream([Follow("a")], ID), "Mix"),
        (lambda: aiotfrec.stream(Follow("a"), ID, indexed=True), "no index"),
        (lambda: aiotfrec.stream(Mix({"a": Source(Follow("a"))}), ID), "epochs=None"),
        (lambda: aiotfrec.stream(Follow("a", until="x"), ID, shard=Shard(0, 2)), "even=False"),
        (lambda: aiotfrec.stream(Follow("a"), ID, transform=len, ordered=False), "ordered=False"),
        (lambda: aiotfrec.count(Follow("a")), "takes no Follow"),
    ],
)
def test_what_is_refused(make, problem):
    with pytest.raises(ValueError, match=problem):
        make()


def test_a_file_in_place_of_a_folder(folder):
    folder.add("a")
    with pytest.raises(StorageError, match="needs a folder or a glob"):
        next(folder.stream(folder.follow("a", until=None)))


def test_states_of_other_streams(folder):
    folder.add("a")
    _, plain = head_and_state(folder.path, 1, batch_size=1)
    folder.add("b")
    with pytest.raises(ValueError, match=r"aiotfrec\.Follow"):
        next(aiotfrec.stream(folder.path, ID, state=plain))
    state = folder.stream().state_dict()
    with pytest.raises(ValueError, match="follow='once'"):
        folder.stream(folder.follow(newest=3), state=state)
    with pytest.raises(ValueError, match="follow='once'"):
        aiotfrec.stream(Source(folder.path, filter=len), ID, state=state)
    state["sources"][""]["position"]["taken"]["files"] = "AAAA"
    with pytest.raises(ValueError, match="damaged"):
        folder.stream(state=state)
