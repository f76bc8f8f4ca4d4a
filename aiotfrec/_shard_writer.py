"""Writers that never need to end: they publish one shard after another, for a `Follow` to read."""

import asyncio
import time
import weakref
from collections.abc import Mapping
from typing import Any, Self

from ._options import MIB
from ._paths import PathLike
from ._tasks.threads import DaemonPool
from ._writer import LoopTurns
from ._writing.timed_shards import TimedShards


class ShardWriter:
    """Writes records to shards, and publishes each one, whole, as soon as one of its limits is reached.

    A shard's name is `prefix`, the time and a random part, so any number of writers can share a prefix.
    A kill loses only the open shard. Threads may share it.

    max_bytes: before compression.
    max_seconds: after a shard's first record, even if no other comes.
    """

    def __init__(
        self,
        prefix: PathLike,
        *,
        max_records: int | None = None,
        max_bytes: int | None = 256 * MIB,
        max_seconds: float | None = None,
        compression: str = "auto",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._shards = TimedShards(prefix, max_records, max_bytes, max_seconds, compression, storage_options)
        self._shards.make_folder()

    def write(self, record: Any) -> None:
        """Add bytes, a protobuf message, or a mapping for `encode_example`."""
        if self._shards.add(record):
            self._drain()

    def flush(self) -> None:
        """Publish the open shard, if it has a record."""
        self._shards.cut()
        self._drain()

    def close(self) -> None:
        self._shards.cut(last=True)
        self._drain()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()  # The records before an error are as good as those of the shards before them.

    def _drain(self) -> None:
        self._shards.drain()
        self._shards.check()


class AsyncShardWriter:
    """A `ShardWriter` that asyncio tasks may share. It checksums, compresses and writes on a thread."""

    def __init__(
        self,
        prefix: PathLike,
        *,
        max_records: int | None = None,
        max_bytes: int | None = 256 * MIB,
        max_seconds: float | None = None,
        compression: str = "auto",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._shards = TimedShards(prefix, max_records, max_bytes, max_seconds, compression, storage_options)
        self._pool, self._turns = DaemonPool("write", 1), LoopTurns()
        self._shut_down = weakref.finalize(self, self._pool.shutdown)
        self._last: asyncio.Future[None] | None = None

    async def write(self, record: Any) -> None:
        if self._shards.add(record):
            await self._wait(self._pool.submit(self._shards.drain))
        else:
            await self._turns.give()

    async def flush(self) -> None:
        self._shards.cut()
        await self._wait(self._pool.submit(self._shards.drain))

    async def close(self) -> None:
        if not self._last:
            self._shards.cut(last=True)
            self._last = self._pool.submit(self._shards.drain)
            self._shut_down()
        await self._wait(self._last)
        self._pool.join(time.monotonic() + 0.05)

    aclose = close

    async def __aenter__(self) -> Self:
        if not self._last:
            await self._pool.submit(self._shards.make_folder)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _wait(self, drained: asyncio.Future[None]) -> None:
        """Cancelling only ends the wait."""
        await asyncio.shield(drained)
        self._shards.check()
