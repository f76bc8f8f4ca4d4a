"""Real servers and mounts, for the integration tests and the benchmarks."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "tests/tools"
PUBLIC_FILES = Path(os.environ.get("AIOTFREC_PUBLIC_FILES") or ROOT.parent / "shared/real").resolve()
FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
WEED = shutil.which("weed") or shutil.which("weed", path=ROOT / "build/seaweedfs/bin")
RAY_OPTIONS = {
    "address": "local",
    "num_cpus": 2,
    "include_dashboard": False,
    "_node_ip_address": "127.0.0.1",
    "object_store_memory": 300_000_000,
}


def retry(function, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        try:
            return function()
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def wait_for_port(port):
    retry(lambda: socket.create_connection(("127.0.0.1", port), 1).close())


class SeaweedFS:
    """An S3 server with the bucket "data". It uses fixed ports, so run it under `on-loopback`."""

    def __init__(self, folder):
        self.folder = folder
        self.options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": "http://127.0.0.1:8333"}

    def start(self):
        flags = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.peers=none -master.telemetry=false"
        flags += " -master.volumeSizeLimitMB=256 -volume.max=50 -s3 -s3.port.iceberg=0"
        login = {"AWS_ACCESS_KEY_ID": self.options["key"], "AWS_SECRET_ACCESS_KEY": self.options["secret"]}
        self.process = subprocess.Popen(
            [WEED, "server", f"-dir={self.folder}", *flags.split()],
            env=os.environ | login,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        import s3fs

        self.start()
        try:
            wait_for_port(8333)
            self.fs = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False, **self.options)
            retry(lambda: self.fs.makedirs("data", exist_ok=True) or self.fs.pipe("data/ready", b"yes"))
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()


@contextlib.contextmanager
def nginx(prefix, root):
    """Serve `root` at http://127.0.0.1:8081, and at port 8082 without ranges."""
    temporary = "".join(
        f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (prefix / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid nginx.pid; events {{}}
        http {{ access_log off; {temporary} root {root}; autoindex on;
            server {{ listen 127.0.0.1:8081; }}
            server {{ listen 127.0.0.1:8082; max_ranges 0; }} }}"""
    )
    with subprocess.Popen(["nginx", "-p", prefix, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_for_port(8082)
            yield
        finally:
            process.kill()


class Mount:
    def __init__(self, path):
        self.path = Path(path)

    def tell(self, command):
        (self.path / ".slowfs").write_text(command + "\n")

    def look_up_names(self):
        """Do this again, as at mounting: once the kernel has forgotten names, it asks for one at a time."""
        self.tell("fast")
        for path in self.path.rglob("*"):
            path.stat()
        self.tell("slow")

    def counters(self):
        return json.loads((self.path / ".slowfs").read_text())


@contextlib.contextmanager
def slow_mount(source, target, *flags):
    # The mount lasts as long as its command: `cat`, until its input closes.
    call = ["bash", TOOLS / "slowfs", source, target, *flags, "--", "sh", "-c", "echo ready; exec cat"]
    with subprocess.Popen(call, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if process.stdout.readline() != b"ready\n":
            raise RuntimeError("slowfs could not mount")
        yield Mount(target)
