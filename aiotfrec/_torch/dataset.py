"""`TFRecordDataset`, whose passes may be read by the workers of a `DataLoader`."""

from collections.abc import Iterator
from typing import Any, Unpack

from torch.utils.data import IterableDataset, get_worker_info

from .._features import FeatureMap
from .._spec.options import DatasetOptions, SavedState
from .._spec.passes import Pass, Worker, progress_of
from .._spec.sources import Input
from .._trainers import callers, lightning_trainer
from .board import LOADED, MAIN, NEXT, NOBODY, ORDERS, READER, SPENT, WORKERS, Board, Turn
from .ranks import in_process_group
from .reader import Ranks, Reader
from .tensors import WorkerBatch, to_tensors

_ACCELERATE = "accelerate.data_loader"
_PREFETCHED = 3  # the batches that a worker may make for a look at one, with `DataLoader`'s default


class TFRecordDataset(Reader, IterableDataset):  # type: ignore[misc]
    """Batches of tensors, with the options of `aiotfrec.stream`. Use `DataLoader(dataset, batch_size=None)`.

    Unless you need workers, prefer `TFRecordLoader`, which also suits Lightning and Accelerate.

    `shard="auto"` finds the rank among the data-parallel ones. It also takes their `ProcessGroup`;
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
        shard: Ranks = "auto",
        indexed: bool | None = None,
        state: SavedState | None = None,
        **options: Unpack[DatasetOptions],
    ) -> None:
        super().__init__(
            files, features, sequence_features=sequence_features, shard=shard, indexed=indexed, **options
        )
        self._board, self._loaded = Board(self._spec.epochs is None), 0  # `LOADED`, as this copy knows it
        self._loaded_in_worker = False  # as `StatefulDataLoader` does it
        self._read_ahead_by: str | None = None
        if state is not None:
            self.load_state_dict(state)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next pass. An endless run that has begun goes on."""
        if callers(_ACCELERATE):  # It calls this before each pass, in the main process.
            self._read_ahead_by = "Accelerate"
            if self._for_this_rank().world_size > 1:
                raise ValueError(
                    "Accelerate shards a prepared DataLoader, and so does its TFRecordDataset, so most "
                    "records would be left out; use TFRecordLoader for both, or pass shard=None"
                )
        if self._spec.epochs is not None or self._board[READER] == NOBODY:
            self._ask(epoch)
            self._board[NEXT], self._board[ORDERS] = epoch, self._board[ORDERS] + 1

    def __len__(self) -> int:
        """Return this rank's batches in a whole pass."""
        if not self._spec.has_length and lightning_trainer():
            self._read_ahead_by = "Lightning"
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        worker = self._worker()  # It joins now, since it may never be asked for a batch.
        return self._batches_of(worker, worker and self._board.join(worker))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that was yielded, as JSON values."""
        worker, last = self._worker(), self._pass
        if self._board[READER] == WORKERS and not worker:
            raise RuntimeError(
                "the position is in the workers; use StatefulDataLoader.state_dict(), or num_workers=0"
            )
        # With use_stateful_dataloader, Accelerate itself takes the state before it reads ahead.
        is_ahead = self._read_ahead_by == ("Lightning" if worker else "Accelerate") and not callers(
            _ACCELERATE
        )
        if is_ahead and (last or not worker) and not (last and last.is_exhausted):
            raise RuntimeError(
                f"{self._read_ahead_by} fetches a batch ahead, so a resume from this state would skip that "
                "batch; use TFRecordLoader"
            )
        state = self._own_state()
        if last and not (
            worker or last.is_exhausted
        ):  # Its `DataLoader` will ask for one more batch of this pass.
            state["dataset"].pop("ended", None)
        return state

    def load_state_dict(self, state: SavedState) -> None:
        """Have the next pass go on from a state, unless `set_epoch` asks for a later epoch.

        A list of the states of all ranks resumes on any world size, and with any number of workers.
        """
        self._load(state)
        board, worker = self._board, self._worker()
        self._loaded_in_worker, is_asked = worker is not None, board[SPENT] < board[ORDERS]
        if worker:  # If its pass is over, the loader starts new workers, which get no state.
            board.leave(worker, state)
            following = progress_of(self._spec, state).number + (self._spec.epochs or 1)
            board[NEXT], board[READER] = board[NEXT] if is_asked else following, WORKERS
        else:
            self._asked = self._asked if is_asked else None
            board[NEXT], board[READER] = -1 if self._asked is None else self._asked, NOBODY
            board[ORDERS] = board[LOADED] = self._loaded = board[ORDERS] + 1
            board[SPENT] = board[SPENT] if is_asked else self._loaded

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so the rank must be found before it leaves.
        fixed = {"_spec": self._for_this_rank(), "_finds_shard": False} if in_process_group() else {}
        return super().__getstate__() | fixed

    def _worker(self) -> Worker | None:
        return Worker(info.id, info.num_workers) if (info := get_worker_info()) else None

    def _begin(self) -> Pass:
        begun, board, worker = super()._begin(), self._board, self._worker()
        board[NEXT], board[READER] = (
            begun.number if board[NEXT] < 0 else board[NEXT],
            WORKERS if worker else MAIN,
        )
        if worker and not self._loaded_in_worker:
            board.leave(worker, begun.state_dict())
        self._loaded_in_worker = False
        return begun

    def _batches_of(self, worker: Worker | None, turn: Turn | None) -> Iterator[Any]:
        """The pass begins at the first `next`, since trainers call `set_epoch` after `iter`."""
        board, late, count, turn = self._board, 0, 0, turn or self._board.join(Worker(0, 0))
        is_resumed = self._loaded_in_worker
        if worker or turn.reader == WORKERS:
            self._catch_up(worker or Worker(), turn, is_resumed)
        board[SPENT] = turn.orders
        for count, batch in enumerate(self._batches(), 1):
            assert self._pass
            if self._pass.ended or (worker and count == _PREFETCHED + 1):  # A worker cannot see a `break`.
                self._count_pass(worker, turn)
            late += board[ORDERS] != turn.orders and board[NEXT] != self._pass.number
            if worker and late > _PREFETCHED and self._spec.epochs is not None:
                raise RuntimeError(
                    "set_epoch came after the DataLoader's workers had begun to read another epoch; "
                    "call it before iter(), or use TFRecordLoader"
                )
            yield to_tensors(batch, WorkerBatch if worker else dict)
        if count or not is_resumed:
            self._count_pass(worker, turn)

    def _catch_up(self, worker: Worker, turn: Turn, is_resumed: bool) -> None:
        """Learn what has happened in other processes since this copy was made."""
        self._asked = None if turn.next < 0 else turn.next
        if is_resumed and self._resume:
            self._asked = progress_of(self._spec, self._resume).number
            if turn.spent < turn.orders and turn.next > self._asked and self._spec.epochs is not None:
                raise RuntimeError(
                    "StatefulDataLoader resumes an unfinished pass, but set_epoch asks for a later epoch; "
                    "iterate to the end of the saved epoch first, or use TFRecordLoader"
                )
        elif self._loaded != turn.loaded:
            raise RuntimeError(
                "load_state_dict does not reach persistent workers that have already started; "
                "make a new DataLoader, or use TFRecordLoader"
            )
        elif turn.reader == WORKERS and self._spec.epochs is None:
            self._take_over(self._board.left(worker), turn.next)
        elif turn.reader != NOBODY:
            self._resume = None

    def _count_pass(self, worker: Worker | None, turn: Turn) -> None:
        assert self._pass
        if self._board[ORDERS] == turn.orders:
            self._board[NEXT] = self._pass.number + (self._spec.epochs or 1)
        if worker and self._pass.ended:
            self._board.leave(worker, self._pass.state_dict())
