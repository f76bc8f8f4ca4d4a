"""The state of a row stream."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from .backlog import Backlog, OpenGroup, RecordPosition
from .migration import VERSION
from .mixing import MixSchedule, Sizes
from .redeal import redeal_files, redeal_records
from .saved import (
    AUTO,
    as_json,
    check_order,
    load_fingerprint,
    load_group,
    load_order,
    load_position,
    load_world_size,
    natural,
    optional,
    reading_state,
    with_runs,
)
from .state import common_state
from .subset import Subset

LONE_SOURCE = ""  # the name of the source of a stream that is no mix


class RowPosition(NamedTuple):
    """What comes next from one source: the records from its open group's start on, and that group."""

    records: RecordPosition  # a `Backlog` if the source is indexed, or has inherited shares
    group: OpenGroup | None = None

    @classmethod
    def at(cls, records: RecordPosition) -> "RowPosition":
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
    owed: float | None = None  # the rows by which it lagged its share then; None if it had no share yet
    files: dict[str, Any] | None = None  # their fingerprint, once they have been listed
    records: int | None = None  # if indexed

    @property
    def current_epoch(self) -> int:
        return self.position.records.epoch if self.epoch is None else self.epoch

    def with_index(self, indexed: bool | str) -> "SourceState":
        """Return it with the choice made. Until then, it is at the start of an epoch."""
        records, position = self.position.records, self.position
        if indexed and not isinstance(records, Backlog):
            position = RowPosition(Backlog((), records.epoch))
        return replace(self, order=self.order | {"indexed": indexed}, position=position)

    def chosen_as(self, other: "SourceState") -> "SourceState":
        """Return it with the choices that are still open made as on another rank."""
        source = self.with_index(other.order["indexed"]) if self.order["indexed"] is None else self
        is_open = self.order.get("run_bytes") == AUTO
        return (
            replace(source, order=with_runs(source.order, other.order.get("run_bytes")))
            if is_open
            else source
        )


MixPosition: TypeAlias = dict[str, SourceState]


def lowest_epoch(sources: MixPosition) -> int:
    return min(source.current_epoch for source in sources.values() if source.weight)


def schedule_of(sources: MixPosition, rank: int, world_size: int) -> MixSchedule:
    """Return the choices that come next among the sources that have a weight."""
    active = [(each.weight, each.rows - each.since, each.owed) for each in sources.values() if each.weight]
    return MixSchedule(active, rank, world_size)


def reweighted(sources: MixPosition, weights: Mapping[str, float], rank: int, world_size: int) -> MixPosition:
    """Return the sources under new weights, whose shares count from here. Each keeps what it is owed."""
    active = [name for name, source in sources.items() if source.weight]
    owed = dict(zip(active, schedule_of(sources, rank, world_size).owed(), strict=True)) if active else {}
    return {
        name: replace(
            source, weight=weights.get(name, 0), since=source.rows, owed=owed.get(name, source.owed)
        )
        for name, source in sources.items()
    }


@dataclass(frozen=True)
class RowState:
    """The position of one rank of a row stream. Ranks that go `by_turns` all have that of rank 0 of 1."""

    position: MixPosition
    order: dict[str, Any]  # the stream's options that decide the order
    rank: int
    world_size: int
    by_turns: bool
    first_epoch: int | None = None  # of the run; unknown in the states of older releases
    epoch: int | None = None  # of the last batch received
    step: int | None = None

    @property
    def batches(self) -> int:
        return 0 if self.step is None else self.step + 1

    def to_dict(self) -> dict[str, Any]:
        saved = {"version": VERSION, **vars(self)}
        saved["sources"] = {
            name: vars(source) | {"position": source.position.records, "group": source.position.group}
            for name, source in saved.pop("position").items()
        }
        return as_json(saved)  # type: ignore[no-any-return]


def load_row_state(saved: Any) -> RowState:
    """Check the form of what a row stream's `state_dict()` once returned."""
    with reading_state(saved, of_rows=True) as fields:
        if not isinstance(fields["by_turns"], bool):
            raise ValueError(f"by_turns is {fields['by_turns']!r}")
        return RowState(
            {name: _load_source(source) for name, source in sorted(fields["sources"].items())},
            load_order(fields["order"]),
            natural(fields["rank"]),
            load_world_size(fields["world_size"]),
            fields["by_turns"],
            *(optional(fields[name]) for name in ("first_epoch", "epoch", "step")),
        )


def _load_source(saved: Mapping[str, Any]) -> SourceState:
    names = (
        "indexed",
        "subset",
        "filter",
        "map",
        "flat_map",
        *saved["order"].keys() & {"run_bytes", "follow"},
    )
    order = load_order({name: saved["order"][name] for name in names})
    source = SourceState(
        order,
        Sizes(*(natural(size, 1) for size in saved["sizes"])),
        RowPosition(
            load_position(saved["position"], order["indexed"], of_rows=True), load_group(saved["group"])
        ),
        float(saved["weight"]),
        optional(saved["epoch"]),
        natural(saved["rows"]),
        natural(saved["since"]),
        None if saved["owed"] is None else float(saved["owed"]),
        load_fingerprint(saved["files"]),
        optional(saved["records"]),
    )
    if ("follow" in order) != bool(getattr(source.position.records, "taken", None)):
        raise ValueError("only the position of a Follow has `taken`, and each of those does")
    if not (
        0 <= source.weight < math.inf and source.since <= source.rows and math.isfinite(source.owed or 0)
    ):
        raise ValueError(f"a source has weight {source.weight}, and {source.rows} rows since {source.since}")
    return source


def state_of_rank(saved: Any, rank: int, world_size: int, by_turns: bool) -> RowState:
    """Return a rank's start, from its own state or from a list of the states of all ranks."""
    is_list = isinstance(saved, list | tuple)
    states = list(map(load_row_state, saved if is_list else [saved]))
    # On one rank, the two ways are the same.
    if any(s.by_turns != by_turns and world_size > 1 and (s.by_turns or s.world_size > 1) for s in states):
        ways = [
            "each rank reads its share",
            "ranks take turns (pad_remainder, with neither steps nor even=False)",
        ]
        raise ValueError(f"the state is for a run in which {ways[not by_turns]}, but here {ways[by_turns]}")
    if states and (by_turns or states[0].by_turns):
        return replace(common_state(states, rank, world_size), by_turns=by_turns)
    if not is_list:
        if (states[0].rank, states[0].world_size) != (rank, world_size):
            raise ValueError(
                f"the state is for rank {states[0].rank} of {states[0].world_size}, but this is rank {rank} "
                f"of {world_size}; to resume a row stream elsewhere, pass the states of all ranks, as a list"
            )
        return states[0]
    states.sort(key=lambda state: state.rank)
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
    ranks = [each if each.files else each.chosen_as(known) for each in ranks]
    if any(
        (s.order, s.sizes, s.files or known.files) != (known.order, known.sizes, known.files) for s in ranks
    ):
        raise ValueError("the states in the list are not of one run: their files or options differ")
    positions = [source.position for source in ranks]
    records: RecordPosition
    if known.order["indexed"]:
        numbers = known.order["subset"] or []
        subset = Subset(
            known.records or 0, [slice(*numbers[at : at + 3]) for at in range(0, len(numbers), 3)]
        )
        records = redeal_records(positions, len(subset), rank, world_size)
    else:
        records = redeal_files(positions, rank, world_size)
    return replace(known, position=RowPosition.at(records), weight=0, epoch=None, rows=0, since=0, owed=None)
