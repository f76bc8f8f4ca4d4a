"""The options of a stream: checked, and with their defaults."""

import difflib
from typing import Any, Literal, Unpack, cast

import numpy as np

from .._options import Pack, Shard, Shuffle, check_type, whole_number
from .._order.schedule import Schedule
from .._order.state import Position, State, check_order, own_state
from .._order.subset import Subset
from .._paths import Files
from .files import make_spec
from .options import DEFAULTS, SavedState, StreamOptions

ROWS_NEED_GROUPS = "Shuffle.rows needs flat_map or pack; window_bytes sets how far records are shuffled"


class Slices(tuple[slice, ...]):
    """Several slices as the `subset`, for a joined TFDS split. They must be as `Subset` needs them."""


class RunSettings:
    """The options of a stream as a whole, checked and with their defaults.

    The caller's functions and `state` are not among them: they belong to the `Stream`, not to its pipeline.
    """

    def __init__(self, options: StreamOptions) -> None:
        for name in options.keys() - DEFAULTS.keys():
            guesses = difflib.get_close_matches(name, DEFAULTS, 1)
            hint = f"did you mean {guesses[0]!r}?" if guesses else f"the options are {', '.join(DEFAULTS)}"
            raise TypeError(f"unexpected keyword argument {name!r}; {hint}")
        given = cast(StreamOptions, DEFAULTS | options)
        if not (given["transform"] is None or callable(given["transform"])):
            raise ValueError(f"transform must be a function, not {given['transform']!r}")
        self._given: StreamOptions = {
            **options,
            "filter": None,
            "flat_map": None,
            "transform": None,
            "state": None,
        }
        self.batch_size = whole_number("batch_size", given["batch_size"], 1)
        self.epochs = None if given["epochs"] is None else whole_number("epochs", given["epochs"], 0)
        self.first_epoch = whole_number("first_epoch", given["first_epoch"], 0)
        self.steps = None if given["steps"] is None else whole_number("steps", given["steps"], 0)
        self.drop_remainder, self.pad_remainder = bool(given["drop_remainder"]), bool(given["pad_remainder"])
        if self.drop_remainder and self.pad_remainder:
            raise ValueError("give pad_remainder or drop_remainder, not both")
        self.origin = bool(given["origin"])
        self.shuffle = _checked_shuffle(given["shuffle"])
        self.shard, self.pack = given["shard"], given["pack"]
        check_type("shard", self.shard, Shard)
        check_type("pack", self.pack, Pack)

    @property
    def seed(self) -> int:
        return self.shuffle.seed if self.shuffle else 0

    @property
    def window_bytes(self) -> int:
        return self.shuffle.window_bytes if self.shuffle else 0

    @property
    def rank(self) -> int:
        return self.shard.rank if self.shard else 0

    @property
    def world_size(self) -> int:
        return self.shard.world_size if self.shard else 1

    @property
    def epochs_end(self) -> int | None:
        return None if self.epochs is None else self.first_epoch + self.epochs

    @property
    def fixed_length(self) -> int | None:
        """The number of batches, if the options alone say it."""
        return self.steps if self.pad_remainder else None

    @property
    def shuffle_order(self) -> dict[str, int] | Literal[False]:
        if not self.shuffle:
            return False
        return {name: value for name, value in vars(self.shuffle).items() if value is not None}

    def check_epoch(self, epoch: int) -> None:
        """Refuse a state whose epoch shows that `first_epoch` was forgotten."""
        if "first_epoch" not in self._given and self.epochs and epoch >= self.epochs:
            raise ValueError(
                f"the state is in epoch {epoch}, but a run of epochs={self.epochs} from epoch 0 ends before "
                "that; pass the first_epoch of the run that saved the state, or more epochs"
            )


