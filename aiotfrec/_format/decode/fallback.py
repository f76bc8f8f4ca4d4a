"""The slow path: protobuf parses a record that a fast decoder has flagged. All errors are worded here."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from google.protobuf.message import DecodeError as ProtobufError

from ..._errors import DecodeError
from ..._features import ImageFeature, VarLenFeature, dtype_name
from .. import protos
from .fields import KIND_DTYPES, Field, Layout
from .wire import parse_all

PARSE_ERRORS = (ProtobufError, UnicodeDecodeError, RecursionError)  # The last two are pure-Python protobuf's.
USE_RECORDS = "to read payloads of any kind, use aiotfrec.records()"
_SEVERAL_IMAGES = 'for several images in one list, use VarLenFeature("bytes") in features, then decode_images'
_LISTED_NAMES = 40


def parse(record: bytes, fields: Sequence[Field], read_lists: bool) -> Any:
    """Return the record as a SequenceExample; without `read_lists`, its context alone. Floats are bits.

    Like TensorFlow and the C decoder, overlook damage inside features that nobody asked for.
    """
    try:
        (message,) = parse_all(protos.ExactSequenceExample if read_lists else protos.ExactExample, [record])
        return message if read_lists else protos.ExactSequenceExample(context=message.features)
    except PARSE_ERRORS:
        pass
    message = protos.ExactSequenceExample()
    try:
        envelope = protos.Envelope.FromString(record)
        maps = (envelope.features, envelope.feature_lists if read_lists else ())
        entries = [
            {
                entry.key: entry.value
                for part in parts
                for entry in protos.EnvelopeMap.FromString(part).entries
            }
            for parts in maps
        ]
        for field in fields:
            if (pieces := entries[field.is_list].get(field.name.encode())) is not None:
                value = map_of(message, field.is_list)[field.name]
                for piece in pieces:
                    value.MergeFromString(piece)
    except PARSE_ERRORS:
        kind = "a SequenceExample" if any(field.is_list for field in fields) else "an Example"
        raise DecodeError(f"the payload of {len(record)} bytes is not {kind}; {USE_RECORDS}") from None
    return message


def map_of(message: Any, is_list: bool) -> Any:
    return message.feature_lists.feature_list if is_list else message.context.feature


def check(message: Any, record: bytes, fields: Sequence[Field], inferred: bool) -> None:
    """Raise a DecodeError for the first field that the message does not satisfy."""
    steps: Sequence[Any]
    for field in fields:
        value = map_of(message, field.is_list).get(field.name)
        if value is None or not (field.is_list or value.WhichOneof("kind")):
            steps, problem = [], _missing(field, record) if field.required else None
        else:
            steps = value.feature if field.is_list else [value]
            problems = ((number, _mismatch(field, step)) for number, step in enumerate(steps))
            worded = (
                f"step {number}: {text}" if field.is_list else text for number, text in problems if text
            )
            problem = next(worded, None)
        if problem:
            raise DecodeError(
                problem + (advice(field.name, field.is_list, steps, field.kind) if inferred else ""),
                feature=field.name,
            )


def _mismatch(field: Field, feature: Any) -> str | None:
    kind = feature.WhichOneof("kind") or field.kind
    values = getattr(feature, kind).value
    if kind != field.kind:
        return f"expected {dtype_name(field.dtype)} (stored as {field.kind}), found {kind}"
    shape = list(field.shape)
    if field.layout == Layout.RAW:
        if len(values) != 1:
            return f"expected 1 bytes value, found {len(values)}"
        if len(values[0]) != field.count:
            return (
                f"expected {field.count} bytes for {dtype_name(field.dtype)} {shape}, found {len(values[0])}"
            )
    elif field.layout == Layout.RAGGED:
        if field.count and len(values) % field.count:
            return (
                f"expected a multiple of {field.count} values for steps of shape {shape}, found {len(values)}"
            )
    elif field.nullable and field.layout == Layout.DENSE:
        if len(values) > 1:
            return f"expected at most 1 value, found {len(values)}"
    elif isinstance(field.feature, ImageFeature) and len(values) > 1:
        return f"expected 1 value, found {len(values)}; {_SEVERAL_IMAGES}"
    elif (field.count or field.layout == Layout.DENSE) and len(values) != field.count:
        return (
            f"expected {field.count} value{'s' * (field.count != 1)} for shape {shape}, found {len(values)}"
        )
    if kind == "int64_list":
        low, high = field.int_range
        for value in values:
            if not low <= value <= high:
                return f"expected integers that fit {dtype_name(field.dtype)}, found {value}"
    return None


def _missing(field: Field, record: bytes) -> str:
    try:
        message = protos.SequenceExample.FromString(record)
    except PARSE_ERRORS:
        return "is missing"
    names, others = map_of(message, field.is_list), map_of(message, not field.is_list)
    if field.name in names:
        return "is missing: the record has the key, but no list under it"
    if field.name in others:
        if (
            field.is_list
            and isinstance(field.feature, ImageFeature)
            and len(others[field.name].bytes_list.value) > 1
        ):
            return f"is missing as a feature list; {_SEVERAL_IMAGES}"
        return f"is missing; it belongs in {'features' if field.is_list else 'sequence_features'}"
    if not names and not others:
        return f"is missing, and the record has no features at all; if it is no Example, {USE_RECORDS}"
    guess = "".join(
        f" (did you mean {name!r}?)" for name in difflib.get_close_matches(field.name, list(names), 1)
    )
    return f"is missing{guess}; the record has {_listing([*names, *others])}"


def _listing(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - _LISTED_NAMES} more" if len(ordered) > _LISTED_NAMES else ""
    return ", ".join(map(repr, ordered[:_LISTED_NAMES])) + more


def advice(name: str, is_list: bool, steps: Sequence[Any], guess: str = "bytes_list") -> str:
    """Say how to declare a feature that the sample was wrong about."""
    kinds = {step.WhichOneof("kind") for step in steps} - {None, guess}
    feature = VarLenFeature(KIND_DTYPES[min(kinds, default=guess)])
    argument = "sequence_features" if is_list else "features"
    return (
        f". The features were inferred from a sample; pass them as {argument}=, "
        f"with {name!r}: {feature!r} (print(aiotfrec.infer_features(files)) shows the others)"
    )
