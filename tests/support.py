"""Helpers for the tests. The framing here is written apart from the library's, to check it."""

import asyncio
import contextlib
import gc
import gzip
import json
import os
import pkgutil
import signal
import struct
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

from crc32c import crc32c

import aiotfrec

ROOT = Path(__file__).resolve().parent.parent
ID = {"id": aiotfrec.FixedLenFeature([], "int64")}
COMPRESS = {"none": bytes, "gzip": lambda data: gzip.compress(data, 1, mtime=0), "zlib": zlib.compress}


def checksum(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + checksum(struct.pack("<Q", length))


def framed(*payloads):
    return b"".join(header(len(payload)) + payload + checksum(payload) for payload in payloads)


def example(number, padding=0):
    return aiotfrec.encode_example({"id": number, "padding": bytes([number % 251]) * padding})


def write(path, payloads, compression="none"):
    path.write_bytes(COMPRESS[compression](framed(*payloads)))
    return path


def make_files(folder, counts, padding=0, compression="none"):
    """Write files whose records are numbered from 0. `compression` may be a list, one for each."""
    paths, first = [], 0
    for index, count in enumerate(counts):
        kind = compression if isinstance(compression, str) else compression[index % len(compression)]
        payloads = [example(number, padding) for number in range(first, first + count)]
        paths.append(write(folder / f"part-{index:03d}.tfrecord", payloads, kind))
        first += count
    return paths


def offset_of(record, padding=0, first=0):
    return sum(len(example(number, padding)) + 16 for number in range(first, first + record))


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x10
    path.write_bytes(data)


def batches(files, **options):
    return [batch["id"].tolist() for batch in aiotfrec.stream(files, ID, **options)]


def ids(files, **options):
    return flat(batches(files, **options))


def refused(files, problem):
    """Return the list that reads, as it is, a folder or glob that is refused for this problem."""
    _, error = until_error(aiotfrec.stream(files, ID), aiotfrec.FileSetError)
    assert problem in str(error), error
    return error.files


def flat(lists):
    return [item for part in lists for item in part]


def head_and_state(files, count, **options):
    """Take `count` batches, and return them with the state after them, through JSON."""
    with aiotfrec.stream(files, ID, **options) as source:
        head = [next(source)["id"].tolist() for _ in range(count)]
    return head, json.loads(json.dumps(source.state_dict()))


def until_error(source, kind):
    """Return the batches before a stream fails, and its error."""
    got = []
    try:
        got.extend(source)
    except kind as error:
        return got, error
    raise AssertionError(f"the stream ended without {kind}")


def job_threads():
    """Return the ids of the native threads, which `threading` does not know. Only Linux shows them."""
    found = set()
    with contextlib.suppress(FileNotFoundError):
        for task in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                head, _, rest = Path(f"/proc/self/task/{task}/stat").read_bytes().rpartition(b")")
                exiting = int(rest.split()[6]) & 4  # A thread that was joined is listed a moment longer.
                found |= {task} if head.endswith(b"(aiotfrec-job") and not exiting else set()
    return found


def resources():
    return {thread.ident for thread in threading.enumerate()} | job_threads(), len(os.listdir("/dev/fd"))


class JobLog:
    """Has jobs take all that they can, however busy the machine is, and notes how they have fared."""

    def __init__(self, monkeypatch):
        self.events, self.records, self.submissions = [], 0, []
        policy, pool = "aiotfrec._io.ranges.JobPolicy", "aiotfrec._tasks.jobs.JobPool"
        monkeypatch.setattr("aiotfrec._storage.storage.Storage.fast", True)
        monkeypatch.setattr("aiotfrec._io.ranges._LEAST_PAUSE_BYTES", 1)

        def spy(name, note):
            function = pkgutil.resolve_name(name)

            def noting(_self, *arguments, **options):
                note(result := function(_self, *arguments, **options), *arguments)
                return result

            monkeypatch.setattr(name, noting)

        spy(f"{policy}.note_taken", self._note_taken)
        spy(f"{policy}.note_given_back", lambda _: self.events.append("given back"))
        spy(f"{policy}.note_read", lambda _, size, *__: self.events.extend(["readers"] * bool(size)))
        spy(f"{pool}.submit", lambda future, *_: self.submissions.append(future))

    def _note_taken(self, _, size, records):
        self.events.append("jobs")
        self.records += records

    @property
    def stuck(self):
        return sum(done.done() and not done.cancelled() and not done.result() for done in self.submissions)


def is_back_to(before):
    threads, descriptors = resources()
    return threads <= before[0] and descriptors <= before[1]


def baseline():
    """Return the resources in use, once earlier tests' streams have wound down."""
    aiotfrec.count(ROOT / "tests/data/conformance/framing/plain.tfrecord")  # libuv opens a pipe once.
    gc.collect()
    wait_until(lambda: not any(thread.name.startswith("aiotfrec") for thread in threading.enumerate()))
    wait_until(lambda: not job_threads())
    return resources()


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out; threads: {threading.enumerate()}"
        time.sleep(0.005)


async def settle():
    """Let every task run until it blocks, even if each has to wake the next."""
    for _ in range(30 + 10 * len(asyncio.all_tasks())):
        await asyncio.sleep(0)


def interrupted(code, timeout):
    """Run code in a fresh interpreter, send Ctrl-C after its first line, and return its stderr."""
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        try:
            return process.communicate(timeout=timeout)[1]
        finally:
            process.kill()


def python(*arguments, **options):
    """Run a fresh interpreter, and return what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=280, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result
