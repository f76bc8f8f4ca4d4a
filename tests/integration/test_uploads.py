"""Writing to s3://, gs:// and az://, with the real clients, on SeaweedFS and the emulators."""

import contextlib
import gc
import os
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import fsspec
import pytest

from aiotfrec import AsyncTFRecordWriter, StorageError, TFRecordWriter, awrite_shards, write_shards
from aiotfrec._cli import _run
from aiotfrec._writing import upload, upload_thread

import emulators
import servers
from support import example, flip, ids, make_files, offset_of, python, wait_until

MIB = 1 << 20
ROWS = [example(number, MIB) for number in range(24)]  # As two shards, each has three parts.
only_s3 = pytest.mark.parametrize("server", ["s3"], indirect=True)


@pytest.fixture(scope="module")
def start(need, tmp_path_factory):
    """Starts each server once. It gives the port, and a function from a port to `storage_options`."""
    need.loopback()

    def s3(folder):
        need(servers.WEED, "SeaweedFS"), need.module("s3fs")
        login = stack.enter_context(servers.SeaweedFS(folder)).options
        return emulators.S3_PORT, lambda port: login | {"endpoint_url": f"http://127.0.0.1:{port}"}

    def gs(folder):
        need.module("gcp_storage_emulator"), need.module("gcsfs")
        stack.enter_context(emulators.gcs(folder))
        return emulators.GCS_PORT, emulators.gcs_options

    def az(folder):
        need(emulators.AZURITE, "Azurite"), need.module("adlfs")
        stack.enter_context(emulators.azurite(folder))
        fsspec.filesystem("az", **emulators.azure_options(emulators.AZURE_PORT)).mkdir("data")
        return emulators.AZURE_PORT, emulators.azure_options

    starters, running = {"s3": s3, "gs": gs, "az": az}, {}

    def once(protocol):
        if protocol not in running:
            running[protocol] = starters[protocol](tmp_path_factory.mktemp(protocol))
        return running[protocol]

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        for name, value in emulators.OFFLINE.items():
            patch.setenv(name, value)
        yield once


@pytest.fixture(params=["s3", "gs", "az"])
def server(request, start, tmp_path, monkeypatch):
    """A new folder at `url`, to write to through `proxy` with `options`, and to look at with `fs`."""
    monkeypatch.setattr(upload, "_PART_BYTES", 5 * MIB)
    port, options_for = start(request.param)
    fs = fsspec.filesystem(request.param, use_listings_cache=False, **options_for(port))
    url = f"{request.param}://data/{tmp_path.name}"
    with emulators.FaultyProxy(port) as proxy:
        yield SimpleNamespace(
            url=url,
            fs=fs,
            proxy=proxy,
            options=options_for(proxy.server_port),
            direct=options_for(port),
            content=lambda: {os.path.basename(path): fs.cat_file(path) for path in fs.find(url)},
        )


def pending_uploads(server):
    folder = server.url.rpartition("/")[2]
    return [found for found in server.fs.list_multipart_uploads("data") if folder in found["Key"]]


@pytest.mark.parametrize(
    ("rows", "options"),
    [(ROWS, {"num_shards": 2}), (ROWS, {"max_bytes": 13 * MIB}), (ROWS[:1], {"num_shards": 2})],
    ids=["count", "size", "empty"],
)
async def test_shards_read_back_whole(server, tmp_path, rows, options):
    write_shards(tmp_path / "train", rows, index=True, **options)
    urls = await awrite_shards(
        f"{server.url}/train", iter(rows), index=True, storage_options=server.options, **options
    )
    assert urls == [f"{server.url}/train-0000{n}-of-00002.tfrecord" for n in range(2)]
    assert server.content() == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert server.proxy.parts >= len(rows) // 5
    assert ids(urls, storage_options=server.direct) == list(range(len(rows)))


async def test_writers_and_repair(server, tmp_path):
    async with AsyncTFRecordWriter(f"{server.url}/one.gz", storage_options=server.options) as writer:
        await writer.write(ROWS[3])
    (path,) = make_files(tmp_path, [3])
    flip(path, offset_of(1))
    flags = [f"--storage-option={name}={value}" for name, value in server.options.items()]
    assert [_run(["repair", str(path), "-o", f"{server.url}/two", *flags]) for _ in range(2)] == [0, 2]
    assert sorted(server.content()) == ["one.gz", "two"]
    assert ids([f"{server.url}/one.gz", f"{server.url}/two"], storage_options=server.direct) == [3, 0, 2]


# Azure's client gets no 503, after which it would pause for 15 s.
@pytest.mark.parametrize(
    ("server", "fault"),
    [("s3", 503), ("s3", "drop"), ("gs", 503), ("gs", "drop"), ("az", "drop")],
    indirect=["server"],
)
def test_a_part_that_fails_is_sent_again(server, tmp_path, fault):
    server.proxy.faults = {2: fault}
    write_shards(f"{server.url}/train", ROWS[:12], 1, storage_options=server.options)
    write_shards(tmp_path / "train", ROWS[:12], 1)
    assert server.content() == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert server.proxy.parts == 4


