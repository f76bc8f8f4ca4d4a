"""On slow storage requests share executor calls, and each must still succeed or fail by itself."""

import asyncio
import errno
import os
import threading
import time
from collections import Counter

import pytest

from aiotfrec import Limits, StorageError, stream
from aiotfrec._tasks.limiter import Limiter
from aiotfrec._tasks.threads import FanOutExecutor

from support import ID, baseline, flat, ids, is_back_to, make_files, settle, until_error, wait_until

pytestmark = pytest.mark.usefixtures("no_backoff", "python_reads")
FILES = 100


class SlowMount:
    """Delays `stat` and `open` of the files. `fault(call, path, attempt)` may raise or block."""

    def __init__(self, folder, monkeypatch):
        self.paths = list(map(str, make_files(folder, [2] * FILES)))
        self.attempts, self.fault = Counter(), lambda *_: None
        for call in ("stat", "open"):
            monkeypatch.setattr(os, call, self.slowed(call, getattr(os, call)))

    def slowed(self, call, real):
        def slow(path, *arguments, **keywords):
            if path in self.paths:
                time.sleep(0.02)
                self.attempts[call, path] += 1
                self.fault(call, path, self.attempts[call, path])
            return real(path, *arguments, **keywords)

        return slow


@pytest.fixture
def mount(tmp_path, monkeypatch):
    return SlowMount(tmp_path, monkeypatch)


def test_requests_share_executor_calls(mount, monkeypatch):
    sizes, submit = [], FanOutExecutor.submit
    monkeypatch.setattr(
        FanOutExecutor,
        "submit",
        lambda executor, call: sizes.append(executor._size) or submit(executor, call),
    )
    assert ids(mount.paths, epochs=12) == list(range(2 * FILES)) * 12
    assert sum(sizes) > 12 * FILES  # with the stats
    assert sum(sizes) / len(sizes) > 10  # also after the first 512 files, which are announced together


@pytest.mark.parametrize("call", ["stat", "open"])
def test_only_the_request_that_failed_is_repeated(mount, call):
    def fault(made, path, attempt):
        if (made, path) == (call, mount.paths[40]) and attempt < 3:
            raise OSError(errno.EIO, "injected")

    mount.fault = fault
    source = stream(mount.paths, ID, limits=Limits(retries=2))
    assert flat(batch["id"].tolist() for batch in source) == list(range(2 * FILES))
    assert source.stats().retries == 2
    assert {key: count for key, count in mount.attempts.items() if count > 1} == {(call, mount.paths[40]): 3}


def test_a_failure_of_the_very_first_stat_is_retried(mount):
    def fault(call, path, attempt):
        if (call, path, attempt) == ("stat", mount.paths[0], 1):
            raise OSError(errno.ESTALE, "injected")

    mount.fault = fault
    assert ids(mount.paths) == list(range(2 * FILES))


@pytest.mark.parametrize("call", ["stat", "open"])
@pytest.mark.parametrize("trouble", ["hang", "denied"])
def test_the_error_names_the_one_file_and_follows_the_records_before_it(mount, call, trouble):
    before, release = baseline(), threading.Event()

    def fault(made, path, attempt):
        if (made, path) == (call, mount.paths[40]):
            if trouble == "denied":
                raise PermissionError(errno.EACCES, "denied")
            release.wait()

    mount.fault = fault
    source = stream(mount.paths, ID, batch_size=2, limits=Limits(read_timeout=1.5, retries=0))
    try:
        got, error = until_error(source, StorageError if trouble == "hang" else PermissionError)
    finally:
        release.set()
    assert mount.paths[40] in str(error)
    assert ("timed out" in str(error)) == (trouble == "hang")
    assert flat(batch["id"].tolist() for batch in got) == list(range(80 if call == "open" else 0))
    assert mount.attempts[call, mount.paths[40]] == 1
    source.close()
    wait_until(lambda: is_back_to(before))


async def test_limiter_serves_in_order_and_survives_cancellation():
    limiter, holding, leave = Limiter(lambda: 4), [], {name: asyncio.Event() for name in "abcd"}

    async def hold(name, count):
        async with limiter.hold(count):
            holding.append(name)
            await leave[name].wait()
            holding.remove(name)

    tasks = [asyncio.create_task(hold(*pair)) for pair in zip("abcd", (3, 2, 1, 4), strict=True)]
    await settle()
    assert holding == ["a"]  # c would fit, but b came first.
    tasks[1].cancel()
    await settle()
    assert holding == ["a", "c"]
    for name in "ac":
        leave[name].set()
    await settle()
    assert holding == ["d"]
    leave["d"].set()
    await tasks[3]
