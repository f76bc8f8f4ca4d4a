"""Dealing what some ranks have yet to read to another number of ranks.

Each function takes, for each old rank, its position and the group that was open there. The size of a new
rank's position does not depend on how many epochs the old ranks were apart.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import TypeAlias

from .backlog import Backlog, Leg, OpenGroup, RecordPosition, Shares
from .position import Position
from .rounds import Taken
from .shares import cut, rank_in_turn

OldRanks: TypeAlias = Sequence[tuple[RecordPosition, OpenGroup | None]]

_RECENT_EPOCHS = 2  # Each of these is cut among all ranks. The older ones are cut as one.


def redeal_files(ranks: OldRanks, rank: int, world_size: int) -> RecordPosition:
    """Without an index, all that an old rank has left of the epochs that were begun goes to one new rank."""
    followed = [
        (old.opening(group), old.taken) for old, group in ranks if isinstance(old, Backlog) and old.taken
    ]
    if followed:  # No round is dealt in advance, so only the open ones are left.
        rounds = tuple(leg for old, _ in followed[rank::world_size] for leg in old.legs)
        next_round = max(old.next_epoch for old, _ in followed)
        return Backlog(rounds, next_round, Taken.joined([taken for _, taken in followed]))
    unread, next_epoch = _unread(ranks)
    legs = tuple(leg for old in unread[rank::world_size] for leg in old)
    return Backlog(legs, next_epoch) if legs else Position(next_epoch)


def redeal_records(ranks: OldRanks, total: int, rank: int, world_size: int) -> Backlog:
    """With an index, only open groups are dealt whole, since their order depends on all of their records.

    The other records are joined, in the old ranks' order, and cut anew.
    """
    unread, next_epoch = _unread(ranks)
    recent = next_epoch - _RECENT_EPOCHS
    groups, old_shares = [], list[Shares]()
    pools: dict[int, list[Leg]] = defaultdict(list)
    for legs in map(deque, unread):
        while legs:
            if group := legs[0].group:
                groups.append(_take_group(legs, group, total))
            elif isinstance(leg := legs.popleft(), Leg):
                pools[max(leg.epoch, recent - 1)].append(leg)
            else:
                old_shares += leg.between(0, recent)
                for epoch in range(max(leg.epoch, recent), leg.end):
                    pools[epoch].append(leg.leg(epoch, total))
    mine: list[Sequence[Leg | Shares]] = [*groups[rank::world_size]]
    mine += ([shares] for shares in _cut_epochs(old_shares, rank, world_size))
    mine += ([leg] for epoch, pool in pools.items() for leg in _cut_records(pool, epoch, rank, world_size))
    mine.sort(key=lambda legs: legs[0].epoch)
    return Backlog(tuple(leg for legs in mine for leg in legs), next_epoch)


def _unread(ranks: OldRanks) -> tuple[list[list[Leg | Shares]], int]:
    """Return each rank's unread records before the first epoch that no rank has begun, and that epoch."""
    owns = [Position(old.next_epoch) if isinstance(old, Backlog) else old for old, _ in ranks]
    begun = [own.epoch + (own != Position(own.epoch)) for own in owns]
    next_epoch = max(begun + [group.last_epoch + 1 for _, group in ranks if group])
    unread = []
    for number, ((old, group), own) in enumerate(zip(ranks, owns, strict=True)):
        inherited = old.legs if isinstance(old, Backlog) else ()
        legs = (*inherited, *Shares(own, next_epoch, number, len(ranks)).between(0, next_epoch))
        unread.append(list(Backlog(legs, next_epoch).opening(group).legs))
    return unread, next_epoch


def _take_group(legs: deque[Leg | Shares], group: OpenGroup, total: int) -> tuple[Leg | Shares, ...]:
    """Remove the records of the group that `legs` start with."""
    taken, left = list[Leg | Shares](), group.records
    while left and legs:
        if isinstance(leg := legs.popleft(), Shares):
            epoch = leg.epoch
            while epoch + 1 < leg.end and (size := leg.leg(epoch, total).records) < left:
                epoch, left = epoch + 1, left - size
            taken += leg.between(0, epoch)
            legs.extendleft(leg.between(epoch + 1, leg.end))
            leg = leg.leg(epoch, total)
        taken.append(head := leg.part(0, left))
        legs.extendleft([leg.part(left, leg.records)] * (left < leg.records))
        left -= head.records
    return Backlog(tuple(taken), 0).opening(group).legs


def _cut_epochs(pool: list[Shares], rank: int, world_size: int) -> Iterator[Shares]:
    share, before = cut(sum(each.end - each.epoch for each in pool), world_size, rank, even=False), 0
    for each in pool:
        yield from each.between(each.epoch + share.start - before, each.epoch + share.stop - before)
        before += each.end - each.epoch


def _cut_records(pool: list[Leg], epoch: int, rank: int, world_size: int) -> Iterator[Leg]:
    total, before = sum(leg.records for leg in pool), 0
    share = cut(total, world_size, rank_in_turn(total, world_size, rank, epoch), even=False)
    for dealt, legs in groupby(sorted(pool, key=attrgetter("epoch")), attrgetter("epoch", "world_size")):
        joined = Leg(dealt[0], dealt[1], tuple(segment for leg in legs for segment in leg.segments))
        if (part := joined.part(share.start - before, share.stop - before)).segments:
            yield part
        before += joined.records
