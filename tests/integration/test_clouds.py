"""The real clients of s3://, gs://, az://, hf:// and http://, against the store in clouds.py."""

import gzip
import io
import json
import random
import tarfile
import time
from collections import Counter
from email.utils import formatdate

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiotfrec
from aiotfrec import Limits, StorageError, stream
from aiotfrec._cli import _run
from aiotfrec._format.framing.index import SIDECAR_MAGIC, IndexBuilder
from aiotfrec._storage.storage import Storage

from clouds import Cloud
from support import ID, example, flat, framed, ids, python

pytestmark = pytest.mark.usefixtures("no_backoff")
CLIENTS = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs", "hf": "huggingface_hub", "http": "aiohttp"}
STORES = ["s3", "gs", "az", "hf"]
SMALL = Limits(buffer_bytes=1 << 17)


def on(*protocols):
    return pytest.mark.parametrize("cloud", protocols, indirect=True)


@pytest.fixture(params=CLIENTS)
def cloud(request, need):
    need.loopback(), need.module(CLIENTS[request.param])
    with Cloud(request.param) as cloud:
        yield cloud


def records(numbers, padding=0):
    return framed(*(example(number, padding) for number in numbers))


def fill(cloud, *names):
    """Give each file one record, numbered in this order."""
    for number, name in enumerate(names):
        cloud.put(name, records([number]))


def read(cloud, files, **options):
    urls = [f"{cloud.root}/{name}" for name in ([files] if isinstance(files, str) else files)]
    return ids(urls, storage_options=cloud.options, **options)


def started(cloud, name):
    """Return a stream that has given the first of many batches, and read only a little ahead."""
    source = stream(f"{cloud.root}/{name}", ID, batch_size=1, storage_options=cloud.options, limits=SMALL)
    return source, next(source)["id"].tolist()


def rest_of(source):
    return flat(batch["id"].tolist() for batch in source)


def test_every_form(cloud):
    cloud.page_size = 2
    shards = [f"set/t-0000{number}-of-00003" for number in range(3)]
    fill(cloud, *shards, "set/sub/deep/x", "set/sub/y", "set-2/sub/y", "top", "set/_SUCCESS")
    forms = {
        **{form: [0, 1, 2] for form in ("set", "set/", "set/t-*", "set/t@3")},
        "set/t-0000[02]*": [0, 2],
        "*/sub/y": [5, 4],
        "set/**/[xy]": [3, 4],
        "set/sub/**": [3, 4],
        "set/s*": [4],
        "set/*/": [4],
        "": [6],
    }
    expected = flat(forms.values())
    assert read(cloud, [*forms, "top", "top"]) == [*expected, 6, 6]
    for missing in ("se", "set/u*", "no/*/x"):
        with pytest.raises(FileNotFoundError, match=missing.partition("*")[0]):
            read(cloud, missing)


def test_what_is_not_one_whole_data_set(cloud):
    fill(cloud, "gap/t-0-of-3", "gap/t-2-of-3", "more/a", "more/day=1/a", "cut/a.tfrecord")
    cloud.put("cut/a.tfrecord.aioidx", IndexBuilder().finish("none", 0).to_bytes(0, bytes(16)))
    for folder, problem, expected in [
        ("gap", "t-1-of-3", [0, 1]),
        ("more", "day", [2]),
        ("cut", "sidecar", [4]),
    ]:
        for files in (folder, f"{folder}/*"):
            with pytest.raises(aiotfrec.FileSetError, match=problem) as caught:
                read(cloud, files)
            assert rest_of(stream(caught.value.files, ID, storage_options=cloud.options)) == expected
    assert read(cloud, "gap/t-[02]-*") == [0, 1]


def test_a_tables_log_is_found_above_its_files(cloud, tmp_path, capsys):
    pq.write_table(pa.table({"id": [1]}), tmp_path / "a.parquet")
    cloud.put("t/day=1/a.parquet", (tmp_path / "a.parquet").read_bytes())
    options = [
        f"--storage-option={name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in cloud.options.items()
    ]
    call = ["convert", f"{cloud.root}/t/day=1/a.parquet", *options]
    assert _run([*call, str(tmp_path / "plain.tfrecord")]) == 0
    cloud.put("t/_delta_log/0.json", b"{}")
    assert _run([*call, str(tmp_path / "delta.tfrecord")]) == 2
    assert "Delta table" in capsys.readouterr().err


