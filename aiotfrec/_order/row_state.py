"""A row stream's position, and its saved form. docs/rows.md gives the format."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from .backlog import Backlog, Leg, OpenGroup, redeal
from .mixing import Sizes
from .shares import Segment
from .state import (
    Position,
    as_json,
    check_order,
    check_version,
    is_row_state,
    load_fingerprint,
    load_position,
    natural,
    optional,
    position_dict,
    reading_state,
)
from .subset import Subset

LONE_SOURCE = ""  # the name of the source of a stream that is no mix


class RowPosition(NamedTuple):
    """What comes next from one source: the records from its open group's start on, and that group."""

    records: Position | Backlog  # a `Backlog` if the source is indexed
    group: OpenGroup | None = None

    @classmethod
    def at(cls, records: Position | Backlog) -> "RowPosition":
        """Return the start of some records, which may be a group that another rank had begun."""
        return cls(records, records.legs[0].group if isinstance(records, Backlog) and records.legs else None)


@dataclass(frozen=True)
class SourceState:
    """One source's position, with all that must stay the same for it to keep its meaning."""

    order: dict[str, Any]  # the source's own options that decide the order
    sizes: Sizes
    position: RowPosition
    weight: float  # in the schedule: 0 if the source is paused, gone or used up
    epoch: int | None = None  # of its last row
    rows: int = 0  # that it has given this rank
    since: int = 0  # `rows` when the weights last changed
    files: dict[str, Any] | None = None  # their fingerprint, once they have been listed
    records: int | None = None  # if indexed

    @property
    def current_epoch(self) -> int:
        return self.position.records.epoch if self.epoch is None else self.epoch


MixPosition: TypeAlias = dict[str, SourceState]


def lowest_epoch(sources: MixPosition) -> int:
    return min(source.current_epoch for source in sources.values() if source.weight)


def reweighted(sources: MixPosition, weights: Mapping[str, float]) -> MixPosition:
    """Return the sources under new weights, whose shares count from here."""
    return {
        name: replace(source, weight=weights.get(name, 0), since=source.rows)
        for name, source in sources.items()
    }


@dataclass(frozen=True)
class RowState:
    """The position of one rank of a row stream."""

    position: MixPosition
    order: dict[str, Any]  # the stream's options that decide the order
    rank: int
    world_size: int
    epoch: int | None = None  # of the last batch received
    step: int | None = None

    @property
    def batches(self) -> int:
        return 0 if self.step is None else self.step + 1

    def to_dict(self) -> dict[str, Any]:
        saved = {"version": 2, **vars(self)}
        saved["sources"] = {name: _source_dict(source) for name, source in self.position.items()}
        del saved["position"]
        return as_json(saved)  # type: ignore[no-any-return]


def _source_dict(source: SourceState) -> dict[str, Any]:
    records, group = source.position
    position = vars(records) if isinstance(records, Backlog) else position_dict(records)
    return vars(source) | {"position": position, "group": group}


def load_row_state(saved: Any) -> RowState:
    """Check the form of what a row stream's `state_dict()` once returned."""
    check_version(saved)
    if not is_row_state(saved):
        raise ValueError(
            "the state is for a stream without filter, flat_map, pack or Mix, but this one has one"
        )
    with reading_state():
        return RowState(
            {name: _load_source(source) for name, source in saved["sources"].items()},
            as_json(dict(saved["order"])),
            natural(saved["rank"]),
            natural(saved["world_size"], 1),
            optional(saved["epoch"]),
            optional(saved["step"]),
        )


