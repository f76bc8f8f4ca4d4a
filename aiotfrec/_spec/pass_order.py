"""Which pass comes next, in the orders of calls that trainers use. Loaders and data sets share this."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from .._options import whole_number
from .options import SavedState
from .passes import Pass, Progress, Worker, begin_pass, check_state, progress_of
from .stream_spec import StreamSpec


class PassOrder(ABC):
    """A pass is the next epoch or, if the stream is endless, its next `steps` batches."""

    def __init__(self, spec: StreamSpec) -> None:
        self._spec = spec
        self._asked: int | None = None  # by `set_epoch`, for the next pass
        self._trainer_epoch: int | None = None  # that Lightning has told, and no pass has yet heard
        self._resume: SavedState | None = None
        self._pass: Pass | None = None  # the last one that was begun

    @abstractmethod
    def _for_this_rank(self) -> StreamSpec: ...

    @abstractmethod
    def _count(self) -> int:
        """Return the records in the files."""

    def _worker(self) -> Worker | None:
        return None

    def __getstate__(self) -> dict[str, Any]:
        """A copy begins its next pass where this one would."""
        return vars(self) | {"_pass": copy.copy(self._pass)}

    def _ask(self, epoch: int) -> None:
        self._asked = whole_number("epoch", epoch, 0)

    def _note_trainer_epoch(self, epoch: int) -> None:
        self._trainer_epoch = whole_number("epoch", epoch, 0)

    def _load(self, state: SavedState) -> None:
        check_state(self._spec, state)
        self._resume, self._pass = state, None

    def _take_over(self, left: Any, number: int) -> None:
        """Go on from the state that another process has left at the start or end of an endless pass."""
        extra = left["dataset"] if left else {"first_epoch": -2}
        has_end = self._spec.steps is not None and (extra.get("ended") or "taken" in extra)
        if number > extra["first_epoch"] + bool(has_end):
            raise RuntimeError(
                "where the last pass stopped is lost with its workers, so this one would repeat batches; "
                "give the data set steps and read each pass to its end, or use TFRecordLoader"
            )
        self._resume, self._pass = left, None

    def _begin(self) -> Pass:
        self._pass = self._next_pass()
        self._asked = self._trainer_epoch = self._resume = None
        return self._pass

    def _note_batch(self, current: Pass) -> None:
        """Trainers tell the epoch of a pass even after they have fetched its first batch."""
        if self._resume is None:
            self._pass = current
        if self._asked == current.number:
            self._asked = None
        if self._trainer_epoch is not None:
            current.extra["trainer_epoch"], self._trainer_epoch = self._trainer_epoch, None

    def _goes_on(self, last: Pass) -> bool:
        """Say whether the next batch, of whichever iterator, is that of an endless pass."""
        spec = self._for_this_rank()
        if last.ended or spec.epochs is not None or spec.shard != last.spec.shard:
            return False
        return (
            self._number(spec, Progress(last.number, False, last.extra.get("trainer_epoch"))) == last.number
        )

    def _current(self) -> Pass:
        last = self._pass
        if last and not last.ended and self._asked in (None, last.number) and self._trainer_epoch is None:
            return last
        return self._next_pass()

    def _state(self, lags: bool) -> dict[str, Any]:
        """It `lags` where the trainer has fetched one batch ahead."""
        last, is_asked = self._pass, (self._asked, self._trainer_epoch) != (None, None)
        # Not the next pass's start: a loop that resumes with this pass's epoch must get nothing.
        if last and ((last.ended and not is_asked) or (lags and not last.is_exhausted)):
            return last.state_dict(lags)
        if isinstance(self._resume, Mapping) and not is_asked:
            return dict(self._resume)
        return self._current().state_dict()

    def _next_pass(self) -> Pass:
        spec, saved, last = self._for_this_rank(), self._resume, self._pass
        progress = None if saved is None else progress_of(spec, saved)
        if last and saved is None:
            progress = Progress(last.number, last.ended, last.extra.get("trainer_epoch"))
            # Another shard shows that it was a look at a batch, before the ranks began.
            saved = last.state_dict() if spec.epochs is None and spec.shard == last.spec.shard else None
        number = self._number(spec, progress)
        if spec.epochs is not None and progress and (number != progress.number or self._is_later(progress)):
            saved = None
        begun = begin_pass(spec, number, saved, self._worker() or Worker(), self._count)
        told = (progress and progress.trainer_epoch) if self._trainer_epoch is None else self._trainer_epoch
        begun.extra |= {} if told is None else {"trainer_epoch": told}
        return begun

    def _is_later(self, last: Progress) -> bool:
        """Say whether the trainer has begun another epoch. Beside a longer loader, one has several passes."""
        return last.trainer_epoch is not None and last.trainer_epoch < (self._trainer_epoch or 0)

    def _number(self, spec: StreamSpec, last: Progress | None) -> int:
        """Return the number of the next pass, after `last`."""
        asked, told, resumes = self._asked, self._trainer_epoch, self._resume is not None
        if last is None:
            return next(number for number in (told, asked, spec.first_epoch) if number is not None)
        if spec.epochs is None and spec.steps is None:
            return last.number
        following = last.number + (spec.epochs or 1)
        if told is not None and self._is_later(last):
            return told if spec.epochs is not None else max(told, following)
        if told is not None and told != last.trainer_epoch:
            asked = told
        elif told is not None and resumes:
            asked = last.number
        if asked is None:
            return following if last.ended else last.number
        if resumes or spec.epochs is None:
            return max(asked, following if last.ended and not resumes else last.number)
        return asked
