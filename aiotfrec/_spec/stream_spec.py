"""`StreamSpec`, the one description of a stream."""

import difflib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack, cast

import numpy as np

from .._features import FeatureMap
from .._format.decode.decoder import Decoder
from .._options import MAX_PADDED, Bucket, Pack, Shard, Shuffle, check_type, whole_number
from .._order.flight import Flight, split_flight
from .._order.position import Position
from .._order.row_state import LONE_SOURCE, RowState, load_row_state
from .._order.schedule import Schedule
from .._order.state import State, load_state
from .._order.subset import Subset
from .._shown import shown
from .functions import UserFunction, checked_function
from .options import DEFAULTS, StreamOptions
from .source_spec import SourceSpec
from .sources import Follow, Input, Mix, Source, as_source
from .start import flight_needs, indexed_for, saved_state, start_of, with_saved_sizes

_ROW_OPTIONS = "filter, map, flat_map, pack, bucket, Mix or Follow"


class StreamSpec:
    """What a stream is: the options of the run, its sources, and where it starts. `Stream(spec)` opens it.

    Making one checks every option, without I/O. It never changes, and pickles if the caller's functions do.

    payloads: records are not decoded.
    batches: of each epoch, only these are read. It needs the index.
    prefers_index: a plain stream is indexed, unless the options or the state say otherwise.
    on_one_machine: all ranks see the same mounts, so the order may depend on those.
    one_by_one: for a caller that hands out single records. Those just before an error come as a short batch.
    """

    def __init__(
        self,
        files: Input,
        features: FeatureMap | None,
        sequence_features: FeatureMap | None,
        options: StreamOptions,
        *,
        payloads: bool = False,
        batches: range | None = None,
        prefers_index: bool = False,
        on_one_machine: bool = False,
        one_by_one: bool = False,
    ) -> None:
        given = _with_defaults(options)
        self.batch_size = whole_number("batch_size", given["batch_size"], 1)
        self.epochs = None if given["epochs"] is None else whole_number("epochs", given["epochs"], 0)
        self.steps = None if given["steps"] is None else whole_number("steps", given["steps"], 0)
        self.drop_remainder, self.pad_remainder = bool(given["drop_remainder"]), bool(given["pad_remainder"])
        self.origin = bool(given["origin"])
        self.shard = check_type("shard", given["shard"], Shard)
        self.pack = check_type("pack", given["pack"], Pack)
        self.bucket = check_type("bucket", given["bucket"], Bucket)
        self.transform = checked_function("transform", given["transform"], may_be_async=True)
        self.concurrency = (
            None if given["concurrency"] is None else whole_number("concurrency", given["concurrency"], 1)
        )
        self.ordered = check_type("ordered", given["ordered"], bool) is not False
        self.batches, self.one_by_one = batches, one_by_one
        self.on_one_machine = on_one_machine or self.world_size == 1

        files = files if isinstance(files, Mix) else as_source(files)
        named = sorted(files.sources.items()) if isinstance(files, Mix) else [(LONE_SOURCE, files)]
        self.sources = {
            name: SourceSpec.of(name, source, features, sequence_features, given, payloads)
            for name, source in named
        }
        self.is_mix = isinstance(files, Mix)
        self.follows = [source.follow for source in self.sources.values() if source.follow]
        self.is_row_stream = bool(
            self.is_mix or self.follows or self.pack or self.bucket or self.source.has_functions
        )
        if self.follows and not self.is_mix:
            self.epochs = None

        # What is left out of these is taken from the state, so that a saved run goes on as it began.
        newest, flight = split_flight(given["state"], needs := flight_needs(self))
        self.flight = Flight(needs) if flight is None and not self.ordered else flight
        saved = saved_state(self, newest)
        first_epoch = saved.first_epoch if saved and given["first_epoch"] is None else given["first_epoch"]
        self.first_epoch = whole_number("first_epoch", 0 if first_epoch is None else first_epoch, 0)
        self.shuffle = with_saved_sizes(_checked_shuffle(given["shuffle"]), saved)
        self.sources = {
            name: replace(source, indexed=indexed_for(self, source, saved, prefers_index))
            for name, source in self.sources.items()
        }
        self._check_combinations("batch_size" in options)
        self.start = start_of(self, saved)
        if saved and first_epoch is None:
            self._check_epoch()

        self._options = options
        self._remake: Callable[..., StreamSpec] = partial(
            StreamSpec,
            files,
            features,
            sequence_features,
            payloads=payloads,
            prefers_index=prefers_index,
            on_one_machine=on_one_machine,
            one_by_one=one_by_one,
        )
        self._frozen = True

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "_frozen"):
            raise AttributeError("a StreamSpec never changes; use replace()")
        super().__setattr__(name, value)

    def __reduce__(self) -> Any:
        return partial(self._remake, batches=self.batches), (self._options,)

    def replace(self, batches: range | None = None, **changes: Unpack[StreamOptions]) -> "StreamSpec":
        return self._remake({**self._options, **changes}, batches=batches)

    def with_ranks(self, shard: Shard | None, on_one_machine: bool) -> "StreamSpec":
        return self._remake({**self._options, "shard": shard}, on_one_machine=on_one_machine)

    def weakly(self) -> "StreamSpec":
        """Return a copy for the pipeline, which holds the caller's functions only while this spec lives.

        A function may be a method of whatever holds the stream. A strong reference from the pipeline's
        thread would then keep both alive for ever.
        """

        def weak(function: UserFunction | None) -> UserFunction | None:
            return function.weakly() if function else None

        sources = {
            name: replace(
                source, filter=weak(source.filter), map=weak(source.map), flat_map=weak(source.flat_map)
            )
            for name, source in self.sources.items()
        }
        return self._with(sources=sources, transform=weak(self.transform), _options=None, _remake=None)

    def as_one_rank(self) -> "StreamSpec":
        """Return a copy that makes the batches of all ranks, for those that go `by_turns`."""
        return self._with(shard=None)

    def starting_at(self, start: State | RowState) -> "StreamSpec":
        """Return a copy that begins at a state of this very stream."""
        return self._with(start=start, flight=None)

    def undivided(self) -> "StreamSpec":
        """Return a copy that reads the first epoch of all ranks, in file order."""
        return self._with(shard=None, shuffle=None, epochs=1)

    @property
    def source(self) -> SourceSpec:
        """The first source; unless it is a mix, the only one."""
        return next(iter(self.sources.values()))

    @property
    def indexed(self) -> bool:
        return any(source.indexed for source in self.sources.values())

    @property
    def seed(self) -> int:
        return self.shuffle.seed if self.shuffle else 0

    @property
    def rank(self) -> int:
        return self.shard.rank if self.shard else 0

    @property
    def world_size(self) -> int:
        return self.shard.world_size if self.shard else 1

    @property
    def has_first_epoch(self) -> bool:
        return self._options.get("first_epoch") is not None

    @property
    def epochs_end(self) -> int | None:
        return None if self.epochs is None else self.first_epoch + self.epochs

    @property
    def is_endless(self) -> bool:
        """Whether the data never ends, whatever `steps` is."""
        return self.epochs is None and not any(follow.until for follow in self.follows)

    @property
    def even(self) -> bool:
        """Whether the few records that are over are left out. A row stream leaves out none."""
        asked = self.shard.even if self.shard else None
        return (
            bool(self.shuffle and self.indexed and not self.is_row_stream) if asked is None else bool(asked)
        )

    @property
    def gives_every_row(self) -> bool:
        """Whether it is an evaluation on several ranks, none of which knows how many rows it will get."""
        return self.is_row_stream and self.pad_remainder and self.epochs is not None and self.world_size > 1

    @property
    def by_turns(self) -> bool:
        """Whether each rank makes all the batches, and keeps every `world_size`-th."""
        return self.gives_every_row and self.steps is None and not (self.shard and self.shard.even is False)

    @property
    def ranks_share_state(self) -> bool:
        """Whether one rank's state can resume all of them."""
        return self.flight is None and (self.by_turns if self.is_row_stream else self.indexed)

    @property
    def fixed_length(self) -> int | None:
        """The number of batches, if the options alone say it."""
        return self.steps if self.is_endless or self.pad_remainder else None

    @property
    def has_length(self) -> bool:
        return self.fixed_length is not None or (
            self.indexed and not self.is_row_stream and self.epochs is not None
        )

    @property
    def batches_received(self) -> int:
        """Those before the start."""
        return self.start.batches - len(self.flight or ())

    def start_state(self, start: State | RowState | None = None) -> dict[str, Any]:
        """Return the state before the first batch. `start` is ours, once that is bound to the files."""
        start = start or self.start
        return start.to_dict() if self.flight is None else self.flight.saved_with(start)

    def length(self, count_records: Callable[[], int]) -> int:
        """Return this rank's batches, with those before `start`. The records are counted only if need be."""
        if self.fixed_length is not None:
            return self.fixed_length
        if not isinstance(self.start, State):
            raise TypeError(
                f"with {_ROW_OPTIONS}, a stream has a len() only if steps fixes it; "
                "pass steps, and epochs=None or pad_remainder"
            )
        if not self.indexed or self.epochs_end is None:
            raise TypeError(
                "only an indexed, finite stream has a len(), or one whose steps fix it; "
                "pass indexed=True and epochs, or epochs=None and steps"
            )
        assert isinstance(self.start.position, Position)
        left = self.schedule(count_records()).batches_left(self.start.position, self.epochs_end)
        total = self.start.batches + left
        return total if self.steps is None else min(total, self.steps)

    def has_empty_batch(self, count_records: Callable[[], int]) -> bool:
        """Say whether a whole epoch gives some rank a batch of no rows, to keep step with the others."""
        if self.world_size == 1 or self.is_row_stream or not self.indexed or self.epochs == 0:
            return False
        if self.even or self.drop_remainder or self.pad_remainder:
            return False
        shortest, over = divmod(self.schedule(count_records()).total, self.world_size)
        batches, rest = divmod(shortest, self.batch_size)
        return bool(over and not rest and (self.steps is None or self.steps > batches))

    def schedule(self, records: int) -> Schedule:
        """Return which rows this rank gets, where each is one of the files' `records`."""
        total = len(Subset(records, self.source.subset))
        drops = self.drop_remainder and self.indexed  # Otherwise batches count rows, and the batcher drops.
        return Schedule(total, self.rank, self.world_size, self.even, self.batch_size, drops)

    def check_form(self, saved: Any) -> None:
        """Refuse what is not one state of such a stream. Whether it fits shows when it is the `state`."""
        (load_row_state if self.is_row_stream else load_state)(saved)

    def has_groups(self, source: SourceSpec) -> bool:
        return bool(self.pack or self.bucket or source.flat_map)

    def _with(self, **attributes: Any) -> "StreamSpec":
        copy = object.__new__(StreamSpec)
        vars(copy).update(vars(self), **attributes)
        return copy

    def _check_combinations(self, has_batch_size: bool) -> None:
        sources, even = self.sources.values(), self.shard and self.shard.even
        if self.drop_remainder and self.pad_remainder:
            raise ValueError("give pad_remainder or drop_remainder, not both")
        if (self.concurrency or not self.ordered) and not self.transform:
            raise ValueError("concurrency and ordered need a transform; Limits sets how much is read at once")
        if self.follows and not self.ordered:
            raise ValueError(
                "ordered=False cannot go with a Follow, whose rounds a resume could not make again"
            )
        if self.bucket and (self.pack or has_batch_size or self.drop_remainder):
            raise ValueError(
                "bucket makes the batches itself, so it cannot go with pack, batch_size or drop_remainder"
            )
        if self.pad_remainder or (self.is_row_stream and self.is_endless):  # Every batch is then full.
            whole_number("batch_size", self.batch_size, 1, MAX_PADDED)
        if self.shuffle and self.shuffle.rows and not any(map(self.has_groups, sources)):
            raise ValueError(
                "Shuffle.rows needs flat_map, pack or bucket; window_bytes sets how far records are shuffled"
            )
        if not self.is_row_stream:
            if even and not self.indexed:
                raise ValueError("even=True needs the index, so it cannot go with indexed=False")
            return
        # Rows are counted by their columns.
        if any(isinstance(source.decoder, Decoder) and not source.decoder.fields for source in sources):
            raise ValueError(f"features is empty, but with {_ROW_OPTIONS} a stream needs a column")
        if even:
            raise ValueError(
                f"Shard(even=True) cannot go with {_ROW_OPTIONS}, where no rank knows how many rows the "
                "others get; for equal steps, pass epochs=None or pad_remainder=True"
            )
        if self.follows and self.epochs is not None:
            raise ValueError("a Mix with a Follow needs epochs=None")
        if self.follows and self.world_size > 1 and even is None and not self.is_endless:
            raise ValueError(
                "with until, ranks get different numbers of batches; pass Shard(even=False) to accept that"
            )
        if self.world_size > 1 and even is None and self.epochs is not None and not self.pad_remainder:
            raise ValueError(
                f"with {_ROW_OPTIONS}, ranks get different numbers of batches; pass epochs=None to train, "
                "pad_remainder=True to evaluate, or Shard(even=False) to accept unequal counts"
            )

    def _check_epoch(self) -> None:
        """Refuse a state of an older release, whose epoch shows that `first_epoch` was forgotten."""
        start = self.start
        epoch = start.position.epoch if start.epoch is None and isinstance(start, State) else start.epoch or 0
        if self.epochs and epoch >= self.epochs:
            raise ValueError(
                f"the state is in epoch {epoch}, but a run of epochs={self.epochs} from epoch 0 ends before "
                "that; pass the first_epoch of the run that saved the state, or more epochs"
            )


