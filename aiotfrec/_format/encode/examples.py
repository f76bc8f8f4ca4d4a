"""From Python and numpy values to serialized Examples."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ..._ragged import Array, Ragged
from .. import protos
from .float32 import EXACT_UP_TO, first_changed

_BYTES_LIKE = (bytes, bytearray, memoryview)
_MESSAGE_KINDS = {"BytesList": "bytes_list", "FloatList": "float_list", "Int64List": "int64_list"}
_MISSING_TYPES = {"NoneType", "NAType", "NaTType", "MaskedConstant"}  # By name, so as not to import pandas.
_INTEGER_TYPE = re.compile(r"u?int\d+(\[pyarrow\])?", re.IGNORECASE)


class _Unsigned(int):
    """A value of a uint64 array. Among integers it keeps its bits, and among floats its value."""


def encode_example(mapping: Mapping[str, Any]) -> bytes:
    """Serialize a dict of values as an `Example`.

    A value is a number, bool, bytes or str, an array or nested list of them (which is
    flattened), or a `Feature`. Text is stored as UTF-8, bools as integers, and floats as
    float32. `None` and an untyped empty list give a feature with no kind, which reads as missing;
    so do pandas' `NA` and `NaT`, and `numpy.ma.masked`. It is a `ValueError` if a float is too large
    for float32, or looks like an id or a time that float32 would change; so is an array with masked
    values, or with nulls among integers.
    """
    return serialized(build_example(mapping))


def build_example(mapping: Mapping[str, Any]) -> Any:
    example = protos.Example()
    _fill_features(example.features, mapping)
    return example


def encode_sequence_example(
    context: Mapping[str, Any] | None, sequences: Mapping[str, Iterable[Any]]
) -> bytes:
    """Serialize a `SequenceExample`. Each sequence is a list or array of steps, taken as values are.

    The steps of a table, such as a DataFrame, are its rows.
    """
    example = protos.SequenceExample()
    _fill_features(example.context, context or {})
    for name, steps in _items(sequences):
        steps = steps.feature if message_name(steps) == "FeatureList" else steps
        steps = _as_array(name, steps) if is_table(steps) else steps
        if isinstance(steps, (str, Mapping, *_BYTES_LIKE)) or not isinstance(steps, Iterable):
            raise TypeError(f"sequence {name!r} must be a list or array of steps, not {type(steps).__name__}")
        features = example.feature_lists.feature_list[name].feature
        _fill_steps(features, name, steps)
    return serialized(example)


def is_table(value: Any) -> bool:
    """Say whether this is a table of pandas, Polars or Arrow. Iterating over one does not give its rows."""
    return hasattr(type(value), "columns") and hasattr(value, "__array__")


def serialized(message: Any) -> bytes:
    data: bytes = message.SerializeToString(deterministic=True)
    return data


def message_name(value: Any) -> str | None:
    """Messages are known by name, since TensorFlow's classes are not ours."""
    return value.DESCRIPTOR.name if hasattr(value, "DESCRIPTOR") else None


def _items(mapping: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"expected a mapping from names to values, not {type(mapping).__name__}")
    for name, value in mapping.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of features must be strings, not {type(name).__name__}")
        yield name, value


def _fill_features(features: Any, mapping: Mapping[str, Any]) -> None:
    features.SetInParent()
    for name, value in _items(mapping):
        _fill(features.feature[name], name, value)


def _fill(feature: Any, name: str, value: Any) -> None:
    message = message_name(value)
    if message == "Feature":
        feature.MergeFromString(value.SerializeToString())
    elif message in _MESSAGE_KINDS:
        getattr(feature, _MESSAGE_KINDS[message]).MergeFromString(value.SerializeToString())
    elif type(value).__name__ in _MISSING_TYPES:
        return
    elif hasattr(value, "__array__") and not isinstance(value, bytes | str):
        _fill_from_array(feature, name, _as_array(name, value))
    else:
        _fill_from_items(feature, name, _flattened(name, value))


def _as_array(name: str, value: Any) -> Array:
    """`np.asarray`, except where that would put numbers in the place of missing values."""
    if type(value) is np.ndarray:
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # A tensor on a GPU, say, or with a gradient.
        error.add_note(f"This is the value of feature {name!r}.")
        raise
    if isinstance(value, np.generic):
        return array
    # pandas, Polars and Arrow turn integers into floats, to have NaN for the nulls.
    has_nulls = array.dtype.kind == "f" and _INTEGER_TYPE.fullmatch(
        str(getattr(value, "dtype", getattr(value, "type", "")))
    )
    if has_nulls or (isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)):
        raise ValueError(f"feature {name!r}: an Example cannot hold masked or null values; fill or drop them")
    return array


