"""What `TFRecordLoader` and `TFRecordDataset` share: their arguments, their rank and their length."""

import reprlib
from abc import ABC, abstractmethod
from typing import Any, Literal, Unpack

import torch.distributed

from .._errors import logger
from .._features import FeatureMap
from .._options import Shard
from .._spec.options import DatasetOptions, SavedState
from .._spec.sources import Input, Mix, Source
from .._spec.stream_spec import Settings
from .._storage.urls import public
from .arguments import Arguments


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
        self._arguments = Arguments(
            files if isinstance(files, Source | Mix) else Source(files),
            features,
            sequence_features,
            {**options, "shard": given, "indexed": indexed is None or indexed, "state": None},
        )
        self._arguments.settings()  # A mistake should show here, and not in a worker.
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
        settings = self._for_this_rank().settings()
        settings.require_length()
        if settings.fixed_length is not None:
            return settings.fixed_length
        assert isinstance(settings, Settings)
        return settings.run_length(self._count(), settings.start(None))

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} {' '.join(f'{name}={value}' for name, value in self._facts().items())}>"
        )

    def _facts(self) -> dict[str, Any]:
        """Return what `repr` shows. It takes no I/O, and has no login from a URL."""
        arguments = self._for_this_rank()
        settings = arguments.settings()
        if isinstance(arguments.files, Mix):
            names = {"sources": reprlib.repr(list(getattr(settings, "sources", ())))}
        else:
            first, *others = settings.spec.patterns
            names = {"files": repr(public(first)) + f" and {len(others)} more" * bool(others)}
        return names | {
            "batch_size": settings.batch_size,
            "shuffle": bool(settings.shuffle),
            "rank": f"{settings.rank}/{settings.world_size}",
        }

    def _for_this_rank(self) -> Arguments:
        if not self._finds_shard:
            return self._arguments
        if in_process_group():
            shard = Shard(torch.distributed.get_rank(), torch.distributed.get_world_size())
        else:
            shard = Shard.from_env()
        return self._arguments.replace(shard=shard)

    def _has_length(self) -> bool:
        try:
            self._for_this_rank().settings().require_length()
        except TypeError:
            return False
        return True

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def _count(self) -> int:
        if self._records is None:
            self._records = self._arguments.count_records()
        return self._records
