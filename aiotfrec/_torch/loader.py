"""`TFRecordLoader`: one pass after another, in the order of calls that trainers use."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import torch
import torch.distributed

from .._features import FeatureMap
from .._options import whole_number
from .._spec.options import SavedState
from .._spec.passes import Pass, Worker, begin_pass, check_state, has_ended
from .._spec.sources import Input
from .reader import Reader, ReaderOptions, in_process_group, read_pass
from .tensors import to_device, to_tensors


class TFRecordLoader(Reader):
    """Batches of tensors, with the options of `TFRecordDataset`. It replaces that and its `DataLoader`.

    Each pass is the next epoch, unless `set_epoch` chooses one. A pass starts at its first `next`.
    An abandoned pass starts again, but with `epochs=None` it goes on where it was.

    device: where to move tensors and each numeric `Ragged`.
    gather_state: make `state_dict` a collective call, which gives every rank the list of all states.
    """

    batch_sampler = None  # Lightning looks for `set_epoch` here, and in `sampler`.

    def __init__(
        self,
        files: Input,
        features: FeatureMap | None = None,
        *,
        device: torch.device | str | int | None = None,
        gather_state: bool = False,
        **options: Unpack[ReaderOptions],
    ) -> None:
        self._device = None if device is None else torch.device(device)
        self._gather_state = gather_state
        self._asked: int | None = None  # by `set_epoch`, for the next pass
        self._resume: SavedState | None = None
        self._pass: Pass | None = None  # the last one that was begun
        self._ended = False  # whether that has delivered its last batch
        self._open: Iterator[Any] | None = None  # the batches of an endless pass, for the next iterator
        self._under_lightning = False
        super().__init__(files, features, **options)

    @property
    def sampler(self) -> "_Sampler":
        """It only has `set_epoch`, which is how Lightning tells the epoch."""
        return _Sampler(self)

    @property
    def epoch(self) -> int:
        """The epoch with which the current pass began; between passes, that of the next one."""
        return self._current().first_epoch

    @property
    def batches_done(self) -> int:
        """The batches of that pass so far, with those before a resume: the `initial` of a progress bar."""
        return self._current().batches_done

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next pass. It replaces `first_epoch`.

        With `epochs=None` and no `steps` there is only one pass, so it has no effect once that has begun.
        """
        self._asked = whole_number("epoch", epoch, 0)

    def __iter__(self) -> Iterator[Any]:
        current = self._pass
        if self._open and current and self._goes_on(current):
            batches = self._open
        else:
            current = self._next_pass()
            batches = read_pass(current)
        self._open = None
        self._pass, self._ended, self._asked, self._resume = current, False, None, None
        spec = current.spec
        # After a resume on another world size or batch size, this is not `len(self)`.
        length = spec.length(self._count) if spec.has_length else None
        for batch in batches:
            if self._resume is None:
                self._pass, self._ended = current, current.batches_done == length
            if self._asked == current.first_epoch:
                self._asked = None
            if spec.epochs is None:
                self._open = batches
            yield to_tensors(batch) if self._device is None else to_device(to_tensors(batch), self._device)
            if self._open is batches:
                self._open = None  # An error ends `batches`, and then the pass must go on from its state.
        if self._pass is current:
            self._ended = True

    def state_dict(self) -> Any:
        """Return the position after the last batch that was delivered, as JSON values.

        With `gather_state`, every rank must call it, and gets the list of all ranks' states.
        """
        if self._under_lightning:
            self._warn_of_inexact_resume()
        state = self._own_state()
        if not self._gather_state:
            return state
        states = [state] * (torch.distributed.get_world_size() if in_process_group() else 1)
        if len(states) > 1:
            torch.distributed.all_gather_object(states, state)
        return states

    def load_state_dict(self, state: SavedState) -> None:
        """Have the next pass go on from a state, or from a list with that of each rank.

        After a pass's last batch, that is the next epoch. So it is if `set_epoch` asks for a later one.
        """
        check_state(self._spec, state)
        self._resume, self._pass, self._ended, self._open = state, None, False, None

    def __getstate__(self) -> dict[str, Any]:
        """A copy begins its next pass where this loader would. Only a running stream stays behind."""
        return vars(self) | {"_pass": copy.copy(self._pass), "_open": None}

    def _facts(self) -> dict[str, Any]:
        facts = super()._facts()
        with contextlib.suppress(ValueError):  # A loaded state that does not fit is for the pass to refuse.
            facts |= {"epoch": self.epoch, "batches_done": self.batches_done}
        return facts

    def _own_state(self) -> dict[str, Any]:
        if self._pass and self._ended and self._asked is None:
            # Not the next pass's start: a loop that resumes with this pass's epoch must get nothing.
            state = self._pass.state_dict()
            return state | {"dataset": state["dataset"] | {"ended": True}}
        if self._asked is None and isinstance(self._resume, Mapping):
            return dict(self._resume)
        return self._current().state_dict()

    def _current(self) -> Pass:
        if self._pass and not self._ended and self._asked in (None, self._pass.first_epoch):
            return self._pass
        return self._next_pass()

    def _goes_on(self, last: Pass) -> bool:
        spec = self._for_this_rank()
        if self._ended or spec.epochs is not None:
            return False
        if spec.shard != last.spec.shard:  # A look at a batch, before the ranks began.
            return False
        return spec.steps is None or self._asked in (None, last.first_epoch)

    def _next_pass(self) -> Pass:
        spec, epoch, saved = self._for_this_rank(), self._asked, self._resume
        stride = spec.epochs or 1

        def begin(epoch: int | None, saved: SavedState | None) -> Pass:
            return begin_pass(spec, epoch, saved, Worker(), self._count)

        if self._pass and self._goes_on(self._pass):
            return begin(None, self._pass.state_dict())
        if self._pass and epoch is None:
            return begin(self._pass.first_epoch + stride * self._ended, None)
        if saved is not None and spec.epochs is None and spec.steps is None:
            return begin(None, saved)
        if saved is not None and epoch is None and has_ended(spec, saved):
            return begin(begin(None, saved).first_epoch + stride, None)
        return begin(epoch, saved)

    def _warn_of_inexact_resume(self) -> None:
        spec = self._for_this_rank()
        if not spec.has_length:
            self._warn_once(
                "Lightning fetches a batch ahead from a loader that has no len(), so a resume from this "
                "state skips that batch; give the TFRecordLoader epochs=None and steps"
            )
        if spec.world_size > 1 and not (spec.ranks_share_state or self._gather_state):
            self._warn_once(
                "Lightning saves only rank 0's state, from which the other ranks cannot resume; "
                "give the TFRecordLoader gather_state=True"
            )


@dataclass(frozen=True)
class _Sampler:
    loader: TFRecordLoader

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)
        self.loader._under_lightning = True