@pytest.mark.parametrize("options", [{"num_shards": 2}, {"max_bytes": 13 * MIB}], ids=["count", "size"])
def test_a_refusal_keeps_the_older_shard_and_leaves_nothing_else(server, options, monkeypatch):
    monkeypatch.setattr(upload_thread, "_CLEAN_UP_SECONDS", 1)  # The GCS emulator cannot abort an upload.
    server.fs.pipe_file(f"{server.url}/train-00000-of-00002.tfrecord", b"old")
    server.proxy.faults = {5: 403}
    with pytest.raises(PermissionError, match=f"{server.url}/train-00001"):
        write_shards(f"{server.url}/train", ROWS, storage_options=server.options, **options)
    gc.collect()
    wait_until(lambda: server.content() == {"train-00000-of-00002.tfrecord": b"old"})
    if server.url.startswith("s3"):
        wait_until(lambda: not pending_uploads(server))


@pytest.mark.parametrize("options", [{"num_shards": 3}, {"max_bytes": 1}], ids=["count", "size"])
def test_a_set_is_replaced_whole_or_put_back(server, options, monkeypatch):
    def write(first):
        rows = map(example, range(first, first + 3))
        return write_shards(f"{server.url}/train", rows, index=True, storage_options=server.direct, **options)

    def commit(self, target, real=upload.Upload._commit):
        real(self, target)
        if target.endswith("00002-of-00003.tfrecord"):
            raise ConnectionResetError("the answer was lost")

    monkeypatch.setattr(upload_thread, "_CLEAN_UP_SECONDS", 1)
    write(0)
    old = server.content()
    with monkeypatch.context() as patch:
        patch.setattr(upload.Upload, "_commit", commit)
        with pytest.raises(OSError, match="was lost"):
            write(10)
    assert server.content() == old
    assert ids(write(20), storage_options=server.direct) == [20, 21, 22]
    assert server.content().keys() == old.keys()


def test_two_writers_take_turns(server):
    def write(version, count):
        write_shards(f"{server.url}/train", [{"id": version}] * 4, count, storage_options=server.direct)

    with ThreadPoolExecutor(2) as pool:
        for counts in [(4, 4), (3, 2)]:
            list(pool.map(write, (1, 2), counts))
            found = ids(server.url, storage_options=server.direct)
            assert (found, len(server.content())) in [([1] * 4, counts[0]), ([2] * 4, counts[1])]


@only_s3
def test_a_wrong_login_and_a_url_with_no_key(server):
    wrong = server.direct | {"secret": "hunter2"}
    with pytest.raises(PermissionError, match=server.url) as caught:
        write_shards(f"{server.url}/train", ROWS[:1], storage_options=wrong)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    with pytest.raises(ValueError, match="file's name"):
        TFRecordWriter("s3://data", storage_options=server.direct)


@only_s3
def test_a_silent_server_times_out(server, monkeypatch):
    monkeypatch.setattr(upload_thread, "_CALL_SECONDS", 5)
    monkeypatch.setattr(upload_thread, "_CLEAN_UP_SECONDS", 0.1)
    server.proxy.faults = {1: "stall"}
    with pytest.raises(StorageError, match="timed out"):
        write_shards(f"{server.url}/train", ROWS, 2, storage_options=server.options)
    assert server.content() == {}


@pytest.mark.parametrize(("option", "hidden"), [("num_shards=2", False), ("max_bytes=21 << 20", True)])
def test_a_killed_writer_leaves_no_shard(server, option, hidden):
    server.proxy.faults = {3: "stall"}  # Each shard has two parts, so the first shard is all there.
    code = f"""
import aiotfrec
aiotfrec.write_shards("{server.url}/train", [bytes(1 << 20)] * 40, {option}, storage_options={server.options})
"""
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        try:
            assert server.proxy.stalled.wait(90)
        finally:
            process.kill()
    left = [name.startswith(".") and name.endswith(".unfinished") for name in server.content()]
    assert left == [True] * (hidden or not server.url.startswith("s3"))
    if server.url.startswith("s3"):
        assert len(pending_uploads(server)) == 2 - hidden
    with pytest.raises(FileNotFoundError):
        ids(f"{server.url}/*", storage_options=server.direct)


@only_s3
def test_a_writer_that_is_never_closed_makes_no_object(server):
    code = f"""
import aiotfrec
def begin(name):
    writer = aiotfrec.TFRecordWriter("{server.url}/" + name, storage_options={server.options})
    for _ in range(2):  # The second waits until the first has gone up.
        writer.write(bytes(20 << 20))
    return writer
begin("collected")
kept = begin("open-at-exit")
"""
    assert python("-c", code).stderr.count("records were dropped") == 2
    assert server.content() == {}
    # At exit the client may already have closed its session, so only the first is sure to be aborted.
    assert "collected" not in [os.path.basename(found["Key"]) for found in pending_uploads(server)]


@only_s3
def test_memory_is_bounded(server):
    code = f"""
import re, aiotfrec
def peak_after(name, mib, shards):
    rows = [bytes(1 << 20)] * mib
    aiotfrec.write_shards("{server.url}/" + name, rows, shards, index=True, storage_options={server.direct})
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
print(peak_after("tiny", 1, 1), peak_after("large", 320, 1), peak_after("many", 320, 32))
"""
    tiny, large, many = map(int, python("-c", code).stdout.split())
    assert max(large, many) - tiny < 160  # half of what each wrote
    assert server.fs.du(server.url) > 641 * MIB
