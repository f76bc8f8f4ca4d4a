"""Features, checked and reduced to what the two decoders need to know."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from ..._claims import MAX_BYTES_VALUES, MAX_DEFAULT_VALUES, MAX_RANK
from ..._errors import out_of_memory
from ..._features import (
    BYTES,
    FeatureBase,
    FeatureMap,
    FixedLenFeature,
    FixedLenSequenceFeature,
    ImageFeature,
    RawFeature,
    Schema,
    TensorFeature,
    VarLenFeature,
    as_feature,
    dtype_name,
)
from ..._ragged import Array, object_array
from ..._shown import shown
from ..codecs import Codec, CodedFeature, raw_codec, tensor_codec
from ..images.codec import image_codec

KINDS = ("bytes_list", "float_list", "int64_list")  # in the order of their field numbers
KIND_DTYPES = dict(zip(KINDS, ("bytes", "float32", "int64"), strict=True))


class Layout(IntEnum):
    """How a feature's values are laid out. `tfr_layout` in example.h explains each, and `count`."""

    DENSE = 0
    RAW = 1
    RAGGED = 2
    STEPS = 3
    KNOWN = 4


@dataclass(frozen=True, eq=False, repr=False)
class StepsFeature(FeatureBase):
    """Any number of steps of one shape in a plain list, as a `Ragged` and so without padding."""

    shape: Any
    dtype: Any


@dataclass(frozen=True, eq=False, repr=False)
class OptionalFeature(FeatureBase):
    """One value or none, for a table's nullable column. An empty list counts as none."""

    dtype: Any


@dataclass(frozen=True)
class Field:
    """One wanted feature, in the terms of the decoders."""

    name: str
    feature: FeatureBase
    layout: Layout
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()  # of a record or a step
    count: int = 0
    required: bool = False
    nullable: bool = False  # The decoder also says which records lack it.
    default: Array | None = None  # flat
    pad_value: Any = None  # None: leave the rows ragged
    lengths_key: str | None = None
    codec: Codec | None = None  # turns each bytes value into an array

    def out_of_memory(self, error: MemoryError) -> MemoryError:
        return out_of_memory(error, f"feature {self.name!r}")

    @property
    def is_list(self) -> bool:
        return self.layout == Layout.STEPS

    @property
    def kind(self) -> str:
        if self.layout == Layout.RAW or self.dtype == BYTES:
            return "bytes_list"
        return "float_list" if self.dtype.kind == "f" else "int64_list"

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        """What the decoders write. Any further cast is numpy's."""
        if self.layout == Layout.RAW:
            return np.dtype(np.uint8)
        if self.dtype.kind == "f":
            return np.dtype(np.float32 if self.dtype.itemsize <= 4 else np.float64)
        return self.dtype.newbyteorder("=")

    @property
    def int_range(self) -> tuple[int, int]:
        """The stored integers that fit. All fit uint64, which keeps their bits."""
        if self.kind != "int64_list" or self.dtype.itemsize == 8:
            return -(1 << 63), (1 << 63) - 1
        return _range_of(self.dtype)


def feature_maps(
    features: FeatureMap | None, sequence_features: FeatureMap | None
) -> tuple[Mapping[str, Any] | None, Mapping[str, Any] | None]:
    """Take a `Schema` apart, and check that each argument is then a dict or None."""
    if isinstance(features, Schema):
        if features.sequence_features and sequence_features is not None:
            raise ValueError("the Schema has sequence features, so sequence_features cannot be given too")
        sequence_features = features.sequence_features or sequence_features
        features = features.features
    if isinstance(sequence_features, Schema):
        raise ValueError("pass the Schema as features; it supplies the sequence_features too")
    for argument, mapping in (("features", features), ("sequence_features", sequence_features)):
        if mapping is not None and not isinstance(mapping, Mapping):
            raise ValueError(f"{argument} must be a dict from names to features, not {shown(mapping)}")
    return features, sequence_features


def compile_fields(
    features: Mapping[str, Any] | None, sequence_features: Mapping[str, Any] | None
) -> list[Field]:
    """Check the features. `sequence_features` is None for Examples, even an empty one means sequences."""
    fields = []
    for argument, mapping in (("features", features), ("sequence_features", sequence_features)):
        for name, given in (mapping or {}).items():
            if not isinstance(name, str):
                raise ValueError(f"the names of features must be strings, not {shown(name)}")
            feature = as_feature(name, given)
            try:
                _check_claims(feature)
                if argument == "features":
                    fields.append(_plain_field(name, feature, in_context=sequence_features is not None))
                else:
                    fields.append(_list_field(name, feature))
            except ValueError as error:
                raise ValueError(f"feature {shown(name)}: {error}") from None
    keys: set[str] = set()
    for key in [field.name for field in fields] + [
        field.lengths_key for field in fields if field.lengths_key
    ]:
        if key in keys:
            raise ValueError(
                f"{key!r} would be in the batch twice; features, sequence_features and "
                "each lengths_key need names of their own"
            )
        keys.add(key)
    return fields


def _check_claims(feature: FeatureBase) -> None:
    """Refuse a shape that would take much memory before any record was held against it."""
    shape = getattr(feature, "shape", ())
    if len(shape) > MAX_RANK:
        raise ValueError(f"the shape has over {MAX_RANK} dimensions")
    count = math.prod(size for size in shape if size > 0)
    if count >= 1 << 31:
        raise ValueError(f"the shape {list(shape)} is larger than any record can be")
    if count > MAX_BYTES_VALUES and isinstance(feature, TensorFeature) and feature.dtype == BYTES:
        raise ValueError(
            f"the shape {list(shape)} has over {MAX_BYTES_VALUES:,} bytes values; use -1 for sizes"
        )
    if (
        count > MAX_DEFAULT_VALUES
        and isinstance(feature, FixedLenFeature)
        and feature.default_value is not None
    ):
        raise ValueError(
            f"the default of shape {list(shape)} has over {MAX_DEFAULT_VALUES:,} values; use VarLenFeature"
        )


