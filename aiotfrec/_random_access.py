"""Records by their numbers."""

import asyncio
import concurrent.futures
import operator
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from ._features import FeatureMap
from ._format.decode import Decoder, decoder_for
from ._format.rows import Rows
from ._options import Limits
from ._order.blocks import BlockTable, Ints
from ._pipeline.decoding import decode_rows
from ._pipeline.indexing import load_table
from ._pipeline.pipeline import inferred_decoder
from ._pipeline.session import Session, start_job
from ._pipeline.settings import Source, make_source
from ._pipeline.takes import Gathering, Readers
from ._storage.files import File
from ._storage.listing import Files
from ._tasks.loop_thread import running_future, settled

_CLOSED = "the data set is closed"


class _Server:
    """Lives on the loop thread, and answers until it is cancelled."""

    def __init__(self, source: Source, decoder: Decoder | None) -> None:
        self._decoder = decoder
        self.ready: concurrent.futures.Future[BlockTable] = running_future()
        self._files: list[File] = []
        self.thread = start_job(source, self._serve)

    async def _serve(self, session: Session) -> None:
        self._session, self._loop = session, asyncio.get_running_loop()
        self._files = await session.find_files()
        table = await load_table(session, self._files)
        self._decoder = self._decoder or await inferred_decoder(session, self._files)
        session.readahead.width = 1
        self.ready.set_result(table)
        await session.tasks.wait_for_stop()

    def request(self, numbers: Ints) -> concurrent.futures.Future[dict[str, Any]]:
        return asyncio.run_coroutine_threadsafe(self._take(numbers), self._loop)

    async def _take(self, numbers: Ints) -> dict[str, Any]:
        session, decoder = self._session, self._decoder
        assert decoder
        wanted, places = np.unique(numbers, return_inverse=True)
        reads = list(
            Readers(session, self._files, compact=False).pair(self.ready.result().takes_of_records(wanted))
        )
        chunks = []
        try:
            for take, reader in reads:
                gathering = Gathering()
                await gathering.add(take, reader)
                chunks += gathering.copies()  # so that memory grows with the records, not with their blocks
        finally:
            for _, reader in reads:
                reader.close()
        result = await session.decoders.submit(decode_rows, decoder, [Rows.of(chunks)[places]], np.empty)
        for error in result.failures.values():
            raise error
        batch: dict[str, Any] = decoder.batches(result.columns, [slice(None)])[0]
        return batch


class IndexedRecords:
    """Random access to a data set. Make one with `open_indexed()`.

    A record costs a read of its 256 KiB block; in a compressed file, of all that is before it.
    After a fork it starts its threads anew.
    """

    def __init__(self, source: Source, decoder: Decoder | None) -> None:
        self._source, self._decoder = source, decoder
        self._server: _Server | None = None
        self._closed = False

    def __len__(self) -> int:
        server = self._running()
        return server.thread.wait_for(server.ready, _CLOSED).records

    def __bool__(self) -> bool:
        return True

    def take(self, indices: Iterable[int]) -> dict[str, Any]:
        """Return one batch of these records, in this order. Negative numbers count from the end."""
        numbers = _numbers(indices, len(self))
        server = self._running()
        request = server.request(numbers)
        try:
            return server.thread.wait_for(request, _CLOSED)
        finally:
            request.cancel()

    async def atake(self, indices: Iterable[int]) -> dict[str, Any]:
        """`take`, awaited."""
        server = self._running()
        await settled(server.ready, server.thread.done)
        request = server.request(_numbers(indices, len(self)))
        try:
            await settled(request, server.thread.done)
            return server.thread.wait_for(request, _CLOSED)
        finally:
            request.cancel()

    def close(self) -> None:
        self._closed = True
        if self._server:
            self._server.thread.stop()

    async def aclose(self) -> None:
        self._closed = True
        if self._server:
            await self._server.thread.astop()

    def __enter__(self) -> Self:
        try:
            len(self)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        server = self._running()
        try:
            await settled(server.ready, server.thread.done)
            len(self)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _running(self) -> _Server:
        if self._closed:
            raise RuntimeError(_CLOSED)
        if self._server is None or self._server.thread.inherited:
            self._server = _Server(self._source, self._decoder)
            weakref.finalize(self, self._server.thread.cancel)
        return self._server


def _numbers(indices: Iterable[int], total: int) -> Ints:
    numbers = [operator.index(index) for index in indices]
    for number in numbers:
        if not -total <= number < total:
            raise IndexError(f"record {number} is out of range for {total} records")
    return np.array([number % total for number in numbers], np.int64)


def open_indexed(
    files: Files,
    features: FeatureMap | None = None,
    *,
    sequence_features: FeatureMap | None = None,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
) -> IndexedRecords:
    """Open files for `len(data)` and `data.take(numbers)`. Use it in `with` or `async with`."""
    return IndexedRecords(
        make_source(files, compression, storage_options, limits), decoder_for(features, sequence_features)
    )
