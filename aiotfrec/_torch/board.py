"""What a data set and its copies in a `DataLoader`'s workers tell each other, through shared memory."""

import json
import zlib
from typing import Any, NamedTuple

import torch

from .._spec.passes import Worker

# NEXT: the next pass's epoch, or -1. READER: who began the last pass since a state was loaded.
# ORDERS counts the calls of `set_epoch` and `load_state_dict`: in all, by the last load, and last pass.
NEXT, READER, ORDERS, LOADED, SPENT, _FIELDS = range(6)
NOBODY, MAIN, WORKERS = range(3)
_MOST_WORKERS, _SLOTS, _SLOT_BYTES = 1024, 64, 1 << 15


class Turn(NamedTuple):
    """The board as all workers of one iterator see it, although one may start when another has long read."""

    next: int
    reader: int
    orders: int
    loaded: int
    spent: int
    workers: int
    iterator: int


class Board:
    def __init__(self, is_endless: bool) -> None:
        self._numbers = torch.zeros(1 + _MOST_WORKERS, len(Turn._fields), dtype=torch.int64, device="cpu")
        self._slots = torch.zeros(_SLOTS * is_endless, _SLOT_BYTES, dtype=torch.uint8, device="cpu")
        self._numbers.share_memory_(), self._slots.share_memory_()
        self[NEXT] = -1

    def __getitem__(self, field: int) -> int:
        return int(self._numbers[0, field])

    def __setitem__(self, field: int, value: int) -> None:
        self._numbers[0, field] = value

    def join(self, worker: Worker) -> Turn:
        """Take the turn of the workers that have started with this one, or begin a new one."""
        fields, turns = self._numbers[0, :_FIELDS].tolist(), self._numbers[1:].numpy()
        turn = Turn(*turns[turns[:, -1].argmax()].tolist())
        if turn.workers != worker.among or turns[worker.number, -1] == turn.iterator:
            turn = Turn._make([*fields, worker.among, turn.iterator + 1])
        turns[worker.number, :-1], turns[worker.number, -1] = turn[:-1], turn.iterator  # in this order
        return turn

    def leave(self, worker: Worker, state: Any) -> None:
        """Leave the state of an endless pass for this worker's successor, if there is room."""
        if worker.number < len(self._slots):
            data, slot = zlib.compress(json.dumps(state).encode()), self._slots[worker.number].numpy().data
            slot[:] = (data if len(data) <= _SLOT_BYTES else b"").ljust(_SLOT_BYTES, b"\0")

    def left(self, worker: Worker) -> Any:
        data = self._slots[worker.number : worker.number + 1].numpy().tobytes()
        return json.loads(zlib.decompressobj().decompress(data)) if any(data[:1]) else None
