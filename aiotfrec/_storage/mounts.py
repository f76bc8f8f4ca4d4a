"""Recognising the mounts of object stores, which are fast only when each handle is read in order.

Their daemons keep one download going for each open handle, and start a new one at any other offset.
Finding that out by trial would cost what it is meant to save, so they are known by name.
"""

import contextlib
import os
import re

# As file system types after "fuse.", or as the mount's source, which is all that Mountpoint for S3 sets.
_OBJECT_STORE_DAEMONS = {
    *("gcsfuse", "rclone", "s3fs", "mountpoint-s3", "mount-s3"),
    *("goofys", "geesefs", "blobfuse", "blobfuse2"),
}


def object_store_devices(mount_table: str = "/proc/self/mountinfo") -> set[int]:
    """Return the `st_dev` of each such mount, and of those whose mount points the environment names."""
    named = set(map(os.path.normpath, os.environ.get("AIOTFREC_OBJECT_STORE_MOUNTS", "").split(os.pathsep)))
    devices = set()
    with contextlib.suppress(OSError), open(mount_table, "rb") as table:  # Only Linux has it.
        for line in table:
            mount, _, file_system = os.fsdecode(line.rstrip(b"\n")).partition(" - ")
            _, _, device, _, escaped, *_ = mount.split(" ")
            kind, source, *_ = file_system.split(" ")
            point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
            daemon = source if kind == "fuse" else kind.removeprefix("fuse.")
            if daemon in _OBJECT_STORE_DAEMONS or point in named:
                devices.add(os.makedev(*map(int, device.split(":"))))
    return devices
