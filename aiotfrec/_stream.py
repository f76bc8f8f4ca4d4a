"""`stream()`, `records()`, and the object that they return."""

import asyncio
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from ._features import FeatureMap
from ._format.decode import PayloadDecoder, decoder_for
from ._options import Limits, Shard, Shuffle
from ._pipeline.decoding import AnyDecoder
from ._pipeline.items import Delivery, Trail
from ._pipeline.pipeline import Pipeline
from ._pipeline.settings import Settings, make_settings
from ._pipeline.stats import Meter, Stats
from ._storage.listing import Files
from ._tasks.loop_thread import settled

_DEFAULT_LIMITS = Limits()
_CLOSED = "the stream is closed"


class Stream:
    """Batches, for `async for` or plain `for`. Make one with `stream()` or `records()`.

    It starts on first use, and stops at its end, on `aclose()` or `close()`, or when it is
    no longer referenced. After `break` it continues where it was.
    """

    def __init__(
        self, settings: Settings, decoder: AnyDecoder | None, state: Mapping[str, Any] | None
    ) -> None:
        self._settings, self._decoder = settings, decoder
        self._start = settings.start(state)
        self._meter = Meter()
        self._pipeline: Pipeline | None = None
        # The last batch received: epoch, step, trail and end. One tuple, so it changes in one step.
        self._last: tuple[int | None, int | None, Trail | None, int] = (
            self._start.epoch,
            self._start.step,
            None,
            0,
        )
        self._closed = self._finished = False

    @property
    def epoch(self) -> int | None:
        """The epoch of the last batch received."""
        return self._last[0]

    @property
    def step(self) -> int | None:
        """The number of the last batch received, from 0, across epochs and resumes."""
        return self._last[1]

    def state_dict(self) -> dict[str, Any]:
        """Return the position just after the last batch you received, ready for JSON.

        Pass it as `state=` to get exactly the batches that would have followed. A batch that
        was only prefetched does not count. It does no I/O, and still works after closing.
        """
        state = self._pipeline.state if self._pipeline else self._start
        epoch, step, trail, end = self._last
        position = trail.position(end) if trail else state.position
        return dataclasses.replace(state, position=position, epoch=epoch, step=step).to_dict()

    def stats(self) -> Stats:
        """Return what the stream has done so far, and what holds it back."""
        return self._meter.snapshot()

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """Return this rank's batches for the whole run. It waits for the index, unless `async with` has."""
        self._settings.require_length()
        pipeline = self._pipeline if self._pipeline and self._pipeline.planned.done() else self._running()
        return self._settings.run_length(pipeline.thread.wait_for(pipeline.planned, _CLOSED), self._start)

    def __aiter__(self) -> Self:
        return self.__iter__()

    def __iter__(self) -> Self:
        if self._finished:
            raise RuntimeError("the stream has finished; make a new one, or ask for more with epochs=")
        self._check_usable()
        return self

    async def __anext__(self) -> Any:
        pipeline = self._running()
        if self._settings.transform:
            pipeline.caller.bind(asyncio.get_running_loop())
        # Before taking a batch, never after: a cancellation here must lose nothing.
        await asyncio.sleep(0)
        while (delivery := self._take(pipeline)) is None:
            if pipeline.handoff.ended and not pipeline.handoff.deliveries:
                await self._astop(pipeline)
                raise self._ending(pipeline) or StopAsyncIteration
            with self._meter.waits["deliver"]:
                await pipeline.handoff.await_()
        return delivery.batch

    def __next__(self) -> Any:
        pipeline = self._running()
        if self._settings.transform:
            pipeline.caller.bind(None)
        while (delivery := self._take(pipeline)) is None:
            if pipeline.handoff.ended and not pipeline.handoff.deliveries:
                pipeline.thread.stop()
                raise self._ending(pipeline) or StopIteration
            with self._meter.waits["deliver"]:
                pipeline.handoff.wait()
        return delivery.batch

    async def aclose(self) -> None:
        """Stop the stream and wait for its threads; for one that is stuck, under a second."""
        if pipeline := self._mark_closed():
            await self._astop(pipeline)

    def close(self) -> None:
        """Like `aclose`, for plain code."""
        if pipeline := self._mark_closed():
            pipeline.thread.stop()

    async def __aenter__(self) -> Self:
        pipeline = self._running()
        if self._settings.indexed:
            try:
                await settled(pipeline.planned, pipeline.thread.done)
                pipeline.thread.wait_for(pipeline.planned, _CLOSED)
            except BaseException:
                await self.aclose()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        self._running()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Stream cannot be pickled or copied; save state_dict(), and make a new one from it")

    def _check_usable(self) -> None:
        if self._pipeline and self._pipeline.thread.inherited:
            raise RuntimeError(
                "the stream was started before a fork, and its threads stayed behind; make a new one"
            )
        if self._closed:
            raise RuntimeError(_CLOSED)

    def _running(self) -> Pipeline:
        self._check_usable()
        if self._pipeline is None:
            self._pipeline = Pipeline(self._settings, self._decoder, self._start, self._meter)
            weakref.finalize(self, self._pipeline.cancel)
        return self._pipeline

    def _take(self, pipeline: Pipeline) -> Delivery | None:
        try:
            delivery = pipeline.handoff.deliveries.popleft()
        except IndexError:
            return None
        _, step, trail, _ = self._last
        self._last = delivery.epoch, 0 if step is None else step + 1, delivery.trail, delivery.end
        self._meter.records += delivery.count
        if trail is None:
            self._meter.note_first_batch()
        if delivery.taken:
            delivery.taken()
        return delivery

    def _ending(self, pipeline: Pipeline) -> BaseException | None:
        """Return the error that the stream ended with, if any."""
        self._meter.note_end()
        self._check_usable()
        self._finished = pipeline.handoff.error is None
        return pipeline.handoff.error

    def _mark_closed(self) -> Pipeline | None:
        self._closed = True
        self._meter.note_end()
        if pipeline := self._pipeline:
            if pipeline.thread.inherited:
                return None
            pipeline.handoff.end()
            pipeline.handoff.deliveries.clear()
            pipeline.cancel()
        return pipeline

    @staticmethod
    async def _astop(pipeline: Pipeline) -> None:
        await pipeline.thread.astop()
        await pipeline.caller.wait()


