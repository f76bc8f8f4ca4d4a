"""The conversion itself."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from .._dataset.index import load_indexes
from .._dataset.shuffle import RowFormat, Shuffler
from .._errors import missing_extra
from .._format.framing.frame_batch import FrameBatch, FrameRows
from .._io.blocking import BlockingIO
from .._spec.files import FileSpec
from .._storage.files import File
from .._storage.urls import public
from .._writing.outputs import Destination
from .._writing.record_file import RecordFile, destination_of, writing_compression
from .._writing.scratch import scratch_folder
from .._writing.shard_set import ShardSet
from .sources import list_sources
from .target import Target, check_target, is_parquet

B = TypeVar("B")

Measure: TypeAlias = Callable[[], tuple[int, int | None]]  # the bytes done, and in all
# Begins a step with a title, and gives a function to call often during it.
Progress: TypeAlias = Callable[[str], AbstractContextManager[Callable[[Measure], None]]]


class Converted(NamedTuple):
    records: int
    paths: list[str]


@dataclass
class Conversion:
    """Copies every record of `spec` to `target`, which appears only if all goes well.

    seed: shuffles, with scratch files in the folder `scratch`.
    text: the features that become Parquet strings.
    float32: the Parquet columns that are cast, whatever that rounds.
    """

    spec: FileSpec
    target: Target
    progress: Progress
    seed: int | None = None
    text: Sequence[str] = ()
    scratch: str | None = None
    float32: Sequence[str] = ()

    def run(self) -> Converted:
        spec, target = self.spec, self.target
        with (
            closing(BlockingIO(spec)) as io,
            closing(destination_of(target.path, spec.storage_options)) as destination,
        ):
            files = io.call(partial(list_sources, spec=spec))
            from_parquet = is_parquet(files[0].path)
            if self.text and (from_parquet or not target.parquet):
                raise ValueError("--text is only for going from TFRecord to Parquet")
            if self.float32 and (target.parquet or not from_parquet):
                raise ValueError("--float32 is only for going from Parquet to TFRecord")
            older = target.shards_among(_neighbours(destination)) if target.is_set else []
            io.call(lambda context: check_target(context, target, older, spec.patterns, files))
            convert = self._convert_table if from_parquet or target.parquet else self._copy_records
            records, paths = convert(io, files, destination)
        return Converted(records, list(map(public, paths)))

    def _copy_records(self, io: BlockingIO, files: list[File], destination: Destination) -> Converted:
        count = None
        if self.seed is None and (self.target.shards or 1) > 1:  # Reading twice beats writing twice.
            with self.progress("Counting") as show:
                indexes = io.call(partial(load_indexes, files=files), partial(show, _bytes_read(io, files)))
            count = sum(index.records for index in indexes)
        measure = _bytes_read(io, files)
        batches = map(FrameBatch.of, io.chunks(files))
        return self._write_records(batches, count, measure, destination)

    def _convert_table(self, io: BlockingIO, files: list[File], destination: Destination) -> Converted:
        try:
            from . import parquet, tables
        except ImportError as error:
            raise missing_extra("Converting to or from Parquet", "pyarrow", "arrow") from error

        target, size = self.target, sum(file.size for file in files)
        with contextlib.ExitStack() as stack:
            if is_parquet(files[0].path):
                source = parquet.ParquetFiles(io, files, self.spec.patterns)
                rows = tables.Rows(source.schema, source, source.rows)
            else:
                with self.progress("Finding the columns") as show:
                    first_pass = _bytes_read(io, files)
                    chunks = _watched(io.chunks(files), lambda _: show(first_pass))
                    rows = stack.enter_context(tables.read_examples(self.spec, files, chunks, self.text))

            def measure() -> tuple[int, int]:
                return size * rows.done // max(rows.total, 1), size

            if not target.parquet:
                return self._write_records(rows.frames(self.float32), rows.total, measure, destination)
            with self._ordered(rows.tables(), tables.TableRows(), measure, destination) as (batches, _):
                ordered = tables.releasing(batches)
                parquet.write_parquet(destination, target.path, target.compression, rows.schema, ordered)
        return Converted(rows.done, [target.path])

    def _write_records(
        self, source: Iterable[FrameBatch], count: int | None, measure: Measure, destination: Destination
    ) -> Converted:
        target = self.target
        with self._ordered(source, FrameRows(), measure, destination) as (batches, counted):
            if target.is_set:
                with ShardSet(
                    target.path,
                    count=counted or count,
                    num_shards=target.shards,
                    max_bytes=target.max_bytes,
                    index=target.index,
                    compression=target.compression,
                    storage_options=self.spec.storage_options,
                ) as shards:
                    return Converted(_pour(batches, shards.add_frames), shards.close())
            compression = writing_compression(target.path, target.compression)
            file = RecordFile(destination, target.path, compression, target.index)
            try:
                records = _pour(batches, file.add_frames)
                file.finish()
                file.publish()
            finally:
                file.discard()
            return Converted(records, [target.path])

    @contextlib.contextmanager
    def _ordered(
        self, source: Iterable[B], row_format: RowFormat[B], measure: Measure, destination: Destination
    ) -> Iterator[tuple[Iterator[B], int | None]]:
        """Yield the batches to write, which show progress, and their rows if a shuffle has counted them."""
        destination.make_folder()
        if self.seed is None:
            with self.progress("Converting") as show:
                yield _watched(source, lambda _: show(measure)), None
            return
        folder = self.scratch or scratch_folder(self.target.path)
        with closing(Shuffler(row_format, self.seed, folder)) as shuffler:
            with self.progress("Shuffling") as show:
                for batch in _watched(source, lambda _: show(measure)):
                    shuffler.add(batch)
            written = 0

            def advance(batch: B) -> None:
                nonlocal written
                written += row_format.size(batch)
                show(lambda: (written, shuffler.size))

            with self.progress("Writing") as show:
                yield _watched(shuffler.shuffled(), advance), shuffler.rows


def _neighbours(destination: Destination) -> list[str]:
    try:
        return destination.names()
    except (FileNotFoundError, PermissionError):  # A login that may write need not be allowed to list.
        return []


def _bytes_read(io: BlockingIO, files: Sequence[File]) -> Measure:
    """Measure one pass over the files, from now on."""
    before, total = io.metrics.bytes, sum(file.size for file in files)
    return lambda: (io.metrics.bytes - before, total)


def _watched(batches: Iterable[B], watch: Callable[[B], None]) -> Iterator[B]:
    for batch in batches:
        watch(batch)
        yield batch


def _pour(batches: Iterable[FrameBatch], add_frames: Callable[..., None]) -> int:
    records = 0
    for data, offsets in batches:
        add_frames(data, offsets)
        records += len(offsets) - 1
    return records
