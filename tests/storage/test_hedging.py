"""A stalled read of a URL is sent a second time; when all are slow, hardly any is."""

import itertools
import threading
import time

import pytest
from bucket import serving, urls_of

from aiotfrec import Limits, StorageError, stream

import slowstore
from support import ID, flat, make_files

LIMITS = Limits(buffer_bytes=1 << 20)  # reads of 64 KiB


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("aiotfrec._storage.hedging._LEAST_SECONDS", 0.2)


def read(tmp_path, records, before_reply, limits=LIMITS):
    """`before_reply` gets the number of each read, and an event for the end. It may return a status."""
    numbers, over = itertools.count(), threading.Event()

    class Handler(slowstore.Handler):
        def content(self, about):
            is_read = self.command == "GET" and self.headers["Range"] != "bytes=0-0"
            if is_read and (status := before_reply(next(numbers), over)):
                return self.fail(status, "Refused")
            return super().content(about)

    paths = make_files(tmp_path, [records], padding=10_000)
    with serving(tmp_path, Handler) as store, stream(urls_of(store, paths), ID, limits=limits) as batches:
        try:
            assert flat(batch["id"].tolist() for batch in batches) == list(range(records))
        finally:
            over.set()
    return batches.stats(), next(numbers)


@pytest.mark.parametrize(("records", "stalled"), [(3, {0}), (40, {3}), (2600, {50, 150, 250, 350})])
def test_a_read_that_never_ends_is_overtaken(tmp_path, records, stalled):
    stats, _ = read(tmp_path, records, lambda number, over: number in stalled and not over.wait())
    assert stats.hedged >= len(stalled)
    assert stats.retries == 0


@pytest.mark.parametrize("first_slow", [0, 300])
def test_when_all_slow_down_few_more_are_sent(tmp_path, first_slow):
    stats, reads = read(tmp_path, 2600, lambda number, _: 0 <= number - first_slow < 40 and time.sleep(0.5))
    assert stats.hedged <= 0.05 * (reads - stats.hedged)


def test_the_first_answer_counts_if_the_second_fails(tmp_path):
    failed = threading.Event()

    def before_reply(number, _):
        if number:
            failed.set()
            return 403
        failed.wait()
        return time.sleep(0.1)

    stats, reads = read(tmp_path, 3, before_reply)
    assert (stats.hedged, stats.retries, reads) == (1, 0, 2)


def test_the_timeout_covers_both(tmp_path):
    with pytest.raises(StorageError, match="read_timeout"):
        read(tmp_path, 3, lambda _, over: not over.wait(), Limits(read_timeout=1, retries=0))
