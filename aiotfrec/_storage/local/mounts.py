"""Recognising the mounts of object stores, which are fast only when each handle is read in order.

Their daemons keep one download going for each open handle, and start a new one at any other offset.
Finding that out by trial would cost what it is meant to save, so they are known by name.
"""

import contextlib
import os
import re
from typing import NamedTuple

from ..._options import MIB


class ObjectMount(NamedTuple):
    """What a new handle costs on one kind of mount, whose daemon downloads on past the handle's last read."""

    stripe_bytes: int | None  # the shortest stripe of a file that is worth a handle; None for whole files
    hop_bytes: int  # the shortest record that indexing should hop over


# Stripes only slow down a daemon that fetches parts in parallel by itself, or that reads far ahead.
_PREFETCHING = ObjectMount(None, 64 * MIB)
# By file system type after "fuse.", or by the mount's source, which is all that Mountpoint for S3 sets.
_DAEMONS = {
    "gcsfuse": ObjectMount(16 * MIB, 12 * MIB),
    "rclone": ObjectMount(None, 20 * MIB),
    **dict.fromkeys(("s3fs", "mountpoint-s3", "goofys", "geesefs", "blobfuse", "blobfuse2"), _PREFETCHING),
}
# Kubernetes' driver mounts for gcsfuse, as root and for all users, and names nothing but the bucket.
_GKE_OPTIONS = {"user_id=0", "allow_other"}
_BUCKET = re.compile(r"(?!(fuse|none|nodev|cvmfs2)$)[a-z0-9_][a-z0-9._-]*")


def object_store_devices(mount_table: str = "/proc/self/mountinfo") -> dict[int, ObjectMount]:
    """Return each such mount by its `st_dev`, and those whose mount points the environment names."""
    named = set(map(os.path.normpath, os.environ.get("AIOTFREC_OBJECT_STORE_MOUNTS", "").split(os.pathsep)))
    devices = {}
    with contextlib.suppress(OSError), open(mount_table, "rb") as table:  # Only Linux has it.
        for line in table:
            mount, _, file_system = os.fsdecode(line.rstrip(b"\n")).partition(" - ")
            _, _, device, _, escaped, *_ = mount.split(" ")
            kind, source, *_, options = file_system.split(" ")
            point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
            daemon = source if kind == "fuse" else kind.removeprefix("fuse.")
            is_unknown_bucket = kind == "fuse" and source not in _DAEMONS and _BUCKET.fullmatch(source)
            if is_unknown_bucket and _GKE_OPTIONS.issubset(options.split(",")):
                daemon = "gcsfuse"
            if daemon in _DAEMONS or point in named:
                devices[os.makedev(*map(int, device.split(":")))] = _DAEMONS.get(daemon, _PREFETCHING)
    return devices
