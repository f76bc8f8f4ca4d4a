"""Lets two forked writers race for one prefix, round after round, with kills and Ctrl-C, while it reads.

Arguments: a folder, one of `PLACES`, and a seed. It prints how often each outcome was seen.
"""

import collections
import itertools
import json
import os
import random
import signal
import sys
import time
import traceback

from places import STEPS, set_up

from aiotfrec import FixedLenFeature, TFRecordError, stream, write_shards

ROUNDS, ROWS = 10, 12
FEATURES = dict.fromkeys(("version", "id"), FixedLenFeature([], "int64"))


def rows(version):
    return [{"version": version, "id": number} for number in range(ROWS)]


def write(version, count, fate, at):
    """Meet the signal `fate` at step `at`. Return the exit status."""
    steps, pauses = itertools.count(), random.Random(version)

    def hook(event, _):
        if event in STEPS:
            time.sleep(pauses.random() * 0.002)
            if fate and next(steps) == at:
                os.kill(os.getpid(), fate)

    sys.addaudithook(hook)
    try:
        write_shards(f"{scheme}{folder}/train", rows(version), count, index=version % 3 == 0)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    except KeyboardInterrupt:
        return 2
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def read():
    """Return the version of the set, or None if it is refused."""
    try:
        found = [
            row
            for batch in stream(folder, FEATURES)
            for row in zip(batch["version"], batch["id"], strict=True)
        ]
    except (TFRecordError, OSError):
        return None
    version = found[-1][0]
    assert found == [(-1, 0), *((version, number) for number in range(ROWS))], found
    return version


def hidden():
    return {name for name in os.listdir(folder) if name.startswith(".")}


folder, place, seed = sys.argv[1:]
scheme, choices, seen = set_up(place), random.Random(int(seed)), collections.Counter()
signal.signal(signal.SIGINT, signal.default_int_handler)
write_shards(f"{folder}/other", rows(-1)[:1])  # So that the folder reads even with no shard of "train".
write_shards(f"{folder}/train", rows(0), 3)
current = read()
for first in range(1, 2 * ROUNDS, 2):
    litter, running, statuses = hidden(), {}, {}
    for version in (first, first + 1):
        plan = choices.choice([1, 2, 4, 4, 4]), choices.choice([0, signal.SIGINT, signal.SIGKILL])
        at = choices.randrange(20)
        if not (child := os.fork()):
            os._exit(write(version, *plan, at))
        running[child] = version
    while running:
        read()
        child, status = os.waitpid(-1, os.WNOHANG)
        if child:
            statuses[running.pop(child)] = os.waitstatus_to_exitcode(status)
    before, current = current, read()
    assert 1 not in statuses.values(), statuses
    if -signal.SIGKILL not in statuses.values():
        assert hidden() <= litter, (statuses, hidden() - litter)
        assert current in statuses or (current == before and 0 not in statuses.values()), (statuses, current)
    seen.update([*map(str, statuses.values()), "refused" if current is None else "whole"])
write_shards(f"{scheme}{folder}/train", rows(99), 3)
assert read() == 99
assert not any(".lock" in name for name in hidden())
print(json.dumps(seen))
