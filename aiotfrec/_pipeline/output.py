"""The last stage, and the queue that carries batches from the pipeline's loop to the caller's thread."""

import contextlib
import copy
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._io.context import IOContext
from .._order.row_state import RowState
from .._order.state import State
from .._tasks.notifier import Notifier
from .items import BatchGroup, LazyBatches, Leases, OutputBatch, release
from .positions import Progress

_FEWEST_CALM_GROUPS, _MOST_CALM_GROUPS = 3, 192


class Delivery:
    """Hands the batches over. This is where the leases of `Memory.groups` and `.transformed` end.

    A caller that finds group after group ready sets the pace, and its time is what counts. Then our threads
    keep off its core, and only it wakes the loop, for several groups at once: each wake takes the GIL.
    """

    def __init__(self, io: IOContext, output: "OutputQueue") -> None:
        self._output, self._jobs = output, io.jobs
        self._most_held = max(io.limits.prefetch // 3 - 1, 0)
        self._held: deque[Leases] = deque()
        self._calm, self._calm_enough = 0, _FEWEST_CALM_GROUPS
        output.when_starved = self._starved

    def put(self, group: BatchGroup) -> None:
        if group.batches:
            self._output.put(group.batches, partial(self._taken, group.leases))
        else:
            release(group.leases)

    def _taken(self, leases: Leases, ready: int) -> None:
        """This runs on the caller's thread. `ready` counts the groups that follow, up to 2."""
        if leases:
            self._held.append(leases)
            self._calm += 1
        is_due = len(self._held) > (self._most_held if ready > 1 else 0)
        self._jobs.hear_caller(self._calm > self._calm_enough, ready > 1, self._release if is_due else None)

    def _starved(self) -> None:
        """Likewise, before it waits."""
        if self._calm > self._calm_enough:  # We needed that core after all.
            self._calm_enough = min(2 * self._calm_enough, _MOST_CALM_GROUPS)
        self._calm = 0
        self._jobs.hear_caller(False, False, self._release if self._held else None)

    def _release(self) -> None:
        while self._held:
            release(self._held.popleft())


class _Group(NamedTuple):
    """The batches of the steps from `first` to `last`."""

    batches: LazyBatches
    first: int
    last: int
    when_taken: Callable[[int], None]


class OutputQueue:
    """The batches that wait for the caller, and how far the caller has come. The leases bound it.

    The pipeline's thread calls `begin`, `put` and `close`. Any number of threads may `take`.
    """

    def __init__(self, start: State | RowState) -> None:
        self.state = start  # at the stream's start. `begin` binds it to the files.
        # The step of the next batch to be taken, and how to work out the position of the one before.
        self._taken: tuple[int, Callable[[int], Progress] | None, int] = start.batches, None, 0
        self.begun = self.closed = False
        self.changed = Notifier()
        self.when_starved: Callable[[], None] | None = None
        self._ready: dict[int, _Group] = {}  # by step
        self._put = start.batches  # the step of the next batch to be put
        self._error: BaseException | None = None

    @property
    def last(self) -> Progress | None:
        """The position of the last batch taken."""
        _, position_of, index = self._taken
        return position_of(index) if position_of else None

    def begin(self, state: State | RowState) -> None:
        self.state, self.begun = state, True
        self.changed.notify()

    def put(self, batches: Sequence[OutputBatch], when_taken: Callable[[int], None]) -> None:
        """Add batches. As the last is taken, `when_taken` hears, perhaps twice, if 0, 1 or more follow."""
        if not self.closed:
            first, self._put = self._put, self._put + len(batches)
            self._ready.update(
                dict.fromkeys(
                    range(first, self._put), _Group(LazyBatches.of(batches), first, self._put - 1, when_taken)
                )
            )
            self.changed.notify()

    def close(self, error: BaseException | None = None) -> None:
        """Say that no batch will follow, and why. Only the first call counts."""
        if not self.closed:
            self._error, self.closed, self.when_starved = error, True, None
            self.changed.notify()

    def discard(self) -> None:
        """Close, and drop the batches and the error that were not taken."""
        self.close()
        self._ready, self._error = {}, None
        self.changed.notify()

    def groups(self) -> int:
        return len({group.first for group in self._ready.copy().values()})

    def can_take(self) -> bool:
        """Say whether there is no need to wait: there is a batch, or there never will be one."""
        return bool(self._ready) or self.closed

    @property
    def drained(self) -> bool:
        return self.closed and not self._ready

    def take(self) -> tuple[Any] | None:
        """Take the next batch, as a tuple of one, if it is there and no other thread gets it first.

        Python handles signals only at calls and loops. All calls here come first and may be repeated, and
        none follows the `del`. So Ctrl-C leaves the batch either untouched, or counted and returned;
        provided that the caller, too, makes no call before it returns the batch.
        """
        step = self._taken[0]
        if (group := self._ready.get(step)) is None:
            if starved := self.when_starved:
                starved()
            return None
        batches, first, last, when_taken = group
        batch = batches.value_of(step - first)
        if step == last:
            following = self._ready.get(step + 1)
            when_taken(0 if following is None else 1 + (following.last + 1 in self._ready))
        try:
            del self._ready[step]
        except KeyError:
            return None
        self._taken = step + 1, batches.position_of, step - first
        return (batch,)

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
