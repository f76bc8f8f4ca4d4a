"""The object that `stream()` and `records()` return."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from ._io.metrics import Metrics, SourceStats, Stats
from ._order.row_state import RowState
from ._order.state import State
from ._pipeline.finish.in_flight import Landing, state_after
from ._pipeline.finish.transform import Transform
from ._pipeline.output import OutputQueue
from ._pipeline.pipeline import pipeline_thread
from ._pipeline.positions import Progress
from ._shown import shown
from ._spec.stream_spec import StreamSpec
from ._tasks.notifier import running_loop

if TYPE_CHECKING:  # A TypeVar has no default before Python 3.13, and only a type checker needs one.
    import typing_extensions

    Batch = typing_extensions.TypeVar("Batch", covariant=True, default=Any)
else:
    Batch = TypeVar("Batch", covariant=True)

_TURN_SECONDS = (
    0.001  # Under `async for`, the caller's loop gets a turn so often. Each costs several batches' time.
)


class Stream(Generic[Batch]):
    """Batches, for `async for` or plain `for`. Make one with `stream()` or `records()`.

    It starts on first use, and stops at its end, on `aclose()` or `close()`, or when it is no longer
    referenced. After `break` or Ctrl-C it continues where it was. Threads may share it: each batch goes
    to one of them. `Stream[T]` is the type of one whose batches are `T`.
    """

    def __init__(self, spec: StreamSpec) -> None:
        self._spec, weak = spec, spec.weakly()
        self._transform = Transform(weak.transform) if weak.transform else None
        self._output, self._metrics = OutputQueue(spec.start), Metrics()
        self._thread = pipeline_thread(weak, self._transform, self._output, self._metrics)
        self._thread.cancel_with(self)
        self._closed = self._finished = self._flowing = False
        self._turn_due = 0.0

    @property
    def epoch(self) -> int | None:
        """The epoch of the last row received; in a mix, the lowest of the sources'."""
        return (self._output.last or self._output.state).epoch

    @property
    def step(self) -> int | None:
        """The number of the last batch received, from 0, across epochs and resumes."""
        received = last.step + 1 if (last := self._output.last) else self._spec.batches_received
        return received - 1 if received else None

    def state_dict(self) -> dict[str, Any]:
        """Return the position just after the last batch you received, ready for JSON.

        Pass it as `state=` to get exactly the batches that would have followed. A batch that
        was only prefetched does not count. It does no I/O, and still works after closing.
        """
        return bookmark(self)()

    def stats(self) -> Stats:
        """Return what the stream has done so far, and what holds it back."""
        last, start = self._output.last, self._output.state
        stats = self._metrics.snapshot(rows_received(self))
        if not ((self._spec.is_mix or self._spec.follows) and isinstance(start, RowState)):
            return stats
        now = last.after() if last else start.position
        sources = dict.fromkeys(self._spec.sources, SourceStats(0, self._spec.first_epoch))
        for name in sources.keys() & now.keys():
            source, taken = now[name], getattr(now[name].position.records, "taken", None)
            waiting = self._metrics.arrived.get(name, 0) - taken.arrived if taken else 0
            sources[name] = SourceStats(
                source.rows - start.position[name].rows, source.current_epoch, waiting
            )
        return dataclasses.replace(stats, sources=sources)

    def __repr__(self) -> str:
        spec = self._spec
        source = f"a mix of {shown(list(spec.sources))}" if spec.is_mix else spec.source.files.shown(2)
        facts = {"batch_size": spec.batch_size, "epochs": spec.epochs, "shuffle": bool(spec.shuffle)}
        if spec.shuffle:
            facts["seed"] = spec.seed
        if spec.steps is not None:
            facts["steps"] = spec.steps
        if spec.shard:
            facts |= {"rank": spec.rank, "world_size": spec.world_size}
        if self.step is not None:
            facts |= {"epoch": self.epoch, "step": self.step}
        listed = ", ".join(f"{name}={value}" for name, value in facts.items())
        status = ", finished" if self._finished else ", closed" if self._closed else ""
        return f"<{type(self).__name__} of {source}: {listed}{status}>"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """Return this rank's batches for the whole run. It waits for the index, unless `async with` has."""
        return self._spec.length(self._indexed_records)

    def __aiter__(self) -> Self:
        return self.__iter__()

    def __iter__(self) -> Self:
        if self._finished:
            raise RuntimeError("the stream has finished; make a new one, or ask for more with epochs=")
        self._check_usable()
        return self

    async def __anext__(self) -> Batch:
        if not self._flowing:
            running_loop()
        self._start()
        if self._transform:
            self._transform.caller.bind(running_loop())
        # Before taking a batch, never after: a cancellation here must lose nothing.
        if (now := time.perf_counter()) >= self._turn_due:
            self._turn_due = now + _TURN_SECONDS
            await asyncio.sleep(0)
        while (batch := self._take()) is None:
            if self._output.drained:
                await self._astop()
                raise self._ending(StopAsyncIteration)
            with self._metrics.waits["deliver"]:
                await self._output.changed.until(self._output.can_take)
        return batch[0]  # type: ignore[no-any-return]  # cast() is a call; see _take.

    def __next__(self) -> Batch:
        self._start()
        if self._transform:
            self._transform.caller.bind(None)
        while (batch := self._take()) is None:
            if self._output.drained:
                self._thread.stop()
                raise self._ending(StopIteration)
            with self._metrics.waits["deliver"]:
                self._output.changed.block_until(self._output.can_take)
        return batch[0]  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        """Stop the stream and wait for its threads; for one that is stuck, under a second."""
        self._mark_closed()
        await self._astop()

    def close(self) -> None:
        """Like `aclose`, for plain code."""
        self._mark_closed()
        self._thread.stop()

    async def __aenter__(self) -> Self:
        running_loop()
        self._start()
        if self._spec.indexed:
            output = self._output
            try:
                await output.changed.until(lambda: output.begun or output.closed)
                if not output.begun:
                    await self._astop()
                    raise self._ending(RuntimeError)
            except BaseException:
                await self.aclose()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Stream cannot be pickled or copied; save state_dict(), and make a new one from it")

    def _indexed_records(self) -> int:
        output = self._output
        if not output.begun:
            self._start()
            output.changed.block_until(lambda: output.begun or output.closed)
        if not output.begun:
            self._thread.stop()
            raise self._ending(RuntimeError)
        assert isinstance(output.state, State) and output.state.records is not None
        return output.state.records

    def _check_usable(self) -> None:
        if self._thread.inherited:
            raise RuntimeError(
                "the stream was started before a fork, and its threads stayed behind; make a new one"
            )
        if self._closed:
            raise RuntimeError("the stream is closed")

    def _start(self) -> None:
        self._check_usable()
        self._thread.start()

    def _take(self) -> tuple[Any] | None:
        """Whoever gets a batch from this must return it without making a call; see `OutputQueue.take`."""
        if not self._flowing:
            self._flowing = self._output.can_take()
            self._metrics.note_first_batch()
        return self._output.take()

    def _ending(self, clean_end: type[Exception]) -> BaseException:
        """Return what to raise now that no batch is left."""
        self._metrics.note_end()
        self._check_usable()
        if self._output.failed:
            return self._output.take_error(pipeline_ended=self._thread.done.done())
        self._finished = True
        return clean_end()

    def _mark_closed(self) -> None:
        self._closed = True
        self._metrics.note_end()
        if not self._thread.inherited:
            self._output.discard()

    async def _astop(self) -> None:
        await self._thread.astop()
        if self._transform:
            await self._transform.caller.wait_for_cancelled()


def bookmark(stream: Stream) -> Callable[[], dict[str, Any]]:
    """Return a function that gives the stream's state as it is now. Only calling that takes time."""
    return partial(_state, stream._spec, stream._output.state, stream._output.last)


def _state(spec: StreamSpec, start: State | RowState, last: Progress | None) -> dict[str, Any]:
    if isinstance(last, Landing) and spec.flight is not None:
        return last.saved(start, spec.flight)
    return state_after(last, start).to_dict() if last else spec.start_state(start)


def rows_received(stream: Stream) -> int:
    """Return `stream.stats().records`, without the cost of the other figures."""
    return last.records if (last := stream._output.last) else 0
