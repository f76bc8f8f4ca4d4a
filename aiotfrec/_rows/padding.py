"""`pad_remainder`: filling a short batch, and saying which of its rows are real."""

from typing import Any

import numpy as np

from .._ragged import Ragged, unchecked_ragged
from .columns import count_rows, flatten

MASK, FILE, RECORD, SOURCE = "_mask", "_file", "_record", "_source"


def masked(batch: dict[str, Any], size: int) -> dict[str, Any]:
    """Return the batch with `size` rows, and with a mask of those that it had."""
    if MASK in batch:
        raise ValueError(f"pad_remainder adds the column {MASK!r}, but the batches have that already")
    rows = count_rows(flatten(batch))
    return (batch if rows == size else _filled(batch, size - rows)) | {MASK: np.arange(size) < rows}


def _filled(value: Any, missing: int, name: object = None) -> Any:
    if isinstance(value, dict):
        return {name: _filled(item, missing, name) for name, item in value.items()}
    if isinstance(value, Ragged):
        return unchecked_ragged(value.values, np.pad(value.row_splits, (0, missing), "edge"))
    filler = np.zeros((missing, *value.shape[1:]), value.dtype)
    if value.dtype.hasobject:
        filler[...] = "" if name in (FILE, SOURCE) else b""
    return np.concatenate([value, filler], dtype=value.dtype)