@pytest.mark.parametrize("retries", [0, 1])
def test_whichever_request_fails_a_run_gives_every_record_or_raises(cloud, retries):
    cloud.page_size = 2
    fill(cloud, "a/1/p0", "a/1/p1", "a/1/p2", "a/2/p0", "a/3/p0", "b/p0", "c")
    files, rng = ["a/*/p*", "b", "c"], random.Random(retries)
    assert read(cloud, files) == list(range(7))
    outcomes = Counter()
    for target in range(len(cloud.log)):
        fault = rng.choice([429, 500, 503, "cut", "drop"] if retries else [400, 403, 404, 500, 503])
        cloud.log.clear()
        cloud.trouble = lambda _, number, faults={target: fault}: faults.get(number)
        try:
            assert read(cloud, files, limits=Limits(retries=retries)) == list(range(7)), (target, fault)
            if cloud.log[target] != "stat" or fault not in (403, 404):  # Either can be true of the folder.
                outcomes["whole"] += 1
        except (StorageError, PermissionError, FileNotFoundError):
            outcomes["raised"] += 1
        assert len(cloud.log) > target
    assert set(outcomes) == {"whole" if retries else "raised"}


@on(*STORES)
@pytest.mark.parametrize("indexed", [False, True], ids=["in order", "shuffled with an index"])
def test_a_read_is_one_request_for_its_own_bytes(cloud, indexed, monkeypatch):
    size = sum(len(cloud.put(f"t-{n}", records(range(n * 999, n * 999 + 999), 8000)).data) for n in range(2))
    if indexed:
        aiotfrec.count(f"{cloud.root}/t-*", storage_options=cloud.options)
    reads, storage_read = [], Storage.read
    monkeypatch.setattr(
        Storage, "read", lambda *given, **named: reads.append(1) or storage_read(*given, **named)
    )
    cloud.log, cloud.bytes_sent = [], 0
    found = read(cloud, "t-*", shuffle=indexed, indexed=indexed, limits=Limits(buffer_bytes=1 << 20))
    assert sorted(found) == list(range(1998))
    print(f"{len(cloud.log)} requests for {len(reads)} reads; {cloud.bytes_sent / size:.3f} times the bytes")
    assert len(reads) <= len(cloud.log) <= 1.2 * len(reads)
    assert size <= cloud.bytes_sent <= 1.2 * size


@on(*STORES)
def test_files_cost_no_request_beyond_the_listing_and_their_read(cloud):
    names = [f"set/t-{number:05d}-of-00030" for number in range(30)]
    fill(cloud, *names)
    for files, stats in (("set/t-*", 0), (names, 0), ("set", 1), ("set/t@30", 8)):
        cloud.log.clear()
        assert read(cloud, files) == list(range(30))
        counts = Counter(cloud.log)
        assert counts["read"] == 30
        assert counts["stat"] <= stats + 2 * (cloud.protocol == "hf")  # for the repository and its commit
        assert counts["list"] <= 1 + stats


@on("s3")
def test_a_list_of_files_needs_neither_a_whole_listing_nor_any(cloud):
    cloud.page_size = 10
    names = [f"set/{number:03d}" for number in range(300)]
    fill(cloud, *names)
    assert read(cloud, names[::-60]) == list(range(300))[::-60]
    assert cloud.log.count("list") == 1
    cloud.log.clear()
    assert read(cloud, names[:4] * 50) == [0, 1, 2, 3] * 50
    assert Counter(cloud.log) == {"list": 1, "read": 200}
    with pytest.raises(FileNotFoundError, match="set/00x"):
        read(cloud, [*names[:5], "set/00x"])
    cloud.put("empty", b"")
    cloud.put("odd[1]", records([7]))
    cloud.trouble = lambda kind, _: 403 if kind == "list" else None
    assert read(cloud, [*names[:5], "empty", "odd[1]"]) == [0, 1, 2, 3, 4, 7]


def test_a_name_with_wildcards_means_itself(cloud):
    fill(cloud, "a[1]", "a1", "b*", "bb", "d[1]/x", "d1/x", "n@2", "set/a b+c%41#d")
    assert read(cloud, ["a[1]", "b*", "d[1]/x", "d[1]/*", "d[1]", "n@2", "set"]) == [0, 2, 4, 4, 4, 6, 7]


@on(*STORES)
def test_listed_names_are_not_read_as_syntax(cloud):
    fill(cloud, "%2A/x", "a#1/x", "b::c/x", "d?e=f/x")
    assert read(cloud, ["*/x", "*"]) == [0, 1, 2, 3] * 2


@on("s3", "gs", "az")
def test_an_empty_object_does_not_hide_the_folder_that_it_marks(cloud):
    fill(cloud, "out/x")
    cloud.put("out", b""), cloud.put("out/", b"")
    assert read(cloud, ["out", "ou*", "out/*"]) == [0, 0, 0]


