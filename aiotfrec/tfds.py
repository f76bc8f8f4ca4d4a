"""Prepared TensorFlow Datasets folders, with neither TensorFlow nor TFDS installed."""

import errno
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, Unpack

from ._dataset.sample import infer_schema
from ._errors import logger
from ._format.decode import Decoder
from ._format.tfds_layout import Batch, Json, Leaf, Unknown, leaves
from ._io.context import IOContext, io_thread, list_files
from ._io.spec import FileSpec, make_spec
from ._pipeline.settings import Settings, StreamOptions
from ._storage.files import public
from ._storage.listing import PathLike
from ._stream import Stream

__all__ = ["TFDSStream", "label_names", "stream"]

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_SPLIT = re.compile(r"(?P<name>[^\[\]]+)(\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")


class TFDSStream(Stream):
    """A `Stream` of nested dicts. `label_names` maps keys such as "objects/label" to the names."""

    label_names: dict[str, list[str]]


@dataclass
class _Prepared:
    """What the metadata says of one split."""

    files: list[str]
    subset: slice | None
    leaves: list[Leaf]
    label_names: dict[str, list[str]]


def stream(folder: PathLike, split: str = "train", **options: Unpack[StreamOptions]) -> TFDSStream:
    """Stream one split of the folder that holds `dataset_info.json`, with the options of `aiotfrec.stream`.

    `split` is a name, names joined by "+", or a slice such as "train[:80%]" or "train[100:]".
    The call reads the metadata before it returns.
    """
    spec = Settings(folder, options).spec
    prepared = io_thread(spec, partial(_prepare, spec, split)).start().result()
    if prepared.subset:
        if options.get("subset"):
            raise ValueError("give a sliced split or subset, not both")
        options["subset"] = prepared.subset
    settings, decoder = Settings(prepared.files, options), _NestingDecoder(prepared.leaves)
    result = TFDSStream(settings, decoder, options.get("state"), options.get("transform"))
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


class _NestingDecoder(Decoder):
    """Decodes the flat features, and builds TFDS's nested dicts from each batch."""

    def __init__(self, parts: list[Leaf]) -> None:
        super().__init__({name: feature for leaf in parts for name, feature in leaf.features.items()})
        self._leaves = parts

    def batches(self, *arguments: Any, **keywords: Any) -> list[Any]:
        return [self._nested(flat) for flat in super().batches(*arguments, **keywords)]

    def _nested(self, flat: Batch) -> Batch:
        batch: Batch = {}
        for leaf in self._leaves:
            parent = batch
            for name in leaf.path[:-1]:
                parent = parent.setdefault(name, {})
            parent[leaf.path[-1]] = leaf.build(flat)
        return batch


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
        names, subset = _split_files(info, split)
        parts = list(leaves(description)) if description else [Unknown((), "no features.json")]
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"the metadata in {folder} is not as TFDS writes it: {error!r}") from None
    files = [os.path.join(root, name) for name in names]
    known = [part for part in parts if isinstance(part, Leaf)]
    if unknown := [part for part in parts if isinstance(part, Unknown)]:
        found = await list_files(io, replace(spec, patterns=tuple(files)))
        stored = await infer_schema(io, found, spec.skip, streaming=True)
        known += [leaf for part in unknown for leaf in _as_stored(part, stored.features)]
    if any(not leaf.path for leaf in known):
        raise ValueError(f"the features in {folder} are not a dict; read the files with aiotfrec.stream")
    return _Prepared(files, subset, known, await _label_names(io, root, parts))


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


def _split_files(info: Json, split: str) -> tuple[list[str], slice | None]:
    if (kind := info.get("fileFormat") or "tfrecord") != "tfrecord":
        raise ValueError(f"the data set is stored as {kind}, not as tfrecord")
    splits = {item["name"]: item for item in info.get("splits", [])}
    wanted = list(splits) if split == "all" and "all" not in splits else split.replace(" ", "").split("+")
    files, subset = [], None
    for text in wanted:
        match = _SPLIT.fullmatch(text)
        if not match or match["name"] not in splits:
            raise ValueError(f"there is no split {text!r}; the data set has {', '.join(map(repr, splits))}")
        item = splits[match["name"]]
        lengths = [int(length) for length in item.get("shardLengths", [])]
        count = len(lengths) or int(item.get("numShards", 0))
        template = item.get("filepathTemplate") or _TEMPLATE
        for number in range(count):
            shard = {"SHARD_INDEX": f"{number:05d}", "NUM_SHARDS": f"{count:05d}"}
            shard["SHARD_X_OF_Y"] = "-of-".join(shard.values())
            files.append(template.format(DATASET=info["name"], SPLIT=match["name"], FILEFORMAT=kind, **shard))
        if match["start"] or match["stop"]:
            if len(wanted) > 1:
                raise ValueError(f"a sliced split cannot be joined with others, as in {split!r}")
            subset = slice(
                _record_number(match["start"], sum(lengths)), _record_number(match["stop"], sum(lengths))
            )
    if not files:
        raise ValueError(f"the split {split!r} has no shards")
    return files, subset


def _record_number(text: str | None, total: int) -> int | None:
    if text and text.endswith("%"):
        percent = int(text[:-1])
        number = round(percent * total / 100)
        return number + total if percent < 0 else number
    return int(text) if text else None
