"""How callers say what a record holds."""

import contextlib
import importlib
import math
import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from ._shown import shown

BYTES = np.dtype(object)
IMAGE_CHANNELS = {"L": 1, "LA": 2, "RGB": 3, "RGBA": 4}
IMAGE_MODES = IMAGE_CHANNELS | {"I;16": 1, "P": 1}


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """Turn a numpy, Python or TensorFlow type, or its name, into a dtype; bytes become `object`."""
    given = dtype
    if hasattr(dtype, "as_numpy_dtype"):  # tf.DType
        dtype = dtype.as_numpy_dtype
    if isinstance(dtype, str) and dtype in ("bytes", "string"):
        return BYTES
    if isinstance(dtype, str) and dtype == "bfloat16":
        try:
            dtype = importlib.import_module("ml_dtypes").bfloat16
        except ImportError:
            raise ValueError("numpy has no bfloat16; install ml_dtypes") from None
    try:
        result: np.dtype[Any] | None = None if dtype is None else np.dtype(dtype)
    except TypeError:
        result = None
    if result is None:
        raise ValueError(f"{shown(given)} is not a dtype; use one of numpy's, or 'bytes'")
    return BYTES if result.kind in "OSUT" else result


def dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype == BYTES:
        return "bytes"
    return dtype.name if dtype.isnative and dtype.kind != "V" else str(dtype)


def _as_shape(shape: Any) -> tuple[int, ...]:
    try:
        dimensions = shape if isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0 else [shape]
        return tuple(-1 if size is None else operator.index(size) for size in dimensions)
    except TypeError:
        raise ValueError(
            f"a shape is a list of integers, such as [28, 28] or [], not {shown(shape)}"
        ) from None


