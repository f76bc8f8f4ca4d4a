"""Native jobs that read files for themselves. Each test shows that they have."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

import aiotfrec
from aiotfrec import DataLossError, FixedLenFeature, Limits, Shuffle, StorageError, encode_example, stream
from aiotfrec._pipeline.decode.ranges import RangeTask

from support import (
    ID,
    JobLog,
    baseline,
    example,
    flat,
    flip,
    framed,
    ids,
    is_back_to,
    job_threads,
    make_files,
    offset_of,
    python,
    until_error,
    write,
)

pytestmark = pytest.mark.skipif(aiotfrec.backend != "native", reason="jobs are native")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")

PADDING, COUNT = 20_000, 150
SMALL = Limits(buffer_bytes=1 << 20)
WINDOWS = {"shuffle": Shuffle(1, 1 << 19, 2), "indexed": False}
ORDERS = pytest.mark.parametrize(
    "order", [{"indexed": False}, {"indexed": True}, WINDOWS], ids=["files", "indexed", "windows"]
)


@pytest.fixture
def log(monkeypatch):
    return JobLog(monkeypatch)


@pytest.fixture
def files(tmp_path):
    return make_files(tmp_path, [COUNT, COUNT], PADDING)


def outcome(files, **options):
    """Return each batch with its state, and how the stream has ended."""
    events = []
    with stream(files, ID, limits=SMALL, **options) as source:
        try:
            events.extend((batch["id"].tolist(), source.state_dict()) for batch in source)
        except aiotfrec.TFRecordError as error:
            return events, f"{type(error).__name__}: {error}"
    return events, source.stats().skipped


def by_readers(files, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("aiotfrec._io.ranges.backend", "portable")
        return outcome(files, **options)


@pytest.mark.parametrize("order", [{}, WINDOWS], ids=["files", "windows"])
@pytest.mark.parametrize("on_corrupt", ["raise", "skip"])
@pytest.mark.parametrize("damage", ["length", "payload", "end", "proto"])
def test_damage_ends_as_it_does_with_the_readers(files, log, order, on_corrupt, damage):
    at = offset_of(135, PADDING, COUNT)
    if damage == "proto":
        write(files[1], [example(COUNT + n, PADDING) if n != 135 else b"\x0a\x7f" for n in range(COUNT)])
    elif damage == "end":
        os.truncate(files[1], at + 100)
    else:
        flip(files[1], at + (1 if damage == "length" else 100))
    expected = by_readers(files, on_corrupt=on_corrupt, **order)
    assert not log.records
    assert outcome(files, on_corrupt=on_corrupt, **order) == expected
    assert (
        expected[1] == 1
        if on_corrupt == "skip"
        else f"{files[1]}" in expected[1] and "record 135" in expected[1]
    )
    assert log.records and (damage == "proto" or "given back" in log.events)


def test_frames_inside_payloads_are_not_taken_for_records(tmp_path, log, monkeypatch):
    inner = framed(*[example(-1)] * 300)
    path = write(tmp_path / "nested", [encode_example({"id": n, "inner": inner}) for n in range(COUNT)])
    dropped, nothing = [], RangeTask._nothing

    def noting(task, left, end, given_back):
        dropped.append(not given_back)
        return nothing(task, left, end, given_back)

    monkeypatch.setattr(RangeTask, "_nothing", noting)
    assert ids(path, limits=SMALL) == list(range(COUNT))
    assert log.records and any(dropped)


@ORDERS
@pytest.mark.parametrize("change", ["rewritten", "replaced", "truncated", "deleted"])
def test_no_record_comes_from_a_file_that_has_changed(tmp_path, log, no_backoff, order, change):
    (path,) = make_files(tmp_path, [COUNT], PADDING)
    other = framed(*[example(n, PADDING).replace(b"id", b"no") for n in range(COUNT)])
    order, listed = order | {"epochs": None}, path.read_bytes()  # So some of it is read after the change.
    with stream(path, ID, limits=SMALL, steps=10_000, **order) as source:
        got = [next(source)]
        while not log.records:
            got.append(next(source))
        if change == "rewritten":
            with path.open("r+b") as file:
                file.write(other)
        elif change == "replaced":
            path.with_name("new").write_bytes(other)
            path.with_name("new").replace(path)
        else:
            os.truncate(path, 1 << 20) if change == "truncated" else path.unlink()
        rest, error = until_error(source, (StorageError, FileNotFoundError))
    found = flat(batch["id"].tolist() for batch in got + rest)
    path.write_bytes(listed)
    assert found == ids(path, steps=len(got + rest) + 1, **order)[: len(found)] and str(path) in str(error)
    assert "changed" in str(error)


@pytest.mark.parametrize("damaged", [False, True])
def test_large_values_are_read_into_place(tmp_path, log, monkeypatch, damaged):
    values = [bytes([n]) * (n % 7 and 60_000 + n) for n in range(150)]
    payloads = [encode_example({"a": b"x", "blob": value, "id": n}) for n, value in enumerate(values)]
    path = write(tmp_path / "large", payloads)
    if damaged:
        flip(path, len(framed(*payloads[:120])) + 30_000)
    skims, read_job = [], aiotfrec._native.kernels.read_job
    monkeypatch.setattr("aiotfrec._native.kernels.read_job", lambda *a: skims.append(a[-1]) or read_job(*a))
    features = ID | {"blob": FixedLenFeature([], "bytes")}
    source = stream(path, features, batch_size=4, limits=Limits(buffer_bytes=1 << 22))
    got, error = until_error(source, DataLossError) if damaged else (list(source), None)
    assert flat(batch["blob"].tolist() for batch in got) == values[: 120 if damaged else None]
    assert log.records and any(skims) and (not damaged or error.record == 120)


@ORDERS
def test_jobs_and_readers_take_turns(files, log, monkeypatch, order):
    expected = by_readers(files, epochs=2, **order)
    log.events.clear()
    fast = property(lambda storage: storage._counters.bytes // 1_500_000 % 2 == 0)
    monkeypatch.setattr("aiotfrec._storage.storage.Storage.fast", fast)
    assert outcome(files, epochs=2, **order) == expected
    assert "jobs" in log.events[log.events.index("readers", log.events.index("jobs")) :]


def test_states_pass_between_jobs_and_the_portable_back_end(files, log):
    code = f"""
