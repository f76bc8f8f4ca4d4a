"""TensorFlow 1's queue-style input functions, for asyncio. For speed, prefer `aiotfrec.stream`."""

import asyncio
import os
import random
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ._errors import OutOfRangeError
from ._format.framing.frames import FRAME_BYTES
from ._options import Cache, Limits, whole_number
from ._paths import PathLike
from ._ragged import object_array
from ._spec.files import KnownFile, make_spec
from ._spec.options import StreamOptions
from ._spec.sources import PreparedSource
from ._spec.stream_spec import StreamSpec
from ._stream import Stream
from ._tasks.coordinator import Coordinator, current_coordinator
from ._tasks.queues import FIFOQueue, RandomShuffleQueue
from ._tasks.runner import QueueRunner

__all__ = ["TFRecordReader", "batch", "shuffle_batch", "string_input_producer"]

T = TypeVar("T")
Producers: TypeAlias = Iterable[Callable[[], Awaitable[Any]]]

_READER_LIMITS = Limits(decoders=1, prefetch=2, buffer_bytes=16 << 20)


def string_input_producer(
    names: Iterable[str | os.PathLike[str]],
    coordinator: Coordinator,
    num_epochs: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
) -> FIFOQueue[str]:
    """Return a queue that gives each name once an epoch, and closes after `num_epochs`."""
    items = [
        os.fsdecode(name) for name in ([names] if isinstance(names, str | bytes | os.PathLike) else names)
    ]
    if not items:
        raise ValueError("names is empty: there must be at least one file name")
    epochs = count() if num_epochs is None else range(whole_number("num_epochs", num_epochs, 1))
    generator = random.Random(None if seed is None else whole_number("seed", seed, None))

    def in_order() -> Iterator[str]:
        for _ in epochs:
            yield from generator.sample(items, len(items)) if shuffle else items

    remaining = in_order()

    async def next_name() -> str:
        if (name := next(remaining, None)) is None:
            raise OutOfRangeError("all epochs are done")
        return name

    queue: FIFOQueue[str] = FIFOQueue(32)
    QueueRunner(queue, [next_name]).create_tasks(coordinator)
    return queue


class TFRecordReader:
    """Reads the files whose names come from a queue. A record's key is "path:offset".

    Several readers may share a queue, and several tasks a reader. A cancelled read loses
    nothing. The reader lets go of its file when its coordinator is joined, or on `aclose()`.
    """

    def __init__(
        self,
        compression: str = "auto",
        *,
        storage_options: Mapping[str, Any] | None = None,
        cache: PathLike | Cache | None = None,
    ) -> None:
        self._options: StreamOptions = {
            "batch_size": 256,
            "compression": compression,
            "storage_options": storage_options,
            "cache": cache,
            "limits": _READER_LIMITS,
        }
        StreamSpec("-", None, None, self._options)  # A mistake should show here, and not at the first read.
        self._name: str | None = None  # of the file being read
        self._shown = ""  # in keys
        self._stream: Stream | None = None
        self._state: dict[str, Any] | None = None  # where to go on, after a stop
        self._undo: Callable[[], None] | None = None
        self._offset = 0
        self._ready: deque[bytes] = deque()
        self._turn = asyncio.Lock()

    async def read(self, queue: FIFOQueue[Any]) -> tuple[str, bytes]:
        """Return the next key and record. Raises `OutOfRangeError` when the names have run out."""
        keys, values = await self.read_up_to(queue, 1)
        return keys[0], values[0]

    async def read_up_to(self, queue: FIFOQueue[Any], n: int) -> tuple[list[str], list[bytes]]:
        """Return the keys and values of `n` records; of fewer, but never none, at the end of a file."""
        n = whole_number("n", n, 1)
        async with self._turn:
            while len(self._ready) < n and (self._name is not None or not self._ready):
                if self._name is None:
                    self._name, self._offset, self._state = os.fsdecode(await queue.get()), 0, None
                    self._shown = make_spec(self._name).paths[0]
                try:
                    await self._fetch(self._name)
                except Exception:
                    if not self._ready:
                        raise
                    break  # The records before it come first; a failed stream raises again.
            keys, values = [], [self._ready.popleft() for _ in range(min(n, len(self._ready)))]
            for value in values:
                keys.append(f"{self._shown}:{self._offset}")
                self._offset += len(value) + FRAME_BYTES
            return keys, values

    async def aclose(self) -> None:
        """Stop reading ahead. A later read goes on where this one was."""
        if stream := self._detach():
            await stream.aclose()

    async def _fetch(self, name: str) -> None:
        if self._stream is None:
            file = PreparedSource(name, known=(KnownFile(),))  # With several files, the keys would be wrong.
            options: StreamOptions = {**self._options, "state": self._state}
            self._stream = Stream(StreamSpec(file, None, None, options, payloads=True, one_by_one=True))
            if coordinator := current_coordinator():
                self._undo = coordinator._call_on_exit(self.aclose)
        if (records := await anext(self._stream, None)) is None:
            self._detach()
            self._name = None
        else:
            self._ready.extend(records)

    def _detach(self) -> Stream | None:
        stream, self._stream = self._stream, None
        if self._undo:
            self._undo()
        if stream:
            self._state = stream.state_dict()
        return stream


def batch(
    producers: Producers, coordinator: Coordinator, batch_size: int, capacity: int = 32
) -> FIFOQueue[Any]:
    """Return a queue of batches of what the producers return, each field stacked.

    An item is a dict, a tuple or list of fields, or one value. The last batch may be short.
    """
    return _batches(FIFOQueue(capacity), producers, coordinator, batch_size)


def shuffle_batch(
    producers: Producers,
    coordinator: Coordinator,
    batch_size: int,
    capacity: int,
    min_after_dequeue: int,
    seed: int | None = None,
) -> FIFOQueue[Any]:
    """Return a queue of batches as `batch` does, with the items shuffled by a `RandomShuffleQueue`."""
    return _batches(RandomShuffleQueue(capacity, min_after_dequeue, seed), producers, coordinator, batch_size)


def _batches(
    items: FIFOQueue[Any], producers: Producers, coordinator: Coordinator, size: int
) -> FIFOQueue[Any]:
    size = whole_number("batch_size", size, 1)

    async def next_batch() -> Any:
        return _stacked(await items.dequeue_up_to(size), "the items")

    batches: FIFOQueue[Any] = FIFOQueue(2)
    QueueRunner(items, producers).create_tasks(coordinator)
    QueueRunner(batches, [next_batch]).create_tasks(coordinator)
    return batches


def _stacked(items: Sequence[Any], what: str) -> Any:
    first = items[0]
    if isinstance(first, Mapping):
        if any(not isinstance(item, Mapping) or item.keys() != first.keys() for item in items):
            raise ValueError(f"{what} must all have the keys {list(first)}")
        return {name: _stacked([item[name] for item in items], f"field {name!r}") for name in first}
    if isinstance(first, tuple) or (isinstance(first, list) and what == "the items"):
        if any(not isinstance(item, tuple | list) or len(item) != len(first) for item in items):
            raise ValueError(f"{what} must all have {len(first)} fields")
        fields = [
            _stacked(values, f"field {number}") for number, values in enumerate(zip(*items, strict=True))
        ]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    if isinstance(first, bytes | str):
        return object_array(items)
    arrays = [np.asarray(item) for item in items]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(f"{what} cannot be stacked: the shapes {sorted(shapes)} differ")
    return np.array(items, dtype=object) if arrays[0].dtype.kind in "SU" else np.stack(arrays)
