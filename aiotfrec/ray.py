"""A Ray Data source of Arrow blocks."""

import difflib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from ._dataset.index import load_indexes
from ._dataset.sample import infer_schema, record_bytes
from ._errors import missing_extra
from ._features import FeatureMap
from ._format.decode.engines import Empty
from ._format.decode.fields import Field
from ._format.framing.index import FileIndex
from ._io.context import IOContext, list_files, start_job
from ._io.decompress import with_compression
from ._io.records import RecordReaders
from ._options import MIB, Limits
from ._order.state import fingerprint
from ._paths import Files
from ._pipeline.items import EpochEnd, Raw
from ._pipeline.lone_source import (
    has_own_decoder,
    lone_source,
    with_options_of,
)
from ._pipeline.plan import Plan
from ._pipeline.planning import Stages
from ._pipeline.read.file_order import send_file
from ._ragged import Array, Ragged, splits_of
from ._spec.files import FileSpec, make_spec
from ._spec.sources import Source
from ._spec.stream_spec import Settings
from ._storage.files import File
from ._storage.urls import public
from ._stream import Stream
from ._tasks.channel import Channel

try:
    import pyarrow as pa
    import ray.data
    from ray.data.block import BlockMetadata
    from ray.data.datasource import Datasource, ReadTask
    from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

    from ._tables.arrays import arrow_array, named_columns, native_order
    from ._tables.decode import ArrowDecoder, batch_rows
except ImportError as error:
    raise missing_extra("aiotfrec.ray", "Ray Data", "ray") from error

__all__ = ["TFRecordDatasource", "read_tfrecords"]

_TABLE_BYTES = 8 * MIB  # of records. Ray joins tables into blocks of its own size.
_SMALLEST_PART_BYTES = MIB
_TASK_LIMITS = Limits(decoders=1, prefetch=2)  # Ray gives a task one core.


def read_tfrecords(
    files: Files | Source,
    features: FeatureMap | None = None,
    *,
    sequence_features: FeatureMap | None = None,
    compression: str = "auto",
    on_corrupt: str = "raise",
    storage_options: Mapping[str, Any] | None = None,
    limits: Limits | None = None,
    **read_options: Any,
) -> Any:
    """Read TFRecord files as a `ray.data.Dataset`.

    Further keywords, such as `override_num_blocks`, go to `read_datasource`.

    A scalar feature is a plain column, a fixed shape a tensor column, and whatever varies
    in length a list column, without padding. Each task always yields the same tables, so
    Ray may retry it.

    A `Source` may have no `filter`, `flat_map` or `subset`. Nested columns get names such as "steps/action".
    """
    _check_keywords(read_tfrecords, read_options, ray.data.read_datasource)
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


def _check_keywords(function: Any, keywords: Mapping[str, Any], receiver: Any) -> None:
    """Refuse the keywords that `receiver` does not name. Ray's own would drop them without a word."""
    known = [
        parameter.name
        for each in (function, receiver)
        for parameter in inspect.signature(each).parameters.values()
        if parameter.default is not parameter.empty
    ]
    for name in keywords.keys() - known:
        guesses = difflib.get_close_matches(name, known, 1)
        hint = f"did you mean {guesses[0]!r}?" if guesses else f"the options are {', '.join(known)}"
        raise TypeError(f"unexpected keyword argument {name!r}; {hint}")


@dataclass(frozen=True)
class _Part:
    """A file, or (offset, record, end) of one."""

    address: str
    name: str
    file_size: int
    records: int | None  # of the file, if its data set's metadata says
    extent: tuple[int, int, int] | None = None

    @property
    def size(self) -> int:
        return self.extent[2] - self.extent[0] if self.extent else self.file_size


@dataclass(frozen=True)
class _Recipe:
    """What every read task needs besides its parts. It travels to Ray's workers."""

    source: Source
    spec: FileSpec
    features: tuple[FeatureMap | None, FeatureMap | None]
    inferred: bool
    batch_size: int


