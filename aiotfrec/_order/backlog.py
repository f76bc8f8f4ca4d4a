"""What one rank of an indexed row stream has yet to read, and dealing that anew to other ranks.

The ranks of a row stream do not move in step: they take different numbers of records for a batch, and may be
in different epochs. So each keeps its own list of unread records, where other streams share one count.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from .shares import Segment, cut, rank_in_turn


class OpenGroup(NamedTuple):
    """A group of which some rows were consumed. Its counts show whether it is rebuilt as it was."""

    records: int
    rows: int
    packed_rows: int  # the same as `rows` without `pack`
    consumed: int  # of `packed_rows`


class Leg(NamedTuple):
    """Records of one epoch, in the order in which they are read. A group never reaches past a leg's end."""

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


class Dealer(NamedTuple):
    """Gives one rank its share of each epoch of `total` records."""

    total: int
    rank: int
    world_size: int

    def leg(self, epoch: int) -> Leg:
        rank = rank_in_turn(self.total, self.world_size, self.rank, epoch)
        size = len(cut(self.total, self.world_size, rank, even=False))
        return Leg(epoch, self.world_size, (Segment(rank, 0, size),) if size else ())

    def check(self, leg: Leg) -> None:
        """Refuse a saved leg that reaches past what its ranks were dealt."""
        for rank, _, stop in leg.segments:
            if stop > len(cut(self.total, leg.world_size, rank, even=False)):
                raise ValueError(f"the state is damaged: it has more records than the {self.total} there are")


@dataclass(frozen=True)
class Backlog:
    """Some legs, and after them this rank's share of each epoch from `next_epoch` on."""

    legs: tuple[Leg, ...]
    next_epoch: int

    @property
    def epoch(self) -> int:
        return self.legs[0].epoch if self.legs else self.next_epoch

    def dealt(self, dealer: Dealer, next_epoch: int) -> "Backlog":
        """Return the same records, with those of the epochs before `next_epoch` spelled out as legs."""
        legs = map(dealer.leg, range(self.next_epoch, next_epoch))
        return Backlog((*self.legs, *legs), max(self.next_epoch, next_epoch))

    def after(self, records: int) -> "Backlog":
        """Return what is left after this many records of the first leg."""
        rest = self.legs[0].part(records, self.legs[0].records)
        return Backlog((rest, *self.legs[1:]) if rest.segments else self.legs[1:], self.next_epoch)


def redeal(
    ranks: Sequence[tuple[Backlog, OpenGroup | None]], total: int, rank: int, world_size: int
) -> Backlog:
    """Return a new rank's backlog, from each old rank's and the group that was open at its start.

    Open groups are dealt whole, since their rows' order depends on all of their records. The other
    records of each epoch are joined, in the old ranks' order, and cut anew.
    """
    next_epoch = max(old.next_epoch + bool(group and not old.legs) for old, group in ranks)
    groups, unread = [], []
    for number, (old, group) in enumerate(ranks):
        for leg in old.dealt(Dealer(total, number, len(ranks)), next_epoch).legs:
            if group := group or leg.group:
                groups.append(leg.part(0, group.records)._replace(group=group))
            unread.append(leg.part(group.records if group else 0, leg.records))
            group = None
    mine = [*groups[rank::world_size], *_cut_anew(unread, rank, world_size)]
    return Backlog(tuple(sorted(mine, key=attrgetter("epoch"))), next_epoch)


def _cut_anew(legs: list[Leg], rank: int, world_size: int) -> Iterator[Leg]:
    for epoch, found in groupby(sorted(legs, key=attrgetter("epoch")), attrgetter("epoch")):
        parts = list(found)
        joined = Leg(epoch, parts[0].world_size, tuple(item for leg in parts for item in leg.segments))
        total = joined.records
        if share := cut(total, world_size, rank_in_turn(total, world_size, rank, epoch), even=False):
            yield joined.part(share.start, share.stop)