class FeatureBase:
    """Features compare by value, and print as the call that makes them."""

    def __post_init__(self) -> None:
        for name, convert in (("shape", _as_shape), ("dtype", as_dtype)):
            if name in vars(self):
                object.__setattr__(self, name, convert(getattr(self, name)))

    def __repr__(self) -> str:
        arguments = []
        for item in fields(self):  # type: ignore[arg-type]  # Every subclass is a dataclass.
            value = getattr(self, item.name)
            if isinstance(value, np.dtype):
                value = dtype_name(value)
            elif isinstance(value, np.ndarray | np.generic):
                value = value.tolist()
            elif item.name == "shape":
                value = list(value)
            if item.default is MISSING:
                arguments.append(repr(value))
            elif repr(value) != repr(item.default):
                arguments.append(f"{item.name}={value!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other) if isinstance(other, FeatureBase) else NotImplemented

    def __hash__(self) -> int:
        return hash(repr(self))


@dataclass(frozen=True, eq=False, repr=False)
class FixedLenFeature(FeatureBase):
    """The same number of values in every record: an array `[batch, *shape]`.

    A record that lacks the feature gets `default_value`, which is reshaped and never
    broadcast. Without a default that record is an error.
    """

    shape: Any
    dtype: Any
    default_value: Any = None


@dataclass(frozen=True, eq=False, repr=False)
class VarLenFeature(FeatureBase):
    """Any number of values: a `Ragged`, or in `sequence_features` a `Ragged` of a `Ragged`."""

    dtype: Any


@dataclass(frozen=True, eq=False, repr=False)
class FixedLenSequenceFeature(FeatureBase):
    """Any number of steps of one shape: an array `[batch, steps, *shape]`, padded to the longest.

    The batch holds each record's number of steps under `lengths_key`, if given. As in
    TensorFlow, use in `features` needs `allow_missing=True` and pads with the scalar
    `default_value`; use in `sequence_features` takes no default and pads with zeros.
    """

    shape: Any
    dtype: Any
    allow_missing: bool = False
    default_value: Any = None
    lengths_key: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class RawFeature(FeatureBase):
    """One bytes value that holds an array, as `tobytes()` wrote it: `[batch, *shape]`.

    One dimension may be -1, which gives a `Ragged`.
    """

    shape: Any
    dtype: Any


@dataclass(frozen=True, eq=False, repr=False)
class TensorFeature(FeatureBase):
    """One bytes value that `tf.io.serialize_tensor` wrote: `[batch, *shape]`.

    Dimensions may be -1, which gives a `Ragged`.
    """

    shape: Any
    dtype: Any


def _interval(name: str, value: Any, most: float) -> tuple[float, float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = 0.0
    if not (0 < low <= high <= most and math.isfinite(high)):
        limit = f" <= {most:g}" if math.isfinite(most) else ""
        raise ValueError(f"{name} must be (low, high), with 0 < low <= high{limit}, not {shown(value)}")
    return low, high


@dataclass(frozen=True)
class RandomCrop:
    """The Inception crop: a box with a random share of the `area`, and a random `ratio` of width to height.

    If ten draws do not fit in the image, it is the largest box in the centre that has such a ratio.
    """

    area: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        object.__setattr__(self, "area", _interval("area", self.area, 1))
        object.__setattr__(self, "ratio", _interval("ratio", self.ratio, math.inf))


@dataclass(frozen=True)
class CenterCrop:
    """The centre of an image: `fraction` of the sides of the largest box that has the shape of `size`."""

    fraction: float = 0.875

    def __post_init__(self) -> None:
        fraction: Any = self.fraction
        if not (isinstance(fraction, numbers.Real) and 0 < float(fraction) <= 1):
            raise ValueError(
                f"fraction must be above 0 and at most 1, not {shown(fraction)}; the size is the feature's"
            )
        object.__setattr__(self, "fraction", float(fraction))


@dataclass(frozen=True, eq=False, repr=False)
class ImageFeature(FeatureBase):
    """One PNG, JPEG, BMP, GIF or WebP, as `[height, width, channels]`.

    size: (height, width) to stretch each image, or its `crop`, to; the batch is then one array. Without
        it, the batch is an object array of images.
    mode: L, LA, RGB or RGBA, as uint8; "I;16", grey as uint16; or "P", a palette's indices.
    crop: a `RandomCrop` or a `CenterCrop`.
    flip: mirror half of the records. All images of a record share their crop and flip, which depend on
        the seed, the epoch and the record alone.
    resample: "bilinear", "bicubic", or "nearest" for masks. Mode "P" is always "nearest".
    normalize: (mean, std), each a number or one for each channel, for float32 `(pixel / 255 - mean) / std`.
        16 bits are divided by 65,535.
    channels_first: give `[channels, height, width]`.
    """

    size: tuple[int, int] | None = None
    mode: str = "RGB"
    _: KW_ONLY
    crop: RandomCrop | CenterCrop | None = None
    flip: bool = False
    resample: Literal["bilinear", "bicubic", "nearest"] = "bilinear"
    normalize: tuple[Any, Any] | None = None
    channels_first: bool = False

    def __post_init__(self) -> None:
        if self.mode not in IMAGE_MODES:
            raise ValueError(f"mode must be one of {', '.join(IMAGE_MODES)}, not {shown(self.mode)}")
        if not isinstance(self.crop, RandomCrop | CenterCrop | None):
            raise ValueError(f"crop must be RandomCrop(), CenterCrop() or None, not {shown(self.crop)}")
        if self.crop and self.size is None:
            raise ValueError("crop needs a size, to resize each crop to")
        for name in ("flip", "channels_first"):
            if (value := getattr(self, name)) not in (True, False):
                raise ValueError(f"{name} must be True or False, not {shown(value)}")
        if self.resample not in ("bilinear", "bicubic", "nearest"):
            raise ValueError(
                f"resample must be 'bilinear', 'bicubic' or 'nearest', not {shown(self.resample)}"
            )
        if self.normalize is not None:
            object.__setattr__(self, "normalize", _mean_and_std(self.normalize, self.mode))
        if self.size is not None:
            size = _as_shape(self.size)
            if len(size) != 2 or min(size) < 1:
                raise ValueError(f"size must be (height, width), both positive, not {shown(self.size)}")
            object.__setattr__(self, "size", size)


def _mean_and_std(given: Any, mode: str) -> tuple[Any, ...]:
    if mode == "P":
        raise ValueError('normalize cannot go with mode "P", whose values are indices')
    channels, pair = IMAGE_MODES[mode], []
    with contextlib.suppress(TypeError, ValueError):
        pair = [np.asarray(part, np.float64).squeeze() for part in given]
    if len(pair) != 2 or any(
        part.shape not in ((), (channels,)) or not np.isfinite(part).all() for part in pair
    ):
        raise ValueError(f"normalize must be (mean, std), each one number or {channels}, not {shown(given)}")
    if not (pair[1] > 0).all():
        raise ValueError(f"normalize needs a std above 0, not {pair[1].tolist()}")
    if (pair[0] >= 16).any():  # as in (123.675, 116.28, 103.53)
        raise ValueError(f"normalize applies to pixels from 0 to 1, so divide {shown(given)} by 255")
    return tuple(tuple(part.tolist()) if part.ndim else part.item() for part in pair)


def as_feature(name: str, feature: Any) -> FeatureBase:
    """Accept our features, and TensorFlow's, which are known by their names and fields."""
    if isinstance(feature, FeatureBase):
        return feature
    for kind in (FixedLenFeature, VarLenFeature, FixedLenSequenceFeature):
        if type(feature).__name__ == kind.__name__ and hasattr(feature, "_asdict"):
            arguments = feature._asdict()
            if hasattr(arguments.get("default_value"), "numpy"):  # an eager tensor
                arguments["default_value"] = arguments["default_value"].numpy()
            return kind(**arguments)
    raise ValueError(
        f"feature {shown(name)} must be a FixedLenFeature, VarLenFeature, FixedLenSequenceFeature, "
        f"RawFeature, TensorFeature or ImageFeature, not a {type(feature).__name__}"
    )


@dataclass(frozen=True)
class Schema:
    """The features of a data set. Pass it as `features`, or `print` it for Python to paste and edit."""

    features: dict[str, Any]
    sequence_features: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_tfx(cls, path: str | os.PathLike[str]) -> Self:
        """Read a local schema.pbtxt, as TFX and TensorFlow Data Validation write it.

        A feature that has a shape and is always present is fixed, as is one with a `dense_tensor`
        representation. Any other is variable. Deprecated features are left out.
        """
        from ._tfx import read_tfx_schema  # Declaring features must not cost protobuf's import.

        schema = cls({}, {})
        for name, dtype, is_list, shape, default in read_tfx_schema(path):
            if shape is None:
                (schema.sequence_features if is_list else schema.features)[name] = VarLenFeature(dtype)
            else:
                schema.features[name] = FixedLenFeature(shape, dtype, default)
        return schema

    def __str__(self) -> str:
        kinds = {type(item).__name__ for item in (*self.features.values(), *self.sequence_features.values())}
        kinds |= {
            crop.__name__ for crop in (CenterCrop, RandomCrop) if f"crop={crop.__name__}(" in repr(self)
        }
        lines = [f"from aiotfrec import {', '.join(sorted(kinds))}", ""] if kinds else []
        for variable, mapping in vars(self).items():
            if mapping or variable == "features":
                entries = (f"    {name!r}: {item!r}," for name, item in mapping.items())
                lines += [f"{variable} = {{", *entries, "}"]
        return "\n".join(lines)


FeatureMap: TypeAlias = Mapping[str, Any] | Schema
