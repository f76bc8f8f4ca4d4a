"""What a stream must know before its first read: its files, their index, and that its state fits them."""

import contextlib
import errno
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from .._dataset.index import load_table
from .._dataset.sample import inferred_decoder
from .._errors import DeletedError, StorageError, TFRecordError
from .._format.decode.decoder import AnyDecoder
from .._io.context import IOContext, list_files
from .._io.records import check_count
from .._options import Shuffle
from .._order.backlog import Backlog
from .._order.blocks import BlockTable
from .._order.fingerprint import check_files, check_samples, fingerprint, sample_digests
from .._order.groups import GroupSize, closing_size, source_seed
from .._order.position import Position
from .._order.rounds import Taken
from .._order.row_state import LONE_SOURCE, RowPosition, RowState, SourceState
from .._order.saved import AUTO, with_runs
from .._order.state import State
from .._spec.source_spec import SourceSpec
from .._spec.stream_spec import StreamSpec
from .._storage.files import File
from .._tasks.parallel import map_parallel
from .choices import choose_index, choose_run_bytes

Saved = TypeVar("Saved", State, SourceState)

_PLANNED_AT_ONCE = 8  # on slow storage. Planning one source may take the stream's whole budget for reads.
_DELETED_CURE = '. Delete files only when they have been read and saved, or pass on_corrupt="skip"'
_CHANGED_CURE = (
    ". Write each file once, and rename it when it is whole, as ShardWriter does; or raise settle_seconds. "
    "To resume, restore this file or move it away"
)


@dataclass(frozen=True)
class SourcePlan:
    """One source of a stream, ready to be read."""

    spec: StreamSpec
    source: SourceSpec
    files: list[File]  # A `Follow` has none, but for the plan of one round.
    table: BlockTable | None  # if the source is indexed
    decoder: AnyDecoder
    seed: int
    shuffle: Shuffle | None  # with the source's own seed, and its part of the sizes
    start: RowPosition
    group_size: GroupSize | None = None  # at which a group closes; None if the source has no groups
    # The latest round of a `Follow`, if it and many records before it gave no row. Its `Feed` says so.
    barren_round: list[int] = field(default_factory=lambda: [-1])

    def from_the_start(self) -> "SourcePlan":
        """Return a plan that gives the source's first row as soon as it can, whichever rank owns that."""
        epoch = self.spec.first_epoch
        taken = Taken() if self.source.follow else None
        start = RowPosition(Backlog((), epoch, taken) if self.table or taken else Position(epoch))
        group_size = self.group_size and GroupSize(1, 0, math.inf)
        return replace(self, spec=self.spec.undivided(), shuffle=None, start=start, group_size=group_size)


async def plan_records(
    io: IOContext, spec: StreamSpec, state: State, planned: Callable[[State], None]
) -> SourcePlan:
    """Plan a plain stream. `planned` gets the state that is bound to the files, before any inference."""
    source = spec.source
    files, table, state = await _find(io, spec, source, spec.shuffle, state)
    planned(state)
    decoder = source.decoder or await inferred_decoder(io, files, source.files.skip)
    return SourcePlan(
        spec,
        source,
        files,
        table,
        decoder,
        spec.seed,
        _as_chosen(spec.shuffle, state),
        RowPosition(state.position),
    )


async def plan_rows(
    io: IOContext, spec: StreamSpec, state: RowState
) -> tuple[dict[str, SourcePlan], RowState]:
    """Return a plan for each source that has a weight, and the state that is bound to their files."""
    saved = dict(state.position)

    async def plan(name: str) -> SourcePlan:
        source, sizes = spec.sources[name], saved[name].sizes
        seed = source_seed(spec.seed, name if spec.is_mix else None)
        shuffle = spec.shuffle and replace(
            spec.shuffle, seed=seed, window_bytes=sizes.window_bytes, interleave=sizes.interleave
        )
        with naming_source(source):
            own_io = io.with_storage(source.files)
            files, table, saved[name] = await _find(own_io, spec, source, shuffle, saved[name])
            decoder = source.decoder or await inferred_decoder(own_io, files, source.files.skip)
        shuffle = _as_chosen(shuffle, saved[name])
        group_size = closing_size(sizes, bool(shuffle and shuffle.rows)) if spec.has_groups(source) else None
        return SourcePlan(
            spec, source, files, table, decoder, seed, shuffle, saved[name].position, group_size
        )

    # With every source used up, masked batches still need the columns of one.
    names = [name for name in saved if name in spec.sources and spec.sources[name].weight]
    plans = [await plan(names[0])]  # It shows how fast the storage is.
    plans += await map_parallel(plan, names[1:], 1 if io.storage.fast else _PLANNED_AT_ONCE)
    return dict(zip(names, plans, strict=True)), replace(state, position=saved)


@contextlib.contextmanager
def naming_source(source: SourceSpec) -> Iterator[None]:
    """Add the name of a mix's source to an error that lacks it, and the cure to those of a `Follow`."""
    try:
        yield
    except (TFRecordError, OSError, ValueError) as error:
        if source.follow and isinstance(error, StorageError):
            error.problem += _DELETED_CURE * isinstance(error, DeletedError)
            error.problem += _CHANGED_CURE * (error.errno == errno.ESTALE)
        if source.name != LONE_SOURCE and source.label not in f"{error}{getattr(error, '__notes__', '')}":
            error.add_note(f"aiotfrec: this is in {source.label}")
        raise


async def _find(
    io: IOContext, spec: StreamSpec, source: SourceSpec, shuffle: Shuffle | None, saved: Saved
) -> tuple[list[File], BlockTable | None, Saved]:
    """List and index a source's files, and bind its state to them."""
    if source.follow:
        return [], None, saved
    files = [replace(file, place=place) for place, file in enumerate(await list_files(io, source.files))]
    names, skip = [file.name for file in files], source.files.skip
    found = fingerprint(names, [file.size for file in files])
    if saved.files:
        check_files(saved.files, found, names)
    if saved.order["indexed"] is None:
        saved = saved.with_index(await choose_index(io, spec, files, shuffle))
    if saved.order.get("run_bytes") == AUTO:
        run_bytes = choose_run_bytes(spec, files) if saved.order["indexed"] else None
        saved = replace(saved, order=with_runs(saved.order, run_bytes))
    if not saved.order["indexed"]:
        return files, None, replace(saved, files=found)
    table, files, samples = await load_table(io, files, skip, spec.rank / spec.world_size)
    if len(source.subset) > 1:  # Even `skip` must not let one split's slice reach into the next split.
        for file, count in zip(files, np.diff(table.firsts[table.file_starts]).tolist(), strict=True):
            check_count(file, count, skip=False)
    if saved.records not in (None, table.records):
        raise ValueError(
            f"the state is for {saved.records} records, but the index has {table.records}; "
            "the files were changed, or damaged, without changing their sizes"
        )
    found["samples"] = sample_digests(samples)
    check_samples((saved.files or {}).get("samples", ()), found["samples"], names, skip)
    return files, table, replace(saved, files=found, records=table.records)


def _as_chosen(shuffle: Shuffle | None, saved: State | SourceState) -> Shuffle | None:
    return shuffle and replace(shuffle, run_bytes=saved.order.get("run_bytes", shuffle.run_bytes))
