"""The last stage, and the queue that carries batches from the pipeline's loop to the caller's thread."""

import asyncio
import contextlib
import copy
import traceback
from collections.abc import Callable
from functools import partial

from .._order.row_state import RowState
from .._order.state import State
from .._tasks.channel import Channel
from .._tasks.notifier import Notifier, call_soon
from .items import BatchGroup, OutputBatch, release
from .positions import Progress


async def deliver(inbox: Channel[BatchGroup], output: "OutputQueue") -> None:
    """Hand the batches over. This is where the leases of `Memory.groups` and `.transformed` end."""
    loop = asyncio.get_running_loop()
    async for group in inbox:
        if group.batches:
            output.put(group.batches, partial(call_soon, loop, release, group.leases))
        else:
            release(group.leases)


class OutputQueue:
    """The batches that wait for the caller, and how far the caller has come. The leases bound it.

    The pipeline's thread calls `begin`, `put` and `close`. Any number of threads may `take`.
    """

    def __init__(self, start: State | RowState) -> None:
        self.state = start  # at the stream's start. `begin` binds it to the files.
        self.last: Progress | None = None  # of the last batch taken
        self.begun = self.closed = False
        self.changed = Notifier()
        self._ready: dict[int, tuple[OutputBatch, Callable[[], None] | None]] = {}  # by step
        self._error: BaseException | None = None

    def begin(self, state: State | RowState) -> None:
        self.state, self.begun = state, True
        self.changed.notify()

    def put(self, batches: list[OutputBatch], when_taken: Callable[[], None]) -> None:
        """Add batches. `when_taken` is called, perhaps more than once, as the last one is taken."""
        if not self.closed:
            last = batches[-1]
            self._ready.update({b.position.step: (b, when_taken if b is last else None) for b in batches})
            self.changed.notify()

    def close(self, error: BaseException | None = None) -> None:
        """Say that no batch will follow, and why. Only the first call counts."""
        if not self.closed:
            self._error, self.closed = error, True
            self.changed.notify()

    def discard(self) -> None:
        """Close, and drop the batches and the error that were not taken."""
        self.close()
        self._ready, self._error = {}, None
        self.changed.notify()

    def groups(self) -> int:
        return sum(when_taken is not None for _, when_taken in self._ready.copy().values())

    def can_take(self) -> bool:
        """Say whether there is no need to wait: there is a batch, or there never will be one."""
        return bool(self._ready) or self.closed

    @property
    def drained(self) -> bool:
        return self.closed and not self._ready

    def take(self) -> OutputBatch | None:
        """Take the next batch, if it is there and no other thread gets it first.

        Python handles signals only at calls and loops. All calls here come first and may be repeated, and
        none follows the `del`. So Ctrl-C leaves the batch either untouched, or counted and returned;
        provided that the caller, too, makes no call before it returns the batch.
        """
        step = self.last.step + 1 if self.last else self.state.batches
        batch, when_taken = self._ready.get(step, (None, None))
        if batch is None:
            return None
        if when_taken:
            when_taken()
        try:
            del self._ready[step]
        except KeyError:
            return None
        self.last = batch.position
        return batch

    @property
    def failed(self) -> bool:
        return self._error is not None

    def take_error(self, pipeline_ended: bool) -> BaseException:
        """Return the error to raise, and keep only a copy for the next time.

        Raising adds the caller's frames to the traceback. If anything of ours still led to the error, it
        would form a cycle with them, and the caller's model would stay until the next full collection.
        """
        error = self._error or RuntimeError("the stream is closed")
        try:
            self._error = copy.copy(error)
        except Exception:  # Its class cannot be rebuilt from its arguments.
            self._error = RuntimeError(f"the stream has failed with {error!r}")
        # A frame keeps its callers alive, and they may have passed the error on as a value.
        for innermost, _ in traceback.walk_tb(error.__traceback__ if pipeline_ended else None):
            for frame, _ in traceback.walk_stack(innermost):
                if frame.f_globals.get("__name__", "").startswith("aiotfrec._"):
                    with contextlib.suppress(RuntimeError):  # It is still running.
                        frame.clear()
        return error
