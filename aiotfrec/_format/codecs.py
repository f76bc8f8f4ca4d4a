"""Arrays that are stored inside one bytes value: raw, or as a TensorProto."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError as ProtobufError

from .._buffers import Allowance
from .._claims import MAX_GROWTH_BYTES, MAX_LEFT_OUT_BYTES
from .._features import BYTES, FeatureBase, dtype_name
from .._ragged import Array, Column, object_array, splits_of, unchecked_ragged
from . import protos

# TensorFlow's DataType numbers, with the field that lists values when there is no tensor_content.
TENSOR_TYPES = {
    1: ("float32", "float_val"),
    2: ("float64", "double_val"),
    3: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    6: ("int8", "int_val"),
    7: ("bytes", "string_val"),
    8: ("complex64", "scomplex_val"),
    9: ("int64", "int64_val"),
    10: ("bool", "bool_val"),
    14: ("bfloat16", "half_val"),
    17: ("uint16", "int_val"),
    18: ("complex128", "dcomplex_val"),
    19: ("float16", "half_val"),
    22: ("uint32", "uint32_val"),
    23: ("uint64", "uint64_val"),
}
ARRAY_BYTES = 160  # an ndarray object and its entry in a batch
_USUAL_RATIO = 16  # Inflating by more counts as growth.


class BadValueError(Exception):
    """A bytes value cannot be decoded. The decoder adds the record and the feature."""


@dataclass(frozen=True)
class Codec:
    """Turns a bytes value into an array of `shape`, in which -1 is any size.

    With no shape, a column is an object array of whatever `decode` returns.
    """

    decode: Callable[[bytes], Array]
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any]
    slow: bool = False  # whether one batch is enough work, and output, for one thread
    draws: bool = False  # whether it needs random numbers

    def fill(
        self, values: list[bytes], draws: Array | None, out: Any, allowance: Allowance
    ) -> dict[int, str]:
        """Decode into `out`, one array if the shape is fixed, and else a list. Return the problems."""
        problems, fixed = {}, isinstance(out, np.ndarray)
        for index, value in enumerate(values):
            try:
                array = self.decode(value)
            except BadValueError as error:
                problems[index] = str(error)
                continue
            out[index] = array[()] if fixed else array
            if not fixed:  # Stacking copies it.
                allowance.charge(2 * array.nbytes + ARRAY_BYTES)
        return problems

    def stack(self, arrays: Sequence[Array]) -> Column:
        if self.shape is None:
            return object_array(arrays)
        # Each dimension up to the last free one becomes a level of a Ragged.
        depth = max((axis + 1 for axis, size in enumerate(self.shape) if size < 0), default=0)
        inner = self.shape[depth:]
        flat = [array.reshape(math.prod(array.shape[:depth]), *inner) for array in arrays]
        column: Column = np.concatenate([np.empty((0, *inner), self.dtype), *flat], dtype=self.dtype)
        for axis in reversed(range(depth)):
            sizes = np.array([array.shape[axis] for array in arrays], np.int64)
            rows = np.array([math.prod(array.shape[:axis]) for array in arrays], np.int64)
            column = unchecked_ragged(column, splits_of(np.repeat(sizes, rows)))
        return column


class _Growth:
    """Counts how far the arrays of one batch exceed the bytes that store them."""

    def __init__(self) -> None:
        self.left = MAX_GROWTH_BYTES

    def add(self, size: int) -> None:
        if size > self.left:
            raise BadValueError(
                f"the tensors of this batch claim over {MAX_GROWTH_BYTES >> 20} MiB that they do not store; "
                "if that is meant, use a smaller batch_size"
            )
        self.left -= max(size, 0)


@dataclass(frozen=True)
class _GrowingCodec(Codec):
    """For values that say themselves how large they become. `decode` also takes the batch's `_Growth`."""

    decode: Callable[..., Array]

    def fill(
        self, values: list[bytes], draws: Array | None, out: Any, allowance: Allowance
    ) -> dict[int, str]:
        decode = partial(self.decode, growth=_Growth())
        return Codec(decode, self.shape, self.dtype).fill(values, draws, out, allowance)


@dataclass(frozen=True, eq=False, repr=False)
class CodedFeature(FeatureBase):
    """One bytes value or, if `repeated`, any number, with a codec of the caller's."""

    codec: Codec
    repeated: bool


