"""Prepared TensorFlow Datasets folders, with neither TensorFlow nor TFDS installed."""

import errno
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, Unpack, cast

from ._dataset.sample import infer_schema
from ._errors import logger
from ._format.tfds_decode import NestingDecoder
from ._format.tfds_layout import Json, Leaf, Unknown, leaves
from ._format.tfds_splits import select_split
from ._io.context import IOContext, io_thread, list_files
from ._io.spec import FileSpec, make_spec
from ._order.subset import Subset
from ._pipeline.branch import Stages
from ._pipeline.settings import Settings, Slices, StreamOptions
from ._storage.files import File, public
from ._storage.listing import PathLike
from ._stream import Stream

__all__ = ["TFDSStream", "label_names", "stream"]


class TFDSStream(Stream):
    """A `Stream` of nested dicts. `label_names` maps keys such as "objects/label" to the names."""

    label_names: dict[str, list[str]]


@dataclass
class _Prepared:
    """What the metadata says of one split."""

    files: list[str]
    counts: list[int | None]  # of each file's records
    subset: Slices
    leaves: list[Leaf]
    label_names: dict[str, list[str]]


def stream(folder: PathLike, split: str = "train", **options: Unpack[StreamOptions]) -> TFDSStream:
    """Stream one split of the folder that holds `dataset_info.json`, with the options of `aiotfrec.stream`.

    `split` is a name, a slice such as "train[:80%]", "train[100:]" or "train[:2shard]", or several of
    these joined by "+". It selects the records that TFDS selects.
    The call reads the metadata before it returns.
    """
    spec = Settings(folder, options).spec
    prepared = io_thread(spec, partial(_prepare, spec, split)).start().result()
    if prepared.subset:
        if options.get("subset"):
            raise ValueError("give a sliced split or subset, not both")
        options["subset"] = cast(slice, prepared.subset)
    settings, decoder = Settings(prepared.files, options), NestingDecoder(prepared.leaves)
    stages = Stages(list_files=partial(_list_shards, prepared.counts))
    result = TFDSStream(settings, decoder, options.get("state"), options.get("transform"), stages)
    result.label_names = prepared.label_names
    return result


def label_names(
    folder: PathLike, *, storage_options: Mapping[str, Any] | None = None
) -> dict[str, list[str]]:
    """Return the names of each label that has them, by its key."""

    spec = make_spec(folder, storage_options=storage_options)
    root = spec.patterns[0]

    async def job(io: IOContext) -> dict[str, list[str]]:
        return await _label_names(io, root, list(leaves(await _json(io, root, "features.json") or {})))

    return io_thread(spec, job).start().result()


async def _list_shards(counts: list[int | None], io: IOContext, spec: FileSpec) -> list[File]:
    return [
        replace(file, records=count) for file, count in zip(await list_files(io, spec), counts, strict=True)
    ]


async def _text(io: IOContext, root: str, name: str) -> str | None:
    (file,) = await io.storage.stat([os.path.join(root, name)])
    if file is None:
        return None
    data = bytes((await io.storage.read(file, 0, file.size)).data) if file.size else b""
    try:
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file.path} is not UTF-8 text: {error}") from None


async def _json(io: IOContext, root: str, name: str) -> Json | None:
    if (text := await _text(io, root, name)) is None:
        return None
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{public(os.path.join(root, name))} is not a JSON object: {error}") from None


async def _prepare(spec: FileSpec, split: str, io: IOContext) -> _Prepared:
    root = spec.patterns[0]
    folder = public(root)
    if (info := await _json(io, root, "dataset_info.json")) is None:
        problem = "No dataset_info.json; give the folder of one version, such as mnist/3.0.1"
        raise FileNotFoundError(errno.ENOENT, problem, folder)
    description = await _json(io, root, "features.json")
    try:
        shards, slices = select_split(info, split)
        parts = list(leaves(description)) if description else [Unknown((), "no features.json")]
    except (KeyError, TypeError, AttributeError, IndexError, json.JSONDecodeError) as error:
        raise ValueError(f"the metadata in {folder} is not as TFDS writes it: {error!r}") from None
    files, counts = [os.path.join(root, shard.name) for shard in shards], [shard.records for shard in shards]
    if None not in counts and not Subset(sum(filter(None, counts)), slices):
        logger.warning("the split %r of %s has no records", split, folder)
    known = [part for part in parts if isinstance(part, Leaf)]
    if unknown := [part for part in parts if isinstance(part, Unknown)]:
        found = await list_files(io, replace(spec, patterns=tuple(files)))
        stored = await infer_schema(io, found, spec.skip, streaming=True)
        known += [leaf for part in unknown for leaf in _as_stored(part, stored.features)]
    if any(not leaf.path for leaf in known):
        raise ValueError(f"the features in {folder} are not a dict; read the files with aiotfrec.stream")
    return _Prepared(files, counts, Slices(slices), known, await _label_names(io, root, parts))


def _as_stored(part: Unknown, stored: dict[str, Any]) -> list[Leaf]:
    key = "/".join(part.path)
    logger.warning(
        "feature %r (%s) is of a kind that is not decoded, so it comes as stored", key, part.class_name
    )
    return [
        Leaf(
            part.path if name == key else (*part.path, name.removeprefix(f"{key}/")),
            {name: feature},
            itemgetter(name),
        )
        for name, feature in stored.items()
        if name == key or name.startswith(f"{key}/") or not key
    ]


async def _label_names(io: IOContext, root: str, parts: Sequence[Leaf | Unknown]) -> dict[str, list[str]]:
    names = {}
    for part in parts:
        stem = "-".join(name.replace("/", ".") for name in part.path)
        if isinstance(part, Leaf) and part.is_label and (text := await _text(io, root, f"{stem}.labels.txt")):
            names["/".join(part.path)] = [line.strip() for line in re.split("[\r\n]", text) if line.strip()]
    return names
