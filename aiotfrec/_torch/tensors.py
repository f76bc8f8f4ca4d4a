"""From a batch of numpy arrays to one of tensors."""

from typing import Any

import numpy as np
import torch


def to_tensors(value: Any) -> Any:
    """Turn numeric arrays into tensors, without a copy if PyTorch can use their memory."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        usable = value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0
        return torch.from_numpy(value if usable else value.astype(value.dtype.newbyteorder("="), order="C"))
    if type(value) is dict:
        return {name: to_tensors(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(to_tensors, value))
    return value
