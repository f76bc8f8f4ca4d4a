"""`TFRecordLoader`, which stands where a trainer expects a `DataLoader`."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Unpack

import torch

from .._features import FeatureMap
from .._spec.options import SavedState
from .._spec.sources import Input
from .._trainers import lightning_trainer
from .ranks import gather_states
from .reader import Reader, ReaderOptions
from .tensors import to_tensors


class TFRecordLoader(Reader):
    """Batches of tensors, with the options of `TFRecordDataset`. It replaces that and its `DataLoader`.

    Each pass is the next epoch, unless `set_epoch` chooses one; with `epochs=None`, the next `steps` batches.
    A pass starts at its first `next`. An abandoned one starts again, but an endless one goes on.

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
        super().__init__(files, features, **options)

    @property
    def sampler(self) -> Any:
        """It only has `set_epoch`, which is how Lightning tells its epoch."""
        return SimpleNamespace(set_epoch=self._note_trainer_epoch)

    @property
    def epoch(self) -> int:
        """The epoch with which the current pass began, or else the next one will; if endless, its number."""
        return self._current().number

    @property
    def batches_done(self) -> int:
        """The batches of that pass so far, with those before a resume: the `initial` of a progress bar."""
        return self._current().batches_done

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, and so the order, of the next pass. An endless run that has begun goes on."""
        self._ask(epoch)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches():
            yield to_tensors(batch, device=self._device)

    def state_dict(self) -> Any:
        """Return the position after the last batch that was delivered, as JSON values.

        With `gather_state`, every rank must call it, and gets the list of all ranks' states.
        """
        state = self._own_state()
        return gather_states(state, self._for_this_rank().shard, self._group) if self._gathers() else state

    def load_state_dict(self, state: SavedState) -> None:
        """Have the next pass go on from a state, or from a list with that of each rank.

        After a pass's last batch, that is the next epoch. So it is if `set_epoch` asks for a later one.
        """
        self._load(state)

    def _gathers(self) -> bool:
        if self._gather_state or not lightning_trainer("save_checkpoint"):
            return self._gather_state
        spec = (
            self._for_this_rank()
        )  # Lightning makes that call on all ranks, but keeps only rank 0's result.
        return spec.world_size > 1 and not spec.ranks_share_state

    def _facts(self) -> dict[str, Any]:
        facts = super()._facts()
        with contextlib.suppress(ValueError):  # A loaded state that does not fit is for the pass to refuse.
            facts |= {"epoch": self.epoch, "batches_done": self.batches_done}
        return facts
