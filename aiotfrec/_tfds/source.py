"""From a folder's metadata to a `Source`."""

import errno
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from .._dataset.sample import infer_schema
from .._errors import logger
from .._io.context import IOContext, io_thread, list_files
from .._order.subset import Subset
from .._paths import PathLike
from .._spec.files import FileSpec, KnownFile
from .._spec.source_spec import Slices
from .._spec.sources import PreparedSource
from .._storage.urls import public
from .decode import NestingDecoder
from .folder import INFO, find_folder, read_json, read_text
from .layout import Leaf, Unknown, leaves
from .select import FeatureSelection, checked_paths, key_of
from .splits import select_split


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SplitSource(PreparedSource):
    """The shards of one split, with what the metadata says of them."""

    label_names: dict[str, list[str]]


def read_label_names(spec: FileSpec, data_dir: PathLike | None) -> dict[str, list[str]]:
    async def job(io: IOContext) -> dict[str, list[str]]:
        root = await find_folder(io.storage, spec.patterns[0], data_dir)
        description = await read_json(io.storage, root, "features.json")
        return await _label_names(io, root, list(leaves(description or {}, decode_images=False)))

    return io_thread(spec, job).start().result()


def read_split(
    spec: FileSpec,
    split: str,
    select: Iterable[str] | None,
    decode_images: bool,
    data_dir: PathLike | None,
    subset: slice | None,
) -> SplitSource:
    paths = checked_paths(select)

    async def job(io: IOContext) -> SplitSource:
        root = await find_folder(io.storage, spec.patterns[0], data_dir)
        return await _read_metadata(io, spec, root, split, paths, decode_images)

    shards = io_thread(spec, job).start().result()
    if shards.subset and subset:
        raise ValueError("give a sliced split or subset, not both")
    return replace(shards, subset=shards.subset or subset)


async def _read_metadata(
    io: IOContext, spec: FileSpec, root: str, split: str, select: tuple[str, ...] | None, decode_images: bool
) -> SplitSource:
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
    return SplitSource(
        files,
        subset=cast(slice, Slices(slices)) if slices else None,
        make_decoder=partial(_decoder, selection),
        known=tuple(map(KnownFile, counts)),
        label_names=await _label_names(io, root, chosen),
    )


def _decoder(selection: FeatureSelection) -> NestingDecoder:
    return NestingDecoder(selection.leaves())


async def _label_names(io: IOContext, root: str, parts: Sequence[Leaf | Unknown]) -> dict[str, list[str]]:
    names = {}
    for part in parts:
        if isinstance(part, Leaf) and part.is_label:
            stem = "-".join(name.replace("/", ".") for name in part.path)
            if text := await read_text(io.storage, root, f"{stem}.labels.txt"):
                names[key_of(part)] = [line.strip() for line in re.split("[\r\n]", text) if line.strip()]
    return names
