"""Parsing records that are already in memory."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from ._buffers import Allowance
from ._errors import DecodeError
from ._features import IMAGE_MODES, FeatureMap, ImageFeature, as_dtype
from ._format.codecs import view_raw
from ._format.decode.decoder import Decoder
from ._format.decode.fields import feature_maps
from ._format.decode.padded import Batching
from ._format.images.codec import ImageCodec, image_codec
from ._format.images.crops import DRAWS
from ._ragged import Array, Ragged, unchecked_ragged
from ._shown import shown

_BYTES_LIKE = (bytes, bytearray, memoryview)
_Index: TypeAlias = tuple[int, ...]


def parse_example(records: Iterable[bytes], features: FeatureMap) -> dict[str, Any]:
    """Parse serialized Examples into one batch. A `DecodeError` counts records from 0."""
    return _parse(records, Decoder(_given(features)))


def parse_single_example(record: bytes, features: FeatureMap) -> dict[str, Any]:
    """Parse one Example. The values have no batch dimension, so a `VarLenFeature` is a plain array."""
    return {name: column[0] for name, column in parse_example([record], features).items()}


def parse_sequence_example(
    records: Iterable[bytes], features: FeatureMap | None = None, sequence_features: FeatureMap | None = None
) -> dict[str, Any]:
    """Parse serialized SequenceExamples into one flat batch of their context and feature lists."""
    features, sequence_features = feature_maps(features, sequence_features)
    return _parse(records, Decoder(features, sequence_features or {}))


def decode_raw(values: Any, dtype: Any, little_endian: bool = True) -> Any:
    """Read bytes values of equal length as numbers, which become a new last dimension.

    `values` is one bytes object, or a list, array or `Ragged` of them.
    """
    if isinstance(values, Ragged):
        return unchecked_ragged(decode_raw(values.values, dtype, little_endian), values.row_splits)
    wanted = as_dtype(dtype)
    if wanted.hasobject:
        raise ValueError(f"decode_raw needs a numeric dtype, not {shown(dtype)}")
    shape, items = _bytes_values(values)
    size = len(items[0]) if items else 0
    for index, item in enumerate(items):
        if len(item) != size:
            raise DecodeError(
                f"expected {size} bytes, as in the first value, found {len(item)}", record=index
            )
    if size % wanted.itemsize:
        raise DecodeError(
            f"expected a multiple of {wanted.itemsize} bytes for {wanted}, found {size}", record=0
        )
    stored = wanted if little_endian else wanted.newbyteorder(">")
    flat = view_raw(np.frombuffer(bytearray().join(items), np.uint8), stored)
    return flat.astype(wanted.newbyteorder("="), copy=False).reshape(*shape, size // wanted.itemsize)


def decode_images(values: Any, feature: ImageFeature, rng: np.random.Generator | None = None) -> Any:
    """Decode images' bytes of any shape to `[*shape, height, width, channels]`.

    `values` is one bytes object, or a list, array or `Ragged` of them; a `Ragged` gives a `Ragged`.
    Empty bytes, which padding makes, give zeros. Without a `size` in the feature, the images must have
    one size. A random crop or flip is drawn from `rng`, once for each row of the first axis.
    """
    if not isinstance(feature, ImageFeature):
        raise TypeError(f"decode_images needs an ImageFeature, not {shown(feature)}")
    if isinstance(values, np.ndarray) and values.dtype.kind == "S":  # Its empty items are filled with NULs.
        values = values.astype(object)
    codec, draws = image_codec(feature), None
    rows = len(values) if isinstance(values, Ragged) else next(iter(_bytes_values(values)[0]), 1)
    if codec.draws:
        if not isinstance(rng, np.random.Generator):
            raise ValueError(
                f"a random crop or flip needs a numpy Generator as rng, not {shown(rng)}; a transform that "
                "has a parameter named rng gets one"
            )
        draws = rng.random((rows, DRAWS))
    return _decode_images(values, codec, draws, np.arange(rows), lambda index: index)


def _decode_images(
    values: Any, codec: ImageCodec, draws: Array | None, owners: Array, locate: Callable[[_Index], _Index]
) -> Any:
    """`owners` has the caller's row for each row of `values`, and `locate` gives the caller's index."""
    if isinstance(values, Ragged):
        owners = np.repeat(owners, values.row_lengths)
        inner = _decode_images(
            values.values, codec, draws, owners, lambda index: locate(_in_rows(values, index))
        )
        return unchecked_ragged(inner, values.row_splits)
    shape, items = _bytes_values(values)
    owners = np.repeat(owners * codec.draws, math.prod(shape[1:]))
    places: dict[tuple[bytes, int], list[int]] = {}  # Equal bytes with equal draws are decoded once.
    for place, (item, owner) in enumerate(zip(items, owners.tolist(), strict=True)):
        if item:
            places.setdefault((item, owner), []).append(place)
    unique, firsts = [item for item, _ in places], [found[0] for found in places.values()]
    decoded: Any = np.empty((len(unique), *codec.shape), codec.dtype) if codec.shape else [None] * len(unique)
    problems = codec.fill(unique, None if draws is None else draws[owners[firsts]], decoded, Allowance())
    for number in range(0 if problems else len(unique)):
        if (size := decoded[number].shape[:2]) != (first := decoded[0].shape[:2]):
            problems[number] = (
                f"expected an image of size {first}, like the first, found {size}; give the feature a size"
            )
    for number, problem in problems.items():
        index = locate(tuple(map(int, np.unravel_index(firsts[number], shape))))
        where = f"image {list(index)}: " if len(index) > 1 else ""
        raise DecodeError(f"{where}{problem}", record=index[0] if index else None)
    if items and not (codec.shape or unique):
        raise ValueError("all images are empty, so their size is unknown; give the feature a size")
    image_shape = codec.shape or (decoded[0].shape if unique else (0, 0, IMAGE_MODES[codec.feature.mode]))
    if not codec.shape or len(unique) < len(items):
        images, decoded = decoded, np.zeros((len(items), *image_shape), codec.dtype)
        for image, found in zip(images, places.values(), strict=True):
            decoded[found] = image
    return decoded.reshape(*shape, *image_shape)


def _in_rows(ragged: Ragged, index: _Index) -> _Index:
    row = int(ragged.row_splits.searchsorted(index[0], "right")) - 1
    return row, index[0] - int(ragged.row_splits[row]), *index[1:]


def _bytes_values(values: Any) -> tuple[tuple[int, ...], list[bytes]]:
    if isinstance(values, _BYTES_LIKE):
        return (), [bytes(values)]
    if isinstance(values, np.ndarray) and values.dtype.kind == "S":  # Its items would lose trailing NULs.
        return values.shape, values.reshape(-1).view(f"V{values.itemsize}").tolist()
    array: Array = np.array(values, dtype=object)
    return array.shape, _as_bytes(array.reshape(-1))


def _given(features: FeatureMap | None) -> FeatureMap:
    if features is None:
        raise ValueError("features are needed; infer_features(files) finds them")
    return features


def _as_bytes(records: Iterable[Any]) -> list[bytes]:
    items = list(records)
    for kind in set(map(type, items)):
        if not issubclass(kind, _BYTES_LIKE):
            raise TypeError(f"expected bytes, not {kind.__name__}")
    return [item if type(item) is bytes else bytes(item) for item in items]


def _parse(records: Iterable[bytes], decoder: Decoder) -> dict[str, Any]:
    if isinstance(records, _BYTES_LIKE):
        raise TypeError("expected a list of records; for a single Example, use parse_single_example")
    payloads = _as_bytes(records)
    rows = max(len(payloads), 1)
    columns, failures = decoder.decode(payloads, Allowance(), Batching(rows, rows))
    for row, error in failures.items():
        raise DecodeError(error.problem, record=row, feature=error.feature)
    batch: dict[str, Any] = decoder.batches(columns, [slice(0, rows)])[0]
    return batch
