"""A Ray Data source of Arrow blocks."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from ._buffers import Allowance
from ._dataset.index import load_indexes
from ._dataset.sample import infer_schema
from ._errors import missing_extra
from ._features import FeatureMap
from ._format.decode import Decoded, Decoder, decoder_for
from ._format.engines import Empty
from ._format.index import FileIndex
from ._format.padded import Batching
from ._io.context import IOContext, start_job
from ._io.decompress import with_compression
from ._io.records import RecordReaders
from ._io.spec import FileSpec, make_spec
from ._options import MIB, Limits
from ._order.state import fingerprint
from ._pipeline.build import Stages
from ._pipeline.file_order import send_file
from ._pipeline.items import EpochEnd, Raw
from ._pipeline.plan import Plan
from ._pipeline.settings import Settings
from ._ragged import Ragged, splits_of
from ._storage.files import File, public
from ._storage.listing import Files
from ._stream import Stream
from ._tasks.channel import Channel

try:
    import pyarrow as pa
    import ray.data
    from ray.data.block import BlockMetadata
    from ray.data.datasource import Datasource, ReadTask
    from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray
except ImportError as error:
    raise missing_extra("aiotfrec.ray", "Ray Data", "ray") from error

__all__ = ["TFRecordDatasource", "read_tfrecords"]

_TABLE_BYTES = 8 * MIB  # of records. Ray joins tables into blocks of its own size.
_SMALLEST_PART_BYTES = MIB
_TASK_LIMITS = Limits(decoders=1, prefetch=2)  # Ray gives a task one core.


def read_tfrecords(
    files: Files,
    features: FeatureMap | None = None,
    *,
    sequence_features: FeatureMap | None = None,
    compression: str = "auto",
    on_corrupt: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
    **read_options: Any,
) -> Any:
    """Return a `ray.data.Dataset`. Further keywords, such as `override_num_blocks`, go to `read_datasource`.

    A scalar feature is a plain column, a fixed shape a tensor column, and whatever varies
    in length a list column, without padding. Each task always yields the same tables, so
    Ray may retry it.
    """
    source = TFRecordDatasource(
        files,
        features,
        sequence_features=sequence_features,
        compression=compression,
        on_corrupt=on_corrupt,
        storage_options=storage_options,
        limits=limits,
    )
    return ray.data.read_datasource(source, **read_options)


@dataclass(frozen=True)
class _Part:
    """A file, or (offset, record, end) of one."""

    address: str
    name: str
    file_size: int
    extent: tuple[int, int, int] | None = None

    @property
    def size(self) -> int:
        return self.extent[2] - self.extent[0] if self.extent else self.file_size


@dataclass(frozen=True)
class _Recipe:
    """What every read task needs besides its parts. It travels to Ray's workers."""

    spec: FileSpec
    features: tuple[FeatureMap | None, FeatureMap | None]
    inferred: bool
    batch_size: int


