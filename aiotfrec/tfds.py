"""Prepared TensorFlow Datasets folders, with neither TensorFlow nor TFDS installed."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack, overload

from ._entry import Columns
from ._options import Cache
from ._paths import PathLike
from ._spec.files import make_spec
from ._spec.options import ReadOptions, StreamOptions
from ._spec.sources import Source
from ._spec.stream_spec import StreamSpec
from ._stream import Batch, Stream
from ._tfds.select import DecodeImages
from ._tfds.source import read_label_names, read_split

__all__ = ["TFDSStream", "label_names", "source", "stream"]


class TFDSStream(Stream[Batch]):
    """A `Stream` of nested dicts. `label_names` maps keys such as "objects/label" to the names."""

    label_names: dict[str, list[str]]


def source(
    folder: PathLike,
    split: str = "train",
    weight: float = 1,
    *,
    select: Iterable[str] | None = None,
    decode_images: DecodeImages = True,
    data_dir: PathLike | None = None,
    filter: Callable[[Any], Any] | None = None,
    map: Callable[[Any], Any] | None = None,
    flat_map: Callable[..., Any] | None = None,
    subset: slice | None = None,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache: PathLike | Cache | None = None,
) -> Source:
    """Return one split as a `Source` of nested dicts, for a `Mix` or in place of `files`.

    The arguments are those of `aiotfrec.tfds.stream` and of `Source`. The call reads the metadata
    before it returns, so it needs any `storage_options` itself.
    """
    spec = make_spec(folder, compression or "auto", storage_options)
    return replace(
        read_split(spec, split, select, decode_images, data_dir, subset),
        weight=weight,
        filter=filter,
        map=map,
        flat_map=flat_map,
        compression=compression,
        storage_options=storage_options,
        cache=cache,
    )


@overload
def stream(
    folder: PathLike,
    split: str = "train",
    *,
    select: Iterable[str] | None = None,
    decode_images: DecodeImages = True,
    data_dir: PathLike | None = None,
    transform: Callable[..., Coroutine[Any, Any, Columns]],
    **options: Unpack[ReadOptions],
) -> TFDSStream[Columns]: ...
@overload
def stream(
    folder: PathLike,
    split: str = "train",
    *,
    select: Iterable[str] | None = None,
    decode_images: DecodeImages = True,
    data_dir: PathLike | None = None,
    transform: Callable[..., Columns] | None = None,
    **options: Unpack[ReadOptions],
) -> TFDSStream[Columns]: ...
def stream(
    folder: PathLike,
    split: str = "train",
    *,
    select: Iterable[str] | None = None,
    decode_images: DecodeImages = True,
    data_dir: PathLike | None = None,
    transform: Callable[..., Any] | None = None,
    **options: Unpack[ReadOptions],
) -> TFDSStream[Any]:
    """Stream one split as nested dicts, with the options of `aiotfrec.stream`.

    folder: the folder that holds `dataset_info.json`; or else "name[/config][:version]", under
        `data_dir`, $TFDS_DATA_DIR or ~/tensorflow_datasets.
    split: a name, a slice such as "train[:80%]", "train[100:]" or "train[:2shard]", or several of
        these joined by "+". It selects the records that TFDS selects.
    select: paths such as "steps/observation/image". A prefix takes all below it; the rest is never decoded.
    decode_images: False leaves images, and the frames of videos, as bytes. An `ImageFeature` crops and
        resizes them as they are decoded. A dict gives either by path, as in `select`.

    The call reads the metadata before it returns.
    """
    given: StreamOptions = {**options, "transform": transform}
    unopened = StreamSpec(
        folder, None, None, {**given, "state": None}
    )  # A mistake should show before any I/O.
    shards = read_split(unopened.source.files, split, select, decode_images, data_dir, options.get("subset"))
    result = TFDSStream[Any](StreamSpec(shards, None, None, given))
    result.label_names = shards.label_names
    return result


def label_names(
    folder: PathLike, *, data_dir: PathLike | None = None, storage_options: Mapping[str, Any] | None = None
) -> dict[str, list[str]]:
    """Return the names of each label that has them, by its key. `folder` may be a name, as in `stream`."""
    return read_label_names(make_spec(folder, storage_options=storage_options), data_dir)
