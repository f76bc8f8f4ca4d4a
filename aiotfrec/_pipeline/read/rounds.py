"""The source stage of a `Follow`. Each round has a fixed list of files, which are read as an epoch's are."""

from dataclasses import replace
from functools import partial
from typing import cast

from ..._errors import DeletedError, logger
from ..._io.context import IOContext
from ..._listing.followed import FollowedFolder
from ..._order.backlog import Backlog, Shares
from ..._order.position import Position
from ..._order.rounds import RoundFiles, in_order_of_rank, name_key
from ..._order.row_state import RowPosition
from ..._storage.files import File
from ..._tasks.channel import Channel
from ..items import EpochEnd, Raw
from ..planning import SourcePlan
from .arrivals import Arrivals, changed
from .file_order import read_files

_MOST_NEW_FILES = 1024  # of one round, which a state lists


async def read_rounds(outbox: Channel[Raw], io: IOContext, plan: SourcePlan) -> None:
    """Finish the rounds that a state has left open, then make new ones as files arrive."""
    spec, follow, left = plan.spec, plan.source.follow, plan.start.records
    assert follow and isinstance(left, Backlog) and left.taken
    if io.storage.cache:
        await io.storage.cache.open()
    folder = await FollowedFolder.open(io.storage, str(follow.pattern), follow.until)

    def owns(key: int) -> bool:
        return bool(follow.newest) or key % spec.world_size == spec.rank

    stamps, is_last, number = left.taken.stamps(), left.taken.last, left.next_epoch
    own = {key: stamp for key, stamp in stamps.items() if owns(key)}
    saved = cast(tuple[Shares, ...], left.opening(plan.start.group).legs)
    reopened = [await _reopened(io, plan, folder, leg, own) for leg in saved]
    arrivals = Arrivals(
        io, follow, folder, own, owns, partial(io.metrics.arrived.__setitem__, plan.source.name)
    )
    taken = arrivals.taken(is_last)
    io.tasks.spawn(arrivals.watch(), "watch")
    for place, (_, files) in enumerate(reopened):
        await _read(
            outbox,
            io,
            plan,
            arrivals,
            Backlog(tuple(leg for leg, _ in reopened[place:]), number, taken),
            files,
        )

    fresh = number  # the first round that had the files of the latest

    def is_ready() -> bool:
        is_barren = plan.barren_round[0] >= fresh  # Then only a new file can bring a row.
        return arrivals.new >= max(follow.min_new, is_barren) and not (follow.newest and arrivals.is_empty)

    while True:
        await arrivals.wait(is_ready)
        if arrivals.ended and not arrivals.new and (is_last or not follow.newest):
            return
        is_last, fresh = arrivals.ended, number if arrivals.new else fresh
        chosen, taken = await arrivals.take(follow.newest or _MOST_NEW_FILES, is_last)
        turn = spec.rank / spec.world_size if follow.newest else 0
        chosen = in_order_of_rank(chosen, plan.seed if plan.shuffle else None, number, spec.rank, turn)
        found = {each.name: each.file for each in chosen if each.file}
        leg = Shares(Position(number), number + 1, spec.rank, spec.world_size, None, _listed(found))
        number += 1
        await _read(outbox, io, plan, arrivals, Backlog((leg,), number, taken), found)


def _listed(files: dict[str, File]) -> RoundFiles:
    return RoundFiles(tuple((name, file.size) for name, file in files.items()))


async def _reopened(
    io: IOContext, plan: SourcePlan, folder: FollowedFolder, leg: Shares, stamps: dict[int, int]
) -> tuple[Shares, dict[str, File]]:
    """Find a saved round's files. One that is missing matters only if the rest of the round needs it.

    One that has changed before it can have given a row leaves the round and `stamps`, and so arrives anew.
    """
    assert leg.files
    saved, start, files = leg.files.files, leg.start, {}
    is_exact = not (leg.group or (plan.shuffle and start.rows))  # Otherwise it reaches into unknown files.
    for run, ((name, size), file) in enumerate(
        zip(saved, await folder.stat(name for name, _ in saved), strict=True)
    ):
        if not file or file.size == size:
            files[name] = file or io.storage.deleted(folder.path_of(name), size)
        elif is_exact and run >= start.next_run and name_key(name) in stamps:
            del stamps[name_key(name)]
        else:
            raise changed(file, f"its size went from {size} to {file.size} bytes")
    return leg._replace(files=_listed(files)), files


async def _read(
    outbox: Channel[Raw],
    io: IOContext,
    plan: SourcePlan,
    arrivals: Arrivals,
    left: Backlog,
    files: dict[str, File],
) -> None:
    """Send the first round of `left`."""
    source, prepared = plan.source, list[File]()

    def note_deleted(name: str, error: DeletedError) -> None:
        arrivals.note_deleted(name)
        if not source.replays:
            logger.warning("skipped what was left of a file: %s", error)
            io.metrics.skipped += 1

    for name, found in files.items():
        file = found.with_compression(
            source.files.compression if found.compression == "auto" else found.compression
        )
        file.place = len(prepared)
        file.if_deleted = partial(note_deleted, name) if source.replays or source.files.skip else None
        prepared.append(file)
    await outbox.put(EpochEnd(left.epoch, False, left))  # So the round's first group knows where it begins.
    await read_files(outbox, io, replace(plan, files=prepared, start=RowPosition.at(left)))
