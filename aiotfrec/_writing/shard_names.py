"""The names of the one set of shards that a prefix stands for."""

import errno
import os
from collections.abc import Iterable

from .._format.framing.index import SIDECAR_SUFFIX
from .._listing import names
from .._storage.urls import local_path, public


class ShardNames:
    """PREFIX-N-of-M and a suffix, which is that of `prefix`, or else shows `compression`."""

    def __init__(self, prefix: str, compression: str) -> None:
        if not os.path.basename(prefix):
            raise ValueError(f"prefix must end in a name, such as {public(os.path.join(prefix, 'train'))!r}")
        self._spelt, suffix = names.split_suffix(prefix)
        self.stem = local_path(self._spelt) or self._spelt
        self._suffix = suffix or ".tfrecord" + {"none": "", "gzip": ".gz", "zlib": ".zz"}[compression]

    def path(self, number: int, total: int) -> str:
        return names.shard_name(self.stem, number, total, self._suffix)

    def timed(self, microseconds: int) -> str:
        return names.timed_shard_name(self.stem, microseconds, self._suffix)

    def as_given(self, path: str) -> str:
        """Spell a shard's path as the prefix was, which may be a file:// URL."""
        return self._spelt + path.removeprefix(self.stem)

    def among(self, neighbours: Iterable[str]) -> list[str]:
        """Return the paths of the set's shards and sidecars, for any number of shards, in order.

        `neighbours` are the names in its folder. Shards with another suffix are a FileExistsError.
        """
        base, found = os.path.basename(self.stem), []
        for name in sorted(name for name in neighbours if name.startswith(base)):
            shard = names.parse_shard(name)
            if not shard or shard["stem"] != base + "-":
                continue
            path = self.stem + name.removeprefix(base)
            if shard["suffix"] in (self._suffix, self._suffix + SIDECAR_SUFFIX):
                found.append(path)
            elif names.is_data(names.shard_name("shard", 0, 1, shard["suffix"])):
                problem = (
                    f"A prefix names one set, and this one has shards that do not end in {self._suffix}. "
                    "They may be the source, so they are kept; choose another prefix, or remove them first"
                )
                raise FileExistsError(errno.EEXIST, problem, public(path))
        return found