def lone_source(
    function: str,
    files: Input,
    features: FeatureMap | None,
    sequence_features: FeatureMap | None,
    options: StreamOptions,
) -> SourceSpec:
    """Check the arguments of a `function` that is no stream, and so takes only a plain `Source`."""
    if isinstance(files, Mix):
        raise ValueError(f"{function} takes no Mix; give it one Source at a time, or use aiotfrec.stream")
    if isinstance(files.files if isinstance(files, Source) else files, Follow):
        raise ValueError(f"{function} takes no Follow; give it the folder, or use aiotfrec.stream")
    for name in ("filter", "map", "flat_map") if isinstance(files, Source) else ():
        if getattr(files, name):
            raise ValueError(f"{function} cannot apply the {name} of a Source; use aiotfrec.stream")
    return StreamSpec(files, features, sequence_features, options).source


def _with_defaults(options: StreamOptions) -> StreamOptions:
    for name in options.keys() - DEFAULTS.keys():
        guesses = difflib.get_close_matches(name, DEFAULTS, 1)
        hint = f"did you mean {guesses[0]!r}?" if guesses else f"the options are {', '.join(DEFAULTS)}"
        raise TypeError(f"unexpected keyword argument {name!r}; {hint}")
    return cast(StreamOptions, DEFAULTS | options)


def _checked_shuffle(shuffle: Any) -> Shuffle | None:
    if not isinstance(shuffle, bool | np.bool_ | Shuffle | None):
        raise ValueError(
            f"shuffle must be True, False or a Shuffle, such as Shuffle(seed=7), not {shown(shuffle)}"
        )
    return shuffle if isinstance(shuffle, Shuffle) else Shuffle() if shuffle else None
