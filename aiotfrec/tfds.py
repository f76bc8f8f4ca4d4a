"""Prepared TensorFlow Datasets folders, with neither TensorFlow nor TFDS installed."""

import errno
import json
import os
import re
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack, cast, overload

from ._dataset.sample import infer_schema
from ._entry import Columns
from ._errors import logger
from ._features import FeatureMap
from ._format.decode.decoder import Decoder
from ._io.context import IOContext, io_thread, list_files
from ._order.subset import Subset
from ._paths import PathLike
from ._pipeline.recipe import make_recipe
from ._spec.files import FileSpec, make_spec
from ._spec.options import ReadOptions, StreamOptions
from ._spec.sources import Source
from ._spec.stream_spec import RunSettings, Slices
from ._storage.files import File
from ._storage.urls import public
from ._stream import Batch, Stream
from ._tfds.decode import NestingDecoder
from ._tfds.folder import INFO, find_folder, read_json, read_text
from ._tfds.layout import Leaf, Unknown, leaves
from ._tfds.select import FeatureSelection, checked_paths, key_of
from ._tfds.splits import select_split

__all__ = ["TFDSStream", "label_names", "source", "stream"]


class TFDSStream(Stream[Batch]):
    """A `Stream` of nested dicts. `label_names` maps keys such as "objects/label" to the names."""

    label_names: dict[str, list[str]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _SplitSource(Source):
    """The shards of one split, with what the metadata says of them."""

    selection: FeatureSelection
    counts: list[int | None]  # of each file's records
    label_names: dict[str, list[str]]

    def _decoder(self, features: FeatureMap | None, sequence_features: FeatureMap | None) -> Decoder:
        """The stream's features are for its other sources."""
        return NestingDecoder(self.selection.leaves())

    async def _list_files(self, io: IOContext, spec: FileSpec) -> list[File]:
        files = await list_files(io, spec)
        return [replace(file, records=count) for file, count in zip(files, self.counts, strict=True)]


def source(
    folder: PathLike,
    split: str = "train",
    weight: float = 1,
    *,
    select: Iterable[str] | None = None,
    decode_images: bool = True,
    data_dir: PathLike | None = None,
    filter: Callable[[Any], Any] | None = None,
    flat_map: Callable[..., Any] | None = None,
    subset: slice | None = None,
    compression: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Source:
    """Return one split as a `Source` of nested dicts, for a `Mix` or in place of `files`.

    The arguments are those of `aiotfrec.tfds.stream` and of `Source`. The call reads the metadata
    before it returns, so it needs any `storage_options` itself.
    """
    spec = make_spec(folder, compression or "auto", storage_options)
    return replace(
        _read_split(spec, split, select, decode_images, data_dir, subset),
        weight=weight,
        filter=filter,
        flat_map=flat_map,
        compression=compression,
        storage_options=storage_options,
    )


@overload
def stream(
    folder: PathLike,
    split: str = "train",
    *,
    select: Iterable[str] | None = None,
    decode_images: bool = True,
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
    decode_images: bool = True,
    data_dir: PathLike | None = None,
    transform: Callable[..., Columns] | None = None,
    **options: Unpack[ReadOptions],
) -> TFDSStream[Columns]: ...
def stream(
    folder: PathLike,
    split: str = "train",
    *,
    select: Iterable[str] | None = None,
    decode_images: bool = True,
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
    decode_images: False leaves images, and the frames of videos, as bytes.

    The call reads the metadata before it returns.
    """
    given: StreamOptions = {**options, "transform": transform}
    RunSettings(given)  # A mistake should show before any I/O.
    spec = make_spec(
        folder,
        options.get("compression", "auto"),
        options.get("storage_options"),
        options.get("limits"),
        options.get("on_corrupt", "raise"),
    )
    shards = _read_split(spec, split, select, decode_images, data_dir, options.get("subset"))
    result = TFDSStream._from_recipe(make_recipe(shards, None, None, given), given)
    result.label_names = shards.label_names
    return result


def label_names(
    folder: PathLike, *, data_dir: PathLike | None = None, storage_options: Mapping[str, Any] | None = None
) -> dict[str, list[str]]:
    """Return the names of each label that has them, by its key. `folder` may be a name, as in `stream`."""
    spec = make_spec(folder, storage_options=storage_options)

    async def job(io: IOContext) -> dict[str, list[str]]:
        root = await find_folder(io.storage, spec.patterns[0], data_dir)
        description = await read_json(io.storage, root, "features.json")
        return await _label_names(io, root, list(leaves(description or {}, decode_images=False)))

    return io_thread(spec, job).start().result()


def _read_split(
    spec: FileSpec,
    split: str,
    select: Iterable[str] | None,
    decode_images: bool,
    data_dir: PathLike | None,
    subset: slice | None,
) -> _SplitSource:
    paths = checked_paths(select)

    async def job(io: IOContext) -> _SplitSource:
        root = await find_folder(io.storage, spec.patterns[0], data_dir)
        return await _read_metadata(io, spec, root, split, paths, decode_images)

    shards = io_thread(spec, job).start().result()
    if shards.subset and subset:
        raise ValueError("give a sliced split or subset, not both")
    return replace(shards, subset=shards.subset or subset)


async def _read_metadata(
    io: IOContext, spec: FileSpec, root: str, split: str, select: tuple[str, ...] | None, decode_images: bool
) -> _SplitSource:
    folder = public(root)
    if (info := await read_json(io.storage, root, INFO)) is None:
        problem = f"No {INFO}; give the folder of one version, such as mnist/3.0.1, or a name and data_dir"
        raise FileNotFoundError(errno.ENOENT, problem, folder)
    selection = FeatureSelection(await read_json(io.storage, root, "features.json"), select, decode_images)
    try:
        shards, slices = select_split(info, split)
        unknown = selection.unknown()
    except (KeyError, TypeError, AttributeError, IndexError, json.JSONDecodeError) as error:
        raise ValueError(f"the metadata in {folder} is not as TFDS writes it: {error!r}") from None
    files, counts = [os.path.join(root, shard.name) for shard in shards], [shard.records for shard in shards]
    if None not in counts and not Subset(sum(filter(None, counts)), slices):
        logger.warning("the split %r of %s has no records", split, folder)
    if unknown:
        found = await list_files(io, replace(spec, patterns=tuple(files)))
        stored = await infer_schema(io, found, spec.skip, streaming=True)
        selection = replace(selection, stored=stored.features)
    for part in unknown:
        logger.warning(
            "feature %r (%s) is of a kind that is not decoded, so it comes as stored",
            *(key_of(part), part.class_name),
        )
    chosen = selection.leaves()
    if any(not leaf.path for leaf in chosen):
        raise ValueError(f"the features in {folder} are not a dict; read the files with aiotfrec.stream")
    return _SplitSource(
        files,
        subset=cast(slice, Slices(slices)) if slices else None,
        selection=selection,
        counts=counts,
        label_names=await _label_names(io, root, chosen),
    )


async def _label_names(io: IOContext, root: str, parts: Sequence[Leaf | Unknown]) -> dict[str, list[str]]:
    names = {}
    for part in parts:
        if isinstance(part, Leaf) and part.is_label:
            stem = "-".join(name.replace("/", ".") for name in part.path)
            if text := await read_text(io.storage, root, f"{stem}.labels.txt"):
                names[key_of(part)] = [line.strip() for line in re.split("[\r\n]", text) if line.strip()]
    return names
