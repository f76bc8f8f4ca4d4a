"""Puts a parse case to TensorFlow, and to the protobuf runtime followed by a plain lookup."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from specs import Json, ParseCase, Spec, decode_default, dense_result, flatten, to_json, varlen_result
from wire import BYTES, FLOAT, INT

UNPARSABLE = "Could not parse example input"
KIND_NAME = {BYTES: "bytes_list", FLOAT: "float_list", INT: "int64_list"}
TF_DTYPE = {BYTES: tf.string, FLOAT: tf.float32, INT: tf.int64}


def describe(error: Exception) -> str:
    """Reduce an exception to its class and a cause free of paths and raw input."""
    if isinstance(error, UnicodeDecodeError) and UNPARSABLE.encode() in error.object:
        # This message quotes the record, which TensorFlow then fails to decode.
        return f"InvalidArgumentError: {UNPARSABLE}"
    text = str(getattr(error, "message", error))
    text = re.sub(r"\{\{function_node .*?\}\} |Name: <unknown>, ", "", text)
    text = re.split(r", value: '|\n|\s*\[Op:|\s*\[\[|\s*\(Is this even", text)[0]
    return f"{type(error).__name__}: {' '.join(text.split())[:160]}"


# The TensorFlow oracle.


def tf_features(spec: Spec) -> dict[str, Any]:
    converted = {}
    for name, item in spec.items():
        dtype, default = TF_DTYPE[item["dtype"]], None
        if "default" in item:
            default = decode_default(item["dtype"], item["default"])
        if item["type"] == "varlen":
            converted[name] = tf.io.VarLenFeature(dtype)
        elif item["type"] == "fixed":
            converted[name] = tf.io.FixedLenFeature(item["shape"], dtype, default)
        else:
            converted[name] = tf.io.FixedLenSequenceFeature(
                item["shape"], dtype, item["allow_missing"], default
            )
    return converted


def tf_result(dtype: str, tensor: Any) -> Json:
    if not isinstance(tensor, tf.SparseTensor):
        return dense_result(dtype, tensor.shape, to_json(dtype, np.ravel(tensor)))
    counts = np.zeros(tensor.dense_shape.numpy()[:-1], int)
    np.add.at(counts, tuple(tensor.indices.numpy().T[:-1]), 1)
    return varlen_result(dtype, to_json(dtype, tensor.values.numpy()), counts.tolist())


def tf_parse(case: ParseCase) -> Json:
    batch, spec = tf.constant(case.records, tf.string), tf_features(case.spec)
    if case.sequence_spec is None:
        parsed = tf.io.parse_example(batch, spec)
        return {k: tf_result(v["dtype"], parsed[k]) for k, v in case.spec.items()}
    context, lists, lengths = tf.io.parse_sequence_example(batch, spec, tf_features(case.sequence_spec))
    results = {k: tf_result(v["dtype"], context[k]) for k, v in case.spec.items()}
    for name, item in case.sequence_spec.items():
        result = results[name] = tf_result(item["dtype"], lists[name])
        if item["type"] != "varlen":
            result["lengths"] = lengths[name].numpy().tolist()
            continue
        # A SparseTensor hides trailing empty steps; a RaggedTensor counts them.
        ragged_spec = {name: tf.io.RaggedFeature(TF_DTYPE[item["dtype"]])}
        ragged = tf.io.parse_sequence_example(batch, None, ragged_spec)[1][name]
        rows = zip(result["row_lengths"], ragged.row_lengths().numpy(), strict=True)
        result["row_lengths"] = [row[:count] for row, count in rows]
    return results


# The protobuf runtime's parse, followed by the natural lookup.


def stored_values(message: Any, dtype: str) -> list[Any] | None:
    """Return a Feature's values, or None if it is absent or has no kind."""
    found = None if message is None else message.WhichOneof("kind")
    if found is None:
        return None
    if found != KIND_NAME[dtype]:
        raise ValueError(f"found {found}, expected {dtype}")
    return to_json(dtype, list(getattr(message, found).value))


