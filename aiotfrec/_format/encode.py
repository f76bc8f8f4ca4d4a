"""From Python and numpy values to serialized Examples."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .._ragged import Array, Ragged
from . import protos

_BYTES_LIKE = (bytes, bytearray, memoryview)
_MESSAGE_KINDS = {"BytesList": "bytes_list", "FloatList": "float_list", "Int64List": "int64_list"}


def encode_example(mapping: Mapping[str, Any]) -> bytes:
    """Serialize a dict of values as an `Example`.

    A value is a number, bool, bytes or str, an array or nested list of them (which is
    flattened), or a `Feature`. Text is stored as UTF-8, bools as integers, and floats as
    float32. `None` and an untyped empty list give a feature with no kind, which reads as missing.
    """
    example = protos.Example()
    _fill_features(example.features, mapping)
    return _serialized(example)


def encode_sequence_example(
    context: Mapping[str, Any] | None, sequences: Mapping[str, Iterable[Any]]
) -> bytes:
    """Serialize a `SequenceExample`. Each sequence is a list or array of steps, taken as values are."""
    example = protos.SequenceExample()
    _fill_features(example.context, context or {})
    for name, steps in _items(sequences):
        steps = steps.feature if _message_name(steps) == "FeatureList" else steps
        if isinstance(steps, (str, *_BYTES_LIKE)) or not isinstance(steps, Iterable):
            raise TypeError(f"sequence {name!r} must be a list or array of steps, not {type(steps).__name__}")
        features = example.feature_lists.feature_list[name].feature
        for step in steps:
            _fill(features.add(), name, step)
        _unify(name, features)
    return _serialized(example)


def as_payload(record: Any) -> bytes:
    """Serialize what a writer was given: bytes, a protobuf message or a mapping."""
    if isinstance(record, _BYTES_LIKE):
        return bytes(record)
    if isinstance(record, Mapping):
        return encode_example(record)
    if hasattr(record, "SerializeToString"):
        return _serialized(record)
    raise TypeError(f"a record must be bytes, a protobuf message or a mapping, not {type(record).__name__}")


def _serialized(message: Any) -> bytes:
    data: bytes = message.SerializeToString(deterministic=True)
    return data


def _message_name(value: Any) -> str | None:
    """Messages are known by name, since TensorFlow's classes are not ours."""
    return value.DESCRIPTOR.name if hasattr(value, "DESCRIPTOR") else None


def _items(mapping: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"expected a mapping from names to values, not {type(mapping).__name__}")
    for name, value in mapping.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of features must be strings, not {name!r}")
        yield name, value


def _fill_features(features: Any, mapping: Mapping[str, Any]) -> None:
    features.SetInParent()
    for name, value in _items(mapping):
        _fill(features.feature[name], name, value)


def _fill(feature: Any, name: str, value: Any) -> None:
    message = _message_name(value)
    if message == "Feature":
        feature.MergeFromString(value.SerializeToString())
    elif message in _MESSAGE_KINDS:
        getattr(feature, _MESSAGE_KINDS[message]).MergeFromString(value.SerializeToString())
    elif hasattr(value, "__array__") and not isinstance(value, bytes | str):
        _fill_from_array(feature, name, np.asarray(value))
    elif value is not None:
        _fill_from_items(feature, name, _flattened(value))


def _fill_from_array(feature: Any, name: str, array: Array) -> None:
    if array.dtype.kind == "f":
        feature.float_list.SetInParent()
        with np.errstate(over="ignore"):
            packed = array.astype("<f4").tobytes()
        # Packed floats are laid out as one bytes value is, and this way keeps every bit.
        feature.float_list.MergeFromString(protos.BytesList(value=[packed]).SerializeToString())
    elif array.dtype.kind in "biu":
        feature.int64_list.SetInParent()
        feature.int64_list.value.extend(array.astype(np.int64).ravel().tolist())  # uint64 keeps its bits.
    elif array.dtype.kind in "OSUT":
        feature.bytes_list.SetInParent()
        _fill_from_items(feature, name, _flattened(array.ravel().tolist()))
    else:
        raise TypeError(f"feature {name!r}: an Example cannot hold {array.dtype}; store `array.tobytes()`")


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, (int, float, str, *_BYTES_LIKE)):
        return [value]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            items: list[Any] = (array.astype(np.int64) if array.dtype.kind == "u" else array).ravel().tolist()
            return items
        return _flattened(array.ravel().tolist()) if array.dtype.kind in "OSUT" else [value]
    if not isinstance(value, list | tuple | range | Ragged):
        return [value]
    if set(map(type, value)) <= {int, float, bytes}:
        return list(value)
    return [item for part in value for item in _flattened(part)]


def _fill_from_items(feature: Any, name: str, items: list[Any]) -> None:
    types = set(map(type, items))
    if not types:
        return
    if all(issubclass(kind, int) for kind in types):
        if min(items) < -(1 << 63) or max(items) >= 1 << 63:
            worst = max(items, key=abs)
            raise ValueError(
                f"feature {name!r}: {worst} does not fit int64; a uint64 array keeps all 64 bits"
            )
        feature.int64_list.value.extend(map(int, items))
    elif all(issubclass(kind, int | float) for kind in types):
        _fill_from_array(feature, name, np.array(items, np.float64))
    elif all(issubclass(kind, (str, *_BYTES_LIKE)) for kind in types):
        feature.bytes_list.value.extend(
            item.encode() if isinstance(item, str) else bytes(item) for item in items
        )
    else:
        found = " and ".join(sorted(kind.__name__ for kind in types))
        raise TypeError(f"feature {name!r}: expected only numbers, or only bytes and text, found {found}")


def _unify(name: str, steps: Any) -> None:
    """Give all steps one kind: `[0, 0.5]` is a sequence of floats."""
    kinds = {step.WhichOneof("kind") for step in steps} - {None}
    if kinds == {"int64_list", "float_list"}:
        for step in steps:
            if step.HasField("int64_list"):
                _fill_from_array(step, name, np.array(step.int64_list.value[:], np.float64))
    elif len(kinds) > 1:
        raise TypeError(f"sequence {name!r} mixes numbers with bytes")
