"""What a state holds of the batches in flight: those before the newest that were not yet received."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from .row_state import RowState, load_row_state
from .saved import check_order, natural, reading_state
from .state import State, load_state


class Rerun(NamedTuple):
    """Some batches in flight, which a resume makes again by reading on from `start`."""

    start: State | RowState
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Flight:
    """`needs` has the options that decide where batches begin, which must stay while any is in flight."""

    needs: dict[str, Any]
    reruns: tuple[Rerun, ...] = ()

    def __len__(self) -> int:
        return sum(len(rerun.steps) for rerun in self.reruns)

    def saved_with(self, newest: State | RowState) -> dict[str, Any]:
        """Return the state of a stream that has received all other batches up to `newest`."""
        reruns = [{"start": start.to_dict(), "steps": list(steps)} for start, steps in self.reruns]
        step = None if newest.step is None else newest.step - len(self)
        return newest.to_dict() | {"step": step, "in_flight": self.needs | {"reruns": reruns}}


def split_flight(saved: Any, needs: dict[str, Any]) -> tuple[Any, Flight | None]:
    """Return a state, or a list of them, as of the newest batch; and this rank's batches in flight."""
    states = list(saved) if isinstance(saved, list | tuple) else [saved]
    if not any(isinstance(state, Mapping) and "in_flight" in state for state in states):
        return saved, None
    newest, flights = zip(*map(_split, states), strict=True)
    as_given = list(newest) if isinstance(saved, Sequence) else newest[0]
    rank, world_size = needs["shard"]
    if (own := flights[rank if len(flights) == world_size else 0]).needs.get("shard") == needs["shard"]:
        check_order(own.needs, needs if own else {}, "this stream, with batches in flight,")
        return as_given, Flight(needs, own.reruns)
    if any(flights):
        raise ValueError(
            f"the state has batches in flight on (rank, world size) {tuple(own.needs['shard'])}, so it "
            f"cannot resume on {rank, world_size}; resume each rank from its own, on the same world size"
        )
    if len(flights) < own.needs["shard"][1]:
        raise ValueError(
            "with ordered=False, other ranks may have had batches in flight; pass the list of all states"
        )
    return as_given, None


def _split(saved: Any) -> tuple[dict[str, Any], Flight]:
    of_rows = isinstance(saved, Mapping) and "sources" in saved
    with reading_state(saved, of_rows) as fields:
        needs = dict(fields["in_flight"])
        needs["shard"] = [natural(needs["shard"][0]), natural(needs["shard"][1], 1)]
        reruns = [
            Rerun(
                (load_row_state if of_rows else load_state)(each["start"]), tuple(map(natural, each["steps"]))
            )
            for each in needs.pop("reruns")
        ]
        flight = Flight(needs, tuple(reruns))
        step = natural(fields["step"]) + len(flight) if flight else fields["step"]
        # Each rerun lies between its start and the next one's, and all lie before the newest batch.
        edges = [edge for start, steps in reruns for edge in (start.batches - 0.5, *steps)]
        if any(a >= b for a, b in pairwise([*edges, step])) or not all(steps for _, steps in reruns):
            raise ValueError("the steps in flight are out of order")
        return {**fields, "step": step}, flight
