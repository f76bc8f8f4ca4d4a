"""Saying how far the indexing has come, because a job that is silent for minutes looks hung."""

import asyncio
import time
from collections.abc import Container, Sequence
from datetime import timedelta

from .._errors import logger
from .._io.context import IOContext
from .._storage.files import File
from .index_cache import cache_folder

_FIRST_SECONDS, _LATER_SECONDS = 5.0, 30.0


async def report_progress(io: IOContext, files: Sequence[File], finished: Container[File]) -> None:
    """Log what is left of the files, until it is cancelled."""
    metrics, total = io.metrics, sum(file.size for file in files)
    began, before = time.monotonic(), metrics.bytes + metrics.cached_bytes
    await asyncio.sleep(_FIRST_SECONDS)
    while True:
        left = [file.size for file in files if file not in finished]
        # Finished files miss the progress inside a large one. The bytes read miss hops, and other processes.
        done = min(max(total - sum(left), metrics.bytes + metrics.cached_bytes - before), total)
        seconds = (time.monotonic() - began) * (total - done) / (done or 1)
        logger.warning(
            "indexing: %d of %d files and %.0f of %.0f MB are left%s. The index stays in %s; to spare every "
            "machine this wait, run `aiotfrec index` on the files once, or write them with index=True",
            len(left),
            len(files),
            (total - done) / 1e6,
            total / 1e6,
            f", for about {timedelta(seconds=round(seconds))}" if done else "",
            cache_folder(),
        )
        await asyncio.sleep(_LATER_SECONDS)
