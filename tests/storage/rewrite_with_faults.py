"""Rewrites a set of three shards many times, each in a forked process that meets a fault at another step.

Arguments: a folder, one of `PLACES`, and the new number of shards.
A step is a call that adds, moves or deletes a name.
The subfolder `E-K` is left by an error at step E and SIGKILL at step K, where 0 means none.
"""

import errno
import itertools
import os
import signal
import sys

from places import STEPS, set_up

from aiotfrec import write_shards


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
        write_shards(
            f"{scheme}{folder}/train", [{"id": n} for n in range(10, 10 + int(count))], int(count), index=True
        )
    except OSError:
        open(f"{folder}/_FAILED", "w").close()
        os._exit(1)
    os._exit(0)


root, place, count = sys.argv[1:]
scheme = set_up(place)
last = next(step for step in itertools.count(1) if rewrite(0, step) != -signal.SIGKILL)
latest_error = max(step for step in range(1, last) if rewrite(step, 0) == 1)
for step in itertools.count(latest_error + 1):  # Kills while the old set is being put back.
    if rewrite(latest_error, step) != -signal.SIGKILL:
        break
