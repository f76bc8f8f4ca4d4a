"""Telling whether two paths or URLs lead to the same place."""

import os
from collections.abc import Hashable

from .remote.base import filesystem_class
from .urls import is_url, local_path, public


def place_of(address: str) -> Hashable:
    """Return something that is equal for all spellings of one file or folder, links included. It blocks."""
    if (path := local_path(address)) is not None:
        try:
            status = os.stat(path)
        except OSError:
            return path
        return status.st_dev, status.st_ino
    url = public(address).rpartition("::")[2]
    return (filesystem_class(url), url.partition("://")[2].strip("/")) if is_url(url) else url
