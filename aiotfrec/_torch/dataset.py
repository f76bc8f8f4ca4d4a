"""`TFRecordDataset`, and its warnings where a `DataLoader` or a trainer would spoil the data."""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any, Literal, Unpack

from torch.utils.data import IterableDataset, get_worker_info

from .._features import FeatureMap
from .._options import Shard, whole_number
from .._spec.options import DatasetOptions, SavedState
from .._spec.passes import Pass, Worker, begin_pass, check_state, is_before
from .._spec.sources import Input
from .board import Board
from .reader import Reader, in_process_group, read_pass
from .tensors import WorkerBatch, to_tensors

_ACCELERATE = ("accelerate.data_loader",)
_LIGHTNING = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_PREFETCHED = 2  # the batches that a worker may still make for an abandoned pass, by `DataLoader`'s default


class TFRecordDataset(Reader, IterableDataset):  # type: ignore[misc]
    """Batches of tensors, with the options of `aiotfrec.stream`. Use `DataLoader(dataset, batch_size=None)`.

    Unless you need workers, prefer `TFRecordLoader`, which also suits Lightning and Accelerate.

    `shard="auto"` takes the rank from `torch.distributed`, or else from the environment;
    `None` gives every process all the data. It is indexed unless you or a state say otherwise,
    but for a row stream with `shard=None`, which is indexed where `stream` would be.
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
        self._board = Board()
        self._loads = 0  # `Board.loads`, as this copy knows it
        self._resume: SavedState | None = None
        self._loaded_in_worker = False  # as `StatefulDataLoader` does it
        self._pass: Pass | None = None
        self._read_ahead_by: str | None = None
        super().__init__(
            files,
            features,
            sequence_features=sequence_features,
            shard=shard,
            indexed=indexed,
            state=state,
            **options,
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next pass. It replaces `first_epoch`."""
        if whole_number("epoch", epoch, 0) != self._board.epoch:
            self._board.epoch = int(epoch)
            if self._pass and self._pass.first_epoch != epoch:
                self._pass = None
        if _is_called_by(_ACCELERATE):  # It calls this before each pass, in the main process.
            self._read_ahead_by = "Accelerate"
            if (ranks := self._for_this_rank().world_size) > 1:
                self._warn_once(
                    f"Accelerate shards a prepared DataLoader, and so does its TFRecordDataset, so only "
                    f"1/{ranks} of the records arrive; use TFRecordLoader for both, or pass shard=None"
                )

    def __len__(self) -> int:
        """Return this rank's batches in a whole pass."""
        if not self._spec.has_length and _is_called_by(_LIGHTNING):
            self._read_ahead_by = "Lightning"
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        worker = _this_worker()
        self._board.workers_ran, self._pass = worker is not None, None
        is_up_to_date = self._loaded_in_worker or self._loads == self._board.loads
        if worker and is_up_to_date:
            self._loads = self._board.loads
            # The claim is made now, since a worker may never be asked for a batch.
            if not self._board.claim_state(worker) and not self._loaded_in_worker:
                self._resume = None
        return self._batches(worker, is_up_to_date)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded, as JSON values."""
        if _this_worker() is None and self._board.workers_ran:
            raise RuntimeError(
                "the position is in the workers; use StatefulDataLoader.state_dict(), or num_workers=0"
            )
        # With use_stateful_dataloader, Accelerate itself takes the state before it reads ahead.
        if self._read_ahead_by and not _is_called_by(_ACCELERATE):
            self._warn_once(
                f"{self._read_ahead_by} fetches a batch ahead, so a resume from this state skips that batch; "
                "use TFRecordLoader, with steps if it has no len()"
            )
        return (self._pass or self._next_pass()).state_dict()

    def load_state_dict(self, state: SavedState) -> None:
        """Have the next pass go on from a state, unless `set_epoch` asks for a later epoch.

        A list of the states of all ranks resumes on any world size, and with any number of workers.
        """
        check_state(self._spec, state)
        self._resume, self._pass, self._loaded_in_worker = state, None, _this_worker() is not None
        if not self._loaded_in_worker:
            self._board.note_load()
            self._loads = self._board.loads

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so the rank must be found before it leaves.
        fixed = {"_spec": self._for_this_rank(), "_finds_shard": False} if in_process_group() else {}
        return vars(self) | fixed | {"_pass": None}

    def _batches(self, worker: Worker | None, is_up_to_date: bool) -> Iterator[Any]:
        """The pass begins at the first `next`, since trainers call `set_epoch` after `iter`."""
        if worker and not is_up_to_date:  # Raised in `__iter__`, it would kill the worker.
            raise RuntimeError(
                "load_state_dict does not reach persistent workers that have already started; "
                "make a new DataLoader, or use TFRecordLoader"
            )
        if worker is None and not self._board.claim_state(Worker()):
            self._resume = None
        asked, current = self._board.epoch, self._next_pass()
        if worker and self._loaded_in_worker and is_before(self._resume, current.first_epoch):
            self._warn_once(
                "StatefulDataLoader resumes an unfinished pass, but set_epoch asks for a later epoch, whose "
                "batches it will skip or reorder; iterate to the end of the saved epoch first, "
                "or use TFRecordLoader"
            )
        is_fresh = self._resume is None
        self._pass, self._resume, self._loaded_in_worker, late = current, None, False, 0
        for number, batch in enumerate(read_pass(current)):
            self._pass = current  # This pass goes on, whatever `set_epoch` has chosen for the next.
            if number == 1 and not (worker and worker.number):  # A look at one batch is no pass.
                self._warn_of_same_order(current, is_fresh)
            if worker and self._board.epoch not in (None, asked, current.first_epoch):
                late += 1
                if late > _PREFETCHED:
                    self._warn_once(
                        "set_epoch came after the DataLoader's workers had begun to read, so it does not "
                        "apply to all of this pass; call it before iter(), or use TFRecordLoader"
                    )
            yield to_tensors(batch, WorkerBatch if worker else dict)

    def _warn_of_same_order(self, current: Pass, is_fresh: bool) -> None:
        repeats = self._board.note_read(current.first_epoch) and is_fresh
        if repeats and self._board.epoch is None and self._spec.shuffle:
            self._warn_once(
                "this pass has the same order as the last, since set_epoch was not called (Lightning never "
                "calls it); call it before each pass, or use TFRecordLoader"
            )

    def _next_pass(self) -> Pass:
        worker = _this_worker() or Worker()
        return begin_pass(self._for_this_rank(), self._board.epoch, self._resume, worker, self._count)


def _this_worker() -> Worker | None:
    info = get_worker_info()
    return Worker(info.id, info.num_workers) if info else None


def _is_called_by(modules: tuple[str, ...]) -> bool:
    """Trainers wrap a data set without telling it, so only the call stack shows them."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") in modules for frame, _ in frames)
