"""One iteration over a data set, in one process: all of a rank's batches, or one worker's part of them.

A pass says which streams to read. Its state is a stream's, with one more field, "dataset", which holds:

    first_epoch   that of the pass
    ended         from a `TFRecordLoader`: true if the pass has delivered its last batch
    layout        with several workers: what must stay the same for this worker's state to keep its meaning
    taken         with several workers, unless it is a row stream: see `_BatchShare`
    first_step    with several workers of a row stream: the rank's batches before they began to share them
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._options import Shard
from .._order.position import Position
from .._order.row_state import load_row_state
from .._order.shares import cut
from .._order.state import State
from .options import SavedState
from .stream_spec import StreamSpec


class Worker(NamedTuple):
    """Which of a `DataLoader`'s workers a process is. Without workers, it is the only one."""

    number: int = 0
    among: int = 1


class Pass:
    """The batches of one stream, and the position after the last one that was counted."""

    def __init__(self, spec: StreamSpec, extra: dict[str, Any]) -> None:
        self.spec, self._extra = spec, {"first_epoch": spec.first_epoch, **extra}
        self.first_epoch, self.batches_done = spec.first_epoch, spec.batches_received
        self._position: Callable[[], dict[str, Any]] = spec.start_state

    def __reduce__(self) -> Any:
        """A copy goes on from here. The running stream stays behind."""
        return Pass, (self.spec.replace(state=self._position()), self._extra)

    def streams(self) -> Iterator[StreamSpec]:
        """Yield the streams to read. Each must have been read, and its batches counted, before the next."""
        yield self.spec

    def count_batch(self, position: Callable[[], dict[str, Any]]) -> None:
        """`position` is the `state_dict` of the stream that gave the batch."""
        self._position = position
        self.batches_done += 1

    def state_dict(self) -> dict[str, Any]:
        return self._position() | {"dataset": dict(self._extra)}


class _BatchShare(Pass):
    """A worker of a plain stream. It takes a contiguous part of the rank's batches, an epoch at a time."""

    def __init__(
        self, spec: StreamSpec, extra: dict[str, Any], worker: Worker, count_records: Callable[[], int]
    ) -> None:
        super().__init__(spec, extra)
        assert isinstance(spec.start, State)
        # The rank's, at the start of the current epoch, or of the masked batches after the last.
        # "taken" counts this worker's batches since then.
        self._start = spec.start
        self._worker, self._count_records = worker, count_records
        self._position = lambda: self._start.to_dict()

    def streams(self) -> Iterator[StreamSpec]:
        spec = self.spec
        schedule = spec.schedule(self._count_records())
        while spec.epochs_end is None or self._start.position.epoch < spec.epochs_end:
            position, before = self._start.position, self._start.batches
            assert isinstance(position, Position)
            count = schedule.epoch(position).batches(spec.batch_size)
            if not count and spec.epochs is None and position == Position(position.epoch):
                raise ValueError("an epoch has no batch, so epochs=None would never end")
            if spec.steps is not None:
                if before >= spec.steps:
                    return
                count = min(count, spec.steps - before)
            yield spec.replace(
                self._part(count), first_epoch=position.epoch, epochs=1, steps=None, state=self._position()
            )
            step = before + count - 1 if before + count else None
            self._start = replace(
                self._start, position=Position(position.epoch + 1), epoch=position.epoch, step=step
            )
            self._extra["taken"] = 0
        before = self._start.batches
        if masked := self._part(max((spec.fixed_length or 0) - before, 0)):
            first = before + masked.start
            start = replace(self._start, step=first - 1 if first else None)
            yield spec.replace(steps=before + masked.stop, state=start.to_dict())

    def count_batch(self, position: Callable[[], dict[str, Any]]) -> None:
        if self._start.files is None:
            bound = position()
            self._start = replace(
                self._start, **{name: bound[name] for name in ("order", "files", "records")}
            )
        self._extra["taken"] += 1

    def _part(self, count: int) -> range:
        """Return those of the rank's next `count` batches that this worker has yet to yield."""
        # DataLoader asks the workers in turn, so the longer parts go to those whose turn is next.
        number, workers = self._worker
        return cut(count, workers, (number - self._start.batches) % workers, even=False)[
            self._extra["taken"] :
        ]


def check_state(spec: StreamSpec, saved: SavedState) -> None:
    """Check a state's form. Whether it fits the rank and the workers only shows when a pass begins."""
    for state in _listed(saved) or [saved]:
        spec.check_form(state)
    if not isinstance(saved, Mapping) and any("layout" in _extra(state) for state in saved):
        raise ValueError(
            "the list has the state of a DataLoader worker, which only its own StatefulDataLoader can "
            "resume; to resume from the states of all ranks, save with num_workers=0"
        )