def raw_codec(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Codec:
    if dtype.hasobject:
        raise ValueError(
            "a RawFeature needs a numeric dtype; for the bytes, use FixedLenFeature([], 'bytes')"
        )
    if shape.count(-1) > 1 or (-1 in shape and 0 in shape):
        raise ValueError(f"only one dimension may be -1, and then none 0, but the shape is {list(shape)}")
    return Codec(partial(_decode_raw, shape, dtype), shape, dtype)


def view_raw(data: Array, dtype: np.dtype[Any]) -> Array:
    """Read uint8 data as `dtype`. Only 0 and 1 are valid bools, so those are compared."""
    return np.not_equal(data, 0) if dtype.kind == "b" else data.view(dtype)


def _decode_raw(shape: tuple[int, ...], dtype: np.dtype[Any], value: bytes | bytearray) -> Array:
    size = abs(math.prod(shape)) * dtype.itemsize
    if len(value) % size if -1 in shape else len(value) != size:
        expected = f"a multiple of {size}" if -1 in shape else size
        raise BadValueError(
            f"expected {expected} bytes for {dtype_name(dtype)} {list(shape)}, found {len(value)}"
        )
    return view_raw(np.frombuffer(value, np.uint8), dtype).reshape(shape)


def zlib_codec(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Codec:
    """Return the codec of a raw array that is compressed."""
    raw_codec(shape, dtype)  # It checks the arguments.
    return _GrowingCodec(partial(_decode_zlib, shape, dtype), shape, dtype, slow=True)


def _decode_zlib(shape: tuple[int, ...], dtype: np.dtype[Any], value: bytes, growth: _Growth) -> Array:
    usual = _USUAL_RATIO * len(value)
    most = usual + growth.left if -1 in shape else math.prod(shape) * dtype.itemsize
    inflater, data = zlib.decompressobj(), bytearray()
    try:
        # In steps, since `decompress` holds its result twice.
        while len(data) <= most and (part := inflater.decompress(value, min(most + 1, 1 << 24))):
            data += part
            value = inflater.unconsumed_tail
    except zlib.error as error:
        raise BadValueError(f"the tensor's zlib data is damaged: {error}") from None
    if len(data) <= most and not inflater.eof:
        raise BadValueError("the tensor's zlib data is cut short")
    if -1 in shape:
        growth.add(len(data) - usual)
    elif len(data) > most:
        raise BadValueError(f"expected {most} bytes for {dtype_name(dtype)} {list(shape)}, found more")
    return _decode_raw(shape, dtype, data)


def tensor_codec(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Codec:
    if dtype_name(dtype) not in [name for name, _ in TENSOR_TYPES.values()]:
        raise ValueError(f"a TensorFeature cannot hold {dtype}")
    return _GrowingCodec(partial(_decode_tensor, shape, dtype), shape, dtype)


def parse_tensor(value: bytes) -> tuple[Any, str, list[int]]:
    """Return a TensorProto with the name of its dtype, and its shape."""
    try:
        tensor = protos.Tensor.FromString(value)
    except (ProtobufError, RecursionError):
        tensor = None
    if tensor is None or tensor.dtype == 0:
        raise BadValueError(f"expected a serialized tensor, found {len(value)} other bytes")
    name = TENSOR_TYPES.get(tensor.dtype, (f"TensorFlow's type number {tensor.dtype}",))[0]
    return tensor, name, [dimension.size for dimension in tensor.tensor_shape.dim]


def _decode_tensor(shape: tuple[int, ...], dtype: np.dtype[Any], value: bytes, growth: _Growth) -> Array:
    tensor, name, found = parse_tensor(value)
    fits = len(found) == len(shape) and all(
        size >= 0 and wanted in (size, -1) for wanted, size in zip(shape, found, strict=True)
    )
    if not fits or name != dtype_name(dtype):
        raise BadValueError(f"expected a tensor of {dtype_name(dtype)} {list(shape)}, found {name} {found}")
    if math.prod(size or 1 for size in found) >= 1 << 31:
        raise BadValueError(f"the tensor's shape {found} is larger than any record can be")
    content = tensor.tensor_content
    if content and dtype != BYTES:
        return _decode_raw(tuple(found), dtype, content)
    values, count = _listed_values(tensor, dtype), math.prod(found)
    if content or len(values) > count or (count and not len(values)):
        raise BadValueError(f"expected {count} values for a tensor of shape {found}, found {len(values)}")
    if count:
        left_out = (count - len(values)) * (dtype.itemsize + (len(values[-1]) if dtype == BYTES else 0))
    else:  # Its empty rows take row splits.
        left_out = 8 * math.prod(found[: found.index(0)]) * (-1 in shape)
    most = MAX_LEFT_OUT_BYTES if -1 in shape else MAX_GROWTH_BYTES
    if left_out > most:
        raise BadValueError(
            f"the tensor of shape {found} claims {left_out} bytes that it does not store, and the limit is "
            f"{most >> 20} MiB; write all of its values, as tf.io.serialize_tensor does"
        )
    growth.add(left_out)
    # As in TensorFlow, the last value stands for all that are left out.
    return np.concatenate([values, np.repeat(values[-1:], count - len(values))]).reshape(found)


def _listed_values(tensor: Any, dtype: np.dtype[Any]) -> Array:
    listed = getattr(tensor, TENSOR_TYPES[tensor.dtype][1])[:]
    if dtype == BYTES:
        return object_array(listed)
    if dtype.kind == "c":
        if len(listed) % 2:
            raise BadValueError("the tensor has a complex value with no imaginary part")
        return np.array(listed, f"f{dtype.itemsize // 2}").view(dtype)
    stored = np.dtype(np.uint16) if dtype.name.endswith("float16") else dtype  # Halves are listed as bits.
    if (
        stored.kind in "iu"
        and listed
        and not np.iinfo(stored).min <= min(listed) <= max(listed) <= np.iinfo(stored).max
    ):
        raise BadValueError(f"the tensor has a value that does not fit {dtype}")
    return np.array(listed, stored).view(dtype)
