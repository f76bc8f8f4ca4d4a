"""How many processor cores this process may really use."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator


def usable_cores() -> int:
    """Return the cores of the affinity mask, or fewer if a container's CPU quota allows fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *cgroup_quotas("/proc/self/cgroup", "/sys/fs/cgroup")])


def cgroup_quotas(membership_file: str, root: str) -> Iterator[int]:
    """Yield, in cores and rounded up, the quota of each cgroup from the process's own up to the root."""
    for line in _read(membership_file).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            base, names = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            base, names = os.path.join(root, "cpu"), ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        parts = group.rstrip("/").split("/")
        for depth in range(1, len(parts) + 1):
            words = " ".join(_read(os.path.join(base, *parts[:depth], name)) for name in names).split()
            if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean no quota.
                yield math.ceil(int(words[0]) / int(words[1]))


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""


def check_fits_memory(size: float, cause: str) -> None:
    """Refuse a batch that could never be made, before trying would get the process killed."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    memory = min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), math.inf if limit < 0 else limit)
    if size > memory / 2:  # Joining its parts takes as much again.
        raise ValueError(
            f"{cause} needs {size / 2**30:,.1f} GiB a batch, of {memory / 2**30:,.1f} GiB of memory"
        )
