"""The object that `stream()` and `records()` return."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from ._features import FeatureMap
from ._io.metrics import Metrics, Stats
from ._order.row_state import RowState
from ._order.state import State
from ._pipeline.decode.tasks import AnyDecoder
from ._pipeline.finish.transform import Transform
from ._pipeline.items import OutputBatch
from ._pipeline.output import OutputQueue
from ._pipeline.pipeline import pipeline_thread
from ._pipeline.planning import Stages
from ._pipeline.recipe import Recipe, make_recipe
from ._spec.functions import UserFunction
from ._spec.options import SavedState, StreamOptions
from ._spec.sources import Input
from ._spec.start import RowSettings
from ._spec.stream_spec import Settings
from ._storage.urls import public
from ._tasks.notifier import running_loop

if TYPE_CHECKING:  # A TypeVar has no default before Python 3.13, and only a type checker needs one.
    import typing_extensions

    Batch = typing_extensions.TypeVar("Batch", covariant=True, default=Any)
else:
    Batch = TypeVar("Batch", covariant=True)


_USUAL_STAGES = Stages()


class Stream(Generic[Batch]):
    """Batches, for `async for` or plain `for`. Make one with `stream()` or `records()`.

    It starts on first use, and stops at its end, on `aclose()` or `close()`, or when it is no longer
    referenced. After `break` or Ctrl-C it continues where it was. Threads may share it: each batch goes
    to one of them. `Stream[T]` is the type of one whose batches are `T`.
    """

    def __init__(
        self,
        settings: Settings | RowSettings,
        decoder: AnyDecoder | None,
        state: SavedState | None = None,
        transform: Callable[..., Any] | None = None,
        stages: Stages = _USUAL_STAGES,
        functions: Sequence[UserFunction] = (),
    ) -> None:
        self._settings, self._row_functions = settings, functions
        self._function = None if transform is None else UserFunction(transform)
        self._transform = Transform(self._function) if self._function else None
        self._output, self._metrics = OutputQueue(settings.start(state)), Metrics()
        self._thread = pipeline_thread(
            settings, stages, decoder, self._transform, self._output, self._metrics
        )
        self._thread.cancel_with(self)
        self._closed = self._finished = False

    @classmethod
    def _from_recipe(cls, recipe: Recipe, options: StreamOptions) -> Self:
        settings, decoder, stages, functions = recipe
        return cls(settings, decoder, options.get("state"), options.get("transform"), stages, functions)

    @classmethod
    def _of(
        cls,
        files: Input,
        features: FeatureMap | None,
        sequence_features: FeatureMap | None,
        options: StreamOptions,
        payloads: bool = False,
    ) -> Self:
        return cls._from_recipe(make_recipe(files, features, sequence_features, options, payloads), options)

    @property
    def epoch(self) -> int | None:
        """The epoch of the last row received; in a mix, the lowest of the sources'."""
        return (self._output.last or self._output.state).epoch

    @property
    def step(self) -> int | None:
        """The number of the last batch received, from 0, across epochs and resumes."""
        return (self._output.last or self._output.state).step

    def state_dict(self) -> dict[str, Any]:
        """Return the position just after the last batch you received, ready for JSON.

        Pass it as `state=` to get exactly the batches that would have followed. A batch that
        was only prefetched does not count. It does no I/O, and still works after closing.
        """
        last, state = self._output.last, self._output.state
        if last:
            state = dataclasses.replace(state, position=last.after(), epoch=last.epoch, step=last.step)
        return state.to_dict()

    def stats(self) -> Stats:
        """Return what the stream has done so far, and what holds it back."""
        last, start = self._output.last, self._output.state
        stats = self._metrics.snapshot(last.records if last else 0)
        if not (isinstance(self._settings, RowSettings) and isinstance(start, RowState)):
            return stats
        sources = self._settings.source_stats(start.position, last.after() if last else start.position)
        return dataclasses.replace(stats, sources=sources)

    def __repr__(self) -> str:
        settings = self._settings
        if isinstance(settings, RowSettings) and settings.is_mix:
            source = f"a mix of {list(settings.sources)}"
        else:
            paths = settings.spec.patterns
            source = ", ".join(repr(public(path)) for path in paths[:2])
            source += f" and {len(paths) - 2} more" if len(paths) > 2 else ""
        facts = {
            "batch_size": settings.batch_size,
            "epochs": settings.epochs,
            "shuffle": bool(settings.shuffle),
        }
        if settings.shuffle:
            facts["seed"] = settings.seed
        if settings.steps is not None:
            facts["steps"] = settings.steps
        if settings.shard:
            facts |= {"rank": settings.rank, "world_size": settings.world_size}
        if self.step is not None:
            facts |= {"epoch": self.epoch, "step": self.step}
        shown = ", ".join(f"{name}={value}" for name, value in facts.items())
        status = ", finished" if self._finished else ", closed" if self._closed else ""
        return f"<{type(self).__name__} of {source}: {shown}{status}>"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """Return this rank's batches for the whole run. It waits for the index, unless `async with` has."""
        self._settings.require_length()
        if (length := self._settings.fixed_length) is not None:
            return length
        output = self._output
        if not output.begun:
            self._start()
            output.changed.block_until(lambda: output.begun or output.closed)
        if not output.begun:
            self._thread.stop()
            raise self._ending(RuntimeError)
        assert isinstance(self._settings, Settings) and isinstance(output.state, State)
        assert output.state.records is not None
        return self._settings.run_length(output.state.records, output.state)

    def __aiter__(self) -> Self:
        return self.__iter__()

    def __iter__(self) -> Self:
        if self._finished:
            raise RuntimeError("the stream has finished; make a new one, or ask for more with epochs=")
        self._check_usable()
        return self

    async def __anext__(self) -> Batch:
        if self._output.last is None:
            running_loop()
        self._start()
        if self._transform:
            self._transform.caller.bind(running_loop())
        # Before taking a batch, never after: a cancellation here must lose nothing.
        await asyncio.sleep(0)
        while (batch := self._take()) is None:
            if self._output.drained:
                await self._astop()
                raise self._ending(StopAsyncIteration)
            with self._metrics.waits["deliver"]:
                await self._output.changed.until(self._output.can_take)
        return batch.value  # type: ignore[no-any-return]  # cast() is a call; see _take.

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
        return batch.value  # type: ignore[no-any-return]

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
        if self._settings.indexed:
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

    def _take(self) -> OutputBatch | None:
        """Whoever gets a batch from this must return it without making a call; see `OutputQueue.take`."""
        if self._output.last is None:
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