def default_values(item: Json, size: int) -> list[Any]:
    dtype = item["dtype"]
    values = to_json(dtype, flatten(decode_default(dtype, item["default"])))
    if len(values) != size:
        raise ValueError("default has the wrong number of values")
    return values


def pad_rows(item: Json, rows: list[list[Any]]) -> Json:
    dtype, size = item["dtype"], math.prod(item["shape"])
    if any(len(row) % size for row in rows):
        raise ValueError("length is not a multiple of the step size")
    zero = ["" if dtype == BYTES else 0]
    filler = default_values(item, 1) if "default" in item else zero
    width = max(map(len, rows), default=0)
    values = flatten([row + filler * (width - len(row)) for row in rows])
    return dense_result(dtype, [len(rows), width // size, *item["shape"]], values)


def look_up_feature(item: Json, found: list[Any]) -> Json:
    dtype = item["dtype"]
    rows = [stored_values(message, dtype) for message in found]
    if item["type"] == "fixed":
        size = math.prod(item["shape"])
        default = default_values(item, size) if "default" in item else None
        rows = [default if row is None else row for row in rows]
        if any(row is None or len(row) != size for row in rows):
            raise ValueError("feature is missing or has the wrong length")
        return dense_result(dtype, [len(rows), *item["shape"]], flatten(rows))
    present = [row or [] for row in rows]
    if item["type"] == "varlen":
        return varlen_result(dtype, flatten(present), list(map(len, present)))
    if not item["allow_missing"]:
        raise ValueError("fixed_sequence needs allow_missing here")
    return pad_rows(item, present)


def look_up_feature_list(item: Json, found: list[Any]) -> Json:
    dtype = item["dtype"]
    rows = [
        [stored_values(step, dtype) or [] for step in getattr(message, "feature", ())] for message in found
    ]
    if item["type"] == "varlen":
        return varlen_result(dtype, flatten(rows), [list(map(len, r)) for r in rows])
    if "default" in item:
        raise ValueError("a feature list takes no default")
    if not item["allow_missing"] and any(message is None for message in found):
        raise ValueError("feature list is missing")
    if any(len(step) != math.prod(item["shape"]) for row in rows for step in row):
        raise ValueError("step has the wrong length")
    return pad_rows(item, list(map(flatten, rows))) | {"lengths": list(map(len, rows))}


def protobuf_parse(case: ParseCase) -> Json:
    checked = case.spec if case.sequence_spec is None else case.sequence_spec
    if any(0 in item.get("shape", ()) for item in checked.values()):
        raise ValueError("only a context feature may have a zero dimension")
    if case.sequence_spec is None:
        messages = [tf.train.Example.FromString(r) for r in case.records]
        maps = [message.features.feature for message in messages]
    else:
        messages = [tf.train.SequenceExample.FromString(r) for r in case.records]
        maps = [message.context.feature for message in messages]
    results = {
        name: look_up_feature(item, [mapping.get(name) for mapping in maps])
        for name, item in case.spec.items()
    }
    for name, item in (case.sequence_spec or {}).items():
        found = [message.feature_lists.feature_list.get(name) for message in messages]
        results[name] = look_up_feature_list(item, found)
    return results


def outcome(parse: Callable[[ParseCase], Json], case: ParseCase) -> Json:
    try:
        return {"expect": parse(case)}
    except (tf.errors.OpError, DecodeError, ValueError) as error:
        return {"error": describe(error)}


def judge(case: ParseCase) -> Json:
    """Put a case to both parsers. Two errors count as agreement."""
    records = [record.hex() for record in case.records]
    row: Json = {"name": case.name, "kind": "example", "records": records}
    if case.sequence_spec is None:
        row["spec"] = case.spec
    else:
        row["kind"] = "sequence_example"
        row |= {"context_spec": case.spec, "sequence_spec": case.sequence_spec}
    oracle, runtime = outcome(tf_parse, case), outcome(protobuf_parse, case)
    row |= oracle | {"protobuf_agrees": oracle.get("expect") == runtime.get("expect")}
    if not row["protobuf_agrees"]:
        row |= {f"protobuf_{key}": value for key, value in runtime.items()}
    return row
