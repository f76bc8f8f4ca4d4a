"""Records by their numbers."""

import asyncio
import concurrent.futures
import contextlib
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from ._buffers import Allowance
from ._dataset.index import load_table
from ._dataset.sample import inferred_decoder
from ._features import FeatureMap
from ._format.decode.decoder import PayloadDecoder
from ._format.decode.refs import decode_records
from ._format.framing.records import RecordRefs
from ._io.blocks import BlockRecords, open_blocks
from ._io.context import IOContext, start_job
from ._io.records import RecordReaders
from ._options import Cache, Limits
from ._order.blocks import BlockTable, Ints
from ._order.subset import Subset
from ._paths import Files, PathLike
from ._spec.options import StreamOptions
from ._spec.source_spec import SourceSpec
from ._spec.sources import Source
from ._spec.stream_spec import lone_source
from ._storage.files import File
from ._tasks.notifier import running_future, settled

_CLOSED = "the data set is closed"


class _Server:
    """Answers `take` requests on a loop thread, until it is cancelled."""

    def __init__(self, source: SourceSpec) -> None:
        self._decoder = source.decoder
        self.ready: concurrent.futures.Future[BlockTable] = running_future()
        self.thread = start_job(source.files, self._serve)

    async def _serve(self, io: IOContext, files: list[File]) -> None:
        self._io, self._loop = io, asyncio.get_running_loop()
        table, self._files, _ = await load_table(io, files)
        self._decoder = self._decoder or await inferred_decoder(io, self._files)
        self.ready.set_result(table)
        await io.tasks.wait_for_stop()

    def request(self, numbers: Ints) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._take(numbers), self._loop)

    async def _take(self, numbers: Ints) -> Any:
        io, decoder = self._io, self._decoder
        assert decoder
        wanted, places = np.unique(numbers, return_inverse=True)
        chunks = []
        with RecordReaders(io) as readers, contextlib.ExitStack() as opened:
            reads, reader_for = (
                self.ready.result().reads_of_records(wanted),
                open_blocks(readers, self._files),
            )
            for read, reader in [(r, opened.enter_context(contextlib.closing(reader_for(r)))) for r in reads]:
                block = BlockRecords()
                await block.add(read, reader)
                chunks += block.copies()  # so that memory grows with the records, not with their blocks
        records = [RecordRefs.of(chunks)[places]]
        columns, _, failures = await io.workers.decode.submit(decode_records, decoder, records, Allowance())
        for error in failures.values():
            raise error
        return decoder.batches(columns, [slice(None)])[0]


class IndexedRecords:
    """Random access to a data set. Make one with `open_indexed()`.

    A record costs a read of its 256 KiB block; in a compressed file, of all that is before it.
    After a fork it starts its threads anew.
    """

    def __init__(self, source: SourceSpec) -> None:
        self._source = source
        self._server: _Server | None = None
        self._closed = False

    def __len__(self) -> int:
        return len(self._subset())

    def __bool__(self) -> bool:
        return True

    def take(self, indices: Iterable[int]) -> Any:
        """Return one batch of these records, in this order. Negative numbers count from the end."""
        numbers = _numbers(indices, self._subset())
        server = self._running()
        request = server.request(numbers)
        try:
            return server.thread.wait_for(request, _CLOSED)
        finally:
            request.cancel()

    async def atake(self, indices: Iterable[int]) -> Any:
        """`take`, awaited."""
        server = self._running()
        await settled(server.ready, server.thread.done)
        request = server.request(_numbers(indices, self._subset()))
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

    def _subset(self) -> Subset:
        server = self._running()
        return Subset(server.thread.wait_for(server.ready, _CLOSED).records, self._source.subset)

    def _running(self) -> _Server:
        if self._closed:
            raise RuntimeError(_CLOSED)
        if self._server is None or self._server.thread.inherited:
            self._server = _Server(self._source)
            self._server.thread.cancel_with(self)
        return self._server


def _numbers(indices: Iterable[int], subset: Subset) -> Ints:
    numbers, total = [operator.index(index) for index in indices], len(subset)
    for number in numbers:
        if not -total <= number < total:
            raise IndexError(f"record {number} is out of range for {total} records")
    return subset.records_at(np.array([number % total for number in numbers], np.int64))


def open_indexed(
    files: Files | Source,
    features: FeatureMap | None = None,
    *,
    sequence_features: FeatureMap | None = None,
    raw: bool = False,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
    cache: PathLike | Cache | None = None,
    limits: Limits | None = None,
) -> IndexedRecords:
    """Open files for `len(data)` and `data.take(numbers)`. Use it in `with` or `async with`.

    With `raw`, nothing is decoded: a batch is a `list[bytes]` of payloads of any kind, as from `records`.
    A `Source` may have no `filter`, `map` or `flat_map`. With a `subset`, numbers count within that.
    """
    options: StreamOptions = {
        "compression": compression,
        "storage_options": storage_options,
        "cache": cache,
        "limits": limits,
    }
    source = lone_source("open_indexed", files, features, sequence_features, options)
    if raw and not (source.features is None and source.sequence_features is None):
        raise ValueError("raw=True gives the payloads as they are, so it cannot go with features")
    return IndexedRecords(replace(source, decoder=PayloadDecoder()) if raw else source)
