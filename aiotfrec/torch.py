"""A PyTorch `IterableDataset` of ready batches."""

from collections.abc import Iterator
from typing import Any, Literal, Unpack

from ._errors import missing_extra
from ._features import FeatureMap
from ._options import Shard, whole_number
from ._pipeline.settings import DatasetOptions, SavedState, Settings
from ._pipeline.sources import Input, Mix, Source
from ._torch.arguments import Arguments
from ._torch.passes import Pass, Worker
from ._torch.resume import begin_pass, check_state

try:
    import torch
    import torch.distributed
    from torch.utils.data import IterableDataset, get_worker_info

    from ._torch.tensors import to_tensors
except ImportError as error:
    raise missing_extra("aiotfrec.torch", "PyTorch", "torch") from error

__all__ = ["TFRecordDataset"]

_EPOCH, _WORKERS_RAN = 0, 1  # the places in the memory that is shared with workers


class TFRecordDataset(IterableDataset):  # type: ignore[misc]
    """Batches of tensors, with the options of `aiotfrec.stream`. Use `DataLoader(dataset, batch_size=None)`.

    `shard="auto"` takes the rank from `torch.distributed`, or else from the environment;
    `None` gives every process all the data. It is indexed unless you say otherwise.
    Numeric arrays become tensors without a copy; a `Ragged` and bytes stay as they are.
    `num_workers=0` is usually the fastest, since the stream has threads of its own.
    Workers divide the rank's batches; in a row stream they act as further ranks, and share `steps`.
    """

    def __init__(
        self,
        files: Input,
        features: FeatureMap | None = None,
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
        self._shared = torch.tensor(
            [-1, 0], device="cpu"
        ).share_memory_()  # Persistent workers see it change.
        self._records: int | None = None
        self._resume: SavedState | None = None
        self._pass: Pass | None = None
        if state is not None:
            self.load_state_dict(state)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next pass. It replaces `first_epoch`."""
        if whole_number("epoch", epoch, 0) != self._shared[_EPOCH]:
            self._shared[_EPOCH] = int(epoch)
            self._pass = None

    def __len__(self) -> int:
        """Return this rank's batches in a whole pass."""
        settings = self._for_this_rank().settings()
        settings.require_length()
        if settings.fixed_length is not None:
            return settings.fixed_length
        assert isinstance(settings, Settings)
        return settings.run_length(self._count(), settings.start(None))

    def __iter__(self) -> Iterator[Any]:
        self._shared[_WORKERS_RAN] = get_worker_info() is not None
        self._pass, self._resume = self._next_pass(), None
        return (to_tensors(batch) for batch in self._pass.batches())

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded, as JSON values."""
        if get_worker_info() is None and self._shared[_WORKERS_RAN]:
            raise RuntimeError(
                "the position is in the workers; use StatefulDataLoader.state_dict(), or num_workers=0"
            )
        return (self._pass or self._next_pass()).state_dict()

    def load_state_dict(self, state: SavedState) -> None:
        """Have the next pass go on from a state, unless `set_epoch` asks for a later epoch.

        A list of the states of all ranks resumes on any world size, and with any number of workers.
        """
        check_state(self._arguments, state)
        self._resume, self._pass = state, None
        if get_worker_info() is None:
            self._shared[_WORKERS_RAN] = 0

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so the rank must be found before it leaves.
        found = torch.distributed.is_available() and torch.distributed.is_initialized()
        fixed = {"_arguments": self._for_this_rank(), "_finds_shard": False} if found else {}
        return vars(self) | fixed | {"_pass": None}

    def _for_this_rank(self) -> Arguments:
        if not self._finds_shard:
            return self._arguments
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            shard = Shard(torch.distributed.get_rank(), torch.distributed.get_world_size())
        else:
            shard = Shard.from_env()
        return self._arguments.replace(shard=shard)

    def _count(self) -> int:
        if self._records is None:
            self._records = self._arguments.count_records()
        return self._records

    def _next_pass(self) -> Pass:
        epoch, info = int(self._shared[_EPOCH]), get_worker_info()
        worker = Worker(info.id, info.num_workers) if info else Worker()
        return begin_pass(
            self._for_this_rank(), None if epoch < 0 else epoch, self._resume, worker, self._count
        )
