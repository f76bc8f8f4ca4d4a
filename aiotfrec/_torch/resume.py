"""Where a pass begins: at an epoch's start, or at a saved state that fits this rank and worker.

A data set's state is a stream's, with one more field, "dataset", which holds:

    first_epoch   that of the pass
    ended         from a `TFRecordLoader`: true if the pass has delivered its last batch
    layout        with several workers: what must stay the same for this worker's state to keep its meaning
    taken         with several workers, unless it is a row stream: see `RecordWorkerPass`
    first_step    with several workers of a row stream: the rank's batches before they began to share them
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._options import Shard
from .._order.row_state import load_row_state
from .._order.shares import cut
from .._order.state import load_state
from .._spec.options import SavedState
from .._spec.start import RowSettings
from .._spec.stream_spec import Settings
from .arguments import Arguments
from .passes import Pass, RecordWorkerPass, RowWorkerPass, StreamPass, Worker


def check_state(arguments: Arguments, saved: SavedState) -> None:
    """Check a state's form. Whether it fits the rank and the workers only shows when a pass begins."""
    load = load_row_state if isinstance(arguments.settings(), RowSettings) else load_state
    for state in _listed(saved) or [saved]:
        load(state)
    if not isinstance(saved, Mapping) and any("layout" in _extra(state) for state in saved):
        raise ValueError(
            "the list has the state of a DataLoader worker, which only its own StatefulDataLoader can "
            "resume; to resume from the states of all ranks, save with num_workers=0"
        )


def has_ended(saved: SavedState, settings: Settings | RowSettings) -> bool:
    """Return whether a loader's state says that nothing of its pass is left for this rank."""
    states = _listed(saved)
    if len(states) == settings.world_size:
        states = [states[settings.rank]]
    return all(_extra(state).get("ended") for state in states)


def is_before(saved: SavedState | None, begun: Pass) -> bool:
    """Return whether a pass has set a state aside, for a later epoch."""
    return saved is not None and any(
        _extra(state).get("first_epoch", begun.first_epoch) < begun.first_epoch for state in _listed(saved)
    )


def begin_pass(
    arguments: Arguments,
    epoch: int | None,
    saved: SavedState | None,
    worker: Worker,
    count_records: Callable[[], int],
) -> Pass:
    """Return a rank's next pass. It goes on from `saved`, unless `epoch` is later than that state's pass."""
    settings = arguments.settings()
    regroups = worker.among > 1 and isinstance(settings, RowSettings)
    states = [] if saved is None else _listed(saved)
    if len(states) == settings.world_size and not regroups:
        states = [states[settings.rank]]
    default = settings.first_epoch if epoch is None else epoch
    began = {_extra(state).get("first_epoch", default) for state in states} or {default}
    if epoch is not None and epoch > max(began):
        saved, states, began = None, [], {epoch}
    if len(began) > 1:
        raise ValueError(
            f"the states in the list are of different passes, from epochs {sorted(began)}; "
            "save them between the same two calls of set_epoch"
        )
    (first_epoch,) = began
    if epoch is not None or first_epoch != settings.first_epoch:
        arguments = arguments.replace(first_epoch=first_epoch)
        settings = arguments.settings()

    theirs, layout = _extra(states[0]) if states else {}, _layout(settings, worker)
    if theirs.get("layout", [*layout.values()]) != [*layout.values()]:
        raise ValueError(
            f"the state is for [{', '.join(layout)}] = {theirs['layout']}, not {[*layout.values()]}; "
            "to resume with other values, save with num_workers=0"
        )
    extra: dict[str, Any] = {"first_epoch": first_epoch}
    if worker.among == 1:
        return StreamPass(arguments, extra, settings.start(saved).to_dict())
    extra["layout"] = [*layout.values()]
    if isinstance(settings, RowSettings):
        return _as_further_rank(arguments, extra, states, worker)
    if not settings.indexed:
        raise ValueError("workers need the index to divide the batches; use indexed=True or num_workers=0")
    return RecordWorkerPass(
        arguments, extra, settings.start(saved), worker, theirs.get("taken", 0), count_records
    )


def _as_further_rank(
    arguments: Arguments, extra: dict[str, Any], states: Sequence[Mapping[str, Any]], worker: Worker
) -> Pass:
    """Begin a row stream's worker, from its own state or from those of all ranks."""
    rank = arguments.settings()
    # The rank's own options have passed the rule on unequal counts, and workers need not keep step.
    shard = Shard(rank.rank * worker.among + worker.number, rank.world_size * worker.among, even=False)
    arguments = arguments.replace(shard=shard)
    settings = arguments.settings()
    assert isinstance(settings, RowSettings)
    if states and "layout" in (theirs := _extra(states[0])):
        start, first_step = settings.start(states[0]), theirs["first_step"]
    else:
        if len(states) == 1 and states[0]["world_size"] > 1:
            raise ValueError(
                "workers act as further ranks of a row stream, so one rank's state cannot resume them; "
                "pass the states of all ranks, as a list, or use num_workers=0"
            )
        if states and not settings.indexed and len(states) != settings.world_size:
            raise ValueError(
                "workers act as further ranks of a row stream, and without an index their number cannot "
                "change; resume with num_workers=0, on the world size that saved the state"
            )
        first_step = max((load_row_state(state).batches for state in states), default=0)
        start = replace(settings.start(states or None), step=first_step - 1 if first_step else None)
    if rank.steps is not None:
        share = cut(max(rank.steps - first_step, 0), worker.among, worker.number, even=False)
        arguments = arguments.replace(steps=first_step + len(share))
    return RowWorkerPass(arguments, extra | {"first_step": first_step}, start.to_dict())


def _layout(settings: Settings | RowSettings, worker: Worker) -> dict[str, int]:
    layout = {"worker": worker.number, "num_workers": worker.among, "world size": settings.world_size}
    return layout if isinstance(settings, RowSettings) else layout | {"batch_size": settings.batch_size}


def _listed(saved: Any) -> list[Any]:
    return list(saved) if isinstance(saved, list | tuple) else [saved]


def _extra(state: Mapping[str, Any]) -> dict[str, Any]:
    return dict(state.get("dataset", {}))
