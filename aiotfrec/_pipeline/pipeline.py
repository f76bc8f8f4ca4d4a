"""Joining the stages of one stream, on a loop thread of their own."""

import asyncio
import concurrent.futures
import dataclasses
from collections.abc import Sequence

from .._errors import logger
from .._format.decode import Decoder
from .._native import backend
from .._order.state import State, check_files, fingerprint
from .._storage.files import File, public
from .._tasks.loop_thread import LoopThread, running_future
from .batching import Batcher, Sink
from .block_order import BlockOrder
from .decoding import AnyDecoder, DecodeStage
from .file_order import FileOrder
from .handoff import Handoff, from_any_thread
from .indexing import load_table
from .items import Delivery
from .ordering import Outbox
from .sampling import infer_schema
from .session import Session, open_session
from .settings import Settings
from .stats import Meter
from .transforming import CallerLoop, TransformStage

_told_of_slow_path = False


async def inferred_decoder(session: Session, files: Sequence[File]) -> Decoder:
    schema = await infer_schema(session, files, streaming=True)
    return Decoder(schema.features, schema.sequence_features or None, inferred=True)


class Pipeline:
    """It holds no reference to its `Stream`, so dropping that one can stop it."""

    def __init__(self, settings: Settings, decoder: AnyDecoder | None, state: State, meter: Meter) -> None:
        _tell_of_slow_path()
        self._settings, self._decoder, self._meter = settings, decoder, meter
        self.state = state  # at the start. It learns the files' fingerprint before the first batch.
        self.planned: concurrent.futures.Future[int] = running_future()  # the records, if indexed
        self.handoff, self.caller = Handoff(), CallerLoop()
        self.thread = LoopThread(self._main)
        self.thread.done.add_done_callback(self._ended)
        self.thread.start()

    def cancel(self) -> None:
        if not self.thread.inherited:
            self.thread.cancel()
            self.caller.cancel()

    async def put(self, deliveries: list[Delivery]) -> None:
        self.handoff.add(deliveries)

    async def finish(self, error: BaseException | None) -> None:
        self.handoff.end(error)
        self.cancel()

    def _ended(self, done: concurrent.futures.Future[None]) -> None:
        """However the thread ends, the caller must hear of it."""
        error = done.exception()
        self.handoff.end(error if isinstance(error, Exception) else RuntimeError("the stream was stopped"))
        self.caller.cancel()

    async def _main(self) -> None:
        shuffle = self._settings.shuffle
        async with open_session(
            self._settings.source, self._meter, shuffle.window_bytes if shuffle else 0
        ) as session:
            session.tasks.spawn(self._start_stages(session), "start")
            await session.tasks.wait_for_stop()

    async def _start_stages(self, session: Session) -> None:
        settings, tasks = self._settings, session.tasks
        files = await session.find_files()
        if settings.single_file and [file.path for file in files] != [public(settings.source.patterns[0])]:
            raise ValueError(
                f"{public(settings.source.patterns[0])} is a folder or a pattern, not one file's name"
            )
        self._bind_files(files)
        raw = Outbox(session, settings)
        order: FileOrder | BlockOrder = FileOrder(session, settings, files, raw)
        if settings.indexed:
            table = await load_table(session, files, head_start=settings.rank / settings.world_size)
            self._bind_records(table.records)
            order = BlockOrder(session, settings, files, table, raw)
            self.planned.set_result(table.records)
        decoder = self._decoder or await inferred_decoder(session, files)

        slots = asyncio.Semaphore(session.limits.prefetch)
        decoding = DecodeStage(session, decoder, settings.batch_size, raw, slots)
        sink: Sink = self
        if settings.transform:
            sink = TransformStage(session, settings, self.caller, self)
            tasks.spawn(sink.run(), "transformer")
        batcher = Batcher(
            session, settings, decoder, self.state.batches, sink, from_any_thread(slots.release)
        )
        tasks.spawn(self._run_order(order, raw), "order")
        tasks.spawn(decoding.run(), "decoder")
        tasks.spawn(batcher.run(decoding.outbox), "batcher")
        self._meter.fills["deliver"] = lambda: (
            sum(d.taken is not None for d in self.handoff.deliveries.copy()) / session.limits.prefetch
        )

    async def _run_order(self, order: FileOrder | BlockOrder, outbox: Outbox) -> None:
        try:
            await order.run(self.state.position)
        except Exception as error:
            await outbox.queue.enqueue(error)
        outbox.queue.close()

    def _bind_files(self, files: Sequence[File]) -> None:
        names = [file.name for file in files]
        found = fingerprint(names, [file.size for file in files])
        if self.state.files:
            check_files(self.state.files, found, names)
        self.state = dataclasses.replace(self.state, files=found)

    def _bind_records(self, records: int) -> None:
        if self.state.records not in (None, records):
            raise ValueError(
                f"the state is for {self.state.records} records, but the index has {records}; "
                "the files were changed, or damaged, without changing their sizes"
            )
        self.state = dataclasses.replace(self.state, records=records)


def _tell_of_slow_path() -> None:
    global _told_of_slow_path
    if backend == "portable" and not _told_of_slow_path:
        _told_of_slow_path = True
        logger.warning(
            "aiotfrec is on its portable back end, which is many times slower; for the native one, "
            "unset AIOTFREC_BACKEND, or install a C compiler and reinstall aiotfrec"
        )
