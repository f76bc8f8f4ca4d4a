"""Kinds of storage for the scripts that kill writers, each made of a folder on the disk."""

import errno
import os

import fsspec
from fsspec.implementations.local import LocalFileSystem

from aiotfrec._storage.urls import SCHEMES, Scheme

PLACES = ("disk", "mount", "url", "store")  # A mount has no hard links, and a store copies to rename.
STEPS = {"os.rename", "os.remove", "os.link", "shutil.copyfile"}


class Disk(LocalFileSystem):
    """A URL whose files outlive the process."""

    protocol = "disk"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("disk://"))

    def mv(self, source, target):
        os.replace(source, target)

    def ls(self, path, detail):
        return os.listdir(path)


def no_link(*_, **__):
    raise OSError(errno.ENOSYS, "no hard links")


def set_up(place):
    """Change this process, and return what to put before a path."""
    os.fsync = lambda _: None  # A kill, unlike a power cut, loses nothing that was written.
    fsspec.register_implementation("disk", Disk)
    if place == "mount":
        os.link = no_link
    if place == "store":
        SCHEMES[("disk://",)] = Scheme(flat=True)
    return "disk://" if place in ("url", "store") else ""
