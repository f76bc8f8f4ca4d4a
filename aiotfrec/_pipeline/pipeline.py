"""The life of one stream's pipeline: its thread, its start and its end."""

import asyncio
import concurrent.futures
import functools

from .._errors import logger
from .._io.context import IOContext, io_thread
from .._io.metrics import Metrics
from .._native import backend
from .._spec.stream_spec import StreamSpec
from .._tasks.loop_thread import LoopThread
from .build import run_stream
from .finish.transform import Transform
from .output import OutputQueue


def pipeline_thread(
    spec: StreamSpec, transform: Transform | None, output: OutputQueue, metrics: Metrics
) -> LoopThread[None]:
    """Return a thread, not yet started, that runs a stream's stages.

    Nothing here may refer to the `Stream`: the thread keeps it all alive, and it is the end of the
    `Stream` that stops the thread.
    """

    async def main(io: IOContext) -> None:
        _warn_of_portable_backend()
        try:
            await run_stream(io, spec, transform, output)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            output.close(error)
        else:
            output.close()

    thread = io_thread(spec.source.files, main, metrics, spec.shuffle.window_bytes if spec.shuffle else 0)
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