def has_ended(spec: StreamSpec, saved: SavedState) -> bool:
    """Return whether a loader's state says that nothing of its pass is left for this rank."""
    return all(_extra(state).get("ended") for state in _of_rank(spec, _listed(saved)))


def is_before(saved: SavedState | None, epoch: int) -> bool:
    """Return whether a state is of a pass before the one that begins with `epoch`."""
    return saved is not None and any(
        _extra(state).get("first_epoch", epoch) < epoch for state in _listed(saved)
    )


def begin_pass(
    spec: StreamSpec,
    epoch: int | None,
    saved: SavedState | None,
    worker: Worker,
    count_records: Callable[[], int],
) -> Pass:
    """Return a rank's next pass. It goes on from `saved`, unless `epoch` is later than that state's pass."""
    as_rank = worker.among > 1 and spec.is_row_stream
    states = [] if saved is None else _listed(saved)
    states = states if as_rank else _of_rank(spec, states)
    default = spec.first_epoch if epoch is None else epoch
    began = {_first_epoch(spec, state, default) for state in states} or {default}
    if epoch is not None and epoch > max(began):
        saved, states, began = None, [], {epoch}
    if len(began) > 1:
        raise ValueError(
            f"the states in the list are of different passes, from epochs {sorted(began)}; "
            "save them between the same two calls of set_epoch"
        )
    (first_epoch,) = began
    if epoch is not None or first_epoch != spec.first_epoch:
        spec = spec.replace(first_epoch=first_epoch)

    layout = {"worker": worker.number, "num_workers": worker.among, "world size": spec.world_size}
    layout |= {} if spec.is_row_stream else {"batch_size": spec.batch_size}
    theirs, ours = _extra(states[0]) if states else {}, [*layout.values()]
    if theirs.get("layout", ours) != ours:
        raise ValueError(
            f"the state is for [{', '.join(layout)}] = {theirs['layout']}, not {ours}; "
            "to resume with other values, save with num_workers=0"
        )
    if worker.among == 1:
        return Pass(spec.replace(state=saved), {})
    if not spec.ordered or any("in_flight" in state for state in states):
        raise ValueError(
            "workers take turns, which ordered=False would not; use num_workers=0, and concurrency"
        )
    if as_rank:
        return _as_further_rank(spec, ours, states, worker)
    spec = spec.replace(state=saved)
    if not spec.indexed:
        raise ValueError("workers need the index to divide the batches; use indexed=True or num_workers=0")
    extra = {"layout": ours, "taken": theirs.get("taken", 0)}
    return _BatchShare(spec, extra, worker, count_records)


def _as_further_rank(
    rank: StreamSpec, layout: list[int], states: Sequence[Mapping[str, Any]], worker: Worker
) -> Pass:
    """Begin a row stream's worker, from its own state or from those of all ranks. Workers share `steps`."""
    # The rank's own options have passed the rule on unequal counts, and workers keep step only to take turns.
    even = None if rank.by_turns else False
    shard = Shard(rank.rank * worker.among + worker.number, rank.world_size * worker.among, even)
    if states and "layout" in (theirs := _extra(states[0])):
        state, first_step = states[0], theirs["first_step"]
    else:
        if len(states) == 1 and states[0]["world_size"] > 1:
            raise ValueError(
                "workers act as further ranks of a row stream, so one rank's state cannot resume them; "
                "pass the states of all ranks, as a list, or use num_workers=0"
            )
        first_step = max((load_row_state(state).batches for state in states), default=0)
        start = rank.replace(shard=shard, state=states or None).start
        state = replace(start, step=first_step - 1 if first_step else None).to_dict()
    steps = rank.steps
    if steps is not None:
        steps = first_step + len(cut(max(steps - first_step, 0), worker.among, worker.number, even=False))
    return Pass(
        rank.replace(shard=shard, steps=steps, state=state), {"layout": layout, "first_step": first_step}
    )


def _first_epoch(spec: StreamSpec, state: Mapping[str, Any], default: int) -> int:
    """Return that of a pass's state, or of a stream's, unless the stream's is to give way to the option."""
    of_stream = None if spec.has_first_epoch else state.get("first_epoch")
    return int(_extra(state).get("first_epoch", default if of_stream is None else of_stream))


def _of_rank(spec: StreamSpec, states: list[Any]) -> list[Any]:
    return [states[spec.rank]] if len(states) == spec.world_size else states


def _listed(saved: Any) -> list[Any]:
    return list(saved) if isinstance(saved, list | tuple) else [saved]


def _extra(state: Mapping[str, Any]) -> dict[str, Any]:
    return dict(state.get("dataset", {}))
