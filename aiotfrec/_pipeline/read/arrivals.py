"""Watching the folder of a `Follow`: which files count, in which order, and which are to be forgotten."""

import asyncio
import contextlib
import errno
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from ..._errors import DeletedError, StorageError, logger
from ..._io.context import IOContext
from ..._listing import names
from ..._listing.followed import FollowedFolder
from ..._order.rounds import Taken, name_key, stamp_of
from ..._spec.sources import Follow
from ..._storage.files import File
from ..._storage.urls import public

_TAIL_BYTES = 4096
_STAMPS_AT_ONCE = 1024
# Each listing looks again at so many of the newest files that have counted, and at so many others in turn.
_CHECKED_IF_FAST, _CHECKED_IF_SLOW = 256, 16
_SECOND_LISTING_SECONDS = 1.0  # A start needs two listings, however seldom it polls later.


@dataclass(slots=True, eq=False)
class Arrival:
    """One file. Those of a saved state have neither `name` nor `file` until a listing shows them."""

    key: int
    listing: int  # that first showed it. A state's files have negative numbers, which keep their order.
    name: str = ""
    file: File | None = None
    since: float = 0.0  # when it was first seen as it is now, by `time.monotonic()`
    stamp: int = 0

    @property
    def age(self) -> tuple[int, float, str]:
        return self.listing, self.file.modified if self.file else 0.0, self.name


def changed(file: File, how: str) -> StorageError:
    return StorageError(f"the file changed after it had counted: {how}", file.path, errno.ESTALE)