def _as_float32(name: str, array: Array) -> Array:
    try:
        with np.errstate(all="ignore", over="raise"):
            rounded = array.astype("<f4")
    except (FloatingPointError, OverflowError):
        worst = max((value for value in array.flat if abs(value) < np.inf), key=abs)
        raise ValueError(
            f"feature {name!r}: {worst} does not fit float32, the only float that an Example holds; "
            "store `array.tobytes()`, and read it with a RawFeature"
        ) from None
    if (place := first_changed(array)) is not None:
        raise ValueError(
            f"feature {name!r}: float32, the only float that an Example holds, would change "
            f"{array.flat[place]} to {float(rounded.flat[place])}. Give ids and times an integer type, "
            "such as int64 milliseconds; or, if rounding is meant, cast to numpy.float32"
        )
    return rounded


def _fill_from_numbers(feature: Any, name: str, numbers: list[Any]) -> None:
    """Store Python's numbers as floats. Large ones stay objects, since float64 would round some integers."""
    are_small = max(map(abs, numbers), default=0) <= EXACT_UP_TO
    floats = np.array(numbers, "<f4") if are_small else _as_float32(name, np.array(numbers, object))
    _fill_from_array(feature, name, floats)


def _fill_from_array(feature: Any, name: str, array: Array) -> None:
    if array.dtype.kind == "f":
        feature.float_list.SetInParent()
        packed = (array if array.dtype == "<f4" else _as_float32(name, array)).tobytes()
        # Packed floats are laid out as one bytes value is, and this way keeps every bit.
        feature.float_list.MergeFromString(protos.BytesList(value=[packed]).SerializeToString())
    elif array.dtype.kind in "biu":
        feature.int64_list.SetInParent()
        feature.int64_list.value.extend(array.astype(np.int64).ravel().tolist())  # uint64 keeps its bits.
    elif array.dtype.kind in "OSUT":
        feature.bytes_list.SetInParent()
        _fill_from_items(feature, name, _flattened(name, array.ravel().tolist()))
    else:
        raise TypeError(f"feature {name!r}: an Example cannot hold {array.dtype}; store `array.tobytes()`")


def _flattened(name: str, value: Any) -> list[Any]:
    if isinstance(value, (int, float, str, *_BYTES_LIKE)):
        return [value]
    if hasattr(value, "__array__"):
        array = _as_array(name, value)
        if array.dtype.kind in "biuf":
            items: list[Any] = array.ravel().tolist()
            return list(map(_Unsigned, items)) if array.dtype.kind == "u" and array.itemsize == 8 else items
        return _flattened(name, array.ravel().tolist()) if array.dtype.kind in "OSUT" else [value]
    if not isinstance(value, list | tuple | range | Ragged):
        return [value]
    if set(map(type, value)) <= {int, float, bytes}:
        return list(value)
    return [item for part in value for item in _flattened(name, part)]


def _fill_from_items(feature: Any, name: str, items: list[Any]) -> None:
    types = set(map(type, items))
    if not types:
        return
    if all(issubclass(kind, int) for kind in types):
        if _Unsigned in types:
            items = [item - (item >> 63 << 64) if type(item) is _Unsigned else item for item in items]
        if min(items) < -(1 << 63) or max(items) >= 1 << 63:
            worst = max(items, key=abs)
            raise ValueError(
                f"feature {name!r}: {worst} does not fit int64; a uint64 array keeps all 64 bits"
            )
        feature.int64_list.value.extend(map(int, items))
    elif all(issubclass(kind, int | float) for kind in types):
        _fill_from_numbers(feature, name, items)
    elif all(issubclass(kind, (str, *_BYTES_LIKE)) for kind in types):
        feature.bytes_list.value.extend(
            item.encode() if isinstance(item, str) else bytes(item) for item in items
        )
    else:
        found = " and ".join(sorted({"int" if kind is _Unsigned else kind.__name__ for kind in types}))
        raise TypeError(f"feature {name!r}: expected only numbers, or only bytes and text, found {found}")


def _fill_steps(features: Any, name: str, steps: Iterable[Any]) -> None:
    """Give all steps one kind: `[0, 0.5]` is a sequence of floats."""
    signed = {}  # The true values of the steps that are stored with negative ones, as a large uint64 is.
    for number, step in enumerate(steps):
        _fill(feature := features.add(), name, step)
        if min(feature.int64_list.value, default=0) < 0 and not message_name(step):
            signed[number] = _flattened(name, step)
    kinds = {feature.WhichOneof("kind") for feature in features} - {None}
    if kinds == {"int64_list", "float_list"}:
        for number, feature in enumerate(features):
            if feature.HasField("int64_list"):
                _fill_from_numbers(feature, name, signed.get(number, feature.int64_list.value[:]))
    elif len(kinds) > 1:
        raise TypeError(f"sequence {name!r} mixes numbers with bytes")