def stream(
    files: Files,
    features: FeatureMap | None = None,
    *,
    sequence_features: FeatureMap | None = None,
    batch_size: int = 32,
    epochs: int | None = 1,
    first_epoch: int = 0,
    steps: int | None = None,
    drop_remainder: bool = False,
    shuffle: bool | Shuffle = False,
    shard: Shard | None = None,
    indexed: bool | None = None,
    subset: slice | None = None,
    state: Mapping[str, Any] | None = None,
    transform: Callable[..., Any] | None = None,
    compression: str = "auto",
    on_corrupt: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits = _DEFAULT_LIMITS,
) -> Stream:
    """Stream the Examples in TFRecord files as batches: dicts of numpy arrays.

    files: a path, glob, folder, `name@N` or URL, or a list of these.
    features, sequence_features: names to features. With neither, they are inferred.
    epochs: None repeats for ever. A batch never spans two epochs.
    first_epoch: the number of the first epoch, which picks its order.
    steps: stop after this many batches in all, counted across resumes.
    drop_remainder: leave out each epoch's last batch if it is short.
    shuffle: True, or a `Shuffle`.
    shard: this rank's share, as a `Shard`.
    indexed: whether to plan with an index of the files. None: only for `shard` or `subset`.
    subset: a slice of record numbers, in file order.
    state: continue from a `state_dict()`.
    transform: a function of a batch. A plain one runs on threads, a coroutine function on
        your loop. If it has a parameter `rng`, it gets a generator that resumes exactly.
    compression: "auto" (by content, for each file), "none", "gzip" or "zlib".
    on_corrupt: "raise", or "skip" to log, count and leave out bad records.
    storage_options: for fsspec.
    limits: threads, memory, timeouts and retries.
    """
    options = dict(locals())
    decoder = decoder_for(options.pop("features"), options.pop("sequence_features"))
    del options["state"]
    return Stream(make_settings(**options), decoder, state)


def records(
    files: Files,
    *,
    batch_size: int = 32,
    epochs: int | None = 1,
    first_epoch: int = 0,
    steps: int | None = None,
    drop_remainder: bool = False,
    shuffle: bool | Shuffle = False,
    shard: Shard | None = None,
    indexed: bool | None = None,
    subset: slice | None = None,
    state: Mapping[str, Any] | None = None,
    transform: Callable[..., Any] | None = None,
    compression: str = "auto",
    on_corrupt: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits = _DEFAULT_LIMITS,
) -> Stream:
    """Stream payloads of any kind. Each batch is a `list[bytes]`; the options are those of `stream`."""
    options = dict(locals())
    del options["state"]
    return Stream(make_settings(**options), PayloadDecoder(), state)
