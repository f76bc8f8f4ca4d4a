"""Giving the shards of a set their names, in the place of whatever older set the prefix has.

Files can only be replaced one at a time, and the process may be killed between any two. So, under a lock:

1. Each old file gets a backup under a hidden name, and is deleted. One old shard is kept.
2. A new shard takes the place of that one.
3. The others follow in order.
4. The backups are deleted.

In between, the names hold part of a set: never a whole one made of two, and never nothing, which no reader
would miss. An error takes the same steps backwards. Where no backup can be made, old shards stay until new
ones overwrite them, but for the last. Its absence still marks the set as incomplete until the end.
"""

import contextlib
import errno
from collections.abc import Iterator

from .._errors import logger
from .._format.framing.frames import HEADER_BYTES, frame
from .._format.framing.index import SIDECAR_SUFFIX
from .._listing import names
from .._storage.urls import public
from .hub import HubDestination
from .interrupts import with_clean_up
from .locks import wait_for
from .outputs import Destination, Step, backup_path
from .record_file import RecordFile
from .shard_names import ShardNames

_TRUNCATED = frame(b"")[:HEADER_BYTES]


def publish_set(destination: Destination, shard_names: ShardNames, files: list[RecordFile]) -> list[str]:
    """Publish finished files, and return their paths. An error puts the older set back, if possible."""
    new = {shard_names.path(number, len(files)): file for number, file in enumerate(files)}
    for path, file in new.items():
        file.rename(path)
    if isinstance(destination, HubDestination):
        with destination.one_commit(shard_names.among):
            for file in files:
                file.publish()
    else:
        replacement = _Replacement(destination, shard_names, new)
        with_clean_up(replacement.run, replacement.end)
    return list(new)


class _Replacement:
    """The four steps. Before each change it notes how to take it back, in case Ctrl-C comes right after."""

    def __init__(self, destination: Destination, shard_names: ShardNames, new: dict[str, RecordFile]) -> None:
        self._destination, self._names, self._new = destination, shard_names, new
        self._lock = destination.lock(shard_names.stem)
        self._only_copies: set[str] = set()  # the old files that are still there, and have no backup
        self._backups: list[str] = []
        self._steps: list[Step] = []  # what `end` has to do, from the last to the first
        self._can_restore = True

    def run(self) -> None:
        wait_for(self._lock, self._names.stem, self._destination.interrupted)
        try:
            old = self._names.among(self._destination.names())
        except PermissionError:  # A login that may write need not be allowed to list.
            old = list(self._new)
        if len(self._new) == 1 and {path.removesuffix(SIDECAR_SUFFIX) for path in old} <= self._new.keys():
            self._lock.check()
            self._new[self._names.path(0, 1)].publish()  # One file replaces another in one step.
            return
        self._only_copies = set(old)
        kept = self._clear_the_way(old)
        first, *others = sorted(self._new, key=lambda path: path != kept)
        self._publish(first, replaces=first == kept)
        if kept and kept != first:
            self._retire(kept)
        for path in others:
            self._publish(path)
        self._steps, self._can_restore = [(backup, None) for backup in self._backups], True

    def end(self) -> None:
        """Delete the backups if `run` got to its end, and otherwise take back what it did."""
        done = not self._steps or self._destination.clean_up(self._remaining(self._steps), len(self._steps))
        if self._backups and not (done and self._can_restore):
            logger.warning(
                "backups of the older files may remain beside %s: %s",
                public(self._names.stem),
                names.listed(sorted(self._backups)),
            )
        self._steps, self._backups = [], []
        self._lock.release()

    def _remaining(self, steps: list[Step]) -> Iterator[Step]:
        """A step is dropped only once it was taken, so `end` can be cut short and called again."""
        while steps:
            if self._can_restore or not steps[-1][1]:
                self._lock.check()
                yield steps[-1]
            steps.pop()

    def _clear_the_way(self, old: list[str]) -> str | None:
        """Take step 1, and return the shard that is kept."""
        sidecars = [path for path in old if path.endswith(SIDECAR_SUFFIX)]
        same = [path for path in self._new if path in self._only_copies]
        others = sorted(set(old).difference(same, sidecars))
        # Nothing may change before it is known that the shards with other names can be deleted.
        kept = same[0] if same else None
        if not same and others and (len(others) > 1 or self._destination.can_undo()):
            kept = others.pop(0)
        for path in reversed(others):
            self._retire(path)
        last = next(reversed(self._new))
        for path in reversed(same[1:]):
            if (self._back_up(path) or path == last) and not self._delete(path) and path == last:
                self._destination.write_small(last, _TRUNCATED)  # A damaged shard marks the set as well.
        for path in sidecars:
            self._back_up(path)
            self._delete(path)
        if same:
            self._back_up(same[0], keep=True)
        return kept

    def _retire(self, path: str) -> None:
        self._back_up(path)
        if not self._delete(path):
            problem = "An older set with another number of shards cannot be deleted; choose another prefix"
            raise PermissionError(errno.EACCES, problem, public(path))

    def _back_up(self, path: str, keep: bool = False) -> bool:
        if not self._destination.can_undo():
            return False
        self._lock.check()
        self._backups.append(backup := backup_path(path))
        self._steps.append((path, backup))
        try:
            self._destination.back_up(path, backup, keep)
        except (FileNotFoundError, PermissionError):
            del self._steps[-1], self._backups[-1]
            return False
        self._only_copies.discard(path)
        return True

    def _delete(self, path: str) -> bool:
        self._lock.check()
        try:
            with contextlib.suppress(FileNotFoundError):
                self._destination.remove(path)
        except PermissionError:
            return False
        self._only_copies.discard(path)
        return True

    def _publish(self, path: str, replaces: bool = False) -> None:
        """If the shard `replaces` the kept one, restoring that takes it back."""
        removal: list[Step] = [(path, None), (path + SIDECAR_SUFFIX, None)]
        if path in self._only_copies:  # If the call fails, the old shard may still be there, and must stay.
            self._can_restore = False  # Or the backups could complete a set that has a new shard in it.
            self._put(path)
            self._steps += removal
        else:  # A call that fails may yet have taken effect.
            self._steps += removal[1:] if replaces else removal
            self._put(path)

    def _put(self, path: str) -> None:
        self._lock.check()
        self._new[path].publish()
        try:
            self._lock.check()
        except OSError:  # The shard may have landed in the set of the writer that took over.
            self._destination.clean_up([(path, None)], 1)
            raise
