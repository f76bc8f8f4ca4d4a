"""Where a stream begins: at its first epoch, or at a saved state whose options decide the same order."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from .._options import Shuffle
from .._order.backlog import Backlog
from .._order.mixing import shares_of, sizes_for
from .._order.row_state import RowPosition, RowState, SourceState, reweighted, state_of_rank
from .._order.state import Position, State, as_json, check_order, own_state
from .options import SavedState
from .source_spec import SourceSpec

if TYPE_CHECKING:
    from .stream_spec import StreamSpec


def record_start(spec: "StreamSpec", saved: SavedState | None) -> State:
    """Return the start of a stream in which each record is one row."""
    order = {
        "shuffle": _shuffle_order(spec.shuffle),
        **_reading_order(spec.source),
        "even": spec.even,
        "shard": None if spec.indexed else [spec.rank, spec.world_size],
    }
    if saved is None:
        return State(Position(spec.first_epoch), order)
    state = own_state(saved, spec.rank, spec.world_size)
    check_order(state.order, order)
    return state


def row_start(spec: "StreamSpec", saved: SavedState | None) -> RowState:
    """Return the start of a row stream, whose sources and weights may have changed since `saved`."""
    order: dict[str, Any] = {
        "mix": spec.is_mix,
        "shuffle": _shuffle_order(spec.shuffle),
        "pack": spec.pack and as_json(vars(spec.pack)),
    }
    if saved is None:
        state = RowState({}, order, spec.rank, spec.world_size)
    else:
        state = state_of_rank(saved, spec.rank, spec.world_size)
        check_order(state.order, order)
    sources, weights = dict(state.position), {}
    shares = shares_of([source.weight for source in spec.sources.values()])
    for (name, source), share in zip(spec.sources.items(), shares, strict=True):
        order = _reading_order(source) | {"filter": bool(source.filter), "flat_map": bool(source.flat_map)}
        if name in sources:
            check_order(sources[name].order, order, source.label)
        elif share:
            first = Backlog((), spec.first_epoch) if source.indexed else Position(spec.first_epoch)
            sources[name] = SourceState(
                order, sizes_for(share, spec.shuffle or Shuffle()), RowPosition(first), 0
            )
        if share and not _has_dropped_out(sources[name], spec.epochs_end):
            weights[name] = source.weight
    old, new = [source.weight for source in sources.values()], [weights.get(name, 0) for name in sources]
    if shares_of(old) != shares_of(new):
        sources = reweighted(sources, weights)
    return replace(state, position=dict(sorted(sources.items())))


def _shuffle_order(shuffle: Shuffle | None) -> dict[str, int] | Literal[False]:
    return bool(shuffle) and {name: value for name, value in vars(shuffle).items() if value is not None}


def _reading_order(source: SourceSpec) -> dict[str, Any]:
    subset = [number for part in source.subset for number in (part.start or 0, part.stop, part.step or 1)]
    return {"indexed": source.indexed, "subset": subset or None}


def _has_dropped_out(source: SourceState, epochs_end: int | None) -> bool:
    """A source keeps its weight until the schedule asks it in vain, wherever a state is saved."""
    return not source.weight and epochs_end is not None and source.position.records.epoch >= epochs_end
