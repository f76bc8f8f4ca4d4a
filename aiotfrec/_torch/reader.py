"""What `TFRecordLoader` and `TFRecordDataset` share: their spec, their rank, and the reading of a pass."""

import math
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias, Union, Unpack

import torch.distributed as dist

from .._dataset_info import records_in
from .._features import FeatureMap
from .._options import Shard, ranks_on_this_machine
from .._shown import shown
from .._spec.options import DatasetOptions, SavedState
from .._spec.pass_order import PassOrder
from .._spec.passes import Pass, progress_of
from .._spec.sources import Input
from .._spec.stream_spec import StreamSpec
from .._stream import Stream, bookmark, rows_received
from .._trainers import lightning_trainer, state_left_by
from .ranks import find_shard, in_process_group

Ranks: TypeAlias = Union[Shard, "dist.ProcessGroup", Literal["auto"], None]

_NO_ROWS = (
    "a rank would get a batch of no rows, over which a mean is NaN: it has fewer records than others, or "
    "all of the batch's were skipped. Pass pad_remainder=True and weigh rows by _mask, or drop_remainder=True"
)


class ReaderOptions(DatasetOptions, total=False):
    sequence_features: FeatureMap | None
    shard: Ranks
    indexed: bool | None
    state: SavedState | None


class Reader(PassOrder):
    """The rank is found anew for each pass, since a trainer may start its process group late."""

    def __init__(self, files: Input, features: FeatureMap | None, **options: Unpack[ReaderOptions]) -> None:
        given: Any = dict(options)
        shard, state = given.pop("shard", "auto"), given.pop("state", None)
        self._group = shard if in_process_group() and isinstance(shard, dist.ProcessGroup) else None
        self._finds_shard, self._model_ranks = shard == "auto", 1
        if self._group:
            shard = Shard(dist.get_rank(shard), dist.get_world_size(shard))
        given["shard"], sequence_features = (
            None if self._finds_shard else shard,
            given.pop("sequence_features", None),
        )
        super().__init__(StreamSpec(files, features, sequence_features, given, prefers_index=True))
        self._records: int | None = None
        self._open: Iterator[Any] | None = None  # the batches of an endless pass, for the next iterator
        if state is not None:
            self._load(state)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """Return this rank's batches in a whole pass."""
        return self._for_this_rank(any_rank=True).length(self._count)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} {' '.join(f'{name}={value}' for name, value in self._facts().items())}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_open": None, "_group": None}

    def _facts(self) -> dict[str, Any]:
        """Return what `repr` shows. It takes no I/O, and has no login from a URL."""
        spec = self._for_this_rank(any_rank=True)
        facts: Any = (
            {"sources": shown(list(spec.sources))} if spec.is_mix else {"files": spec.source.files.shown(1)}
        )
        facts |= {"batch_size": spec.batch_size, "shuffle": bool(spec.shuffle)}
        return {**facts, "rank": f"{spec.rank}/{spec.world_size}"}

    def _for_this_rank(self, any_rank: bool = False) -> StreamSpec:
        shard = find_shard(self._model_ranks, any_rank) if self._finds_shard else self._spec.shard
        is_here = not shard or shard.world_size <= ranks_on_this_machine()
        return self._spec.with_ranks(shard, is_here)

    def _count(self) -> int:
        if self._records is None:
            self._records = records_in(self._spec.source.files)
        return self._records

    def _own_state(self) -> dict[str, Any]:
        """Lightning fetches a batch ahead where it does not know how many there are."""
        trainer = lightning_trainer()
        return self._state(lags=bool(trainer) and trainer.num_training_batches == math.inf)

    def _begin(self) -> Pass:
        """Lightning tells no epoch to a data set, nor before it fetches ahead; and it may keep a state."""
        spec = self._spec
        if (trainer := lightning_trainer()) and self._asked is None and not self._worker():
            is_lost = not (self._pass or self._resume) and (spec.epochs is None or not spec.has_length)
            if is_lost and (state := state_left_by(trainer, self)):
                self._load(state)
            epoch, saved = spec.first_epoch + trainer.current_epoch, self._resume
            if self._trainer_epoch is None and not (
                saved and progress_of(spec, saved).trainer_epoch == epoch
            ):
                self._note_trainer_epoch(epoch)
        return super()._begin()

    def _batches(self) -> Iterator[Any]:
        """Yield the next pass, or what is left of an endless one. It begins at the first `next`."""
        if not ((batches := self._open) and (current := self._pass) and self._goes_on(current)):
            batches = self._read(current := self._begin())
        self._open = None
        for batch in batches:
            self._note_batch(current)
            self._open = batches if current.spec.epochs is None else None
            yield batch
            if self._open is batches:
                self._open = None  # An error ends `batches`, and then the pass must go on from its state.

    def _read(self, current: Pass) -> Iterator[Any]:
        if current.spec.has_empty_batch(self._count):  # All ranks hear of it, and before any work is lost.
            raise ValueError(_NO_ROWS)
        length = current.length(self._count)  # After a resume on another world size, it is not `len(self)`.
        for spec in current.streams():
            with Stream(spec) as stream:
                rows = 0
                for batch in stream:
                    # A transform may have made anything of the batch, so its rows are counted by the stream.
                    before, rows = rows, rows_received(stream)
                    if (is_empty := rows == before and not spec.pad_remainder) and spec.world_size > 1:
                        raise ValueError(_NO_ROWS)  # It cannot be left out, since the others take that step.
                    current.count_batch(bookmark(stream))
                    if current.batches_done == length:
                        current.end()
                    if not is_empty:
                        yield batch
        current.end()
        current.is_exhausted = True
