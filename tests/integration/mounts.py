"""The real daemons that mount object stores, over a slow bucket on loopback. Run under `on-loopback`."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path

from servers import ROOT, TOOLS, retry

DAEMONS = {
    name: shutil.which(name, path=ROOT / "build/mounts/bin") or shutil.which(name)
    for name in ("gcsfuse", "rclone", "s3fs")
}


class Bucket:
    """A folder that is served as the bucket `b`, 30 ms away and at 100 MB/s for each request."""

    def __init__(self, folder, url):
        self.folder, self.url = Path(folder), url

    def counts(self):
        """Return the requests and the bytes since the last call, once the daemons have stopped fetching."""
        total = dict.fromkeys(("read", "stat", "list", "bytes"), 0)
        while counts := json.load(urllib.request.urlopen(f"{self.url}/counts")):
            total = {name: number + counts.get(name, 0) for name, number in total.items()}
            time.sleep(0.15)
        return total

    def add(self, files):
        """Link files into a new folder, so that no cache has seen them, and return its name."""
        (self.folder / (name := uuid.uuid4().hex)).mkdir()
        for file in map(Path, files):
            (self.folder / name / file.name).hardlink_to(file)
        return name


@contextlib.contextmanager
def slow_bucket(folder):
    call = [sys.executable, TOOLS / "slowstore.py", folder]
    with subprocess.Popen(call, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Bucket(folder, process.stdout.readline().strip())
        finally:
            process.kill()


@contextlib.contextmanager
def mounted(daemon, bucket, work):
    """Mount the bucket in a new folder under `work`, and yield that."""
    url, (target, scratch) = bucket.url, (Path(work) / f"{daemon}-{uuid.uuid4().hex}" for _ in range(2))
    target.mkdir(), scratch.mkdir()
    flags = {
        "gcsfuse": "--foreground --anonymous-access --disable-autoconfig --machine-type=n2-standard-2 "
        f"--enable-hns=false --implicit-dirs --custom-endpoint={url}/storage/v1/ b {target}",
        "rclone": f"mount --config=/dev/null --cache-dir={scratch} --gcs-anonymous "
        f"--gcs-endpoint={url}/storage/v1/ :gcs:b {target}",
        "s3fs": f"b {target} -f -o url={url},use_path_request_style,public_bucket=1,ro,tmpdir={scratch}",
    }
    environment = os.environ | {"GCE_METADATA_HOST": url.removeprefix("http://")}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    def check_mounted():
        if not target.is_mount():
            raise RuntimeError(f"{daemon} could not mount")

    with subprocess.Popen([DAEMONS[daemon], *flags[daemon].split()], env=environment, **quiet) as process:
        try:
            retry(check_mounted, 30)
            yield target
        finally:
            subprocess.run(["fusermount3", "-uz", target], check=False)
            process.kill()
