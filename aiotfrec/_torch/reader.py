"""What `TFRecordLoader` and `TFRecordDataset` share: their spec, their rank, and the reading of a pass."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Literal, Unpack

import torch.distributed

from .._dataset_info import records_in
from .._errors import logger
from .._features import FeatureMap
from .._options import Shard, ranks_on_this_machine
from .._shown import shown
from .._spec.options import DatasetOptions, SavedState
from .._spec.passes import Pass
from .._spec.sources import Input
from .._spec.stream_spec import StreamSpec
from .._stream import Stream, rows_received


class ReaderOptions(DatasetOptions, total=False):
    sequence_features: FeatureMap | None
    shard: Shard | Literal["auto"] | None
    indexed: bool | None
    state: SavedState | None


def in_process_group() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


class Reader(ABC):
    """The rank is found anew for each pass, since a trainer may start its process group late."""

    def __init__(
        self,
        files: Input,
        features: FeatureMap | None,
        *,
        sequence_features: FeatureMap | None = None,
        shard: Shard | Literal["auto"] | None = "auto",
        indexed: bool | None = None,
        state: SavedState | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__()
        self._finds_shard = shard == "auto"
        given = None if shard == "auto" else shard
        self._spec = StreamSpec(
            files,
            features,
            sequence_features,
            {**options, "shard": given, "indexed": indexed, "state": None},
            prefers_index=True,
        )
        self._records: int | None = None
        self._warned: set[str] = set()
        if state is not None:
            self.load_state_dict(state)

    @abstractmethod
    def load_state_dict(self, state: SavedState) -> None: ...

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """Return this rank's batches in a whole pass."""
        return self._for_this_rank().length(self._count)

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} {' '.join(f'{name}={value}' for name, value in self._facts().items())}>"
        )

    def _facts(self) -> dict[str, Any]:
        """Return what `repr` shows. It takes no I/O, and has no login from a URL."""
        spec = self._for_this_rank()
        names = (
            {"sources": shown(list(spec.sources))} if spec.is_mix else {"files": spec.source.files.shown(1)}
        )
        return names | {
            "batch_size": spec.batch_size,
            "shuffle": bool(spec.shuffle),
            "rank": f"{spec.rank}/{spec.world_size}",
        }

    def _for_this_rank(self) -> StreamSpec:
        if not self._finds_shard:
            shard = self._spec.shard
        elif in_process_group():
            shard = Shard(torch.distributed.get_rank(), torch.distributed.get_world_size())
        else:
            shard = Shard.from_env()
        is_here = not shard or shard.world_size == 1 or shard.world_size <= ranks_on_this_machine()
        return self._spec.with_ranks(shard, is_here)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def _count(self) -> int:
        if self._records is None:
            self._records = records_in(self._spec.source.files)
        return self._records


def read_pass(current: Pass) -> Iterator[Any]:
    """Yield a pass's batches. One of no rows cannot be left out, since the other ranks take that step."""
    for spec in current.streams():
        before, quiet = 0, spec.pad_remainder
        with Stream(spec) as stream:
            for batch in stream:
                # A transform may have made anything of the batch, so its rows are counted by the stream.
                if rows_received(stream) == before and not quiet:
                    quiet = True
                    logger.warning(
                        "a batch has no rows, so a mean over it is NaN: this rank has fewer records than the "
                        "others, or all of the batch's were skipped; pass pad_remainder=True and weigh rows "
                        "by _mask, or pass drop_remainder=True"
                    )
                before = rows_received(stream)
                current.count_batch(stream.state_dict)
                yield batch
