"""TFRecord files as Arrow tables, and back: the way to and from pandas, Polars and DuckDB."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from ._errors import missing_extra
from ._features import FeatureMap
from ._paths import PathLike
from ._spec.options import ReadOptions
from ._spec.sources import Input
from ._writing.shard_set import ShardSet

try:
    import pyarrow

    from ._tables.encode import frame_table
    from ._tables.open import open_table
except ImportError as error:
    raise missing_extra("aiotfrec.arrow", "pyarrow", "arrow") from error

__all__ = ["read", "write"]


def read(
    files: Input,
    features: FeatureMap | None = None,
    *,
    sequence_features: FeatureMap | None = None,
    text: Iterable[str] = (),
    **options: Unpack[ReadOptions],
) -> pyarrow.RecordBatchReader:
    """Return the Examples as a `pyarrow.RecordBatchReader`. Closing or dropping it stops the reading.

    Without features, a feature with at most one value is a nullable column, and any other a list. That
    is decided now, from a sample; a later record that does not fit is a `DecodeError`.

    files: as for `stream`, so also a `Source` or a `Mix`.
    text: the columns to give as strings, and not as bytes.
    options: those of `stream`, but for `transform` and `bucket`. A batch has about 4 MiB of records by
        default. With `map`, `flat_map`, `pack` or a TFDS source, the call waits for the first batch, which
        gives the schema.
    """
    if options.get("transform") is not None:
        raise TypeError("arrow.read takes no transform; apply it to the reader's batches")
    names = (text,) if isinstance(text, str) else tuple(text)
    return open_table(files, features, sequence_features, names, {**options, "transform": None})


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
    """Write a table's rows as Examples, and return the paths. The options are those of `write_shards`.

    `table` is anything with `__arrow_c_stream__`, and is streamed. A null is a missing feature, a tensor is
    stored flat, and a list of lists makes SequenceExamples. Floats are rounded to float32, but never those
    that look like ids or times. Such a value, and whatever else an Example cannot hold, is an error that
    names the column, and then no shard appears.
    """
    slices = frame_table(table)
    with ShardSet(prefix, num_shards, max_bytes, index, compression, storage_options) as shards:
        for frames, offsets in slices:
            shards.add_frames(frames, offsets)
        return shards.close()
