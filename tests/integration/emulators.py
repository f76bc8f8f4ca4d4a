"""Stores to write to: the GCS and Azure emulators, a faulty proxy, and a mount with no rename."""

import base64
import contextlib
import http.client
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from servers import ROOT, wait_for_port
from support import wait_until

AZURITE = shutil.which("azurite-blob") or shutil.which(
    "azurite-blob", path=ROOT / "build/azurite/node_modules/.bin"
)
GCS_PORT, AZURE_PORT, S3_PORT = 9123, 10123, 8333
# The last keeps gcsfs from asking Google's control API, which has no emulator, for a bucket's kind.
OFFLINE = {"NO_GCE_CHECK": "true", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
_AZURE_KEY = base64.b64encode(b"dummy-key").decode()


def gcs_options(port):
    return {"token": "anon", "project": "dummy", "endpoint_url": f"http://127.0.0.1:{port}"}


def azure_options(port):
    login = f"AccountName=dummy;AccountKey={_AZURE_KEY}"
    return {
        "connection_string": f"DefaultEndpointsProtocol=http;{login};BlobEndpoint=http://127.0.0.1:{port}/dummy"
    }


@contextlib.contextmanager
def _serving(command, port, **options):
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    ) as process:
        try:
            wait_for_port(port)
            yield
        finally:
            process.kill()


def gcs(folder):
    """Run gcp-storage-emulator, with the bucket "data"."""
    flags = f"start --host 127.0.0.1 --port {GCS_PORT} --default-bucket data --quiet"
    return _serving([sys.executable, "-m", "gcp_storage_emulator", *flags.split()], GCS_PORT, cwd=folder)


def azurite(folder):
    """Run Azurite's blob service, with the account "dummy"."""
    flags = f"--blobHost 127.0.0.1 --blobPort {AZURE_PORT} --disableTelemetry --skipApiVersionCheck --silent"
    environment = os.environ | {"AZURITE_ACCOUNTS": f"dummy:{_AZURE_KEY}"}
    return _serving([AZURITE, *flags.split()], AZURE_PORT, cwd=folder, env=environment)


class FaultyProxy(http.server.ThreadingHTTPServer):
    """Passes requests on to a local port, and counts the parts, which are those with a MiB or more.

    `faults` maps a part's number, from 1, to a status to answer with, "drop" or "stall".
    """

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target_port, self.faults, self.parts = target_port, {}, 0
        self.stalled, self.released = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Forwarder(http.server.BaseHTTPRequestHandler):
    """One connection to a `FaultyProxy`."""

    protocol_version = "HTTP/1.1"

    def forward(self):
        body, fault = self.rfile.read(int(self.headers.get("Content-Length", 0))), None
        if len(body) >= 1 << 20:
            self.server.parts += 1
            fault = self.server.faults.get(self.server.parts)
        if fault == "stall":
            self.server.stalled.set()
            self.server.released.wait()
        if isinstance(fault, int):
            self.answer(fault, [("Content-Length", "0")], b"")
        elif not fault:
            with contextlib.closing(
                http.client.HTTPConnection("127.0.0.1", self.server.target_port)
            ) as target:
                target.request(self.command, self.path, body, dict(self.headers))
                response = target.getresponse()
                self.answer(response.status, response.getheaders(), response.read())
        self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding", "keep-alive"):
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def build_no_rename_fs(folder):
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True).split()
    source, program = Path(__file__).with_name("no_rename_fs.c"), folder / "no_rename_fs"
    subprocess.run(["cc", "-Wall", "-Werror", source, "-o", program, *flags], check=True)
    return program


@contextlib.contextmanager
def no_rename_mount(program, bucket, target, **settings):
    """Mount the folder `bucket` at `target`. no_rename_fs.c describes the settings."""
    environment = os.environ | {name: str(value) for name, value in (settings | {"BUCKET": bucket}).items()}
    with subprocess.Popen([program, "-f", "-s", target], env=environment) as process:
        try:
            wait_until(lambda: os.path.ismount(target))
            yield target
        finally:
            subprocess.run(["fusermount3", "-uz", target], check=False)
            process.kill()
