"""From a batch of numpy arrays to one of tensors."""

from typing import Any

import numpy as np
import torch

from .._ragged import Ragged, as_tensor

_MOST_PIPED_BYTES = 1 << 20
_PIPED_TYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64} | {
    torch.float16,
    torch.float32,
    torch.float64,
}


class WorkerBatch(dict[Any, Any]):
    """A dict whose small tensors are pickled as arrays. It unpickles as a plain dict of tensors.

    PyTorch gives each tensor from a worker a shared-memory segment, and passes its descriptor over a new
    connection. For a small tensor that costs more than sending the bytes through the queue's pipe.
    """

    def __copy__(self) -> "WorkerBatch":  # `DataLoader` copies a batch, which would else use `__reduce__`.
        return WorkerBatch(self)

    def __reduce__(self) -> Any:
        arrays = {name: item.numpy() for name, item in self.items() if _is_small_array(item)}
        return _with_tensors, ({**self, **arrays}, list(arrays))


def _is_small_array(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and value.dtype in _PIPED_TYPES
        and not value.requires_grad
        and value.nbytes <= _MOST_PIPED_BYTES
    )


def _with_tensors(batch: dict[Any, Any], names: list[Any]) -> dict[Any, Any]:
    return batch | {name: to_tensors(batch[name]) for name in names}


def to_tensors(value: Any, mapping: type[dict[Any, Any]] = dict, device: torch.device | None = None) -> Any:
    """Turn numeric arrays into tensors, without a copy if possible. Move those, and each numeric `Ragged`."""
    if isinstance(value, np.ndarray) and (value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"):
        value = as_tensor(value)
    if type(value) is dict:
        return mapping({name: to_tensors(item, mapping, device) for name, item in value.items()})
    if type(value) in (list, tuple):
        return type(value)(to_tensors(item, mapping, device) for item in value)
    return value.to(device) if device and isinstance(value, torch.Tensor | Ragged) else value
