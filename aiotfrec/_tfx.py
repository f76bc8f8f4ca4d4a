"""Reading the schema.pbtxt of TFX: the part of tensorflow_metadata's `Schema` that says how to parse."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import text_format

from ._claims import MAX_DEFAULT_VALUES, MAX_RANK
from ._messages import build_messages
from ._shown import redacted, visible

_SEQUENCES = "##SEQUENCE##"  # the struct that holds a SequenceExample's feature lists
_TYPES = {"TYPE_UNKNOWN": 0, "BYTES": 1, "INT": 2, "FLOAT": 3, "STRUCT": 4}
_DTYPES = {_TYPES["BYTES"]: "bytes", _TYPES["INT"]: "int64", _TYPES["FLOAT"]: "float32"}
_USED_STAGES = {"UNKNOWN_STAGE": 0, "BETA": 3, "PRODUCTION": 4}
_OTHER_STAGES = {
    "PLANNED": 1,
    "ALPHA": 2,
    "DEPRECATED": 5,
    "DEBUG_ONLY": 6,
    "DISABLED": 7,
    "VALIDATION_DERIVED": 9,
}

# The text format goes by names, so the numbers of these fields are of no account.
_MESSAGES = {
    "Schema": ["repeated Feature feature 1", "map Group tensor_representation_group 2"],
    "Feature": [
        "string name 1",
        "Type type 2",
        "bool deprecated 3",
        "Stage lifecycle_stage 4",
        "Presence presence 5",
        "Shape shape 6",
        "Struct struct_domain 7",
    ],
    "Presence": ["double min_fraction 1"],
    "Shape": ["repeated Dimension dim 1"],
    "Dimension": ["int64 size 1"],
    "Struct": ["repeated Feature feature 1"],
    "Group": ["map Representation tensor_representation 1"],
    "Representation": ["Dense dense_tensor 1"],
    "Dense": ["string column_name 1", "Shape shape 2", "Default default_value 3"],
    "Default": [
        "oneof double float_value 1",
        "oneof int64 int_value 2",
        "oneof bytes bytes_value 3",
        "oneof uint64 uint_value 4",
    ],
}
_Schema = build_messages(_MESSAGES, {"Type": _TYPES, "Stage": _USED_STAGES | _OTHER_STAGES}, "proto2")[
    "Schema"
]


class TfxFeature(NamedTuple):
    """What a schema says of one stored feature."""

    name: str
    dtype: str
    is_list: bool = False  # a feature list
    shape: list[int] | None = None  # None if the number of values varies
    default: Any = None


def read_tfx_schema(path: str | os.PathLike[str]) -> list[TfxFeature]:
    name = redacted(os.fspath(path))
    try:
        schema = text_format.Parse(Path(path).read_text("utf-8-sig"), _Schema(), allow_unknown_field=True)
        if not schema.feature:
            raise ValueError("it has no `feature { ... }`")
        return list(_features(schema))
    except OSError as error:
        error.filename = name
        raise
    except (text_format.ParseError, ValueError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ValueError(
            visible(f"{name} cannot be read as a TFX schema in text format: {problem}")
        ) from None


def _features(schema: Any) -> Iterator[TfxFeature]:
    representations = schema.tensor_representation_group[""].tensor_representation.values()
    dense = {each.dense_tensor.column_name: each.dense_tensor for each in representations}
    filled = 0
    for feature in _in_use(schema.feature):
        if feature.name == _SEQUENCES:
            for child in _in_use(feature.struct_domain.feature):
                yield TfxFeature(child.name, _dtype(child), is_list=True)
            continue
        shape = fill = None
        if (tensor := dense.get(feature.name)) is not None:
            kind = tensor.default_value.WhichOneof("kind")
            shape, fill = _fixed(tensor.shape), kind and getattr(tensor.default_value, kind)
        elif feature.HasField("shape") and feature.presence.min_fraction == 1:
            shape = _fixed(feature.shape)
        if shape and len(shape) > MAX_RANK:
            raise ValueError(f"feature {feature.name!r} has a shape of over {MAX_RANK} dimensions")
        if shape is not None and fill is not None:
            filled += math.prod(shape) * (1 + len(fill) // 8 if isinstance(fill, bytes) else 1)
            if filled > MAX_DEFAULT_VALUES:
                raise ValueError(
                    f"with that of feature {feature.name!r}, the defaults have over {MAX_DEFAULT_VALUES:,} "
                    "values; remove its default_value"
                )
            for size in reversed(shape):
                fill = [fill] * size
        yield TfxFeature(feature.name, _dtype(feature), shape=shape, default=fill)


def _in_use(features: Iterable[Any]) -> Iterator[Any]:
    names = set()
    for feature in features:
        if not feature.name or feature.name in names:
            raise ValueError(f"each feature needs a name of its own, but one has {feature.name!r}")
        names.add(feature.name)
        if not feature.deprecated and feature.lifecycle_stage in _USED_STAGES.values():
            yield feature


def _dtype(feature: Any) -> str:
    if feature.type not in _DTYPES:
        raise ValueError(f"feature {feature.name!r} needs a type that an Example holds: BYTES, INT or FLOAT")
    return _DTYPES[feature.type]


def _fixed(shape: Any) -> list[int] | None:
    sizes = [dimension.size for dimension in shape.dim]
    return sizes if min(sizes, default=1) > 0 else None
