"""Filling a short batch, and saying which of its rows are real."""

from typing import Any

import numpy as np

from .._cores import check_fits_memory
from .._ragged import Ragged, unchecked_ragged
from .columns import Columns, Path, count_rows, flatten, name_of
from .sequences import pad_for

MASK, FILE, RECORD, SOURCE = "_mask", "_file", "_record", "_source"
SEGMENT_IDS, POSITIONS, LENGTH = "_segment_ids", "_positions", "_length"  # added to a sequence's name


def source_column(name: str, rows: int) -> Columns:
    return {(SOURCE,): np.full(rows, name, object)}


def masked(batch: dict[str, Any], size: int, pad: Any = 0, suffix: str = SEGMENT_IDS) -> dict[str, Any]:
    """Return the batch with `size` rows, and with a mask of those that it had.

    `pad` is that of a `Pack` or `Bucket`. It is for the columns beside which there is one with the `suffix`.
    """
    if MASK in batch:
        raise ValueError(f"pad_remainder adds the column {MASK!r}, but the batches have that already")
    columns = flatten(batch)
    rows = count_rows(columns)

    def filled(value: Any, path: Path, is_sequence: bool = False) -> Any:
        if isinstance(value, dict):
            return {
                name: filled(item, (*path, name), f"{name}{suffix}" in value) for name, item in value.items()
            }
        if isinstance(value, Ragged):
            return unchecked_ragged(value.values, np.pad(value.row_splits, (0, size - rows), "edge"))
        check_fits_memory(size * value.itemsize * int(np.prod(value.shape[1:])), f"a batch_size of {size}")
        whole = np.empty((size, *value.shape[1:]), value.dtype)
        whole[:rows] = value
        whole[rows:] = (
            ""
            if path in ((FILE,), (SOURCE,))
            else pad_for(pad if is_sequence else 0, name_of(path), value.dtype)
        )
        return whole

    return (batch if rows == size else filled(batch, ())) | {MASK: np.arange(size) < rows}
