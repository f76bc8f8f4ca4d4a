"""The checked options of a row stream: one with `filter`, `flat_map`, `pack` or a `Mix`."""

from dataclasses import dataclass, replace
from typing import Any, Self

from .._io.metrics import SourceStats
from .._options import Shuffle
from .._order.backlog import Backlog
from .._order.groups import source_seed
from .._order.mixing import Sizes, shares_of, sizes_for
from .._order.row_state import (
    LONE_SOURCE,
    MixPosition,
    RowPosition,
    RowState,
    SourceState,
    reweighted,
    state_of_rank,
)
from .._order.shares import rank_in_turn
from .._order.state import Position, as_json, check_order
from .._pipeline.decode.tasks import AnyDecoder
from .._pipeline.planning import Stages
from .functions import WeakFunction
from .options import StreamOptions
from .sources import Source
from .stream_spec import ROWS_NEED_GROUPS, RunSettings, Settings


class SourceSettings(Settings):
    """The settings of the stages that read one source of a row stream."""

    @property
    def even(self) -> bool:
        """No record is left out. That holds without a `Shard` too, where legs may come from other ranks."""
        return False

    def dealt_rank(self, files: int, epoch: int) -> int:
        return rank_in_turn(files, self.world_size, self.rank, epoch)


@dataclass(frozen=True)
class SourceSpec:
    """One source of a row stream, with the stream's options where it has none of its own."""

    settings: Settings  # not yet shuffled: the sizes may come from a state
    weight: float
    decoder: AnyDecoder | None
    stages: Stages
    filter: WeakFunction | None
    flat_map: WeakFunction | None

    @classmethod
    def of(
        cls,
        source: Source,
        options: StreamOptions,
        decoder: AnyDecoder | None,
        stages: Stages,
        filter: WeakFunction | None,
        flat_map: WeakFunction | None,
    ) -> Self:
        reading: StreamOptions = {**options, "filter": None, "flat_map": None, "pack": None, "shuffle": False}
        return cls(
            SourceSettings(source.files, reading), float(source.weight), decoder, stages, filter, flat_map
        )

    @property
    def order(self) -> dict[str, Any]:
        """What its part of a state is bound to, as JSON values."""
        order = {name: self.settings.order[name] for name in ("indexed", "subset")}
        return order | {"filter": bool(self.filter), "flat_map": bool(self.flat_map)}


class RowSettings(RunSettings):
    """A row stream's options and sources."""

    def __init__(self, sources: dict[str, SourceSpec], options: StreamOptions) -> None:
        super().__init__(options)
        self.sources, self.is_mix = sources, LONE_SOURCE not in sources
        self.spec = next(iter(sources.values())).settings.spec
        self.indexed = any(source.settings.indexed for source in sources.values())
        if self.shuffle and self.shuffle.rows and not any(map(self.has_groups, sources.values())):
            raise ValueError(ROWS_NEED_GROUPS)
        if self.shard and self.shard.even:
            raise ValueError(
                "Shard(even=True) cannot go with filter, flat_map, pack or Mix, where no rank knows how many "
                "rows the others get; for equal steps, pass epochs=None, or steps with pad_remainder"
            )
        in_step = self.epochs is None or (self.steps is not None and self.pad_remainder)
        if self.shard and self.world_size > 1 and self.shard.even is None and not in_step:
            raise ValueError(
                "with filter, flat_map, pack or Mix, ranks get different numbers of batches; pass "
                "epochs=None, or steps with pad_remainder, or Shard(even=False) to accept unequal counts"
            )

    def has_groups(self, source: SourceSpec) -> bool:
        return bool(self.pack or source.flat_map)

    def seed_of(self, name: str) -> int:
        return source_seed(self.seed, name if self.is_mix else None)

    def settings_of(self, name: str, sizes: Sizes) -> Settings:
        """Return the settings with which a source's records are read."""
        shuffle = self.shuffle and Shuffle(
            self.seed_of(name), sizes.window_bytes, sizes.interleave, run_bytes=self.shuffle.run_bytes
        )
        return self.sources[name].settings.replace(shuffle=shuffle)

    @property
    def fixed_length(self) -> int | None:
        return self.steps if self.epochs is None or self.pad_remainder else None

    def require_length(self) -> None:
        if self.fixed_length is None:
            raise TypeError(
                "with filter, flat_map, pack or Mix, a stream has a len() only if steps fixes it; "
                "pass steps, and epochs=None or pad_remainder"
            )

    @property
    def order(self) -> dict[str, Any]:
        """What a state is bound to, as JSON values. Each source adds its own."""
        return {
            "mix": self.is_mix,
            "shuffle": self.shuffle_order,
            "pack": self.pack and as_json(vars(self.pack)),
        }

    def start(self, saved: Any) -> RowState:
        """Return where to begin: at the first epoch, or at a saved state that fits."""
        if saved is None:
            state = RowState({}, self.order, self.rank, self.world_size)
        else:
            state = state_of_rank(saved, self.rank, self.world_size)
            check_order(state.order, self.order)
            self.check_epoch(state.epoch or 0)
        sources, weights = dict(state.position), {}
        shares = shares_of([source.weight for source in self.sources.values()])
        for (name, spec), share in zip(self.sources.items(), shares, strict=True):
            if name in sources:
                check_order(sources[name].order, spec.order, self.describe(name))
            elif share:
                first = Backlog((), self.first_epoch) if spec.settings.indexed else Position(self.first_epoch)
                sources[name] = SourceState(
                    spec.order, sizes_for(share, self.shuffle or Shuffle()), RowPosition(first), 0
                )
            if share and not self._has_dropped_out(sources[name]):
                weights[name] = spec.weight
        old, new = [source.weight for source in sources.values()], [weights.get(name, 0) for name in sources]
        if shares_of(old) != shares_of(new):
            sources = reweighted(sources, weights)
        return replace(state, position=dict(sorted(sources.items())))

    def describe(self, name: str) -> str:
        return f"source {name!r}" if self.is_mix else "the stream"

    def source_stats(self, start: MixPosition, now: MixPosition) -> dict[str, SourceStats]:
        stats = dict.fromkeys(self.sources if self.is_mix else (), SourceStats(0, self.first_epoch))
        for name in stats.keys() & now.keys():
            stats[name] = SourceStats(now[name].rows - start[name].rows, now[name].current_epoch)
        return stats

    def _has_dropped_out(self, source: SourceState) -> bool:
        """A source keeps its weight until the schedule asks it in vain, wherever a state is saved."""
        end = self.epochs_end
        return not source.weight and end is not None and source.position.records.epoch >= end
