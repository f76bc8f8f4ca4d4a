"""From a folder's metadata to a `Source`."""

import errno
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
from .folder import FEATURES, INFO, find_folder, interpreting, read_json, read_text
from .layout import Leaf, Unknown
from .select import DecodeImages, FeatureSelection, ImageChoices, checked_images, checked_paths, key_of
from .splits import select_split


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SplitSource(PreparedSource):
    """The shards of one split, with what the metadata says of them."""

    label_names: dict[str, list[str]]


async def _folder_of(io: IOContext, spec: FileSpec, data_dir: PathLike | None) -> str:
    if len(spec.patterns) > 1:
        raise ValueError("give one TFDS folder or name; for several, make an aiotfrec.Mix of tfds.source()s")
    return await find_folder(io.storage, spec.patterns[0], data_dir)


def read_label_names(spec: FileSpec, data_dir: PathLike | None) -> dict[str, list[str]]:
    async def job(io: IOContext) -> dict[str, list[str]]:
        root = await _folder_of(io, spec, data_dir)
        selection = FeatureSelection(await read_json(io.storage, root, FEATURES), images={"": False})
        with interpreting(root, FEATURES):
            parts = selection.parts()
        return await _label_names(io, root, parts)

    return io_thread(spec, job).start().result()


def read_split(
    spec: FileSpec,
    split: str,
    select: Iterable[str] | None,
    decode_images: DecodeImages,
    data_dir: PathLike | None,
    subset: slice | None,
) -> SplitSource:
    paths, images = checked_paths(select), checked_images(decode_images)

    async def job(io: IOContext) -> SplitSource:
        root = await _folder_of(io, spec, data_dir)
        return await _read_metadata(io, spec, root, split, paths, images)

    shards = io_thread(spec, job).start().result()
    if shards.subset and subset:
        raise ValueError("give a sliced split or subset, not both")
    return replace(shards, subset=shards.subset or subset)


async def _read_metadata(
    io: IOContext, spec: FileSpec, root: str, split: str, select: tuple[str, ...] | None, images: ImageChoices
) -> SplitSource:
    folder = public(root)
    if (info := await read_json(io.storage, root, INFO)) is None:
        problem = f"No {INFO}; give the folder of one version, such as mnist/3.0.1, or a name and data_dir"
        raise FileNotFoundError(errno.ENOENT, problem, folder)
    selection = FeatureSelection(await read_json(io.storage, root, FEATURES), select, images)
    with interpreting(root, INFO):
        shards, slices = select_split(info, public(split))
        files, counts = (
            [os.path.join(root, shard.name) for shard in shards],
            [shard.records for shard in shards],
        )
        if None not in counts and not Subset(sum(filter(None, counts)), slices):
            raise ValueError(f"the split {split!r} has no records; choose another split, or a wider slice")
    with interpreting(root, FEATURES):
        unknown = selection.unknown()
    selection.check_images()
    for part in unknown:
        if part.loses_shape:
            raise ValueError(
                f"feature {key_of(part)!r} in {folder} is a tensor whose shape or dtype cannot be restored; "
                "leave it out with select=, or read its flat values with aiotfrec.stream"
            )
    if unknown:
        found = await list_files(io, replace(spec, patterns=tuple(files)))
        stored = await infer_schema(io, found, spec.skip, streaming=True)
        selection = replace(selection, stored=stored.features)
    for part in unknown:
        logger.warning(
            "feature %r (%s) comes whole, as it is stored, and decoding it is left to you",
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
    return NestingDecoder(selection.leaves(), selection if selection.unknown() else None)


async def _label_names(io: IOContext, root: str, parts: Sequence[Leaf | Unknown]) -> dict[str, list[str]]:
    names = {}
    for part in parts:
        if isinstance(part, Leaf) and part.is_label:
            stem = "-".join(name.replace("/", ".") for name in part.path)
            if text := await read_text(io.storage, root, f"{stem}.labels.txt"):
                names[key_of(part)] = [line.strip() for line in re.split("[\r\n]", text) if line.strip()]
    return names
