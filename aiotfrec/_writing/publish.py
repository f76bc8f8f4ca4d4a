"""Giving the shards of a set their names, where an older set may have them.

Files can only be replaced one at a time, and the process may be killed between any two. So:

1. Each old file gets a backup under a hidden name.
2. The old shards are deleted, from the last to the second.
3. The new first shard replaces the old one, and the others follow in order.
4. The backups are deleted.

In between, the names hold part of one set: never two sets, and never nothing, which no reader would miss.
An error takes the same steps backwards. Where no backup can be made, only the last old shard is deleted.
Its absence still marks the set as incomplete until the end.
"""

import contextlib
import os

from .._errors import logger
from .._format.framing.frames import HEADER_BYTES, frame
from .._format.framing.index import SIDECAR_SUFFIX
from .._listing import names
from .._storage.urls import public
from .outputs import Destination, Step, backup_path
from .record_file import RecordFile

_TRUNCATED = frame(b"")[:HEADER_BYTES]


def publish_set(destination: Destination, files: list[RecordFile], paths: list[str]) -> None:
    """Publish finished files under `paths`. After an error, the older files are put back if possible."""
    for file, path in zip(files, paths, strict=True):
        file.rename(path)
    try:
        present = set(destination.names())
    except FileNotFoundError:
        present = set()
    except OSError:  # A login that may write need not be allowed to list.
        present = set(map(os.path.basename, paths))
    if len(files) == 1:
        files[0].publish()
    else:
        _Replacement(destination, paths, present).run(files)
    _warn_of_older_sets(paths, present)


class _Replacement:
    """The four steps, and what it takes to undo them."""

    def __init__(self, destination: Destination, paths: list[str], present: set[str]) -> None:
        self._destination, self._paths, self._present = destination, paths, present
        self._backups: dict[str, str] = {}  # by the path of the old file
        self._deleted: set[str] = set()
        self._new: list[str] = []  # the paths that may hold a new shard
        self._can_restore = True

    def run(self, files: list[RecordFile]) -> None:
        try:
            self._clear_the_way()
            for file, path in zip(files, self._paths, strict=True):
                # A call that fails may yet have taken effect. But the only copy of an old shard must stay.
                is_safe = path in self._backups or path in self._deleted or not self._existed(path)
                self._can_restore &= is_safe
                if is_safe:
                    self._new.append(path)
                file.publish()
                if not is_safe:
                    self._new.append(path)
        except BaseException:
            self._undo()
            raise
        self._clean_up([(backup, None) for backup in self._backups.values()])

    def _existed(self, path: str) -> bool:
        return os.path.basename(path) in self._present

    def _clear_the_way(self) -> None:
        first, last = self._paths[0], self._paths[-1]
        # The last shard goes ahead of the other backups, which a login that cannot delete would leave behind.
        if self._existed(last):
            self._back_up(last)
            if not self._delete(last):  # A shard that reads as damaged marks the set just as well.
                self._destination.write_small(last, _TRUNCATED)
                return
        shards = self._paths[-2::-1]
        for path in filter(self._existed, [*(path + SIDECAR_SUFFIX for path in self._paths), *shards]):
            if self._back_up(path) and path != first:
                self._delete(path)

    def _back_up(self, path: str) -> bool:
        backup = self._backups[path] = backup_path(path)  # Noted first, in case Ctrl-C comes right after.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if self._destination.back_up(path, backup):
                return True
        del self._backups[path]
        return False

    def _delete(self, path: str) -> bool:
        try:
            with contextlib.suppress(FileNotFoundError):
                self._destination.remove(path)
        except PermissionError:
            return False
        self._deleted.add(path)
        return True

    def _undo(self) -> None:
        first = self._paths[0]
        steps: list[Step] = []
        for path in reversed(self._new):
            steps.append((path + SIDECAR_SUFFIX, None))
            if path != first or first not in self._backups:
                steps.append((path, None))
        if self._can_restore:  # Or the backups could complete a set that has a new shard in it.
            paths = self._paths + [path + SIDECAR_SUFFIX for path in self._paths]
            steps += [(path, self._backups[path]) for path in paths if path in self._backups]
        self._clean_up(steps, self._can_restore)

    def _clean_up(self, steps: list[Step], complete: bool = True) -> None:
        done = not steps or self._destination.clean_up(steps)
        if self._backups and not (done and complete):
            logger.warning(
                "backups of the older files may remain beside %s: %s",
                public(self._paths[0]),
                names.listed(sorted(self._backups.values())),
            )


def _warn_of_older_sets(paths: list[str], present: set[str]) -> None:
    prefix = names.shard_prefix(os.path.basename(paths[0])) or ""
    others = present - set(map(os.path.basename, paths))
    if older := [name for name in others if names.shard_prefix(name) == prefix and not names.is_ours(name)]:
        logger.warning(
            "older shards of %s remain, and a glob would read them too: %s",
            public(os.path.join(os.path.dirname(paths[0]), prefix)),
            names.listed(sorted(older)),
        )
