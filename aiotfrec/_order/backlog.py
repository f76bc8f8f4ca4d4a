"""What one rank has yet to read, where ranks do not move in step.

That is so in a row stream, whose ranks take different numbers of records for a batch, and in any stream
without an index. Ranks may then be in different epochs. So each keeps its own list of unread records, where
the ranks of other streams share one count.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

from .position import Position
from .rounds import RoundFiles, Taken
from .shares import Segment, cut, rank_in_turn


class OpenGroup(NamedTuple):
    """A group of which some rows were consumed. A resume rebuilds it from as many records, and compares."""

    records: int
    rows: int
    packed_rows: int  # the same as `rows` without `pack`; with `bucket`, its batches
    consumed: int  # of `packed_rows`
    last_epoch: int  # that it has records of
    # Of where its last row came from and, without an index, of the stored checksums there.
    digest: int | None  # None for a group that was open in a state of version 2, and keeps that order


class Leg(NamedTuple):
    """Some indexed records of one epoch, in the order in which they are read."""

    epoch: int
    world_size: int  # of the ranks that were first dealt the epoch, and that the segments refer to
    segments: tuple[Segment, ...]
    group: OpenGroup | None = None  # that the leg starts with

    @property
    def records(self) -> int:
        return sum(segment.stop - segment.start for segment in self.segments)

    def part(self, start: int, stop: int) -> "Leg":
        """Return some of the records, with no open group."""
        segments = []
        for rank, first, end in self.segments:
            if (low := max(first, first + start)) < (high := min(end, first + stop)):
                segments.append(Segment(rank, low, high))
            start, stop = start - (end - first), stop - (end - first)
        return Leg(self.epoch, self.world_size, tuple(segments))

    def check(self, total: int) -> None:
        """Refuse a saved leg that reaches past what its ranks were dealt."""
        for rank, _, stop in self.segments:
            if stop > len(cut(total, self.world_size, rank, even=False)):
                raise ValueError(f"the state is damaged: it has more records than the {total} there are")


class Shares(NamedTuple):
    """What `rank` of `world_size` is dealt, from `start` to the epoch `end`, however many epochs that is."""

    start: Position  # With an index, it is the start of an epoch.
    end: int
    rank: int
    world_size: int
    group: OpenGroup | None = None  # that it starts with
    files: RoundFiles | None = None  # if it is a round of a `Follow`

    @property
    def epoch(self) -> int:
        return self.start.epoch

    def between(self, first: int, end: int) -> tuple[Self, ...]:
        """Return the part that lies in these epochs, if there is any."""
        part = self if first <= self.epoch else self._replace(start=Position(first), group=None)
        return (part._replace(end=min(end, self.end)),) if part.epoch < min(end, self.end) else ()

    def leg(self, epoch: int, total: int) -> Leg:
        """Return the share of one epoch, of `total` indexed records."""
        rank = rank_in_turn(total, self.world_size, self.rank, epoch)
        size = len(cut(total, self.world_size, rank, even=False))
        group = self.group if epoch == self.epoch else None
        return Leg(epoch, self.world_size, (Segment(rank, 0, size),) if size else (), group)


@dataclass(frozen=True)
class Backlog:
    """Some legs and shares, and after them this rank's share of each epoch from `next_epoch` on."""

    legs: tuple[Leg | Shares, ...]
    next_epoch: int
    taken: Taken | None = None  # Only a `Follow` has it. Its legs are its open rounds.

    @property
    def epoch(self) -> int:
        return self.legs[0].epoch if self.legs else self.next_epoch

    @property
    def front(self) -> Leg:
        assert isinstance(self.legs[0], Leg)
        return self.legs[0]

    @property
    def numbers(self) -> list[int]:
        """As for a `Position`, in the shares of a stream without an index."""
        first = self.legs[0]
        assert isinstance(first, Shares)
        return [*first.start.numbers, first.rank, first.world_size]

    @property
    def checksums(self) -> tuple[int | None, ...]:
        return self.legs[0].start.checksums if self.legs and isinstance(self.legs[0], Shares) else ()

    def with_front(self, total: int, rank: int, world_size: int) -> "Backlog":
        """Return the same indexed records, with the first of them spelled out as a `Leg`."""
        own = Shares(Position(self.next_epoch), self.next_epoch + 1, rank, world_size)
        first, rest = self.legs[0] if self.legs else own, self.legs[1:]
        if isinstance(first, Leg):
            return self
        later = first.between(first.epoch + 1, first.end)
        return Backlog((first.leg(first.epoch, total), *later, *rest), max(self.next_epoch, first.end))

    def after(self, records: int) -> "Backlog":
        """Return what is left after this many records of the `front`."""
        rest = self.front.part(records, self.front.records)
        return Backlog((rest, *self.legs[1:]) if rest.segments else self.legs[1:], self.next_epoch)

    def opening(self, group: OpenGroup | None) -> "Backlog":
        """Return the same records, which start with `group`."""
        first = [leg._replace(group=group) for leg in self.legs[:1]]
        return replace(self, legs=(*first, *self.legs[1:]))

    def ending_at(self, end: int) -> "Backlog":
        """Return the same records, with those of the epochs before `end` first, for a run that ends there."""
        parts: list[Leg | Shares] = []
        for leg in self.legs:
            parts += (leg,) if isinstance(leg, Leg) else (*leg.between(0, end), *leg.between(end, leg.end))
        return Backlog(tuple(sorted(parts, key=lambda leg: leg.epoch >= end)), self.next_epoch)


RecordPosition: TypeAlias = Position | Backlog
