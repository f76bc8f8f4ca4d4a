"""Parsing records that are already in memory."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias

import numpy as np

from ._buffers import Allowance
from ._errors import DecodeError, ImageError, logger
from ._features import FeatureMap, ImageFeature, as_dtype
from ._format.codecs import view_raw
from ._format.decode.decoder import Decoder
from ._format.decode.fields import feature_maps
from ._format.decode.padded import Batching
from ._format.images.codec import ImageCodec, image_codec, shape_of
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


def decode_images(
    values: Any,
    feature: ImageFeature,
    rng: np.random.Generator | None = None,
    *,
    on_corrupt: Literal["raise", "zeros"] = "raise",
) -> Any:
    """Decode images' bytes of any shape to `[*shape, height, width, channels]`.

    `values` is one bytes object, or a list, array or `Ragged` of them; a `Ragged` gives a `Ragged`.
    Empty bytes, which padding makes, give zeros. Without a `size` in the feature, the images must have
    one size. A random crop or flip is drawn from `rng`, once for each row of the first axis.
    A broken image is a `DecodeError` or, with `on_corrupt="zeros"`, is logged and gives zeros.
    """
    if not isinstance(feature, ImageFeature):
        raise TypeError(f"decode_images needs an ImageFeature, not {shown(feature)}")
    if on_corrupt not in ("raise", "zeros"):
        raise ValueError(f"on_corrupt must be 'raise' or 'zeros', not {shown(on_corrupt)}")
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
    return _decode_images(values, codec, draws, np.arange(rows), lambda index: index, on_corrupt == "zeros")


def _decode_images(
    values: Any,
    codec: ImageCodec,
    draws: Array | None,
    owners: Array,
    locate: Callable[[_Index], _Index],
    zeros: bool,
) -> Any:
    """`owners` has the caller's row for each row of `values`, and `locate` gives the caller's index."""
    if isinstance(values, Ragged):
        owners = np.repeat(owners, values.row_lengths)
        inner = _decode_images(
            values.values, codec, draws, owners, lambda index: locate(_in_rows(values, index)), zeros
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

    def error_at(number: int, problem: str) -> ImageError:
        index = locate(tuple(map(int, np.unravel_index(firsts[number], shape))))
        return ImageError(
            f"image {list(index)}: {problem}" if index else problem, record=next(iter(index), None)
        )

    for number, problem in problems.items():
        if not zeros:
            raise error_at(number, problem)
        logger.warning("an image gives zeros: %s", error_at(number, problem))
    good = [number for number in range(len(unique)) if number not in problems]
    if items and not (codec.shape or good):
        raise ValueError("all images are empty or broken, so their size is unknown; give the feature a size")
    image_shape = codec.shape or (decoded[good[0]].shape if good else shape_of(codec.feature, (0, 0)))
    if not codec.shape or len(good) < len(items):
        images, decoded, found = (
            decoded,
            np.zeros((len(items), *image_shape), codec.dtype),
            list(places.values()),
        )
        for number in good:
            if images[number].shape != image_shape:
                problem = (
                    f"expected an image of shape {image_shape}, like the first, found {images[number].shape}"
                )
                raise error_at(number, f"{problem}; give the feature a size")
            decoded[found[number]] = images[number]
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
