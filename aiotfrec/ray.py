"""A Ray Data source of Arrow blocks."""

import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from ._dataset_info import extents, survey
from ._errors import missing_extra
from ._features import FeatureMap
from ._format.decode.decoder import AnyDecoder
from ._format.decode.engines import Empty
from ._format.decode.fields import Field
from ._format.decode.infer import Inference
from ._options import MIB, Cache, Limits
from ._paths import Files, PathLike
from ._ragged import Array, Ragged, splits_of
from ._spec.files import KnownFile, make_spec
from ._spec.options import StreamOptions
from ._spec.sources import PreparedSource, Source
from ._spec.stream_spec import StreamSpec, lone_source
from ._stream import Stream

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
    cache: PathLike | Cache | None = None,
    limits: Limits | None = None,
    **read_options: Any,
) -> Any:
    """Read TFRecord files as a `ray.data.Dataset`.

    Further keywords, such as `override_num_blocks`, go to `read_datasource`.

    A scalar feature is a plain column, a fixed shape a tensor column, and whatever varies
    in length a list column, without padding. Each task always yields the same tables, so
    Ray may retry it.

    A `Source` may have no `filter`, `map`, `flat_map` or `subset`.
    Nested columns get names such as "steps/action".
    """
    _check_keywords(read_tfrecords, read_options, ray.data.read_datasource)
    source = TFRecordDatasource(
        files,
        features,
        sequence_features=sequence_features,
        compression=compression,
        on_corrupt=on_corrupt,
        storage_options=storage_options,
        cache=cache,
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


class _Part(NamedTuple):
    """A file, or an extent of one."""

    address: str
    file: KnownFile  # with its size, so that a task, or its retry, reads what was planned with

    @property
    def size(self) -> int:
        return self.file.extent[2] - self.file.extent[0] if self.file.extent else self.file.size or 0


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
        given = cast(StreamOptions, {**options, "limits": limits or _TASK_LIMITS})
        source = lone_source("The Ray adapter", files, features, sequence_features, given)
        if source.subset:
            raise ValueError("The Ray adapter cannot apply the subset of a Source; use aiotfrec.stream")
        found = survey(source.files, *[Inference] * (source.decoder is None))
        self._spec, self._files = source.files, [_Part(*file) for file in found.files]
        self._options: StreamOptions = {
            **given,
            "compression": source.files.compression,
            "storage_options": source.files.storage_options,
            "cache": source.files.cache,
            "batch_size": batch_rows(_TABLE_BYTES, found.record_bytes, source.decoder),
        }
        self._make_decoder: Callable[[], AnyDecoder]
        if isinstance(files, PreparedSource) and files.make_decoder:
            self._make_decoder, self._options["transform"] = files.make_decoder, _table
        elif found.schemas:
            self._make_decoder = partial(_TensorDecoder, found.schemas[0], inferred=True)
        else:
            self._make_decoder = partial(_TensorDecoder, source.features, source.sequence_features)

    def get_name(self) -> str:
        return "TFRecords"

    def estimate_inmemory_data_size(self) -> int:
        return sum(part.size for part in self._files)

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        task_bytes = max(self.estimate_inmemory_data_size() // max(parallelism, 1), 1)
        part_bytes = max(task_bytes, _SMALLEST_PART_BYTES)
        large = [part for part in self._files if part.size >= 2 * part_bytes]
        spec = replace(
            self._spec, patterns=tuple(p.address for p in large), known=tuple(p.file for p in large)
        )
        cuts = extents(spec, part_bytes) if large else {}
        parts = [
            _Part(address, file._replace(extent=extent))
            for address, file in self._files
            for extent in cuts.get(address, [None])
        ]
        tasks: dict[int, list[_Part]] = {}
        for part, before in zip(parts, splits_of([part.size for part in parts]).tolist(), strict=False):
            tasks.setdefault((before + part.size // 2) // task_bytes, []).append(part)
        return [
            ReadTask(
                partial(_read, group, self._make_decoder, self._options),
                BlockMetadata(
                    num_rows=None,
                    size_bytes=sum(part.size for part in group),
                    input_files=make_spec([part.address for part in group]).paths,
                    exec_stats=None,
                ),
            )
            for group in tasks.values()
        ]


def _read(
    parts: list[_Part], make_decoder: Callable[[], AnyDecoder], options: StreamOptions
) -> Iterator[Any]:
    addresses, known = zip(*parts, strict=True)
    source = PreparedSource(addresses, make_decoder=make_decoder, known=known)
    with Stream(StreamSpec(source, None, None, options)) as tables:
        yield from tables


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
