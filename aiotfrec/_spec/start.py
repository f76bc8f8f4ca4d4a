"""Where a stream begins: at its first epoch, or at a saved state whose options decide the same order."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from .._options import Bucket, Pack, Shuffle
from .._order.backlog import Backlog
from .._order.mixing import shares_of, sizes_for
from .._order.position import Position
from .._order.rounds import Taken
from .._order.row_state import RowPosition, RowState, SourceState, reweighted, state_of_rank
from .._order.saved import AUTO, as_json, check_order
from .._order.state import State, own_state
from .._storage.urls import local_path
from .options import SavedState
from .source_spec import SourceSpec

if TYPE_CHECKING:
    from .stream_spec import StreamSpec


def saved_state(spec: "StreamSpec", saved: SavedState | None) -> State | RowState | None:
    """Return this rank's part of the `state` option."""
    if saved is None:
        return None
    if spec.is_row_stream:
        return state_of_rank(saved, spec.rank, spec.world_size, spec.by_turns)
    return own_state(saved, spec.rank, spec.world_size)


def flight_needs(spec: "StreamSpec") -> dict[str, Any]:
    """Return the options that may change on resume only while no batch is in flight."""
    shares = shares_of([source.weight for source in spec.sources.values()])
    return {
        "shard": [spec.rank, spec.world_size],
        "batch_size": spec.batch_size,
        "drop_remainder": spec.drop_remainder,
        "weights": {name: float(share) for name, share in zip(spec.sources, shares, strict=True) if share},
    }


def with_saved_sizes(shuffle: Shuffle | None, saved: State | RowState | None) -> Shuffle | None:
    if not (shuffle and saved and (theirs := saved.order.get("shuffle"))):
        return shuffle
    run_bytes = shuffle.run_bytes or theirs.get("run_bytes")
    sources = saved.position.values() if isinstance(saved, RowState) else [saved]
    chosen = {source.order.get("run_bytes", 0) for source in sources if source.order["indexed"]}
    if run_bytes and (others := chosen - {run_bytes, 0, AUTO}):
        raise ValueError(
            f"the state is for run_bytes={min(others)}, but the stream has {run_bytes}; leave it out"
        )
    return replace(
        shuffle,
        rows=shuffle.rows or theirs.get("rows"),
        run_bytes=None if chosen == {run_bytes} else run_bytes,
    )


def indexed_for(
    spec: "StreamSpec", source: SourceSpec, saved: State | RowState | None, preferred: bool
) -> bool | None:
    """Return a source's `indexed`: as it was given, or else as the state has it, or else by default."""
    own = saved.position.get(source.name) if isinstance(saved, RowState) else saved
    for choice in (source.indexed, own and own.order["indexed"]):
        if isinstance(choice, bool):
            return choice
    if source.subset or (preferred and not spec.is_row_stream):
        return True
    if spec.shard:  # An endless row stream needs no count, so with files enough it can start at once.
        on_urls = all(local_path(pattern) is None for pattern in source.files.patterns)
        return None if spec.is_row_stream and spec.epochs is None and on_urls else True
    return None if spec.shuffle else False


def start_of(spec: "StreamSpec", saved: State | RowState | None) -> State | RowState:
    if isinstance(saved, State) or not spec.is_row_stream:
        assert not isinstance(saved, RowState)
        return _record_start(spec, saved)
    return _row_start(spec, saved)


def _record_start(spec: "StreamSpec", saved: State | None) -> State:
    order = {"shuffle": _shuffle_order(spec.shuffle), **_reading_order(spec.source)}
    ranks = {"even": spec.even, "shard": None if spec.indexed else [spec.rank, spec.world_size]}
    if saved is None:
        return State(Position(spec.first_epoch), _with_open_runs(spec, order) | ranks, spec.first_epoch)
    order = _agreed(saved.order, order)
    if isinstance(saved.order["indexed"], bool):  # Otherwise it was one rank's, which these did not affect.
        check_order(saved.order, ranks)
    position = _for_this_run(spec, RowPosition(saved.position)).records
    return replace(saved, position=position, order=order | ranks, first_epoch=spec.first_epoch)


