"""With `ordered=False`: which batches are in flight as each result comes, and making them again on resume."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from ..._order.flight import Flight, Rerun
from ..._order.row_state import RowState
from ..._order.state import State
from ..._tasks.channel import Channel
from ..items import BatchGroup
from ..positions import Progress

AnyState: TypeAlias = State | RowState

_LONGEST_GAP = 256  # batches that a resume reads through, rather than save one more position


class _Point(NamedTuple):
    """Where batch `step` begins: at a saved state, or after another batch."""

    step: int
    place: AnyState | Progress

    def state(self, bound: AnyState) -> AnyState:
        """`bound` is the stream's start, which knows the options and the files."""
        return self.place if isinstance(self.place, State | RowState) else state_after(self.place, bound)


def state_after(batch: Progress, start: AnyState) -> AnyState:
    return replace(start, position=batch.after(), epoch=batch.epoch, step=batch.step)


@dataclass(slots=True)
class Landing:
    """The `Progress` of a result, whose `step` and `records` count the results so far."""

    step: int
    records: int
    epoch: int
    newest: _Point  # after the latest of their batches
    in_flight: dict[
        int, _Point
    ]  # from where to read on to each batch that has begun, and has given no result
    entropy: list[int]

    def after(self) -> Any:
        place = self.newest.place
        return place.position if isinstance(place, State | RowState) else place.after()

    def saved(self, bound: AnyState, flight: Flight) -> dict[str, Any]:
        runs: list[tuple[_Point, list[int]]] = []
        for step in sorted(step for step in self.in_flight if step < self.newest.step):
            if not runs or self.in_flight[step].step > runs[-1][1][-1] + _LONGEST_GAP:
                runs.append((self.in_flight[step], []))
            runs[-1][1].append(step)
        reruns = tuple(Rerun(point.state(bound), tuple(steps)) for point, steps in runs)
        return replace(flight, reruns=reruns).saved_with(self.newest.state(bound))


class FlightLog:
    """Hears of each batch in their order, and of each result as it comes."""

    def __init__(self, start: AnyState, flight: Flight) -> None:
        self._starts = {each.batches: each for each in (*(rerun.start for rerun in flight.reruns), start)}
        self._in_flight = {
            step: _Point(each.batches, each) for each, steps in flight.reruns for step in steps
        }
        self._newest = self._before = _Point(start.batches, start)
        self._first_new, self._results = start.batches, start.batches - len(flight)
        self._rows: dict[int, int] = {}
        self._rows_before = self._rows_received = 0

    def begin(self, batch: Progress) -> bool:
        """Return False for a batch that was received before the resume."""
        if start := self._starts.pop(batch.step, None):
            self._before, self._rows_before = _Point(batch.step, start), 0
        if is_due := batch.step >= self._first_new or batch.step in self._in_flight:
            self._in_flight[batch.step] = self._before
            self._rows[batch.step] = batch.records - self._rows_before
        self._before, self._rows_before = _Point(batch.step + 1, batch), batch.records
        return is_due

    def land(self, batch: Progress) -> Landing:
        del self._in_flight[batch.step]
        if batch.step >= self._newest.step:
            self._newest = _Point(batch.step + 1, batch)
        self._results += 1
        self._rows_received += self._rows.pop(batch.step)
        return Landing(
            self._results - 1, self._rows_received, batch.epoch, self._newest, self._in_flight.copy(), []
        )


async def rerun_batches(
    reruns: Iterable[Rerun],
    outbox: Channel[BatchGroup],
    open_at: Callable[[AnyState], AbstractAsyncContextManager[Channel[BatchGroup]]],
    start_rest: Callable[[], Channel[BatchGroup]],
) -> None:
    """Send the batches of each rerun, with those between them, and then the rest of the stream."""
    for start, steps in reruns:
        left = steps[-1] + 1 - start.batches
        async with open_at(start) as batches:
            while left and (group := await anext(batches, None)):
                kept = [group.batches[number] for number in range(min(left, len(group.batches)))]
                await outbox.put(BatchGroup(kept, group.leases))
                left -= len(kept)
        if left:
            raise ValueError(
                f"the stream ends before batch {steps[-1]}, which the state has in flight; "
                "resume with the epochs and steps of the run that saved it"
            )
    async for group in start_rest():
        await outbox.put(group)
