"""The life of one stream's pipeline: its thread, its start and its end."""

import asyncio
import concurrent.futures
import functools

from .._errors import logger
from .._io.context import IOContext, io_thread
from .._io.metrics import Metrics
from .._native import backend
from .._order.row_state import RowState
from .._order.state import State
from .._spec.start import RowSettings
from .._spec.stream_spec import Settings
from .._tasks.loop_thread import LoopThread
from .build import run_records, run_rows
from .decode.tasks import AnyDecoder
from .finish.transform import Transform
from .output import OutputQueue
from .planning import Stages, plan_branch
from .row_branch import plan_row_branches


def pipeline_thread(
    settings: Settings | RowSettings,
    stages: Stages,
    decoder: AnyDecoder | None,
    transform: Transform | None,
    output: OutputQueue,
    metrics: Metrics,
) -> LoopThread[None]:
    """Return a thread, not yet started, that runs a stream's stages. With no decoder, it infers one.

    Nothing here may refer to the `Stream`: the thread keeps it all alive, and it is the end of the
    `Stream` that stops the thread.
    """

    async def main(io: IOContext) -> None:
        _warn_of_portable_backend()
        try:
            if isinstance(settings, RowSettings):
                assert isinstance(output.state, RowState)
                branches, state = await plan_row_branches(io, settings, output.state)
                output.begin(state)
                await run_rows(io, settings, branches, state, transform, output)
            else:
                assert isinstance(output.state, State)
                branch = await plan_branch(io, settings, stages, decoder, output.state, output.begin)
                await run_records(io, branch, transform, output)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            output.close(error)
        else:
            output.close()

    thread = io_thread(settings.spec, main, metrics, settings.window_bytes)
    thread.done.add_done_callback(functools.partial(_ended, output))
    return thread


def _ended(output: OutputQueue, done: concurrent.futures.Future[None]) -> None:
    """However the thread ends, the caller must hear of it."""
    error = done.exception()
    output.close(error if isinstance(error, Exception) else RuntimeError("the stream was stopped"))


@functools.cache
def _warn_of_portable_backend() -> None:
    if backend == "portable":
        logger.warning(
            "aiotfrec is on its portable back end, which is many times slower; for the native one, "
            "unset AIOTFREC_BACKEND, or install a C compiler and reinstall aiotfrec"
        )
