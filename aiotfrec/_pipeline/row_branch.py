"""The branches of a row stream: each source's plan, and what its row stages are given."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from .._errors import TFRecordError
from .._io.context import IOContext
from .._order.backlog import Backlog
from .._order.groups import GroupSize
from .._order.row_state import RowPosition, RowState
from .._order.state import Position, State
from .._spec.start import RowSettings
from .._tasks.parallel import map_parallel
from .planning import Branch, plan_branch
from .read.block_order import read_backlog
from .rows.maker import RowMaker

_PLANNED_AT_ONCE = 8  # on slow storage. Planning one source may take the stream's whole budget for reads.


@dataclass(frozen=True)
class RowBranch:
    """One source of a row stream, ready to be read."""

    records: Branch
    maker: RowMaker
    start: RowPosition
    group_size: GroupSize | None  # at which a group closes; None if the source has no groups

    def from_the_start(self) -> "RowBranch":
        """Return a branch that gives the source's first row as soon as it can, whichever rank owns that."""
        settings = self.records.settings
        settings = settings.replace(shard=None, indexed=settings.indexed, shuffle=False, epochs=1)
        start = Backlog((), settings.first_epoch) if settings.indexed else Position(settings.first_epoch)
        records = _starting_at(replace(self.records, settings=settings), start)
        return RowBranch(records, self.maker, RowPosition(start), self.group_size and GroupSize(1, math.inf))


async def plan_row_branches(
    io: IOContext, settings: RowSettings, state: RowState
) -> tuple[dict[str, RowBranch], RowState]:
    """Return a branch for each source that has a weight, and the state that is bound to their files."""
    sources = dict(state.position)

    async def plan(name: str) -> RowBranch:
        spec, saved = settings.sources[name], sources[name]
        reading = settings.settings_of(name, saved.sizes)
        start = State(Position(0), {}, step=state.step, files=saved.files, records=saved.records)
        with naming_source(settings, name):
            records = await plan_branch(
                io.with_storage(reading.spec), reading, spec.stages, spec.decoder, start
            )
        sources[name] = replace(saved, files=records.plan.state.files, records=records.plan.state.records)
        by_rows_alone = settings.shuffle and settings.shuffle.rows
        size = GroupSize(saved.sizes.rows, math.inf if by_rows_alone else saved.sizes.window_bytes)
        return RowBranch(
            _starting_at(records, saved.position.records),
            RowMaker(settings, name, records.decoder, [file.path for file in records.plan.files]),
            saved.position,
            size if settings.has_groups(spec) else None,
        )

    # With every source used up, masked batches still need the columns of one.
    names = [
        name for name, source in sources.items() if name in settings.sources and settings.sources[name].weight
    ]
    branches = [await plan(names[0])]  # It shows how fast the storage is.
    branches += await map_parallel(plan, names[1:], 1 if io.storage.fast else _PLANNED_AT_ONCE)
    return dict(zip(names, branches, strict=True)), replace(state, position=sources)


@contextlib.contextmanager
def naming_source(settings: RowSettings, name: str) -> Iterator[None]:
    """Add the name of a mix's source to an error that lacks it."""
    try:
        yield
    except (TFRecordError, OSError, ValueError) as error:
        source = settings.describe(name)
        if settings.is_mix and source not in f"{error}{getattr(error, '__notes__', '')}":
            error.add_note(f"aiotfrec: this is in {source}")
        raise


def _starting_at(branch: Branch, start: Position | Backlog) -> Branch:
    if isinstance(start, Backlog):
        return replace(branch, stages=replace(branch.stages, source=partial(read_backlog, backlog=start)))
    return replace(branch, plan=replace(branch.plan, state=replace(branch.plan.state, position=start)))
