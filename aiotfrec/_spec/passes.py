"""One iteration over a data set, in one process: all of a rank's batches, or one worker's part of them.

A pass says which streams to read. Its state is a stream's, with one more field, "dataset", which holds:

    first_epoch    the pass's number: the epoch with which it began, unless the stream is endless
    ended          true if the pass has delivered its last batch
    steps_before   if the stream is endless: the batches of the passes before
    trainer_epoch  the epoch of a Lightning trainer, in which there may be several passes
    layout         with several workers: what must stay the same for this worker's state to keep its meaning
    taken          with several workers, unless it is a row stream: see `_BatchShare`
    first_step     with several workers of a row stream: the batches before they began to share them
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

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
        self.spec, self.extra, self.number = spec, extra, int(extra["first_epoch"])
        self.batches_done: int = spec.batches_received - extra.get("steps_before", 0)
        self.is_exhausted = False  # whether the caller has asked for a batch after the last
        self._position: Callable[[], dict[str, Any]] = spec.start_state
        self._position_before: Callable[[], dict[str, Any]] = self._position

    def __reduce__(self) -> Any:
        """A copy goes on from here. The running stream stays behind."""
        return Pass, (self.spec.replace(state=self._position()), dict(self.extra))

    @property
    def ended(self) -> bool:
        return bool(self.extra.get("ended"))

    def end(self) -> None:
        self.extra["ended"] = True

    def length(self, count_records: Callable[[], int]) -> int | None:
        """Return what `batches_done` will come to, if that is known."""
        spec = self.spec
        return spec.length(count_records) - self.extra.get("steps_before", 0) if spec.has_length else None

    def streams(self) -> Iterator[StreamSpec]:
        """Yield the streams to read. Each must have been read, and its batches counted, before the next."""
        yield self.spec

    def count_batch(self, position: Callable[[], dict[str, Any]]) -> None:
        """`position` gives the state after the batch."""
        self._position_before, self._position = self._position, position
        self.batches_done += 1

    def state_dict(self, lags: bool = False) -> dict[str, Any]:
        """If it `lags`, the last batch does not count: the caller has only fetched it ahead."""
        if lags and not self.is_exhausted:
            return self._position_before() | {"dataset": self.extra | {"ended": False}}
        return self._position() | {"dataset": dict(self.extra)}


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

    def length(self, count_records: Callable[[], int]) -> None:
        return None

    def streams(self) -> Iterator[StreamSpec]:
        spec = self.spec
        for count in self._epochs():
            epoch = self._start.position.epoch
            yield spec.replace(
                self._part(count), first_epoch=epoch, epochs=1, steps=None, state=self._position()
            )
        before = self._start.batches
        if masked := self._part(max((spec.fixed_length or 0) - before, 0)):
            first = before + masked.start
            start = replace(self._start, step=first - 1 if first else None)
            yield spec.replace(steps=before + masked.stop, state=start.to_dict())

    def skip_to_end(self) -> dict[str, Any]:
        """Return the rank's state after the batches of all workers. The index tells it."""
        deque(self._epochs(), 0)
        return self._position()

    def _epochs(self) -> Iterator[int]:
        """Yield the rank's batches in each epoch, and then move past them."""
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
            yield count
            rows, step = (
                schedule.epoch(position, range(count)),
                before + count - 1 if before + count else None,
            )
            self._start = replace(
                self._start, position=rows.position_at(rows.stop), epoch=position.epoch, step=step
            )
            self.extra["taken"] = 0

    def count_batch(self, position: Callable[[], dict[str, Any]]) -> None:
        if self._start.files is None:
            bound = position()
            self._start = replace(
                self._start, **{name: bound[name] for name in ("order", "files", "records")}
            )
        self.extra["taken"] += 1

    def _part(self, count: int) -> range:
        """Return those of the rank's next `count` batches that this worker has yet to yield."""
        # DataLoader asks the workers in turn, so the longer parts go to those whose turn is next.
        number, workers = self._worker
        return cut(count, workers, (number - self._start.batches) % workers, even=False)[
            self.extra["taken"] :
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


class Progress(NamedTuple):
    """What a state, or a list of them, says of its pass."""

    number: int
    ended: bool
    trainer_epoch: int | None


def progress_of(spec: StreamSpec, saved: SavedState) -> Progress:
    states = _of_rank(spec, _listed(saved))
    ended = all(_extra(state).get("ended") for state in states)
    return Progress(
        max(_number(spec, state) for state in states), ended, _extra(states[0]).get("trainer_epoch")
    )


def begin_pass(
    spec: StreamSpec, number: int, saved: SavedState | None, worker: Worker, count_records: Callable[[], int]
) -> Pass:
    """Return a rank's pass of this number, which goes on from `saved`.

    That is a state of the same pass or, if the stream is endless, of an earlier one.
    """
    as_rank = worker.among > 1 and spec.is_row_stream
    states = [] if saved is None else _listed(saved)
    states = states if as_rank else _of_rank(spec, states)
    if len(began := {_number(spec, state) for state in states}) > 1:
        raise ValueError(
            f"the states in the list are of different passes, from epochs {sorted(began)}; "
            "save them between the same two calls of set_epoch"
        )
    layout = {"worker": worker.number, "num_workers": worker.among, "world size": spec.world_size}
    layout |= {} if spec.is_row_stream else {"batch_size": spec.batch_size}
    theirs, ours = _extra(states[0]) if states else {}, [*layout.values()]
    if theirs.get("layout", ours) != ours:
        raise ValueError(
            f"the state is for [{', '.join(layout)}] = {theirs['layout']}, not {ours}; "
            "to resume with other values, save with num_workers=0"
        )
    if worker.among > 1 and (not spec.ordered or any("in_flight" in state for state in states)):
        raise ValueError(
            "workers take turns, which ordered=False would not; use num_workers=0, and concurrency"
        )

    extra: dict[str, Any] = {"first_epoch": number}
    if number != spec.first_epoch and (spec.epochs is not None or not states):
        spec = spec.replace(first_epoch=number)
    if spec.epochs is None and spec.steps is not None and states:
        before = theirs.get("steps_before", 0)
        if number not in began:
            if "taken" in theirs:
                last = begin_pass(spec, min(began), saved, worker, count_records)
                states = [saved := cast(_BatchShare, last).skip_to_end()]
            before = max(0 if state["step"] is None else state["step"] + 1 for state in states)
            theirs = {"first_step": before} if "first_step" in theirs else {}
        spec, extra["steps_before"] = spec.replace(steps=before + spec.steps), before
    if worker.among == 1:
        return Pass(spec.replace(state=saved), extra)
    extra["layout"] = ours
    if as_rank:
        return _as_further_rank(spec, extra, states, theirs.get("first_step"), worker)
    spec = spec.replace(state=saved)
    if not spec.indexed:
        raise ValueError("workers need the index to divide the batches; use indexed=True or num_workers=0")
    return _BatchShare(spec, extra | {"taken": theirs.get("taken", 0)}, worker, count_records)


def _as_further_rank(
    rank: StreamSpec,
    extra: dict[str, Any],
    states: Sequence[Mapping[str, Any]],
    first_step: int | None,
    worker: Worker,
) -> Pass:
    """Begin a row stream's worker, from its own state, which has a `first_step`, or from those of all ranks.

    Workers share `steps`.
    """
    # The rank's own options have passed the rule on unequal counts, and workers keep step only to take turns.
    even = None if rank.by_turns else False
    shard = Shard(rank.rank * worker.among + worker.number, rank.world_size * worker.among, even)
    if first_step is not None:
        state = states[0]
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
    return Pass(rank.replace(shard=shard, steps=steps, state=state), extra | {"first_step": first_step})


def _number(spec: StreamSpec, state: Mapping[str, Any]) -> int:
    """Return that of a pass's state, or of a stream's, unless the stream's is to give way to the option."""
    of_stream = None if spec.has_first_epoch else state.get("first_epoch")
    return int(_extra(state).get("first_epoch", spec.first_epoch if of_stream is None else of_stream))


def _of_rank(spec: StreamSpec, states: list[Any]) -> list[Any]:
    return [states[spec.rank]] if len(states) == spec.world_size else states


def _listed(saved: Any) -> list[Any]:
    return list(saved) if isinstance(saved, list | tuple) else [saved]


def _extra(state: Mapping[str, Any]) -> dict[str, Any]:
    return dict(state.get("dataset", {}))
