"""URLs, against fsspec's memory file system and a small HTTP server of our own, on loopback."""

import http.server
import json
import logging
import os
import tarfile
import threading
import traceback
import uuid
import zipfile

import fsspec
import pytest

import aiotfrec
from aiotfrec import Limits, StorageError, stream

from support import COMPRESS, ID, baseline, example, flat, framed, ids, is_back_to, wait_until

pytestmark = pytest.mark.usefixtures("no_backoff")
DATA = framed(*(example(number, 3000) for number in range(200)))
ALL = list(range(200))
SMALL = Limits(buffer_bytes=1 << 20)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, data = self.server, self.server.data
        server.requests.append(self.path)
        fault = server.faults.pop(0) if server.faults else None
        if self.path == "/moved":
            self.send_response(302)
            self.send_header("Location", "/my data.tfrecord?signature=a%2Fb%27")
            return self.end_headers()
        if isinstance(fault, int):
            return self.send_error(fault)
        status, headers = 200, {"ETag": f'"{hash(data)}"'}
        if server.mode in ("ranges", "capped") and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            if first >= len(data):
                return self.send_error(416)
            part = data[first : last + 1][: 20_000 if server.mode == "capped" else None]
            headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
            status, data = 206, part
        if server.mode != "no length":
            headers["Content-Length"] = len(data)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        """A client that hangs up is no news here."""


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.data, server.mode, server.faults, server.requests = DATA, "ranges", [], []
        server.url = f"http://127.0.0.1:{server.server_port}/data.tfrecord"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("mode", ["ranges", "capped", "no ranges", "no length"])
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_http(server, mode, compression):
    before = baseline()
    server.mode, server.data = mode, COMPRESS[compression](DATA)
    assert ids(server.url, limits=SMALL, epochs=2) == ALL * 2
    assert mode in ("ranges", "capped") or len(server.requests) <= 3
    assert sorted(ids(server.url + "?signed=1", shuffle=True, indexed=True)) == ALL
    server.data = b""
    assert ids(server.url) == []
    wait_until(lambda: is_back_to(before))


def test_a_redirect_keeps_its_spelling_except_for_what_no_url_may_hold(server):
    assert ids(server.url.replace("data.tfrecord", "moved")) == ALL
    assert set(server.requests) == {"/moved", "/my%20data.tfrecord?signature=a%2Fb%27"}


def test_transient_http_errors_are_retried(server):
    server.faults = [503, None, 429, "cut", 500]
    source = stream(server.url, ID)
    assert flat(batch["id"].tolist() for batch in source) == ALL
    assert source.stats().retries == 4


@pytest.mark.parametrize(
    ("status", "error", "requests"),
    [(404, FileNotFoundError, 1), (403, PermissionError, 1), (400, StorageError, 1), (502, StorageError, 3)],
)
def test_secrets_stay_out_of_errors_logs_and_states(server, caplog, status, error, requests):
    url = server.url.replace("//", "//user:hunter2@") + "?Signature=hunter3%2F%3d"
    with caplog.at_level(logging.DEBUG), stream(url, ID) as source:
        next(source)
        assert server.requests[0].endswith("?Signature=hunter3%2F%3d")
        state = json.dumps(source.state_dict())
        list(source)
        server.faults, server.requests = [status] * 9, []
        with pytest.raises(error, match=r"data\.tfrecord") as caught:
            ids(url, limits=Limits(retries=2))
    assert len(server.requests) == requests
    assert "hunter" not in caplog.text + state + "".join(traceback.format_exception(caught.value)) + repr(
        caught.value
    )


def test_an_object_that_is_replaced_is_an_error(server):
    source = stream(server.url, ID, batch_size=1, limits=Limits(buffer_bytes=1 << 16))
    next(source)
    server.data = framed(*(example(199 - number, 3000) for number in range(200)))
    with pytest.raises(StorageError, match="changed while it was being read"):
        list(source)


def test_any_fsspec_file_system(cache):
    fs, folder = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    fs.pipe(
        {f"{folder}/part-0000{n}-of-00002": COMPRESS[kind](DATA) for n, kind in enumerate(("none", "gzip"))}
    )
    fs.pipe(f"{folder}/_SUCCESS", b"")
    for files in (folder, f"{folder}/", f"{folder}/part-*", f"{folder}/part@2"):
        assert ids(files, limits=SMALL) == ALL * 2
    assert aiotfrec.count(folder) == 400
    with pytest.raises(FileNotFoundError, match="nothing"):
        ids(f"{folder}/nothing*")
    source = stream(folder, ID, batch_size=1, limits=Limits(buffer_bytes=1 << 16))
    next(source)
    fs.pipe(f"{folder}/part-00000-of-00002", DATA[::-1])
    with pytest.raises(StorageError, match="changed"):
        list(source)
    fs.rm(folder, recursive=True)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_members_of_a_tar_file(tmp_path, mode):
    (tmp_path / "set").mkdir()
    for name in "abcd":
        (tmp_path / "set" / name).write_bytes(DATA)
    (tmp_path / "set" / "README").write_text("not records")
    path = tmp_path / ("all.tar.gz" if mode == "w:gz" else "all.tar")
    with tarfile.open(path, mode) as archive:
        archive.add(tmp_path / "set", "set")
    for inner in ("set", "set/?", "*/[a-d]", "*"):
        source = stream(f"tar://{inner}::{path}", ID, limits=Limits(buffer_bytes=1 << 18))
        assert flat(batch["id"].tolist() for batch in source) == ALL * 4
        assert source.stats().retries == 0


def test_a_signed_url_through_a_cache(server, tmp_path):
    options = {"simplecache": {"cache_storage": str(tmp_path)}}
    assert ids(f"simplecache::{server.url}?key=1", storage_options=options, limits=SMALL) == ALL
    assert set(server.requests) == {"/data.tfrecord?key=1"}


def test_a_cached_copy_of_another_length_is_refused(tmp_path):
    url, options = f"simplecache::file://{tmp_path}/data", {"simplecache": {"cache_storage": f"{tmp_path}/c"}}
    (tmp_path / "data").write_bytes(DATA * 2)
    assert ids(url, storage_options=options) == ALL * 2
    (tmp_path / "data").write_bytes(DATA)
    with pytest.raises(StorageError, match="cached copy"):
        ids(url, storage_options=options)


@pytest.mark.parametrize("kind", ["simplecache", "filecache"])
def test_a_copy_that_a_kill_cut_short_is_made_again(tmp_path, kind):
    url, options = f"{kind}::file://{tmp_path}/data", {kind: {"cache_storage": f"{tmp_path}/c"}}
    (tmp_path / "data").write_bytes(DATA)
    assert ids(url, storage_options=options) == ALL
    copy = max((tmp_path / "c").iterdir(), key=os.path.getsize)
    copy.write_bytes(DATA[:100])
    with pytest.raises(StorageError, match=f"{copy} has 100 bytes.*delete it"):  # It may still be growing.
        ids(url, storage_options=options)
    os.utime(copy, (0, 0))
    assert ids(url, storage_options=options) == ALL


def test_chained_urls(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("inner/a.tfrecord", DATA)
    assert ids(f"zip://inner/*.tfrecord::file://{tmp_path}/data.zip") == ALL
