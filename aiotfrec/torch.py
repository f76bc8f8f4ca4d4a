"""A PyTorch `IterableDataset` of ready batches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Unpack

import numpy as np

from ._dataset.index import count_records
from ._errors import missing_extra
from ._features import FeatureMap
from ._format.decode import decoder_for
from ._io.context import start_job
from ._options import Shard, whole_number
from ._order.shares import cut
from ._order.state import Position, State, load_state
from ._pipeline.block_order import read_blocks
from ._pipeline.branch import Stages
from ._pipeline.settings import DatasetOptions, Settings
from ._storage.listing import Files
from ._stream import Stream

try:
    import torch
    import torch.distributed
    from torch.utils.data import IterableDataset, get_worker_info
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
    """

    def __init__(
        self,
        files: Files,
        features: FeatureMap | None = None,
        *,
        sequence_features: FeatureMap | None = None,
        shard: Shard | Literal["auto"] | None = "auto",
        indexed: bool | None = None,
        state: Mapping[str, Any] | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__()
        decoder_for(features, sequence_features)  # A mistake should show here, and not in a worker.
        self._features = features, sequence_features
        self._finds_shard = shard == "auto"
        given = None if shard == "auto" else shard
        self._settings = Settings(
            files, {**options, "shard": given, "indexed": indexed is None or indexed, "state": None}
        )
        self._transform = options.get("transform")
        self._shared = torch.tensor(
            [-1, 0], device="cpu"
        ).share_memory_()  # Persistent workers see it change.
        self._records: int | None = None
        self._resume: Mapping[str, Any] | None = None
        self._pass: _Pass | None = None
        if state is not None:
            self.load_state_dict(state)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next pass. It replaces `first_epoch`."""
        if whole_number("epoch", epoch, 0) != self._shared[_EPOCH]:
            self._shared[_EPOCH] = int(epoch)
            self._pass = None

    def __len__(self) -> int:
        """Return this rank's batches in a whole pass."""
        settings = self._current_settings()
        settings.require_length()
        return settings.run_length(self._count(), settings.start(None))

    def __iter__(self) -> Iterator[Any]:
        self._shared[_WORKERS_RAN] = get_worker_info() is not None
        self._pass, self._resume = self._next_pass(), None
        shared = self._pass.workers > 1
        return _as_tensors(
            self._pass.shared(self._features, self._count()) if shared else self._pass.alone(self._features)
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded, as JSON values."""
        if get_worker_info() is None and self._shared[_WORKERS_RAN]:
            raise RuntimeError(
                "the position is in the workers; use StatefulDataLoader.state_dict(), or num_workers=0"
            )
        return (self._pass or self._next_pass()).state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from a state, unless `set_epoch` asks for a later epoch."""
        load_state(state)
        self._resume, self._pass = state, None
        if get_worker_info() is None:
            self._shared[_WORKERS_RAN] = 0

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so the rank must be found before it leaves.
        found = torch.distributed.is_available() and torch.distributed.is_initialized()
        fixed = (
            {"_settings": self._settings.replace(shard=self._shard()), "_finds_shard": False} if found else {}
        )
        return vars(self) | fixed | {"_pass": None}

    def _shard(self) -> Shard | None:
        if not self._finds_shard:
            return self._settings.shard
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return Shard(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return Shard.from_env()

    def _current_settings(self) -> Settings:
        epoch, settings = int(self._shared[_EPOCH]), self._settings.replace(shard=self._shard())
        return settings if epoch < 0 else settings.replace(first_epoch=epoch)

    def _count(self) -> int:
        if self._records is None:
            spec = self._settings.spec
            self._records = start_job(spec, partial(count_records, skip=spec.skip)).result()
        return self._records

    def _next_pass(self) -> "_Pass":
        settings, saved = self._current_settings(), self._resume
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        if workers > 1 and not settings.indexed:
            raise ValueError(
                "workers need the index to divide the batches; use indexed=True or num_workers=0"
            )
        extra = saved.get("dataset", {}) if saved else {}
        began = extra.get("first_epoch", settings.first_epoch)
        if self._shared[_EPOCH] > began:
            saved, extra, began = None, {}, settings.first_epoch
        layout = [number, workers, settings.world_size, settings.batch_size]
        if extra.get("layout", layout) != layout:
            raise ValueError(
                f"the state is for [worker, num_workers, world size, batch_size] = {extra['layout']}, "
                f"not {layout}; to resume on another world size or batch size, save with num_workers=0"
            )
        if began != settings.first_epoch:
            settings = settings.replace(first_epoch=began)
        return _Pass(
            settings, self._transform, settings.start(saved), number, workers, layout, extra.get("taken", 0)
        )


@dataclass
class _Pass:
    """One iteration over the data set, in one process."""

    settings: Settings
    transform: Callable[..., Any] | None
    start: State  # with workers, the rank's state at the start of the current epoch
    worker: int
    workers: int
    layout: list[int]
    taken: int  # of this worker's batches in that epoch
    stream: Stream | None = None

    def state_dict(self) -> dict[str, Any]:
        extra: dict[str, Any] = {"first_epoch": self.settings.first_epoch}
        if self.workers > 1:
            return self.start.to_dict() | {"dataset": extra | {"layout": self.layout, "taken": self.taken}}
        return (self.stream.state_dict() if self.stream else self.start.to_dict()) | {"dataset": extra}

    def alone(self, features: tuple[Any, Any]) -> Iterator[Any]:
        with Stream(
            self.settings, decoder_for(*features), self.start.to_dict(), self.transform
        ) as self.stream:
            yield from self.stream

    def shared(self, features: tuple[Any, Any], records: int) -> Iterator[Any]:
        """Yield this worker's contiguous part of the rank's batches, an epoch at a time."""
        settings, schedule = self.settings, self.settings.schedule(records)
        while settings.epochs_end is None or self.start.position.epoch < settings.epochs_end:
            position, before = self.start.position, self.start.batches
            count = schedule.epoch(position).batches(settings.batch_size)
            if not count and settings.epochs is None and position == Position(position.epoch):
                raise ValueError("an epoch has no batch, so epochs=None would never end")
            if settings.steps is not None:
                if before >= settings.steps:
                    return
                count = min(count, settings.steps - before)
            # DataLoader asks the workers in turn, so the longer parts go to those whose turn is next.
            part = cut(count, self.workers, (self.worker - before) % self.workers, even=False)[self.taken :]
            one_epoch = settings.replace(first_epoch=position.epoch, epochs=1, steps=None)
            stages = Stages(source=partial(read_blocks, batches=part))
            with Stream(
                one_epoch, decoder_for(*features), self.start.to_dict(), self.transform, stages
            ) as stream:
                for batch in stream:
                    if self.start.files is None:
                        self.start = replace(self.start, files=stream.state_dict()["files"], records=records)
                    self.taken += 1
                    yield batch
            step = before + count - 1 if before + count else None
            self.start = replace(
                self.start, position=Position(position.epoch + 1), epoch=position.epoch, step=step
            )
            self.taken = 0


def _as_tensors(batches: Iterator[Any]) -> Iterator[Any]:
    for batch in batches:
        yield _converted(batch)


def _converted(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        usable = value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0
        return torch.from_numpy(value if usable else value.astype(value.dtype.newbyteorder("="), order="C"))
    if type(value) is dict:
        return {name: _converted(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_converted, value))
    return value
