"""A FUSE mount, an S3 server and nginx."""

import asyncio
import time
import traceback
import zlib

import pytest
from isal import isal_zlib

import aiotfrec
from aiotfrec import Limits, Shard, Shuffle, StorageError, stream
from aiotfrec._cli import _run

import servers
from support import (
    ID,
    JobLog,
    baseline,
    example,
    flat,
    framed,
    ids,
    interrupted,
    is_back_to,
    job_threads,
    make_files,
    python,
    until_error,
    wait_until,
)

ALL = list(range(1200))
SMALL = Limits(buffer_bytes=1 << 20)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    make_files(folder, [400, 0, 400, 400], padding=20_000, compression=["none", "none", "gzip"])
    (folder / "_SUCCESS").touch()
    return folder


@pytest.fixture
def mount(need, data, tmp_path):
    need.program("fusermount3")
    with servers.slow_mount(data, tmp_path / "mount", "--latency-ms", "5", "--direct-io") as mount:
        yield mount
        mount.tell("release")


@pytest.mark.parametrize("fault", ["eio 4", "estale 4"])
def test_errors_on_a_mount_are_retried(mount, fault):
    source = stream(mount.path, ID, limits=SMALL)
    first = next(source)
    mount.tell(fault)
    assert flat(batch["id"].tolist() for batch in [first, *source]) == ALL
    assert source.stats().retries == 4


async def test_a_hanging_mount(mount):
    before = baseline()
    mount.tell("hang")
    with pytest.raises(StorageError, match=r"part-000\.tfrecord: timed out"):
        ids(mount.path, limits=Limits(read_timeout=0.5, retries=1))
    source = stream(mount.path, ID)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(source), 0.5)
    await asyncio.wait_for(source.aclose(), 10)
    mount.tell("release")
    wait_until(lambda: is_back_to(before))


@pytest.fixture
def quick_mount(need, tmp_path):
    """Plain files on a mount that is quick enough for jobs."""
    need.program("fusermount3"), need(aiotfrec.backend == "native", "the native back end")
    (tmp_path / "data").mkdir()
    make_files(tmp_path / "data", [600, 600], padding=10_000)
    with servers.slow_mount(tmp_path / "data", tmp_path / "mount", "--direct-io") as mount:
        yield mount
        mount.tell("release")


ORDERS = pytest.mark.parametrize("shuffle", [False, Shuffle(1, 1 << 20)], ids=["in order", "shuffled"])


@ORDERS
def test_a_job_whose_read_fails_gives_it_to_the_readers(quick_mount, monkeypatch, shuffle):
    options = {"limits": SMALL, "shuffle": shuffle, "indexed": False}
    expected, log = ids(quick_mount.path.with_name("data"), **options), JobLog(monkeypatch)
    quick_mount.tell("eio 1")
    with stream(quick_mount.path, ID, **options) as source:
        assert flat(batch["id"].tolist() for batch in source) == expected
    assert source.stats().retries == 0  # So it was not a reader's read that failed.
    assert "jobs" in log.events[log.events.index("given back") :]


@ORDERS
def test_reads_that_go_on_failing_end_a_stream_of_jobs(quick_mount, monkeypatch, no_backoff, shuffle):
    before, log = baseline(), JobLog(monkeypatch)
    source = stream(quick_mount.path, ID, limits=SMALL, shuffle=shuffle, indexed=False)
    head = [next(source)]
    while not log.records:
        head.append(next(source))
    quick_mount.tell("eio 100000")
    rest, error = until_error(source, StorageError)
    assert "Input/output error" in str(error) and ".tfrecord" in str(error) and "given back" in log.events
    wait_until(lambda: is_back_to(before))
    quick_mount.tell("release")
    options = {"shuffle": shuffle, "indexed": False}
    resumed = ids(quick_mount.path, state=source.state_dict(), **options)
    assert flat(batch["id"].tolist() for batch in head + rest) + resumed == ids(quick_mount.path, **options)