class TFRecordDatasource(Datasource):  # type: ignore[misc]
    """What `read_tfrecords` reads from. Making one lists the files, and infers the features if need be."""

    def __init__(
        self,
        files: Files,
        features: FeatureMap | None = None,
        *,
        sequence_features: FeatureMap | None = None,
        limits: Limits | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        spec = make_spec(files, limits=limits or _TASK_LIMITS, **options)
        self._recipe, self._files = start_job(
            spec, partial(_inspect, spec, features, sequence_features)
        ).result()

    def get_name(self) -> str:
        return "TFRecords"

    def estimate_inmemory_data_size(self) -> int:
        return sum(part.size for part in self._files)

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        task_bytes = max(self.estimate_inmemory_data_size() // max(parallelism, 1), 1)
        part_bytes = max(task_bytes, _SMALLEST_PART_BYTES)
        large = [part for part in self._files if part.size >= 2 * part_bytes]
        spec = replace(self._recipe.spec, patterns=tuple(part.address for part in large))
        indexes = start_job(spec, partial(_indexes_of_plain_files, spec.skip)).result() if large else {}
        parts = [
            piece for part in self._files for piece in _split(part, indexes.get(part.address), part_bytes)
        ]
        tasks: dict[int, list[_Part]] = {}
        for part, before in zip(parts, splits_of([part.size for part in parts]).tolist(), strict=False):
            tasks.setdefault((before + part.size // 2) // task_bytes, []).append(part)
        return [
            ReadTask(
                partial(_read, self._recipe, group),
                BlockMetadata(
                    num_rows=None,
                    size_bytes=sum(part.size for part in group),
                    input_files=[public(part.address) for part in group],
                    exec_stats=None,
                ),
            )
            for group in tasks.values()
        ]


async def _inspect(
    spec: FileSpec,
    features: FeatureMap | None,
    sequence_features: FeatureMap | None,
    io: IOContext,
    files: list[File],
) -> tuple[_Recipe, list[_Part]]:
    decoder = decoder_for(features, sequence_features)
    if decoder is None:
        schema = await infer_schema(io, files, spec.skip, streaming=True)
        features, sequence_features = schema.features, schema.sequence_features or None
    rows = _TABLE_BYTES // await _record_bytes(io, max(files, key=lambda file: file.size), spec.skip)
    batch_size = min(max(rows, 1), 64 if decoder and decoder.slow else 1 << 16)
    recipe = _Recipe(spec, (features, sequence_features), decoder is None, batch_size)
    return recipe, [_Part(file.address, file.name, file.size) for file in files]


async def _record_bytes(io: IOContext, file: File, skip: bool) -> int:
    """Estimate the size of a record."""
    with RecordReaders(io) as readers, contextlib.closing(readers.open(file, skip=skip)) as reader:
        while reader.offset < MIB and await reader.next(MIB):
            pass
        return math.ceil(reader.offset / reader.record) if reader.record else MIB


async def _indexes_of_plain_files(skip: bool, io: IOContext, files: list[File]) -> dict[str, FileIndex]:
    plain = [file for file in await with_compression(io, files) if file.compression == "none"]
    return dict(zip((file.address for file in plain), await load_indexes(io, plain, skip), strict=True))


def _split(part: _Part, index: FileIndex | None, part_bytes: int) -> list[_Part]:
    if index is None:
        return [part]
    coarse = index.coarsened(-(-part.size // (part.size // part_bytes)))
    offsets, records = coarse.offsets.tolist(), splits_of(coarse.counts).tolist()
    return [
        replace(part, extent=extent)
        for extent in zip(offsets, records, [*offsets[1:], index.end], strict=False)
    ]


def _read(recipe: _Recipe, parts: list[_Part]) -> Iterator[Any]:
    decoder = _ArrowDecoder(*recipe.features, inferred=recipe.inferred)
    for extent, some in groupby(parts, key=lambda part: part.extent and (part.address, part.extent)):
        group = list(some)
        for run in [[part] for part in group] if extent else [group]:
            spec = recipe.spec
            settings = Settings(
                [part.address for part in run],
                {
                    "batch_size": recipe.batch_size,
                    "compression": "none" if extent else spec.compression,
                    "on_corrupt": "skip" if spec.skip else "raise",
                    "storage_options": spec.storage_options,
                    "limits": spec.limits,
                },
            )
            stages = Stages(source=partial(_read_extent, run[0].extent)) if run[0].extent else Stages()
            # The state makes sure that a task, or its retry, reads the files that were planned with.
            files = fingerprint([part.name for part in run], [part.file_size for part in run])
            state = replace(settings.start(None), files=files).to_dict()
            with Stream(settings, decoder, state, stages=stages) as tables:
                yield from tables


async def _read_extent(
    extent: tuple[int, int, int], outbox: Channel[Raw], io: IOContext, settings: Settings, plan: Plan
) -> None:
    """The source stage for a part of one file."""
    with RecordReaders(io) as readers:
        await send_file(outbox, io, 0, 0, readers.open(plan.files[0], *extent, skip=settings.spec.skip))
    await outbox.put(EpochEnd(0, whole=True))


class _ArrowDecoder(Decoder):
    """A decoder whose batches are Arrow tables."""

    def decode(self, source: Any, allowance: Allowance, batching: Batching | None = None) -> Decoded:
        return super().decode(source, allowance)  # Arrow's lists need no padding.

    def batches(self, columns: list[Any], cuts: Sequence[slice], empty: Empty = np.empty) -> list[Any]:
        return [pa.table(dict(self._arrays([column[cut] for column in columns]))) for cut in cuts]

    def _arrays(self, columns: list[Any]) -> Iterator[tuple[str, Any]]:
        for field, column in zip(self.fields, columns, strict=True):
            if isinstance(column, Ragged):
                yield field.name, _nested(column)
            elif field.codec and field.codec.shape is None:  # images, each of its own size
                yield field.name, ArrowVariableShapedTensorArray.from_numpy(list(column))
            elif column.ndim > 1 and column.dtype != object:
                yield field.name, ArrowTensorArray.from_numpy(_native_order(column))
            else:
                yield field.name, _nested(column)
            if field.lengths_key:
                yield field.lengths_key, pa.array(column.row_lengths)


def _native_order(array: Any) -> Any:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _nested(column: Any) -> Any:
    """Turn a column into plain Arrow values and lists."""
    if isinstance(column, Ragged):
        return pa.LargeListArray.from_arrays(column.row_splits, _nested(column.values))
    if column.ndim > 1:
        inner = _nested(column.reshape(len(column) * column.shape[1], *column.shape[2:]))
        return pa.LargeListArray.from_arrays(np.arange(len(column) + 1) * column.shape[1], inner)
    if column.dtype != object:
        return pa.array(_native_order(column))
    if len(column) and isinstance(column[0], np.ndarray):
        return pa.LargeListArray.from_arrays(
            splits_of(list(map(len, column))), pa.concat_arrays(list(map(_nested, column)))
        )
    return pa.array(column, pa.large_binary())