@on("s3", "gs", "az")
def test_any_url_may_name_a_version(cloud):
    old = cloud.put("d", records([9]))
    fill(cloud, "a", "b", "c", "d")
    suffix = {"s3": "?versionId=", "gs": "#", "az": "?versionid="}[cloud.protocol]
    assert read(cloud, ["a", "b", "c", "d", f"d{suffix}{old.generation}"]) == [0, 1, 2, 3, 9]


@pytest.mark.parametrize("name", ["set", "set/x"])
@pytest.mark.parametrize("basic", [False, True], ids=["", "no MD5, a mirror"])
def test_versions_never_mix(cloud, name, basic):
    cloud.gives_md5, cloud.is_mirror = not basic, basic
    old = cloud.put("set/x", records([1] * 400, 8000))
    source, seen = started(cloud, name)
    cloud.put("set/x", records([2] * 400, 8000))
    cloud.signature += 1
    if cloud.protocol == "hf" and not basic:  # The commit is still there.
        seen += rest_of(source)
        assert seen == [1] * 400
        return
    del cloud.history[str(old.generation)]
    with pytest.raises(StorageError, match="changed while it was being read"):
        seen.extend(int(batch["id"][0]) for batch in source)
    assert set(seen) == {1}


def test_an_edit_of_the_metadata_is_no_new_version(cloud):
    stored = cloud.put("set/x", records(range(400), 8000))
    source, first = started(cloud, "set")
    stored.edits += 1
    assert first + rest_of(source) == list(range(400))


def test_an_object_that_is_stored_with_gzip_as_its_encoding(cloud):
    rng = random.Random(0)
    payloads = [aiotfrec.encode_example({"id": n, "noise": rng.randbytes(5000)}) for n in range(100)]
    cloud.put("x", gzip.compress(framed(*payloads)), "gzip")
    assert read(cloud, "x", limits=SMALL) == list(range(100))


@pytest.mark.parametrize("kind", ["stat", "list", "read"])
def test_only_our_retries_are_made_and_403_is_not_retried(cloud, kind):
    fill(cloud, "x")
    for status, error, attempts in ((503, StorageError, 3), (403, PermissionError, 1)):
        cloud.log.clear()
        cloud.trouble = lambda asked, _, status=status: status if asked == kind else None
        with pytest.raises(error) as caught:
            read(cloud, "" if kind == "list" else "x", limits=Limits(retries=2))
        assert cloud.log.count(kind) == attempts
        assert "dummy" not in str(caught.value)


def test_retry_after_is_honoured(cloud):
    fill(cloud, "x")
    times = []

    def throttle(kind, _):
        if kind == "read":
            times.append(time.time())
            wait = formatdate(times[0] + 2, usegmt=True) if cloud.protocol == "http" else 1
            return (503, "SlowDown", {"Retry-After": wait}) if len(times) == 1 else None

    cloud.trouble = throttle
    assert read(cloud, "x") == [0]
    assert times[1] - times[0] > 0.95


@on("s3")
@pytest.mark.parametrize(("kind", "fault"), [("read", (400, "RequestTimeout")), ("list", (200, "Nothing"))])
def test_failures_that_s3_sends_with_another_status(cloud, kind, fault):
    fill(cloud, "x")
    cloud.trouble = lambda asked, _: fault if asked == kind and cloud.log.count(kind) == 1 else None
    assert read(cloud, "*") == [0]
    assert cloud.log.count(kind) == 2


@on(*STORES)
def test_each_page_has_the_timeout_to_itself(cloud):
    cloud.page_size = 1
    fill(cloud, *"abcdefgh")
    cloud.trouble = lambda kind, _: time.sleep(0.3 * (kind == "list"))
    assert read(cloud, "*", limits=Limits(read_timeout=2)) == list(range(8))


@on("az")
@pytest.mark.parametrize(
    "root", ["abfss://box@me.dfs.core.windows.net", "abfs://me.dfs.core.windows.net/box"]
)
def test_azure_urls_that_name_the_account(cloud, root):
    fill(cloud, "set/a/x", "set/b/x")
    cloud.root = root
    assert read(cloud, ["set/a", "set/*", "set/*/x", "set/b/x"]) == [0, 0, 1, 0, 1, 1]
    with pytest.raises(FileNotFoundError, match=f"{root}/nothing"):
        read(cloud, "nothing")