def _load_source(saved: Mapping[str, Any]) -> SourceState:
    load = _load_backlog if saved["order"]["indexed"] else load_position
    source = SourceState(
        {name: as_json(saved["order"][name]) for name in ("indexed", "subset", "filter", "flat_map")},
        Sizes(*(natural(size, 1) for size in saved["sizes"])),
        RowPosition(load(saved["position"]), _load_group(saved["group"])),
        float(saved["weight"]),
        optional(saved["epoch"]),
        natural(saved["rows"]),
        natural(saved["since"]),
        load_fingerprint(saved["files"]),
        optional(saved["records"]),
    )
    if not (0 <= source.weight < math.inf and source.since <= source.rows):
        raise ValueError(f"a source has weight {source.weight}, and {source.rows} rows since {source.since}")
    return source


def _load_group(numbers: Sequence[int] | None) -> OpenGroup | None:
    group = None if numbers is None else OpenGroup(*(natural(number, 1) for number in numbers))
    if group and group.consumed >= group.packed_rows:
        raise ValueError(f"{group} has no row left")
    return group


def _load_backlog(saved: Mapping[str, Any]) -> Backlog:
    def leg(epoch: int, world_size: int, segments: Sequence[Sequence[int]], group: Any) -> Leg:
        parts = tuple(Segment(*map(natural, segment)) for segment in segments)
        if any(rank >= world_size or start >= stop for rank, start, stop in parts):
            raise ValueError(f"{segments} are no segments of {world_size} ranks")
        return Leg(natural(epoch), natural(world_size, 1), parts, _load_group(group))

    backlog = Backlog(tuple(leg(*fields) for fields in saved["legs"]), natural(saved["next_epoch"]))
    epochs = [*(leg.epoch for leg in backlog.legs), backlog.next_epoch - 1]
    if epochs != sorted(epochs):
        raise ValueError("the legs are not in the order of their epochs")
    return backlog


def state_of_rank(saved: Any, rank: int, world_size: int) -> RowState:
    """Return a rank's start, from its own state or from a list of the states of all ranks."""
    if not isinstance(saved, list | tuple):
        state = load_row_state(saved)
        if (state.rank, state.world_size) != (rank, world_size):
            raise ValueError(
                f"the state is for rank {state.rank} of {state.world_size}, but this is rank {rank} of "
                f"{world_size}; to resume a row stream elsewhere, pass the states of all ranks, as a list"
            )
        return state
    states = sorted(map(load_row_state, saved), key=lambda state: state.rank)
    places = [(state.rank, state.world_size) for state in states]
    if not states or places != [(number, len(states)) for number in range(len(states))]:
        raise ValueError(
            f"the list of states is incomplete: it needs every rank, but has (rank, world size) {places}"
        )
    for state in states:
        check_order(state.order, states[0].order)
        if state.position.keys() != states[0].position.keys():
            raise ValueError(f"the states of ranks 0 and {state.rank} have different sources")
    if len(states) == world_size:
        return states[rank]
    sources = {
        name: _redealt([state.position[name] for state in states], rank, world_size)
        for name in states[0].position
    }
    return replace(
        max(states, key=lambda state: state.batches), position=sources, rank=rank, world_size=world_size
    )


def _redealt(ranks: list[SourceState], rank: int, world_size: int) -> SourceState:
    # A rank that was saved before its first batch has not yet seen the files.
    known = next((source for source in ranks if source.files), ranks[0])
    backlogs = []
    for source in ranks:
        if (source.order, source.sizes, source.files or known.files) != (
            known.order,
            known.sizes,
            known.files,
        ):
            raise ValueError("the states in the list are not of one run: their files or options differ")
        if not isinstance(source.position.records, Backlog):
            raise ValueError(
                f"the states are for a world size of {len(ranks)}, not {world_size}; "
                "only an indexed stream can resume on another world size"
            )
        backlogs.append((source.position.records, source.position.group))
    numbers = known.order["subset"] or []
    subset = Subset(known.records or 0, [slice(*numbers[at : at + 3]) for at in range(0, len(numbers), 3)])
    position = RowPosition.at(redeal(backlogs, len(subset), rank, world_size))
    return replace(known, position=position, weight=0, epoch=None, rows=0, since=0)
