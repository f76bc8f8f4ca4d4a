"""TFRecord files as Arrow tables, and back: the way to and from pandas, Polars and DuckDB."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Unpack

from ._dataset.sample import infer_schema, record_bytes
from ._errors import missing_extra
from ._features import FeatureMap
from ._format.infer import TableInference
from ._io.context import IOContext, start_job
from ._options import MIB
from ._pipeline.settings import Settings, StreamOptions
from ._storage.files import File
from ._storage.listing import Files, PathLike
from ._stream import Stream
from ._writer import open_shards

try:
    from ._tables.decode import TableDecoder, batch_rows
    from ._tables.encode import frame_table
    from ._tables.reader import TableReader
except ImportError as error:
    raise missing_extra("aiotfrec.arrow", "pyarrow", "arrow") from error

__all__ = ["read", "write"]

_BATCH_BYTES = 4 * MIB  # of records, which makes a batch one decode task


def read(
    files: Files,
    features: FeatureMap | None = None,
    *,
    sequence_features: FeatureMap | None = None,
    text: Iterable[str] = (),
    **options: Unpack[StreamOptions],
) -> Any:
    """Return the Examples as a `pyarrow.RecordBatchReader`. Closing or dropping it stops the reading.

    Without features, a feature with at most one value is a nullable column, and any other a list. That
    is decided now, from a sample; a later record that does not fit is a `DecodeError`.

    text: the columns to give as strings, and not as bytes.
    options: those of `stream`, but for `transform`. A batch has about 4 MiB of records by default.
    """
    settings = Settings(files, options)
    if options.get("transform") is not None:
        raise TypeError("arrow.read takes no transform; apply it to the reader's batches")
    names = (text,) if isinstance(text, str) else tuple(text)
    inferred = features is None and sequence_features is None
    given = None if inferred else TableDecoder(features, sequence_features, names, inferred=False)
    decoder, rows = start_job(settings.spec, partial(_inspect, given, names, settings.spec.skip)).result()
    if "batch_size" not in options:
        settings = settings.replace(batch_size=rows)
    return TableReader(decoder.schema(), Stream(settings, decoder, options.get("state")))


async def _inspect(
    decoder: TableDecoder | None, text: tuple[str, ...], skip: bool, io: IOContext, files: list[File]
) -> tuple[TableDecoder, int]:
    """Return the decoder, which is inferred if need be, and the default batch size."""
    if decoder is None:
        schema = await infer_schema(io, files, skip, streaming=True, rules=TableInference)
        decoder = TableDecoder(schema, None, text, inferred=True)
    return decoder, batch_rows(_BATCH_BYTES, await record_bytes(io, files, skip), decoder)


def write(
    prefix: PathLike,
    table: Any,
    *,
    num_shards: int | None = None,
    max_bytes: int | None = None,
    index: bool = False,
    compression: str = "auto",
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write each row as an Example, and return the paths. The options are those of `write_shards`.

    `table` is anything with `__arrow_c_stream__`, and is streamed. A null is a missing feature, and floats
    are rounded to float32. Any other type or value that an Example cannot hold is an error that names
    the column, and then no shard appears.
    """
    slices = frame_table(table)
    with open_shards(
        prefix,
        num_shards=num_shards,
        max_bytes=max_bytes,
        index=index,
        compression=compression,
        storage_options=storage_options,
    ) as shards:
        for frames, offsets in slices:
            shards.add_frames(frames, offsets)
        return shards.close()