@on(*STORES)
def test_no_session_is_left_open(cloud):
    fill(cloud, "x")
    code = f"""
import gc, os, aiotfrec
def run():
    list(aiotfrec.records({cloud.root!r}, storage_options={cloud.options!r}))
    gc.collect()
    return len(os.listdir("/dev/fd"))
first = run()
print(max(run(), run(), run()) - first)
"""
    result = python("-W", "always::ResourceWarning", "-c", code)
    assert int(result.stdout) <= 1  # The loop of the last may still be closing.
    assert result.stderr == ""


@on("s3", "gs", "az")
def test_an_index_is_written_beside_its_file(cloud):
    fill(cloud, "set/x")
    flags = [f"--storage-option={name}={value}" for name, value in cloud.options.items()]
    assert _run(["index", f"{cloud.root}/set", *flags]) == 0
    assert cloud.objects["set/x.aioidx"].data.startswith(SIDECAR_MAGIC)
    assert cloud.log.count("write") == 1


@on("http")
def test_no_index_is_sent_to_a_web_server(cloud, capsys):
    fill(cloud, "set/x")
    assert _run(["index", f"{cloud.root}/set"]) == 2
    assert "x.aioidx cannot be written: its file system is read-only" in capsys.readouterr().err


@on("s3")
@pytest.mark.parametrize("kind", ["simplecache", "filecache", "blockcache"])
def test_a_cache_is_filled_once(cloud, kind, tmp_path):
    for number in range(2):
        cloud.put(f"set/{number}", records(range(number * 100, number * 100 + 100), 8000))
    options = {"s3": cloud.options, kind: {"cache_storage": str(tmp_path)}}
    assert ids(f"{kind}::s3://box/set/*", storage_options=options, limits=SMALL) == list(range(200))
    cloud.log.clear()
    assert ids(f"{kind}::s3://box/set", storage_options=options, limits=SMALL) == list(range(200))
    assert "read" not in cloud.log


@on("s3")
def test_an_archive_in_a_bucket(cloud):
    data = records(range(100), 8000)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("set/x")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    cloud.put("all.tar", packed.getvalue())
    found = ids("tar://set/*::s3://box/all.tar", storage_options={"s3": cloud.options}, limits=SMALL)
    assert found == list(range(100))


@on("s3", "gs")
def test_logins_and_payers_reach_the_server(cloud):
    fill(cloud, "x")
    if cloud.protocol == "gs":
        from google.oauth2.credentials import Credentials

        cloud.options |= {"token": Credentials("dummy"), "requester_pays": "mine"}
        expected = ["Bearer dummy", "userProject=mine"]
    else:
        extra = {"ExpectedBucketOwner": "mine", "ACL": "private"}  # The second is only for writing.
        cloud.options |= {"requester_pays": True, "s3_additional_kwargs": extra}
        expected = ["Credential=dummy", "request-payer: requester", "bucket-owner: mine"]
    assert read(cloud, "x") == [0]
    assert [text for text in expected if text not in cloud.last_request] == []


@on("hf")
def test_a_revision_on_the_hub(cloud):
    fill(cloud, "set/x")
    assert read(cloud, "set") == [0]
    (commit,) = cloud.commits
    cloud.put("set/x", records([1]))
    urls = [f"{cloud.root}{at}/set/*" for at in ("", f"@{commit}")]
    assert ids(urls, storage_options=cloud.options) == [1, 0]


@on("s3")
def test_options_may_stand_under_their_protocol(cloud):
    fill(cloud, "x")
    assert ids("s3://box/x", storage_options={"s3": cloud.options}) == [0]


@on("http", "gs", "s3", "az")
def test_the_proxy_variables(cloud, monkeypatch):
    """Nothing listens at the endpoint. The store answers a proxy's requests like any others."""
    fill(cloud, "set/x")
    monkeypatch.setenv("http_proxy", cloud.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    port = f":{cloud.server_port}"
    cloud.root = cloud.root.replace(port, ":9")
    cloud.options = {name: value.replace(port, ":9") for name, value in cloud.options.items()}
    assert read(cloud, "set") == [0]


@pytest.mark.parametrize("pattern", ["live", "live/*-game"])
def test_a_follow_sees_what_arrives(cloud, pattern):
    follow = aiotfrec.Follow(f"{cloud.root}/{pattern}", poll_seconds=0.02, until="_SUCCESS")
    with stream(follow, ID, batch_size=1, storage_options=cloud.options) as source:
        for number, name in enumerate("ba"):
            cloud.put(f"live/{name}-game", records([number]))
            assert next(source)["id"].tolist() == [number]
    cloud.put("live/0-game", records([2]))
    cloud.put("live/_SUCCESS", b"")
    assert rest_of(stream(follow, ID, storage_options=cloud.options, state=source.state_dict())) == [2]