import json, sys, aiotfrec
from aiotfrec import Shuffle
for order in [{{}}, {{"indexed": True}}, {WINDOWS}]:
    features = {{"id": aiotfrec.FixedLenFeature([], "int64")}}
    source = aiotfrec.stream(sys.argv[1:], features, **{{"indexed": False}} | order)
    print(json.dumps([(batch["id"].tolist(), source.state_dict()) for batch in source]))
"""
    lines = python("-c", code, *files, env=os.environ | {"AIOTFREC_BACKEND": "portable"}).stdout.splitlines()
    for line, order in zip(lines, [{"indexed": False}, {"indexed": True}, WINDOWS], strict=True):
        portable = json.loads(line)
        for done in (0, 3):
            log.records = 0
            events, _ = outcome(files, state=portable[done - 1][1] if done else None, **order)
            assert json.loads(json.dumps(events)) == portable[done:] and log.records


def test_a_child_of_a_fork_has_jobs_of_its_own(files):
    code = f"""
import gc, os, sys
sys.path.insert(0, {str(Path(__file__).parent.parent)!r})
import aiotfrec, pytest, support
log, limits = support.JobLog(pytest.MonkeyPatch()), aiotfrec.Limits(buffer_bytes=1 << 20)
source = aiotfrec.stream(sys.argv[1:], support.ID, limits=limits, batch_size=2)
got = []
for _ in range(2):
    got += [next(source) for _ in range(20)]
    if not (child := os.fork()):
        kept = support.flat(batch["id"].tolist() for batch in got) == list(range(2 * len(got)))
        source.close()
        del source, got
        gc.collect()
        log.records = 0
        fresh = support.ids(sys.argv[1:], limits=limits) == list(range({2 * COUNT}))
        sys.exit(not (kept and fresh and log.records))
    assert os.waitpid(child, 0)[1] == 0
assert support.flat(batch["id"].tolist() for batch in [*got, *source]) == list(range({2 * COUNT}))
print(log.records > 0)
"""
    assert python("-c", code, *files).stdout == "True\n"


def settings(task):
    """The cores, policy and signal handling of a thread, of which some belongs to the whole process."""
    lines = Path(f"/proc/self/task/{task}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return (
        os.sched_getaffinity(task),
        os.sched_getscheduler(task),
        int(status["SigBlk"], 16),
        status["SigIgn"],
    )


@on_linux
def test_only_our_own_threads_are_moved_and_they_end_with_the_stream(files, log):
    before, seen = baseline(), set()
    others = {task: settings(task) for task in [os.getpid()]}
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    with stream(files, ID, limits=SMALL, epochs=None, batch_size=100) as source:
        for _ in range(20):
            next(source), sum(range(100_000))  # The caller sets the pace.
            assert {task: settings(task) for task in others} == others
            seen |= job_threads()
        assert seen and log.records and not is_back_to(before)
        for cores, _, blocked, _ in map(settings, job_threads()):
            assert cores <= os.sched_getaffinity(0) and blocked >> (signal.SIGINT - 1) & 1
    assert not job_threads() and is_back_to(before)
    assert {task: settings(task) for task in others} == others
    assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
