"""One iteration over a data set, in one process: all of a rank's batches, or one worker's part of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from .._errors import logger
from .._order.shares import cut
from .._order.state import Position, State
from .._pipeline.read.block_order import read_blocks
from .._spec.stream_spec import Settings
from .._stream import Stream
from .arguments import Arguments


class Worker(NamedTuple):
    """Which of a `DataLoader`'s workers a process is. Without workers, it is the only one."""

    number: int = 0
    among: int = 1


@dataclass
class Pass(ABC):
    """Batches, and the position after the last one that was yielded. Nothing is read before the first."""

    arguments: Arguments
    extra: dict[str, Any]  # what the state holds under "dataset", beside a stream's fields

    @property
    def first_epoch(self) -> int:
        return int(self.extra["first_epoch"])

    @abstractmethod
    def batches(self) -> Iterator[Any]: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...


@dataclass
class StreamPass(Pass):
    """The batches of one stream."""

    start: dict[str, Any]
    stream: Stream | None = None

    @property
    def batches_done(self) -> int:
        step = self.stream.step if self.stream else self.start["step"]
        return 0 if step is None else step + 1

    def batches(self) -> Iterator[Any]:
        with self.arguments.stream(self.start) as self.stream:
            yield from _warning_of_empty(self.stream)

    def state_dict(self) -> dict[str, Any]:
        return (self.stream.state_dict() if self.stream else self.start) | {"dataset": dict(self.extra)}


class RowWorkerPass(StreamPass):
    """A worker of a row stream. Its arguments make it a rank of its own, with a share of the steps."""

    def batches(self) -> Iterator[Any]:
        yield from super().batches()
        settings = self.arguments.settings()
        if settings.pad_remainder and settings.steps is not None and settings.epochs is not None:
            self._warn_of_rows_left()

    def _warn_of_rows_left(self) -> None:
        """Steps that would hold all of a rank's rows can be too few for the worker that has the most."""
        rest = self.arguments.replace(steps=None, batch_size=1, pad_remainder=False, transform=None)
        with rest.stream(self.state_dict()) as stream:
            if next(stream, None) is not None:
                logger.warning(
                    "a DataLoader worker has used its share of steps, and leaves rows out; "
                    "to get every row, pass more steps, or use num_workers=0"
                )


@dataclass
class RecordWorkerPass(Pass):
    """A worker of any other stream. It takes a contiguous part of the rank's batches, an epoch at a time."""

    start: State  # the rank's, at the start of the current epoch, or of the masked batches after the last
    worker: Worker
    taken: int  # of this worker's batches since then
    count_records: Callable[[], int]

    def state_dict(self) -> dict[str, Any]:
        return self.start.to_dict() | {"dataset": self.extra | {"taken": self.taken}}

    def batches(self) -> Iterator[Any]:
        settings = self.arguments.settings()
        assert isinstance(settings, Settings)
        schedule = settings.schedule(self.count_records())
        while settings.epochs_end is None or self.start.position.epoch < settings.epochs_end:
            position, before = self.start.position, self.start.batches
            count = schedule.epoch(position).batches(settings.batch_size)
            if not count and settings.epochs is None and position == Position(position.epoch):
                raise ValueError("an epoch has no batch, so epochs=None would never end")
            if settings.steps is not None:
                if before >= settings.steps:
                    return
                count = min(count, settings.steps - before)
            one_epoch = self.arguments.replace(first_epoch=position.epoch, epochs=1, steps=None)
            source = partial(read_blocks, batches=self._part(count))
            yield from self._counted(one_epoch.stream(self.start.to_dict(), source=source))
            step = before + count - 1 if before + count else None
            self.start = replace(
                self.start, position=Position(position.epoch + 1), epoch=position.epoch, step=step
            )
            self.taken = 0
        if settings.fixed_length is not None:
            yield from self._masked_batches(settings.fixed_length)

    def _masked_batches(self, steps: int) -> Iterator[Any]:
        before = self.start.batches
        if part := self._part(max(steps - before, 0)):
            first = before + part.start
            start = replace(self.start, step=first - 1 if first else None)
            yield from self._counted(self.arguments.replace(steps=before + part.stop).stream(start.to_dict()))

    def _part(self, count: int) -> range:
        """Return those of the rank's next `count` batches that this worker has yet to yield."""
        # DataLoader asks the workers in turn, so the longer parts go to those whose turn is next.
        number, workers = self.worker
        return cut(count, workers, (number - self.start.batches) % workers, even=False)[self.taken :]

    def _counted(self, stream: Stream) -> Iterator[Any]:
        with stream:
            for batch in _warning_of_empty(stream):
                if self.start.files is None:
                    bound = stream.state_dict()
                    self.start = replace(self.start, files=bound["files"], records=bound["records"])
                self.taken += 1
                yield batch


def _warning_of_empty(stream: Stream) -> Iterator[Any]:
    """Yield a stream's batches. One of no rows cannot be left out, since the other ranks take that step."""
    before, quiet = 0, stream._settings.pad_remainder
    for batch in stream:
        # A transform may have made anything of the batch, so its rows are counted by the position.
        last = stream._output.last
        assert last is not None
        if last.records == before and not quiet:
            quiet = True
            logger.warning(
                "a batch has no rows, so a mean over it is NaN: this rank has fewer records than the others, "
                "or all of the batch's were skipped; pass pad_remainder=True and weigh rows by _mask, "
                "or pass drop_remainder=True"
            )
        before = last.records
        yield batch
