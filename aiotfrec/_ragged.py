"""Rows of different lengths."""

import importlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array: TypeAlias = NDArray[Any]

_unregistered: tuple[str, ...] = ("torch", "jax")  # the frameworks for which Ragged is not yet a pytree
_registering = threading.Lock()


class Ragged:
    """Rows of different lengths: row `i` is `values[row_splits[i]:row_splits[i + 1]]`.

    `values` is an array or, for rows of rows, another `Ragged`. It is a pytree for PyTorch and JAX,
    so `values` and `row_splits` may also be their arrays.
    """

    __slots__ = ("row_splits", "values")
    values: Any
    row_splits: NDArray[np.int64]

    def __init__(self, values: "ArrayLike | Ragged", row_splits: ArrayLike) -> None:
        register_pytrees()
        if isinstance(values, list | tuple) and values and isinstance(values[0], bytes):
            values = object_array(values)  # numpy's own string types drop trailing NULs.
        self.values = values if isinstance(values, Ragged) else np.asarray(values)
        splits = self.row_splits = np.asarray(row_splits, np.int64)
        ends = (splits[0], splits[-1]) if splits.ndim == 1 and len(splits) else None
        if ends != (0, len(self.values)) or (splits[1:] < splits[:-1]).any():
            raise ValueError(f"row_splits must rise from 0 to len(values), which is {len(self.values)}")

    @property
    def row_lengths(self) -> NDArray[np.int64]:
        return self.row_splits[1:] - self.row_splits[:-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self.values.dtype
        return dtype

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int | slice | Array | list[int] | list[bool]) -> Any:
        """Return one row; or a `Ragged` of the rows of a slice, a boolean mask or an array of indexes."""
        if isinstance(index, list) or getattr(index, "ndim", 0) > 0:
            bounds, chosen = _on_host(self.row_splits), _on_host(index)
            if (ndim := np.ndim(chosen)) != 1:
                raise IndexError(f"a mask or an array of indexes must have 1 dimension, not {ndim}")
            starts = bounds[:-1][chosen]
            taken = take_ranges(self.values, starts, bounds[1:][chosen] - starts)
            library, place = _library_of(self.row_splits)
            taken.row_splits = library.asarray(taken.row_splits, **place)
            return taken
        if isinstance(index, slice):
            rows = range(len(self))[index]
            if rows.step != 1:
                return self[np.arange(rows.start, rows.stop, rows.step)]
            splits = self.row_splits[rows.start : rows.start + len(rows) + 1]
            return unchecked_ragged(self.values[splits[0] : splits[-1]], splits - splits[0])
        row = operator.index(cast(int, index))
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {row} is out of range for {len(self)} rows")
        row %= len(self)
        return self.values[self.row_splits[row] : self.row_splits[row + 1]]

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, row_splits={self.row_splits!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return unchecked_ragged, (self.values, self.row_splits)

    def tolist(self) -> list[Any]:
        """Return the rows as nested Python lists."""
        return [row.tolist() for row in self]

    def to(self, device: Any, non_blocking: bool = False) -> "Ragged":
        """Return a `Ragged` of PyTorch tensors on `device`. One of bytes is returned as it is."""
        if isinstance(self.dtype, np.dtype) and self.dtype.kind in "OSU":
            return self
        values, row_splits = (
            (part if isinstance(part, Ragged) else as_tensor(part)).to(
                device=device, non_blocking=non_blocking
            )
            for part in (self.values, self.row_splits)
        )
        return unchecked_ragged(values, row_splits)

    def to_dense(self, pad_value: Any = None, length: int | None = None) -> Array:
        """Pad the rows to the longest one, or pad and cut them to `length`.

        `pad_value` defaults to 0, or `b""` for bytes. Inner rows are padded to their longest.
        The result is the same kind of array as `values`. Under `jax.jit`, give `length`.
        """
        if length is not None and length < 0:
            raise ValueError(f"length must not be negative, got {length}")
        if pad_value is None:
            pad_value = b"" if self.dtype == object else 0
        return pad(self, pad_value, length, np.empty)

    def to_sparse(self) -> tuple[NDArray[np.int64], Array, NDArray[np.int64]]:
        """Return `(indices, values, dense_shape)`, the parts of TensorFlow's `SparseTensor`."""
        if not isinstance(self.row_splits, np.ndarray):
            raise TypeError("to_sparse needs numpy arrays; call it before moving the Ragged to a device")
        lengths = self.row_lengths
        rows = np.repeat(np.arange(len(self)), lengths)
        places = np.stack([rows, np.arange(len(rows)) - self.row_splits[rows]], axis=1)
        if isinstance(self.values, Ragged):
            inner, values, shape = self.values.to_sparse()
        else:
            values, shape = self.values.reshape(-1), np.array(self.values.shape)
            inner = np.indices(self.values.shape).reshape(self.values.ndim, -1).T
        indices = np.concatenate([places[inner[:, 0]], inner[:, 1:]], axis=1)
        return indices, values, np.array([len(self), lengths.max(initial=0), *shape[1:]], np.int64)


Column: TypeAlias = Array | Ragged


def unchecked_ragged(values: Any, row_splits: Any) -> Ragged:
    """Make a `Ragged` from parts that are known to fit."""
    register_pytrees()
    ragged = Ragged.__new__(Ragged)
    ragged.values, ragged.row_splits = values, row_splits
    return ragged


def take_ranges(values: Any, starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> Ragged:
    """Return a row for each range of `values`."""
    splits = splits_of(lengths)
    places = np.repeat(starts - splits[:-1], lengths)
    places += np.arange(len(places))
    return unchecked_ragged(values[places], splits)


def slices(column: Any, cuts: Sequence[slice]) -> list[Any]:
    """Return `column[cut]` for each cut, which has no step. For a `Ragged` this is twice as quick."""
    if not isinstance(column, Ragged):
        return [column[cut] for cut in cuts]
    return [rows_between(column, cut.start, len(column) if cut.stop is None else cut.stop) for cut in cuts]


def rows_between(ragged: Ragged, start: int, stop: int) -> Ragged:
    """Return `ragged[start:stop]`, for one of numpy's arrays and bounds that lie within it."""
    splits = ragged.row_splits[start : stop + 1]
    first = splits.item(0)
    return unchecked_ragged(ragged.values[first : splits.item(-1)], splits - first)


def splits_of(lengths: ArrayLike) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def object_array(items: Sequence[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def concatenate(columns: Sequence[Any]) -> Any:
    """Join arrays, `Ragged`s or lists along their first axis."""
    if len(columns) == 1:
        return columns[0]
    if isinstance(columns[0], list):
        return [item for column in columns for item in column]
    if not isinstance(columns[0], Ragged):
        return np.concatenate(columns, dtype=columns[0].dtype)
    lengths = np.concatenate([column.row_lengths for column in columns])
    return unchecked_ragged(concatenate([column.values for column in columns]), splits_of(lengths))


def pad(ragged: Ragged, pad_value: Any, length: int | None, empty: Callable[..., Array]) -> Array:
    """Do the work of `to_dense`, in memory from `empty(shape, dtype)`."""
    values = ragged.values
    if isinstance(values, Ragged):
        values = pad(values, pad_value, None, empty)
    if not isinstance(values, np.ndarray):
        return _pad_on_device(values, ragged.row_splits, pad_value, length)
    lengths = ragged.row_lengths
    longest = int(lengths.max(initial=0))
    width = longest if length is None else length
    dense = empty((len(ragged), width, *values.shape[1:]), values.dtype)
    if width < longest:
        values = values[np.arange(len(values)) - np.repeat(ragged.row_splits[:-1], lengths) < width]
    used = np.arange(width) < lengths[:, None]
    dense.fill(pad_value)
    dense[used] = values
    return dense


def _pad_on_device(values: Any, row_splits: Any, pad_value: Any, length: int | None) -> Array:
    """Pad by gathering, as JAX's arrays cannot be written to, and no shape may depend on traced values."""
    library, place = _library_of(values)
    row_splits = library.asarray(row_splits, **place)
    starts, ends = row_splits[:-1, None], row_splits[1:, None]
    if length is None:
        length = int((ends - starts).max()) if len(starts) else 0
    places = starts + library.arange(length, **place)
    padding = library.full((1, *values.shape[1:]), pad_value, dtype=values.dtype, **place)
    dense: Array = library.concatenate([values, padding])[library.where(places < ends, places, len(values))]
    return dense


def _library_of(array: Any) -> tuple[Any, dict[str, Any]]:
    """Return numpy, jax.numpy or torch, and the arguments that put a new array beside this one."""
    if isinstance(array, np.ndarray):
        return np, {}
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__(), {}
    return importlib.import_module("torch"), {"device": array.device}


def _on_host(array: Any) -> Any:
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array) if hasattr(array, "ndim") else array


def as_tensor(array: Any) -> Any:
    """Return a PyTorch tensor, without a copy if PyTorch can use the array's memory."""
    if isinstance(array, np.ndarray) and not (
        array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    torch = sys.modules.get("torch") or importlib.import_module("torch")
    if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.as_tensor(array)


def register_pytrees() -> None:
    """Make `Ragged` a pytree for those of PyTorch and JAX that the program has imported.

    This runs whenever a `Ragged` is made, so the order of imports does not matter and we import neither.
    """
    for name in _unregistered:
        if sys.modules.get(name):
            _register(name)


def _register(name: str) -> None:
    global _unregistered
    framework = importlib.import_module(name)  # Waits, if another thread is still importing it.
    with _registering:  # A second registration is an error.
        if name not in _unregistered:
            return
        if name == "jax":
            trees = framework.tree_util
            trees.register_pytree_with_keys(
                Ragged, _flatten_with(trees.GetAttrKey), lambda _, parts: unchecked_ragged(*parts)
            )
        else:
            trees = importlib.import_module("torch.utils._pytree")  # PyTorch documents it under this name.
            trees.register_pytree_node(
                Ragged,
                lambda ragged: ([ragged.values, ragged.row_splits], None),
                lambda parts, _: unchecked_ragged(*parts),
                serialized_type_name="aiotfrec.Ragged",
                flatten_with_keys_fn=_flatten_with(trees.GetAttrKey),
            )
        _unregistered = tuple(other for other in _unregistered if other != name)


def _flatten_with(key: Callable[[str], Any]) -> Callable[[Ragged], Any]:
    return lambda ragged: ([(key("values"), ragged.values), (key("row_splits"), ragged.row_splits)], None)