class Settings(RunSettings):
    """The options of a stream in which each record is one row, and what follows from them."""

    def __init__(self, files: Files, options: StreamOptions) -> None:
        super().__init__(options)
        given = cast(StreamOptions, DEFAULTS | options)
        for name in ("filter", "flat_map", "pack"):
            if options.get(name) is not None:
                raise ValueError(f"{name} is not supported here; use aiotfrec.stream")
        if self.shuffle and self.shuffle.rows:
            raise ValueError(ROWS_NEED_GROUPS)
        self.spec = make_spec(
            files, given["compression"], given["storage_options"], given["limits"], given["on_corrupt"]
        )
        self.subset = _checked_subset(given["subset"])
        check_type("indexed", indexed := given["indexed"], bool)
        self.indexed = self.shard is not None or bool(self.subset) if indexed is None else indexed
        if not self.indexed and self.subset:
            raise ValueError("subset needs the index, so it cannot go with indexed=False")
        if not self.indexed and self.shard and self.shard.even:
            raise ValueError("even=True needs the index, so it cannot go with indexed=False")

    def replace(self, **changes: Unpack[StreamOptions]) -> "Settings":
        return type(self)(self.spec.patterns, {**self._given, **changes})

    @property
    def even(self) -> bool:
        asked = self.shard.even if self.shard else None
        return bool(self.shuffle and self.indexed) if asked is None else bool(asked)

    def dealt_rank(self, files: int, epoch: int) -> int:
        """Without an index, return the rank whose share of the files this one reads."""
        return self.rank

    def subset_of(self, records: int) -> Subset:
        return Subset(records, self.subset)

    def schedule(self, records: int) -> Schedule:
        total = len(self.subset_of(records))
        return Schedule(total, self.rank, self.world_size, self.even, self.batch_size, self.drop_remainder)

    def run_length(self, records: int, start: State) -> int:
        """Return the batches of an indexed run in all, with those before `start`."""
        if self.fixed_length is not None:
            return self.fixed_length
        end = self.epochs_end
        if end is None:  # Each epoch has a batch, so this many are enough.
            end = start.position.epoch + 1 + (self.steps or 0)
        total = start.batches + self.schedule(records).batches_left(start.position, end)
        return total if self.steps is None else min(total, self.steps)

    def require_length(self) -> None:
        if self.fixed_length is None and (not self.indexed or (self.epochs is None and self.steps is None)):
            raise TypeError(
                "only an indexed, finite stream has a len(); pass indexed=True, and epochs or steps"
            )

    def start(self, saved: SavedState | None) -> State:
        """Return where to begin: at the first epoch, or at a saved state that fits."""
        if saved is None:
            return State(Position(self.first_epoch), self.order)
        state = own_state(saved, self.rank, self.world_size)
        check_order(state.order, self.order)
        self.check_epoch(state.position.epoch if state.epoch is None else state.epoch)
        return state

    @property
    def order(self) -> dict[str, Any]:
        """What a state is bound to, as JSON values."""
        subset = [number for part in self.subset for number in (part.start or 0, part.stop, part.step or 1)]
        return {
            "shuffle": self.shuffle_order,
            "indexed": self.indexed,
            "subset": subset or None,
            "even": self.even,
            "shard": None if self.indexed else [self.rank, self.world_size],
        }


def _checked_shuffle(shuffle: Any) -> Shuffle | None:
    if not isinstance(shuffle, bool | np.bool_ | Shuffle | None):
        raise ValueError(
            f"shuffle must be True, False or a Shuffle, such as Shuffle(seed=7), not {shuffle!r}"
        )
    return shuffle if isinstance(shuffle, Shuffle) else Shuffle() if shuffle else None


def _checked_subset(subset: Slices | slice | None) -> tuple[slice, ...]:
    if isinstance(subset, Slices | None):
        return subset or ()
    check_type("subset", subset, slice)
    parts = (("start", subset.start, None), ("stop", subset.stop, None), ("step", subset.step, 1))
    checked = (
        None if value is None else whole_number(f"subset.{name}", value, low) for name, value, low in parts
    )
    return (slice(*checked),)