class TFRecordDatasource(Datasource):  # type: ignore[misc]
    """What `read_tfrecords` reads from. Making one lists the files, and infers the features if need be."""

    def __init__(
        self,
        files: Files | Source,
        features: FeatureMap | None = None,
        *,
        sequence_features: FeatureMap | None = None,
        limits: Limits | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        _check_keywords(TFRecordDatasource, options, make_spec)
        source = lone_source(files, "The Ray adapter", ("filter", "flat_map", "subset"))
        spec = with_options_of(source, make_spec(source.files, limits=limits or _TASK_LIMITS, **options))
        job = partial(_inspect, source, spec, *source._features(features, sequence_features))
        self._recipe, self._files = start_job(spec, job, source._list_files).result()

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
    source: Source,
    spec: FileSpec,
    features: FeatureMap | None,
    sequence_features: FeatureMap | None,
    io: IOContext,
    files: list[File],
) -> tuple[_Recipe, list[_Part]]:
    decoder = source._decoder(features, sequence_features)
    if decoder is None:
        schema = await infer_schema(io, files, spec.skip, streaming=True)
        features, sequence_features = schema.features, schema.sequence_features or None
    batch_size = batch_rows(_TABLE_BYTES, await record_bytes(io, files, spec.skip), decoder)
    recipe = _Recipe(source, spec, (features, sequence_features), decoder is None, batch_size)
    return recipe, [_Part(file.address, file.name, file.size, file.records) for file in files]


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
    if has_own_decoder(recipe.source) and not recipe.inferred:
        decoder, transform = recipe.source._decoder(*recipe.features), _table
    else:
        decoder, transform = _TensorDecoder(*recipe.features, inferred=recipe.inferred), None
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
            stages = Stages(list_files=partial(_list_parts, run))
            if run[0].extent:
                stages = Stages(source=partial(_read_extent, run[0].extent))
            # The state makes sure that a task, or its retry, reads the files that were planned with.
            files = fingerprint([part.name for part in run], [part.file_size for part in run])
            state = replace(settings.start(None), files=files).to_dict()
            with Stream(settings, decoder, state, transform, stages) as tables:
                yield from tables


async def _list_parts(parts: list[_Part], io: IOContext, spec: FileSpec) -> list[File]:
    counts = {part.address: part.records for part in parts}
    return [replace(file, records=counts.get(file.address)) for file in await list_files(io, spec)]


async def _read_extent(
    extent: tuple[int, int, int], outbox: Channel[Raw], io: IOContext, settings: Settings, plan: Plan
) -> None:
    """The source stage for a part of one file."""
    with RecordReaders(io) as readers:
        await send_file(outbox, io, 0, 0, readers.open(plan.files[0], *extent, skip=settings.spec.skip))
    await outbox.put(EpochEnd(0, whole=True))


class _TensorDecoder(ArrowDecoder):
    """A decoder whose batches are tables with Ray's tensor columns, and with no nulls."""

    large = True

    def batches(self, columns: list[Any], cuts: Sequence[slice], empty: Empty = np.empty) -> list[Any]:
        return [pa.Table.from_batches([batch]) for batch in super().batches(columns, cuts, empty)]

    def _column(self, field: Field, column: Any, missing: Array | None) -> Any:
        images = bool(field.codec and field.codec.shape is None)
        tensors = _tensors(column, images)
        return super()._column(field, column, missing) if tensors is None else tensors


def _tensors(column: Any, each_own_shape: bool) -> Any:
    """Return the column as one of Ray's tensor types, or None if it is not of tensors."""
    if isinstance(column, Ragged):
        return None
    if each_own_shape:
        return ArrowVariableShapedTensorArray.from_numpy(list(column))
    if column.ndim > 1 and column.dtype != object:
        return ArrowTensorArray.from_numpy(native_order(column))
    return None


def _table(batch: Any) -> Any:
    """Convert the batch of a source's own decoder."""
    arrays = {}
    for name, column in named_columns(batch):
        holds_arrays = isinstance(column, np.ndarray) and isinstance(next(column.flat, None), np.ndarray)
        tensors = _tensors(column, holds_arrays and column.ndim == 1)
        arrays[name] = arrow_array(name, column, large=True) if tensors is None else tensors
    return pa.table(arrays)
