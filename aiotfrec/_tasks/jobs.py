"""Running native jobs from an event loop, on threads that never take the GIL."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._native import kernels
from .notifier import call_soon, running_loop


@dataclass(slots=True)
class _Submission:
    result: asyncio.Future[bool]
    left: int


class JobPool:
    """Runs jobs on up to `threads` native threads, which start as they are needed. Use it from one loop.

    A job that has been in one read for `patience` seconds is given up, and its thread is replaced.
    """

    def __init__(self, threads: int, patience: float) -> None:
        self._threads, self._patience = threads, patience
        self._workers: kernels.Workers | None = None
        self._running: dict[kernels.Job, _Submission] = {}
        self._avoided, self._thread = -1, threading.local()
        self._loop = running_loop()
        self._then: Callable[[], None] | None = None
        self._watch: asyncio.TimerHandle | None = None

    def submit(
        self, jobs: Sequence["kernels.Job"], urgent: bool = True, quiet: bool = False
    ) -> asyncio.Future[bool]:
        """Run jobs through all their steps. The result is False if one was stuck; then leave them alone.

        The loop is woken once for them all. Those that are not `urgent` wait for those that are.
        While the caller asks for it, `quiet` ones are only noticed when it next wakes the loop.
        """
        loop = self._loop
        if not self._workers:
            self._workers = kernels.Workers(self._threads)
            loop.add_reader(self._workers.fileno(), self._collect)
        self._workers.submit(tuple(jobs), urgent, quiet)
        self._running |= dict.fromkeys(jobs, submission := _Submission(loop.create_future(), len(jobs)))
        self._watch = self._watch or loop.call_later(self._patience / 2, self._give_up_on_stuck)
        return submission.result

    def hear_caller(self, keep_off: bool, quiet: bool, then: Callable[[], None] | None) -> None:
        """From the caller's thread: say whether to stay out of its way, and have the loop call `then`."""
        if workers := self._workers:
            self._then = then or self._then
            self._avoided = workers.keep_off(keep_off, quiet, bool(then))
        elif then:
            call_soon(self._loop, then)

    def follow(self) -> None:
        """On a Python thread of our own: keep off the core that the jobs keep off."""
        if (core := self._avoided) != getattr(self._thread, "avoided", -1):
            cores = vars(self._thread).setdefault("cores", os.sched_getaffinity(0))
            self._thread.avoided = core
            with contextlib.suppress(OSError):  # It is the only one, or the others have been taken away.
                os.sched_setaffinity(0, cores - {core})

    def close(self, deadline: float) -> None:
        """Cancel all jobs. Wait for the threads until `time.monotonic()` reaches `deadline`."""
        workers, self._workers = self._workers, None
        if self._watch:
            self._watch.cancel()
        if workers:
            self._loop.remove_reader(workers.fileno())
            workers.close(deadline - time.monotonic())
        self._running.clear()
        self._then = None

    def _collect(self) -> None:
        assert self._workers
        finished = self._workers.finished()  # First, so that what the caller says from now on wakes us again.
        if self._then:
            self._then()
        for job in finished:
            submission = self._running.pop(job, None)
            if not submission or submission.result.done():
                continue
            if job.advance():
                with contextlib.suppress(OSError):  # No thread could be started in the place of a stuck one.
                    self._workers.submit((job,), True, True)
                    self._running[job] = submission
                    continue
                submission.result.set_result(False)
            elif not (left := submission.left - 1):
                submission.result.set_result(True)
            else:
                submission.left = left

    def _give_up_on_stuck(self) -> None:
        assert self._workers
        while job := self._workers.stuck(self._patience):
            if (submission := self._running.pop(job, None)) and not submission.result.done():
                submission.result.set_result(False)
        self._collect()
        again = self._loop.call_later
        self._watch = again(self._patience / 2, self._give_up_on_stuck) if self._running else None