def _row_start(spec: "StreamSpec", saved: RowState | None) -> RowState:
    """The sources and their weights may have changed since `saved`."""
    order: dict[str, Any] = {
        "mix": spec.is_mix,
        "shuffle": _shuffle_order(spec.shuffle),
        "pack": _without_pad(spec.pack),
        "bucket": _without_pad(spec.bucket),
    }
    rank, world_size = (0, 1) if spec.by_turns else (spec.rank, spec.world_size)
    state = saved or RowState({}, order, rank, world_size, spec.by_turns)
    check_order(state.order, order)
    sources, weights = dict(state.position), {}
    shares = shares_of([source.weight for source in spec.sources.values()])
    for (name, source), share in zip(spec.sources.items(), shares, strict=True):
        order = _reading_order(source) | {f: bool(getattr(source, f)) for f in ("filter", "map", "flat_map")}
        order |= {"follow": "newest" if source.replays else "once"} if source.follow else {}
        if known := sources.get(name):
            check_order(known.order, {"follow": order.get("follow")}, source.label)
            order, position = _agreed(known.order, order, source.label), _for_this_run(spec, known.position)
            sources[name] = replace(known, order=order, position=position)
        elif share:
            sizes = sizes_for(share, spec.shuffle or Shuffle())
            first = Backlog((), spec.first_epoch, Taken()) if source.follow else Position(spec.first_epoch)
            sources[name] = SourceState(_with_open_runs(spec, order), sizes, RowPosition(first), 0)
        if name in sources and source.indexed:
            sources[name] = sources[name].with_index(True)
        if share and not _has_dropped_out(sources[name], spec.epochs_end):
            weights[name] = source.weight
    sources = dict(sorted(sources.items()))
    old, new = [source.weight for source in sources.values()], [weights.get(name, 0) for name in sources]
    if shares_of(old) != shares_of(new):
        sources = reweighted(sources, weights, rank, world_size)
    return replace(state, position=sources, first_epoch=spec.first_epoch)


def _agreed(saved: dict[str, Any], current: dict[str, Any], whose: str = "the stream") -> dict[str, Any]:
    """Return the order to go on with, if the two are the same but for an index that was left to choose."""
    theirs, ours = saved["indexed"], current["indexed"]
    is_open = theirs is None or (theirs == AUTO and ours is not False)
    check_order(saved, current | {"indexed": theirs} if is_open else current, whose)
    return saved | current | ({"indexed": theirs} if ours is None else {})


def _with_open_runs(spec: "StreamSpec", order: dict[str, Any]) -> dict[str, Any]:
    """Leave the length of a new source's runs to planning, which sees where its files are."""
    is_open = spec.shuffle and not spec.shuffle.run_bytes and order["indexed"] is not False
    return order | {"run_bytes": AUTO} if is_open else order


def _for_this_run(spec: "StreamSpec", position: RowPosition) -> RowPosition:
    """A run may end before some of the epochs that it has inherited."""
    records, end = position.records, spec.epochs_end
    if isinstance(records, Backlog) and records.legs and end is not None and end < records.next_epoch:
        return RowPosition.at(records.opening(position.group).ending_at(end))
    return position


def _shuffle_order(shuffle: Shuffle | None) -> dict[str, int] | Literal[False]:
    return bool(shuffle) and {name: value for name, value in vars(shuffle).items() if value is not None}


def _without_pad(options: Pack | Bucket | None) -> Any:
    return options and as_json({name: value for name, value in vars(options).items() if name != "pad"})


def _reading_order(source: SourceSpec) -> dict[str, Any]:
    subset = [number for part in source.subset for number in (part.start or 0, part.stop, part.step or 1)]
    return {"indexed": source.indexed, "subset": subset or None}


def _has_dropped_out(source: SourceState, epochs_end: int | None) -> bool:
    """A source keeps its weight until the schedule asks it in vain, wherever a state is saved."""
    return not source.weight and epochs_end is not None and source.position.records.epoch >= epochs_end