@ORDERS
def test_a_job_whose_read_hangs_is_left_behind(quick_mount, monkeypatch, shuffle):
    before, log = baseline(), JobLog(monkeypatch)
    quick_mount.tell("hang")
    with pytest.raises(StorageError, match=r"part-00\d\.tfrecord: timed out"):
        ids(quick_mount.path, limits=Limits(read_timeout=0.3, retries=0), shuffle=shuffle, indexed=False)
    assert log.stuck and job_threads()
    quick_mount.tell("release")
    wait_until(lambda: is_back_to(before))


async def test_a_hung_job_holds_up_neither_the_close_nor_a_stream_that_recovers(quick_mount, monkeypatch):
    before, log = baseline(), JobLog(monkeypatch)
    quick_mount.tell("hang")
    closed = stream(quick_mount.path, ID)
    await closed.__aenter__()
    wait_until(lambda: quick_mount.counters()["hung"])
    await asyncio.wait_for(closed.aclose(), 10)
    assert job_threads()
    log.submissions.clear()
    with stream(quick_mount.path, ID, limits=SMALL) as source:
        wait_until(lambda: log.stuck)
        quick_mount.tell("release")
        assert flat(batch["id"].tolist() for batch in source) == ALL
    assert log.records
    wait_until(lambda: is_back_to(before))


def test_ctrl_c_while_reads_hang(mount):
    mount.tell("hang")
    code = f"""
import asyncio, signal, aiotfrec
signal.signal(signal.SIGINT, signal.default_int_handler)
async def main():
    async with aiotfrec.records({str(mount.path)!r}) as batches:
        asyncio.get_running_loop().call_later(1, lambda: print(flush=True))
        await anext(batches)
asyncio.run(main())
"""
    assert b"KeyboardInterrupt" in interrupted(code, timeout=10)


@pytest.fixture(scope="module")
def s3(need, data, tmp_path_factory):
    need.loopback(), need(servers.WEED, "SeaweedFS"), need.module("s3fs")
    with servers.SeaweedFS(tmp_path_factory.mktemp("s3")) as server:
        for path in data.iterdir():
            server.fs.put_file(str(path), f"data/set/{path.name}")
        yield server


def test_s3(s3, cache, monkeypatch, capfd):
    before, options = baseline(), {"storage_options": s3.options}
    for files in (
        "s3://data/set",
        "s3://data/set/",
        "s3://data/set/part-*",
        [f"s3://data/set/part-00{n}.tfrecord" for n in range(4)],
    ):
        assert ids(files, **options) == ALL
    flags = [f"--storage-option={name}={value}" for name, value in s3.options.items()]
    monkeypatch.setenv("AIOTFREC_CACHE_DIR", str(cache / "first"))
    assert _run(["index", "s3://data/set", *flags]) == _run(["verify", "s3://data/set", *flags]) == 0
    monkeypatch.setenv("AIOTFREC_CACHE_DIR", str(cache / "unused"))
    assert (
        sorted(flat(ids("s3://data/set", shuffle=True, shard=Shard(r, 3), **options) for r in range(3)))
        == ALL
    )
    copies, built = ({path.read_bytes() for path in (cache / name).iterdir()} for name in ("unused", "first"))
    assert len(copies) == len(built) > len(copies & built)  # An entry says whether it came from a sidecar.
    wait_until(lambda: is_back_to(before))
    assert capfd.readouterr().err == ""


