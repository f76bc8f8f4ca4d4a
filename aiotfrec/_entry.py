"""`stream()` and `records()`. The pipeline loads on their first call."""

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union, Unpack, cast, overload

import aiotfrec

from ._features import FeatureMap
from ._paths import Files
from ._spec.options import PayloadOptions, ReadOptions, StreamOptions, spell_out_options

if TYPE_CHECKING:  # A TypeVar has no default before Python 3.13, and only a type checker needs one.
    import typing_extensions

    Columns = typing_extensions.TypeVar("Columns", default=dict[str, Any])
    Payloads = typing_extensions.TypeVar("Payloads", default=list[bytes])
else:
    Columns, Payloads = TypeVar("Columns"), TypeVar("Payloads")

Input: TypeAlias = Union[Files, "aiotfrec.Follow", "aiotfrec.Source", "aiotfrec.Mix"]


@overload
def stream(
    files: Input,
    features: FeatureMap | None = None,
    *,
    sequence_features: FeatureMap | None = None,
    transform: Callable[..., Coroutine[Any, Any, Columns]],
    **options: Unpack[ReadOptions],
) -> "aiotfrec.Stream[Columns]": ...
@overload
def stream(
    files: Input,
    features: FeatureMap | None = None,
    *,
    sequence_features: FeatureMap | None = None,
    transform: Callable[..., Columns] | None = None,
    **options: Unpack[ReadOptions],
) -> "aiotfrec.Stream[Columns]": ...
@spell_out_options
def stream(
    files: Input,
    features: FeatureMap | None = None,
    *,
    sequence_features: FeatureMap | None = None,
    transform: Callable[..., Any] | None = None,
    **options: Unpack[ReadOptions],
) -> "aiotfrec.Stream[Any]":
    """Stream the Examples in TFRecord files as batches: dicts of numpy arrays.

    files: a path, glob, folder, `name@N` or URL, or a list of these; or a `Follow`, a `Source` or a `Mix`.
    features, sequence_features: names to features. With neither, they are inferred.
    epochs: None repeats for ever. A batch spans two epochs only in a row stream, which is one with
        filter, map, flat_map, pack, bucket, a Mix or a Follow.
    first_epoch: the number of the first epoch, which picks its order. None: as in the state, or 0.
    steps: stop after this many batches in all, counted across resumes.
    drop_remainder: leave out each epoch's last batch if it is short.
    pad_remainder: fill short batches, add a boolean `_mask` to all, and go on with masked ones to `steps`.
    filter: a pure function from some records, as a batch, to a boolean mask of those to keep.
    map: a pure function from some records, as a batch, to a dict of columns with one row for each.
    flat_map: a pure function from one record to a dict of columns, or None for no rows. If it has a
        parameter `rng`, it gets a generator that depends on the seed, the epoch and the record.
    pack: a `Pack`, to pack rows of tokens to one length.
    bucket: a `Bucket`, to make batches of rows of similar length, in place of pack and batch_size.
    origin: add `_file` and `_record` and, in a mix, `_source`. Packed rows have only `_source`.
    shuffle: True, or a `Shuffle`.
    shard: this rank's share, as a `Shard`.
    indexed: whether to plan with an index of the files. None: as in the state; or else for `shard`,
        for `subset`, and for a shuffle of a few large files on a disk.
    subset: a slice of record numbers, in file order.
    state: continue from a `state_dict()`, or from a list with that of each rank.
    transform: a function of a batch. A plain one runs on threads, a coroutine function on
        your loop. If it has a parameter `rng`, it gets a generator that resumes exactly.
    concurrency: how many calls of the transform run at once, for one that mostly waits.
    ordered: False gives the transform's results as they finish. The state then holds the batches in flight.
    compression: "auto" (by content, for each file), "none", "gzip" or "zlib".
    on_corrupt: "raise", or "skip" to log, count and leave out bad records.
    storage_options: for fsspec.
    cache: a folder on a local disk, or a `Cache`, to keep what is read from URLs and mounts.
    limits: threads, memory, timeouts and retries.
    """
    return _open(files, features, sequence_features, {**options, "transform": transform})


@overload
def records(
    files: Input,
    *,
    transform: Callable[..., Coroutine[Any, Any, Payloads]],
    **options: Unpack[PayloadOptions],
) -> "aiotfrec.Stream[Payloads]": ...
@overload
def records(
    files: Input, *, transform: Callable[..., Payloads] | None = None, **options: Unpack[PayloadOptions]
) -> "aiotfrec.Stream[Payloads]": ...
@spell_out_options
def records(
    files: Input, *, transform: Callable[..., Any] | None = None, **options: Unpack[PayloadOptions]
) -> "aiotfrec.Stream[Any]":
    """Stream payloads of any kind. Each batch is a `list[bytes]`.

    The options are those of `stream`, but for those that need columns: map, flat_map, pack, bucket,
    pad_remainder and origin.
    """
    return _open(files, None, None, cast(StreamOptions, {**options, "transform": transform}), payloads=True)


def _open(
    files: Input,
    features: FeatureMap | None,
    sequence_features: FeatureMap | None,
    options: StreamOptions,
    payloads: bool = False,
) -> "aiotfrec.Stream[Any]":
    from ._spec.stream_spec import StreamSpec

    return aiotfrec.Stream(StreamSpec(files, features, sequence_features, options, payloads=payloads))
