"""What a data set and its copies in a `DataLoader`'s workers tell each other."""

import torch

from .._spec.passes import Worker

_EPOCH, _LOADS, _WORKERS_RAN, _LAST_READ, _FIELDS = range(5)
_MOST_WORKERS = 1024


class Board:
    """Numbers in shared memory, so that persistent workers see them change too."""

    def __init__(self) -> None:
        self._cells = torch.zeros(_FIELDS + _MOST_WORKERS, dtype=torch.int64, device="cpu").share_memory_()
        self._cells[_EPOCH] = self._cells[_LAST_READ] = -1

    @property
    def epoch(self) -> int | None:
        """The epoch from `set_epoch`."""
        return None if (epoch := int(self._cells[_EPOCH])) < 0 else epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self._cells[_EPOCH] = epoch

    @property
    def workers_ran(self) -> bool:
        return bool(self._cells[_WORKERS_RAN])

    @workers_ran.setter
    def workers_ran(self, ran: bool) -> None:
        self._cells[_WORKERS_RAN] = ran

    @property
    def loads(self) -> int:
        """How many states the main process has loaded."""
        return int(self._cells[_LOADS])

    def note_load(self) -> None:
        self._cells[_LOADS] += 1
        self._cells[_WORKERS_RAN], self._cells[_LAST_READ], self._cells[_FIELDS:] = 0, -1, 0

    def claim_state(self, worker: Worker) -> bool:
        """Return whether this worker's pass is the first since the state was loaded.

        Each worker has a cell of its own, since one may start when another has long been reading.
        """
        claims = self._cells[_FIELDS:]
        is_first = not claims[worker.number] and int(claims.max()) in (0, worker.among)
        if is_first:
            claims[worker.number] = worker.among
        return is_first

    def note_read(self, epoch: int) -> bool:
        """Return whether the pass before this one began with the same epoch."""
        repeats = int(self._cells[_LAST_READ]) == epoch
        self._cells[_LAST_READ] = epoch
        return repeats
