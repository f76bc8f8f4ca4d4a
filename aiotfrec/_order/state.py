"""The state of a plain stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from .backlog import RecordPosition
from .migration import VERSION
from .redeal import redeal_files
from .saved import as_json, load_fingerprint, load_order, load_position, optional, reading_state

T = TypeVar("T")


@dataclass(frozen=True)
class State:
    """A position, with all that must stay the same for it to keep its meaning."""

    position: RecordPosition
    order: dict[str, Any]  # the options that decide the order
    first_epoch: int | None = None  # of the run; unknown in the states of older releases
    epoch: int | None = None  # of the last batch received
    step: int | None = None
    files: dict[str, Any] | None = None  # their fingerprint, once they have been listed
    records: int | None = None  # if indexed

    @property
    def batches(self) -> int:
        return 0 if self.step is None else self.step + 1

    def with_index(self, indexed: bool | str) -> "State":
        return replace(self, order=self.order | {"indexed": indexed})

    def to_dict(self) -> dict[str, Any]:
        return as_json({"version": VERSION, **vars(self)})  # type: ignore[no-any-return]


def load_state(saved: Any) -> State:
    """Check the form of what `state_dict()` once returned."""
    with reading_state(saved, of_rows=False) as fields:
        order = load_order(fields["order"])
        return State(
            load_position(fields["position"], order["indexed"], of_rows=False),
            order,
            **{name: optional(fields[name]) for name in ("first_epoch", "epoch", "step", "records")},
            files=load_fingerprint(fields["files"]),
        )


def own_state(saved: Any, rank: int, world_size: int) -> State:
    """Return a rank's start, from one state or from the states of all ranks, in their order."""
    if not isinstance(saved, list | tuple) or not saved:
        return load_state(saved)
    states = list(map(load_state, saved))
    if states[0].order["indexed"] is not False:
        return common_state(states, rank, world_size)
    shards = [state.order.get("shard") for state in states]
    if shards != [[number, len(states)] for number in range(len(states))]:
        raise ValueError(
            f"the list of states is incomplete: it needs every rank in order, "
            f"but has [rank, world size] {shards}"
        )
    if len(states) == world_size:
        return states[rank]
    # A rank that was saved before its first batch has not yet seen the files.
    files = next((state.files for state in states if state.files), None)
    order = states[0].order | {"shard": [rank, world_size]}
    if any(
        (state.order | {"shard": order["shard"]}, state.files or files) != (order, files) for state in states
    ):
        raise ValueError("the states in the list are not of one run: their files or options differ")
    position = redeal_files([(state.position, None) for state in states], rank, world_size)
    return replace(max(states, key=lambda state: state.batches), position=position, order=order, files=files)


def common_state(states: Sequence[T], rank: int, world_size: int) -> T:
    """Return a rank's start, where ranks move in step, and so have the same state at the same step."""
    if len(states) == world_size:
        return states[rank]
    if any(state != states[0] for state in states):
        raise ValueError(
            f"the list has {len(states)} states for {world_size} ranks, and they differ; to resume on "
            "another world size, all ranks must have saved at the same step"
        )
    return states[0]
