"""The checked arguments of a stream."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._options import Limits, Shard, Shuffle, compression_name, whole_number
from .._order.schedule import Schedule
from .._order.state import Position, State, check_order, load_state
from .._storage.listing import Files, as_patterns


@dataclass(frozen=True)
class Source:
    """Which files, and how to get records out of them."""

    patterns: tuple[str, ...]
    compression: str = "auto"
    skip: bool = False
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    limits: Limits = Limits()  # noqa: RUF009  # It is frozen.


def make_source(
    files: Files,
    compression: str | None = "auto",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
    on_corrupt: str = "raise",
) -> Source:
    if on_corrupt not in ("raise", "skip"):
        raise ValueError(f"on_corrupt must be 'raise' or 'skip', not {on_corrupt!r}")
    _check_type("limits", limits, Limits)
    if not isinstance(storage_options, Mapping | None):  # The value is not shown: it may be a secret.
        raise ValueError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    patterns = as_patterns(files)
    return Source(
        patterns, compression_name(compression), on_corrupt == "skip", storage_options, limits or Limits()
    )


@dataclass(frozen=True)
class Settings:
    source: Source
    batch_size: int = 32
    epochs: int | None = 1
    first_epoch: int = 0
    steps: int | None = None
    drop_remainder: bool = False
    shuffle: Shuffle | None = None
    shard: Shard | None = None
    indexed: bool = False
    subset: slice | None = None
    transform: Callable[..., Any] | None = None
    # For the library's own use:
    batches: range | None = None  # only these batches of an indexed epoch
    span: tuple[int, int, int] | None = None  # only (offset, record, end) of one uncompressed file
    single_file: bool = False  # refuse a name that stands for several
    short_batch_before_error: bool = False

    @property
    def rank(self) -> int:
        return self.shard.rank if self.shard else 0

    @property
    def world_size(self) -> int:
        return self.shard.world_size if self.shard else 1

    @property
    def even(self) -> bool:
        asked = self.shard.even if self.shard else None
        return bool(self.shuffle and self.indexed) if asked is None else bool(asked)

    @property
    def epochs_end(self) -> int | None:
        return None if self.epochs is None else self.first_epoch + self.epochs

    def subset_of(self, records: int) -> range:
        return range(records)[self.subset or slice(None)]

    def schedule(self, records: int) -> Schedule:
        total = len(self.subset_of(records))
        return Schedule(total, self.rank, self.world_size, self.even, self.batch_size, self.drop_remainder)

    def run_length(self, records: int, start: State) -> int:
        """Return the batches of an indexed run in all, with those before `start`."""
        end = self.epochs_end
        if end is None:  # Each epoch has a batch, so this many are enough.
            end = start.position.epoch + 1 + (self.steps or 0)
        total = start.batches + self.schedule(records).batches_left(start.position, end)
        return total if self.steps is None else min(total, self.steps)

    def require_length(self) -> None:
        if not self.indexed or (self.epochs is None and self.steps is None):
            raise TypeError(
                "only an indexed, finite stream has a len(); pass indexed=True, and epochs or steps"
            )

    def start(self, saved: Mapping[str, Any] | None) -> State:
        """Return where to begin: at the first epoch, or at a saved state that fits."""
        if saved is None:
            return State(Position(self.first_epoch), self.order)
        state = load_state(saved)
        check_order(state.order, self.order)
        return state

    @property
    def order(self) -> dict[str, Any]:
        """What a state is bound to, as JSON values."""
        subset = self.subset and [self.subset.start or 0, self.subset.stop, self.subset.step or 1]
        return {
            "shuffle": dict(vars(self.shuffle)) if self.shuffle else False,
            "indexed": self.indexed,
            "subset": subset,
            "even": self.even,
            "shard": None if self.indexed else [self.rank, self.world_size],
        }


def make_settings(
    files: Files,
    *,
    batch_size: int = 32,
    epochs: int | None = 1,
    first_epoch: int = 0,
    steps: int | None = None,
    drop_remainder: bool = False,
    shuffle: bool | Shuffle | None = False,
    shard: Shard | None = None,
    indexed: bool | None = None,
    subset: slice | None = None,
    transform: Callable[..., Any] | None = None,
    compression: str | None = "auto",
    on_corrupt: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
) -> Settings:
    shuffle = bool(shuffle) if isinstance(shuffle, np.bool_) else shuffle
    if not isinstance(shuffle, bool | Shuffle | None):
        raise ValueError(
            f"shuffle must be True, False or a Shuffle, such as Shuffle(seed=7), not {shuffle!r}"
        )
    _check_type("shard", shard, Shard)
    _check_type("indexed", indexed, bool)
    if transform is not None and not callable(transform):
        raise ValueError(f"transform must be a function, not {transform!r}")
    if indexed is False and subset is not None:
        raise ValueError("subset needs the index, so it cannot go with indexed=False")
    if indexed is False and shard and shard.even:
        raise ValueError("even=True needs the index, so it cannot go with indexed=False")
    return Settings(
        make_source(files, compression, storage_options, limits, on_corrupt),
        whole_number("batch_size", batch_size, 1),
        None if epochs is None else whole_number("epochs", epochs, 0),
        whole_number("first_epoch", first_epoch, 0),
        None if steps is None else whole_number("steps", steps, 0),
        bool(drop_remainder),
        Shuffle() if shuffle is True else shuffle or None,
        shard,
        shard is not None or subset is not None if indexed is None else indexed,
        _checked_subset(subset),
        transform,
    )


def _check_type(name: str, value: Any, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__} or None, not {value!r}")


def _checked_subset(subset: slice | None) -> slice | None:
    _check_type("subset", subset, slice)
    if subset is None:
        return None
    parts = (("start", subset.start, None), ("stop", subset.stop, None), ("step", subset.step, 1))
    return slice(
        *(None if value is None else whole_number(f"subset.{name}", value, low) for name, value, low in parts)
    )