def _plain_field(name: str, feature: FeatureBase, in_context: bool) -> Field:
    if isinstance(feature, VarLenFeature):
        return Field(name, feature, Layout.RAGGED, _list_dtype(feature))
    if isinstance(feature, StepsFeature):
        return Field(name, feature, Layout.RAGGED, feature.dtype, feature.shape, _size(feature.shape, False))
    if isinstance(feature, FixedLenFeature):
        dtype, count = _list_dtype(feature), _size(feature.shape, zero_allowed=in_context)
        default = _default(feature.default_value, dtype, count)
        return Field(
            name, feature, Layout.DENSE, dtype, feature.shape, count, default is None, default=default
        )
    if isinstance(feature, OptionalFeature):
        default = _default(b"" if feature.dtype == BYTES else 0, feature.dtype, 1)
        return Field(name, feature, Layout.DENSE, feature.dtype, count=1, nullable=True, default=default)
    if isinstance(feature, FixedLenSequenceFeature):
        if not feature.allow_missing:
            raise ValueError("a FixedLenSequenceFeature in `features` needs allow_missing=True")
        return _padded_field(name, feature, Layout.RAGGED)
    if isinstance(feature, RawFeature) and -1 not in feature.shape:
        raw_codec(feature.shape, feature.dtype)  # It checks the dtype.
        size = _size(feature.shape, zero_allowed=True) * feature.dtype.itemsize
        return Field(name, feature, Layout.RAW, feature.dtype, feature.shape, _size((size,), True), True)
    if isinstance(feature, CodedFeature) and feature.repeated:
        return Field(name, feature, Layout.RAGGED, BYTES, codec=feature.codec)
    return Field(name, feature, Layout.DENSE, BYTES, count=1, required=True, codec=_codec(feature))


def _list_field(name: str, feature: FeatureBase) -> Field:
    if isinstance(feature, VarLenFeature):
        return Field(name, feature, Layout.STEPS, _list_dtype(feature))
    if isinstance(feature, FixedLenFeature):
        raise ValueError("a feature list needs a FixedLenSequenceFeature, not a FixedLenFeature")
    if isinstance(feature, FixedLenSequenceFeature):
        if feature.default_value is not None:
            raise ValueError("a feature list takes no default_value; it is padded with zeros")
        return replace(_padded_field(name, feature, Layout.STEPS), required=not feature.allow_missing)
    return Field(name, feature, Layout.STEPS, BYTES, count=1, required=True, codec=_codec(feature))


def _padded_field(name: str, feature: FixedLenSequenceFeature, layout: Layout) -> Field:
    dtype, count = _list_dtype(feature), _size(feature.shape, zero_allowed=False)
    default = _default(feature.default_value, dtype, 1)
    zero = b"" if dtype == BYTES else 0
    pad_value = zero if default is None else default[0]
    return Field(
        name,
        feature,
        layout,
        dtype,
        feature.shape,
        count,
        pad_value=pad_value,
        lengths_key=feature.lengths_key,
    )


def _codec(feature: FeatureBase) -> Codec:
    if isinstance(feature, CodedFeature):
        return feature.codec
    if isinstance(feature, ImageFeature):
        return image_codec(feature)
    assert isinstance(feature, RawFeature | TensorFeature)
    if min(feature.shape, default=0) < -1:
        raise ValueError(f"a dimension must be a size or -1, but the shape is {list(feature.shape)}")
    return (raw_codec if isinstance(feature, RawFeature) else tensor_codec)(feature.shape, feature.dtype)


def _list_dtype(feature: FixedLenFeature | VarLenFeature | FixedLenSequenceFeature) -> np.dtype[Any]:
    dtype: np.dtype[Any] = feature.dtype
    if dtype.kind not in "biufO":
        raise ValueError(f"an Example has no list of {dtype}; read it with RawFeature or TensorFeature")
    return dtype


def _size(shape: tuple[int, ...], zero_allowed: bool) -> int:
    if min(shape, default=1) < (0 if zero_allowed else 1):
        raise ValueError(
            f"the dimensions must be positive, but the shape is {list(shape)}; "
            "for a length that varies, use VarLenFeature or FixedLenSequenceFeature"
        )
    if math.prod(shape) >= 1 << 31:
        raise ValueError(f"the shape {list(shape)} is larger than any record can be")
    return math.prod(shape)


def _range_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _default(value: Any, dtype: np.dtype[Any], count: int) -> Array | None:
    if value is None:
        return None
    given = value if isinstance(value, np.ndarray) else np.array(value, dtype=object)
    if given.size != count:
        raise ValueError(f"default_value must have {count} values, but has {given.size}; it is not broadcast")
    items = [item.item() if isinstance(item, np.generic) else item for item in np.ravel(given).tolist()]
    if dtype == BYTES and all(isinstance(item, bytes | str) for item in items):
        return object_array([item.encode() if isinstance(item, str) else item for item in items])
    if dtype != BYTES and all(isinstance(item, int | float) for item in items):
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                return np.array(items, dtype)
        low, high = _range_of(dtype)
        if all(low <= item <= high and item == int(item) for item in items):
            return np.array(items, dtype)
    raise ValueError(f"default_value {shown(value)} does not fit {dtype_name(dtype)}")