class Arrivals:
    """`watch` lists the folder until the marker is seen. Meanwhile `wait`, and `take` the files of rounds."""

    def __init__(
        self,
        io: IOContext,
        follow: Follow,
        folder: FollowedFolder,
        stamps: dict[int, int],
        owns: Callable[[int], bool],
        report: Callable[[int], None],
    ) -> None:
        """`stamps` are a state's. `owns` knows this rank's keys. `report` hears how many files have come."""
        self._io, self._follow, self._folder, self._owns, self._report = io, follow, folder, owns, report
        self._unmet = {
            key: Arrival(key, number - len(stamps), stamp=stamp)
            for number, (key, stamp) in enumerate(stamps.items())
        }
        self._ignored: set[str] = set()
        self._unsettled: dict[str, Arrival] = {}
        self._counted: dict[str, Arrival] = {}
        self._waiting: dict[str, Arrival] = {}  # those of them that no round has had
        self._unverified: list[
            Arrival
        ] = []  # a state's, whose stamps are yet to be compared; the newest last
        self._absent: set[str] = set()  # from the last listing
        self._missed: set[int] = set()  # by the last one that was not empty
        self._listings = self._arrived = self._next_checked = 0
        self._folders: list[str] = []
        self._logged: set[str] = set()
        self._listed = asyncio.Event()
        self._error: Exception | None = None
        self.ended = False

    @property
    def new(self) -> int:
        return len(self._waiting)

    @property
    def is_empty(self) -> bool:
        return len(self._counted) == len(self._absent)

    async def watch(self) -> None:
        try:
            while not self.ended:
                began, pause = time.monotonic(), self._follow.poll_seconds
                await self._look()
                self._listed.set()
                pause = min(pause, _SECOND_LISTING_SECONDS) if self._listings == 1 else pause
                await asyncio.sleep(max(began + pause - time.monotonic(), pause / 2) * (not self.ended))
        except Exception as error:  # It waits its turn behind the rounds that have begun.
            self._error = error
            self._listed.set()

    async def wait(self, ready: Callable[[], bool]) -> None:
        """Return when a round may begin, or the last listing has been made."""
        while not self._error and not (self.ended or ready()):
            self._listed.clear()
            with self._io.metrics.waits["read"]:
                await self._listed.wait()
        if error := self._error:
            self._error = None
            raise error

    async def take(self, most: int, last: bool) -> tuple[list[Arrival], Taken]:
        """Return the oldest new files or, with `newest`, the newest of all; and all that are then taken."""
        by_age = attrgetter("age")
        if self._follow.newest:
            present = (each for name, each in self._counted.items() if name not in self._absent)
            chosen, self._waiting = sorted(present, key=by_age)[-most:], {}
        else:
            chosen = [
                self._waiting.pop(each.name) for each in sorted(self._waiting.values(), key=by_age)[:most]
            ]
        unstamped = [each for each in chosen if not each.stamp]
        for arrival, stamp in zip(unstamped, await self._stamps(unstamped), strict=True):
            arrival.stamp = stamp
        return chosen, self.taken(last)

    def note_deleted(self, name: str) -> None:
        self._absent |= {name} & self._counted.keys()

    def taken(self, last: bool) -> Taken:
        known = [
            *self._unmet.values(),
            *(each for name, each in self._counted.items() if name not in self._waiting),
        ]
        if self._follow.newest:
            known.sort(key=attrgetter("age"))
        return Taken.of(((each.key, each.stamp) for each in known), last, self._arrived - self.new)

    async def _look(self) -> None:
        folder = self._folder
        is_last, listing = await folder.has_marker(), await folder.listing()
        is_last = is_last and listing is not None and await folder.has_marker()  # A mount may have dropped.
        listed, self._listings = listing or {}, self._listings + 1
        met = self._meet(listed)
        checked = list(self._counted) if is_last else self._to_check(listed)
        looked_at = [
            *met,
            *self._unsettled.values(),
            *(self._counted[name] for name in checked if name in listed),
        ]
        asked = [each.name for each in looked_at if not listed[each.name]]
        files = listed | dict(zip(asked, await folder.stat(asked), strict=True))
        await self._verify([(each, file) for each in met if (file := files[each.name])], is_last)
        # From here on there is no wait, so a round has all that one listing has shown or none of it.
        for arrival in looked_at:
            if file := files[arrival.name]:
                self._see(arrival, file, is_last)
        self._forget(listed)
        self._report(self._arrived)
        self.ended = is_last
        self._log_waiting()

    def _meet(self, listed: dict[str, File | None]) -> list[Arrival]:
        """Sort out the names that are new. Return those of a state's files."""
        self._ignored &= listed.keys()
        self._unsettled = {name: each for name, each in self._unsettled.items() if name in listed}
        met = []
        for name in listed.keys() - self._counted.keys() - self._ignored - self._unsettled.keys():
            if not (self._folder.is_data(name) and self._owns(key := name_key(name))):
                self._ignored.add(name)
            elif saved := self._unmet.get(key):
                saved.name = name
                met.append(saved)
            else:
                self._unsettled[name] = Arrival(key, self._listings, name)
        return met

    def _to_check(self, listed: dict[str, File | None]) -> set[str]:
        """To ask about every file each time would take most of a core, and most that change are new."""
        counted = list(self._counted)
        if any(listed.values()):
            return set(counted)
        some = _CHECKED_IF_FAST if self._io.storage.fast else _CHECKED_IF_SLOW
        first = self._next_checked if self._next_checked < len(counted) else 0
        self._next_checked = first + some
        return {*counted[-some:], *counted[first : first + some], *self._absent}

    async def _verify(self, met: list[tuple[Arrival, File]], everything: bool) -> None:
        """Compare a state's files with their stamps, some at a time. One that has changed has a new time."""
        for arrival, file in met:
            arrival.file = file
        if met:
            self._unverified += [arrival for arrival, _ in met if arrival.stamp]
            self._unverified.sort(key=lambda each: each.age[1])
        first = 0 if everything else -_STAMPS_AT_ONCE
        due, self._unverified[first:] = self._unverified[first:], []
        for arrival, stamp in zip(due, await self._stamps(due), strict=True):
            if stamp not in (0, arrival.stamp):
                assert arrival.file
                raise changed(arrival.file, "its size or content is not what the state says")

    def _see(self, arrival: Arrival, file: File, is_last: bool) -> None:
        name, before, now = arrival.name, arrival.file, time.monotonic()
        is_same = before is not None and (before.size, before.version) == (file.size, file.version)
        if self._unmet.pop(arrival.key, None):
            self._counted[name] = arrival
        elif name in self._counted:
            if before and not is_same:
                grown = f"its size went from {before.size} to {file.size} bytes"
                raise changed(file, grown if before.size != file.size else "it was modified or replaced")
        elif file.is_folder:
            self._ignored.add(self._unsettled.pop(name).name)
            self._folders = [*self._folders, name][:3]
        else:
            arrival.file, arrival.since = file, arrival.since if is_same else now
            # The file's clock may be ahead of ours.
            quiet_seconds = max(time.time() - file.modified, now - arrival.since)
            is_whole = is_last or self._folder.is_url or names.is_timed_shard(name)
            if file.size and (is_whole or (is_same and quiet_seconds >= self._follow.settle_seconds)):
                self._counted[name] = self._waiting[name] = self._unsettled.pop(name)
                self._arrived += 1
            elif file.size and is_same:
                self._log_once(
                    "waiting until %s is settle_seconds=%g old, since a program may still be writing it",
                    file.path,
                    self._follow.settle_seconds,
                )

    def _forget(self, listed: dict[str, File | None]) -> None:
        """A mount that has dropped looks empty, and a listing can miss a file that is being renamed."""
        self._absent = self._counted.keys() - listed.keys()
        if not listed:
            return
        for key in self._missed & self._unmet.keys():
            del self._unmet[key]
        for name in [name for name in self._absent if self._counted[name].key in self._missed]:
            if self._follow.newest or name not in self._waiting:  # Otherwise its round must tell of the loss.
                del self._counted[name]
                self._waiting.pop(name, None)
                self._absent.remove(name)
        self._missed = {*self._unmet, *(self._counted[name].key for name in self._absent)}

    async def _stamps(self, arrivals: Sequence[Arrival]) -> list[int]:
        files, stamps = [each.file for each in arrivals if each.file], list[int]()
        for first in range(0, len(files), _STAMPS_AT_ONCE):
            stamps += await self._read_stamps(files[first : first + _STAMPS_AT_ONCE])
        return stamps

    async def _read_stamps(self, files: Sequence[File]) -> Iterable[int]:
        """One that was deleted gets none. If that matters, its reader will say so."""
        storage = self._io.storage
        with contextlib.ExitStack() as held:
            for file in files:
                storage.hold(file)
                held.callback(storage.release, file)
            tails = await storage.read_many(
                [(file, max(file.size - _TAIL_BYTES, 0), min(file.size, _TAIL_BYTES)) for file in files]
            )
        for tail in tails:
            if isinstance(tail, Exception) and not isinstance(tail, DeletedError):
                raise tail
        pairs = zip(files, tails, strict=True)
        return [0 if isinstance(tail, Exception) else stamp_of(file.size, tail.data) for file, tail in pairs]

    def _log_waiting(self) -> None:
        if self.is_empty and not self.ended and not any(each.age[1] for each in self._unsettled.values()):
            hint = (
                f"; to look into its folders, such as {self._folders[0]}, use a glob" if self._folders else ""
            )
            self._log_once("waiting for files to arrive in %s%s", public(str(self._follow.pattern)), hint)

    def _log_once(self, message: str, *arguments: object) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logger.warning(message, *arguments)
