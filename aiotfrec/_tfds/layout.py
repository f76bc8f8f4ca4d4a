"""How TensorFlow Datasets lays the features of `features.json` out in a flat Example."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .._features import (
    BYTES,
    IMAGE_CHANNELS,
    FeatureBase,
    FixedLenFeature,
    ImageFeature,
    VarLenFeature,
    as_dtype,
)
from .._format.codecs import BadValueError, Codec, CodedFeature, raw_codec, zlib_codec
from .._format.decode.fields import StepsFeature
from .._format.images.codec import image_codec
from .._format.images.pixels import decode_image, to_pixels
from .._ragged import Array, Ragged, object_array, splits_of, unchecked_ragged

if TYPE_CHECKING:
    from PIL.Image import Image

Json: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]  # -1 is any size
Batch: TypeAlias = dict[str, Any]
Images: TypeAlias = Callable[[str], bool | ImageFeature]  # how to decode the image of a key
Problems: TypeAlias = dict[int, str]  # by row

# Older versions name a feature's class in "type", and put its fields under "content".
_KINDS_OF_CLASSES = {
    **dict.fromkeys(("Tensor", "Scalar", "BBoxFeature", "Audio"), "tensor"),
    **dict.fromkeys(("Sequence", "Dataset"), "sequence"),
    **dict.fromkeys(("Image", "LabeledImage"), "image"),
    **dict.fromkeys(("Translation", "TranslationVariableLanguages"), "translation"),
    "FeaturesDict": "featuresDict",
    "ClassLabel": "classLabel",
    "Text": "text",
    "Video": "video",
}
_KINDS = {kind: kind for kind in _KINDS_OF_CLASSES.values()} | {"audio": "tensor", "boundingBox": "tensor"}
_MODES = {channels: mode for mode, channels in IMAGE_CHANNELS.items()}

_MAX_DEPTH, _MAX_KEY_LENGTH = 32, 1024
_MAX_VALUES = 1 << 30  # in the fixed sizes of one feature
# These take memory whatever a record holds: optional tensors' defaults, and the rows before a free size.
_MAX_UNSTORED_VALUES = 1 << 22


@dataclass(frozen=True)
class Leaf:
    """One entry of the nested batch."""

    path: tuple[str, ...]
    features: dict[str, FeatureBase]  # what to read for it
    build: Callable[[Batch], Any]  # from the flat batch
    check: Callable[[Batch], Problems] = lambda _: {}  # finds the rows that `build` cannot take
    is_label: bool = False
    needs_pillow: bool = False
    default_values: int = 0


@dataclass(frozen=True)
class Unknown:
    """A feature of a TFDS class that we do not decode. It is given as stored."""

    path: tuple[str, ...]
    class_name: str
    loses_shape: bool = False  # It is a tensor, so its stored values would pass for the real thing.


def leaves(
    node: Json, decode_images: Images, path: tuple[str, ...] = (), lengths: Shape = ()
) -> Iterator[Leaf | Unknown]:
    """Walk a feature. `lengths` are those of the sequences around it."""
    if len(path) + len(lengths) > _MAX_DEPTH or sum(map(len, path)) > _MAX_KEY_LENGTH:
        raise ValueError(
            f"feature {'/'.join(path)!r:.80} is nested over {_MAX_DEPTH} deep, "
            f"or has a name of over {_MAX_KEY_LENGTH} characters"
        )
    class_name = node.get("pythonClassName") or node.get("type") or "no class"
    older = _KINDS_OF_CLASSES.get(class_name.rpartition(".")[2]) if "content" in node else None
    current = ((_KINDS[key], node[key]) for key in node if key in _KINDS)
    kind, fields = next(current, (older, node.get("content", {})))
    if isinstance(fields, str) and node.get("proto_cls"):
        fields = json.loads(fields)
    if kind == "featuresDict":
        children = (
            fields.get("features", fields) if "pythonClassName" in node or "proto_cls" in node else fields
        )
        for name, child in children.items():
            yield from leaves(child, decode_images, (*path, name), lengths)
    elif kind == "sequence":
        yield from leaves(fields["feature"], decode_images, path, (*lengths, int(fields.get("length") or -1)))
    elif kind == "translation":
        varies = fields.get("variableLanguagesPerExample") or class_name.endswith("VariableLanguages")
        for name in ("language", "translation") if varies else fields["languages"]:
            yield from leaves({"text": {}}, decode_images, (*path, name), lengths + (-1,) * bool(varies))
    elif kind and not (fields.get("use_encoder") or fields.get("lazyDecode")):
        leaf = _leaf(kind, fields, decode_images, path, lengths)
        is_label = kind == "classLabel" or "label" in fields or class_name.endswith("LabeledImage")
        is_flat = kind == "tensor" and fields.get("encoding", "none").lower() == "none"
        yield replace(leaf, is_label=is_label) if leaf else Unknown(path, class_name, is_flat)
    else:
        yield Unknown(path, class_name)


def _leaf(
    kind: str, fields: Json, decode_images: Images, path: tuple[str, ...], lengths: Shape
) -> Leaf | None:
    listed = fields.get("shape", [])
    sizes = listed.get("dimensions", []) if isinstance(listed, dict) else listed
    shape = tuple(-1 if size is None else int(size) for size in sizes)
    _check_sizes(path, (*lengths, *shape))
    if kind == "text":
        return _stored(path, lengths, (), BYTES)
    if kind == "classLabel":
        return _stored(path, lengths, (), np.dtype(np.int64))
    try:
        dtype = as_dtype(fields.get("dtype") or ("uint8" if kind != "tensor" else None))
    except ValueError:
        return None
    if kind == "video":
        lengths, shape = (*lengths, shape[0]), shape[1:]
    if kind != "tensor":
        if (wanted := decode_images(key := "/".join(path))) is False:
            return _stored(path, lengths, (), BYTES)
        if wanted is not True and dtype.kind == "f":
            raise ValueError(f"image {key!r} holds the bytes of floats, so it takes no ImageFeature")
        codec = _image_codec(shape, dtype) if wanted is True else image_codec(wanted)
        leaf = _stored(path, lengths, (), BYTES, codec) if codec else None
        return leaf and replace(leaf, needs_pillow=True)
    encoding = fields.get("encoding", "none").lower()
    if encoding == "none" and dtype.kind != "V":
        return _stored(path, lengths, shape, dtype, optional=bool(fields.get("optional")))
    if encoding not in ("bytes", "zlib") or dtype == BYTES:
        return None
    return _packed(path, lengths, shape, dtype, compressed=encoding == "zlib")


def _check_sizes(path: tuple[str, ...], whole: Shape) -> None:
    if (
        len(whole) > _MAX_DEPTH
        or min(whole, default=0) < -1
        or abs(math.prod(filter(None, whole))) > _MAX_VALUES
    ):
        raise ValueError(
            f"feature {'/'.join(path)!r} has the shape {list(whole)!r:.80}, but at most {_MAX_DEPTH} sizes "
            f"and {_MAX_VALUES:,} values are read"
        )
    if whole.count(-1) == 1 and math.prod(whole[: whole.index(-1)]) > _MAX_UNSTORED_VALUES:
        raise ValueError(
            f"feature {'/'.join(path)!r} has the shape {list(whole)}, but at most {_MAX_UNSTORED_VALUES:,} "
            "rows may come before a free size"
        )


def _stored(
    path: tuple[str, ...],
    lengths: Shape,
    shape: Shape,
    dtype: np.dtype[Any],
    codec: Codec | None = None,
    optional: bool = False,
) -> Leaf | None:
    """Read values of `shape` inside sequences of `lengths`; with a codec, each is one bytes value."""
    key, whole = "/".join(path), (*lengths, *shape)

    def listed(step: Shape) -> FeatureBase:
        return CodedFeature(codec, repeated=True) if codec else StepsFeature(step, dtype)

    if len(lengths) > 1 and -1 not in shape:
        names = [f"{key}/ragged_row_lengths_{level}" for level in range(len(lengths) - 1)]
        values = f"{key}/ragged_flat_values"
        features = {values: listed(shape)} | dict.fromkeys(names, VarLenFeature("int64"))
        return Leaf(path, features, partial(_nested, values, names), partial(_check_nested, values, names))
    if -1 in whole[1:]:
        if whole.count(-1) > 1 or len(lengths) > 1 or 0 in whole:  # Its shape is stored nowhere.
            return None
        fixed = tuple(size for size in whole if size != -1)
        return Leaf(path, {key: listed(fixed)}, partial(_free_inside, key, whole))
    if whole[:1] == (-1,) or (codec and whole):
        build, check = partial(_sequence, key, whole[0]), partial(_check_sequence, key, whole[0])
        return Leaf(path, {key: listed(whole[1:])}, build, check)
    default_values = math.prod(whole) * optional
    check_defaults(path, default_values)
    default = np.full(whole, _lowest(dtype), dtype) if optional else None
    feature = CodedFeature(codec, repeated=False) if codec else FixedLenFeature(whole, dtype, default)
    return Leaf(path, {key: feature}, lambda batch: batch[key], default_values=default_values)


def check_defaults(path: tuple[str, ...], values: int) -> None:
    if values > _MAX_UNSTORED_VALUES:
        raise ValueError(
            f"with {'/'.join(path)!r}, the optional tensors have over {_MAX_UNSTORED_VALUES:,} values in all"
        )


def _lowest(dtype: np.dtype[Any]) -> Any:
    """What stands for an optional value that is absent."""
    if dtype.kind in "iuf":
        return (np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)).min
    return b"" if dtype == BYTES else False


def _check_sequence(key: str, length: int, batch: Batch) -> Problems:
    found = batch[key].row_lengths
    wrong = np.flatnonzero(found != length).tolist() if length >= 0 else []
    return {row: f"expected {length} steps, found {found[row]}" for row in wrong}


def _sequence(key: str, length: int, batch: Batch) -> Any:
    rows = batch[key]
    if length < 0:
        return rows
    return (
        rows
        if isinstance(rows.values, Ragged)
        else rows.values.reshape(len(rows), length, *rows.values.shape[1:])
    )


def _free_inside(key: str, shape: Shape, batch: Batch) -> Ragged:
    """Give flat values a shape whose free size is not the first. Each size up to that is a level."""
    rows, free = batch[key], shape.index(-1)
    column = rows.values.reshape(-1, *shape[free + 1 :])
    for axis in reversed(range(free + 1)):
        sizes = rows.row_lengths if axis == free else np.full(len(rows), shape[axis])
        column = unchecked_ragged(column, splits_of(np.repeat(sizes, math.prod(shape[:axis]))))
    return column  # type: ignore[no-any-return]


def _check_nested(values: str, row_lengths: list[str], batch: Batch) -> Problems:
    problems = {}
    for outer, inner in zip(row_lengths, [*row_lengths[1:], values], strict=True):
        lengths, found = batch[outer], batch[inner].row_lengths
        claimed = np.diff(splits_of(lengths.values)[lengths.row_splits])
        negative = np.diff(splits_of(lengths.values < 0)[lengths.row_splits]) > 0
        for row in np.flatnonzero((claimed != found) | negative).tolist():
            problems[row] = f"the row lengths {lengths[row].tolist()!r:.80} do not fit {found[row]} items"
    return problems


def _nested(values: str, row_lengths: list[str], batch: Batch) -> Ragged:
    column = batch[values].values
    for name in reversed(row_lengths):
        column = Ragged(column, splits_of(batch[name].values))
    return Ragged(column, batch[row_lengths[0]].row_splits)


def _packed(
    path: tuple[str, ...], lengths: Shape, shape: Shape, dtype: np.dtype[Any], compressed: bool
) -> Leaf | None:
    """A tensor in one bytes value. If several sizes are free, its shape is stored beside it."""
    dynamic = shape.count(-1) > 1
    codec = (zlib_codec if compressed else raw_codec)((-1,) if dynamic else shape, dtype)
    if not dynamic:
        return _stored(path, lengths, (), BYTES, codec)
    values = _stored((*path, "value"), lengths, (), BYTES, replace(codec, shape=None))
    shapes = _stored((*path, "shape"), lengths, (len(shape),), np.dtype(np.int64))
    assert values and shapes
    return Leaf(
        path,
        values.features | shapes.features,
        lambda batch: _reshaped(values.build(batch), shapes.build(batch)),
        partial(_check_shapes, values, shapes),
    )


def _check_shapes(values: Leaf, shapes: Leaf, batch: Batch) -> Problems:
    problems = values.check(batch) | shapes.check(batch)
    ((flat, *_), (shaped, *_)) = ([batch[key] for key in leaf.features] for leaf in (values, shapes))
    for row, (arrays, sizes) in enumerate(zip(flat, shaped, strict=True)):
        found = [array.size for array in arrays] if isinstance(flat, Ragged) else [arrays.size]
        if found != sizes.reshape(-1, sizes.shape[-1]).prod(axis=1).tolist() or (sizes < 0).any():
            problems.setdefault(row, f"the stored shape {sizes.tolist()} does not fit {found} values")
    return problems


def _reshaped(values: Any, shapes: Any) -> Any:
    if isinstance(values, Ragged):
        return unchecked_ragged(_reshaped(values.values, shapes.values), values.row_splits)
    pairs = zip(values.reshape(-1), shapes.reshape(-1, shapes.shape[-1]), strict=True)
    return object_array([flat.reshape(shape).copy() for flat, shape in pairs]).reshape(values.shape)


def _image_codec(shape: Shape, dtype: np.dtype[Any]) -> Codec | None:
    # Pillow reads 16-bit colour as 8-bit, so such images are better left as they are stored.
    if len(shape) != 3 or (dtype != np.uint8 and shape[2] != 1):
        return None
    return Codec(
        partial(decode_image, partial(_pixels, shape, dtype)),
        None if -1 in shape else shape,
        dtype,
        slow=True,
    )


def _pixels(shape: Shape, dtype: np.dtype[Any], image: "Image") -> Array:
    if dtype == np.float32:  # Its four bytes are stored as the channels of a PNG.
        pixels = to_pixels(image, "RGBA").view(dtype)
    elif dtype == np.uint16:
        pixels = to_pixels(image, "I;16")
        if image.format == "JPEG":  # TensorFlow scales a PNG's 8 bits by 257, but a JPEG's by 256.
            pixels &= 0xFF00
    else:
        pixels = to_pixels(
            image, _MODES.get(shape[2]) or (image.mode if image.mode in IMAGE_CHANNELS else "RGB")
        )
    if pixels.ndim != 3 or any(
        wanted not in (size, -1) for wanted, size in zip(shape, pixels.shape, strict=True)
    ):
        raise BadValueError(f"expected an image of shape {list(shape)}, found {list(pixels.shape)}")
    return pixels
