"""Rewrites a set of three shards many times, each in a forked process that meets a fault at another step.

Arguments: a folder, and "disk", "url" or "store". A step is a call that adds, moves or deletes a name.
The subfolder `E-K` is left by an error at step E and SIGKILL at step K, where 0 means none.
"""

import errno
import itertools
import os
import signal
import sys

import fsspec
from fsspec.implementations.local import LocalFileSystem

from aiotfrec import write_shards
from aiotfrec._storage.urls import SCHEMES, Scheme

STEPS = {"os.rename", "os.remove", "os.link", "shutil.copyfile"}


class Disk(LocalFileSystem):
    """A URL whose files outlive the process."""

    protocol = "disk"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("disk://"))

    def mv(self, source, target):
        os.replace(source, target)


def rewrite(failing, killing):
    """Return the exit status: 0 for success, 1 for an error, and -9 for the kill."""
    folder = f"{root}/{failing}-{killing}"
    write_shards(f"{folder}/train", [{"id": n} for n in range(3)], 3, index=True)
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    steps = itertools.count(1)

    def hook(event, _):
        if event in STEPS:
            if (step := next(steps)) == killing:
                os.kill(os.getpid(), signal.SIGKILL)
            if step == failing:
                raise OSError(errno.EIO, "injected")

    sys.addaudithook(hook)
    try:
        scheme = "" if place == "disk" else "disk://"
        write_shards(f"{scheme}{folder}/train", [{"id": n} for n in range(10, 13)], 3, index=True)
    except OSError:
        open(f"{folder}/_FAILED", "w").close()
        os._exit(1)
    os._exit(0)


root, place = sys.argv[1:]
os.fsync = lambda _: None  # A kill, unlike a power cut, loses nothing that was written.
fsspec.register_implementation("disk", Disk)
if place == "store":
    SCHEMES[("disk://",)] = Scheme(flat=True)
last = next(step for step in itertools.count(1) if rewrite(0, step) != -signal.SIGKILL)
latest_error = max(step for step in range(1, last) if rewrite(step, 0) == 1)
for step in itertools.count(latest_error + 1):  # Kills while the old set is being put back.
    if rewrite(latest_error, step) != -signal.SIGKILL:
        break