def test_s3_refusals(s3):
    for missing in ("s3://data/nothing", "s3://data/nothing*", "s3://no-bucket/x"):
        with pytest.raises(FileNotFoundError, match=missing.rstrip("*")):
            ids(missing, storage_options=s3.options)
    wrong = s3.options | {"secret": "hunter2"}
    source = stream("s3://data/set/part-000.tfrecord", ID, storage_options=wrong)
    with pytest.raises(PermissionError, match="part-000") as caught:
        list(source)
    assert source.stats().retries == 0
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_an_s3_object_that_is_replaced(s3):
    s3.fs.pipe("data/changing", framed(example(1, 20_000)) * 500)
    source = stream("s3://data/changing", ID, batch_size=1, storage_options=s3.options, limits=SMALL)
    next(source)
    s3.fs.pipe("data/changing", framed(example(2, 20_000)) * 500)
    with pytest.raises(StorageError, match="changed while"):
        list(source)


def test_a_listing_gives_the_version_of_a_multipart_upload(s3):
    with s3.fs.open("data/parts/x", "wb", block_size=5 << 20) as file:
        for number in range(12):
            file.write(framed(example(number, 1 << 20)))
    assert "-" in s3.fs.info("data/parts/x")["ETag"]
    assert ids("s3://data/parts/*", storage_options=s3.options) == list(range(12))


def test_killing_the_s3_server_mid_epoch_loses_nothing(s3):
    source = stream("s3://data/set", ID, storage_options=s3.options, limits=SMALL)
    head = [next(source) for _ in range(3)]
    s3.kill()
    time.sleep(1)
    s3.start()
    assert flat(batch["id"].tolist() for batch in [*head, *source]) == ALL
    assert source.stats().retries


@pytest.mark.parametrize("port", [8081, 8082], ids=["ranges", "no ranges"])
def test_nginx(need, data, tmp_path, port):
    need.loopback(), need.program("nginx")
    with servers.nginx(tmp_path, data.parent):
        url = f"http://127.0.0.1:{port}/{data.name}"
        for files in (url, f"{url}/", f"{url}/part-*"):
            assert ids(files, limits=SMALL) == ALL
        assert sorted(ids(f"{url}/", shuffle=True, indexed=True)) == ALL
        with aiotfrec.open_indexed(f"{url}/") as records:
            assert records.take([1199, 3])["id"].tolist() == [1199, 3]
        with pytest.raises(FileNotFoundError):
            ids(f"{url}/nothing")


def test_20_gb_of_gzip_stream_in_1_gb_of_memory(tmp_path):
    deflater, block = zlib.compressobj(wbits=31), framed(bytes(1_000_000)) * 20
    # One member. After a full flush the same compressed stretch can be repeated.
    first, again = (deflater.compress(block) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    crc = 0
    for _ in range(1000):
        crc = isal_zlib.crc32(block, crc)
    trailer = crc.to_bytes(4, "little") + (1000 * len(block) % 2**32).to_bytes(4, "little")
    (tmp_path / "big.gz").write_bytes(first + again * 999 + deflater.flush()[:-8] + trailer)
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
import aiotfrec
print(sum(len(record) for batch in aiotfrec.records({str(tmp_path / "big.gz")!r}) for record in batch))
"""
    assert python("-c", code).stdout == f"{20 * 10**9}\n"


async def test_a_shard_writer_feeds_a_follow_through_s3(s3):
    follow = aiotfrec.Follow("s3://data/live", poll_seconds=0.05, until="_SUCCESS")
    options = {"storage_options": s3.options, "batch_size": 2}
    async with (
        aiotfrec.AsyncShardWriter("s3://data/live/game", max_records=3, storage_options=s3.options) as writer,
        stream(follow, ID, **options) as source,
    ):
        for number in range(7):
            await writer.write({"id": number})
        assert [(await anext(source))["id"].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    s3.fs.pipe("data/live/_SUCCESS", b"")
    assert ids(follow, state=source.state_dict(), **options) == [4, 5, 6]
    newest = aiotfrec.Follow("s3://data/live", newest=1, until="_SUCCESS")
    time.sleep(1.1)  # A listing has whole seconds.
    s3.fs.pipe("data/live/an-early-name", framed(example(7)))
    assert ids(newest, **options) == [7]
