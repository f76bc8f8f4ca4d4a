"""From columns of values to framed Examples, one for each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._native import backend, kernels
from ..._ragged import Array, splits_of
from .. import protos
from ..decode.fields import KINDS
from ..framing.frames import frame


class FlatColumn(NamedTuple):
    """One feature of some rows. All arrays are contiguous, and splits are int64."""

    name: str
    kind: str  # one of `KINDS`
    present: Array  # a bool for each row
    row_splits: Array  # counted in values
    values: Array  # int64, float32, or uint8 for bytes values end to end
    value_splits: Array = np.zeros(1, np.int64)  # of bytes values


def frame_rows(columns: Sequence[FlatColumn], rows: int, engine: str = backend) -> tuple[bytes, Array]:
    """Return the frames, and the offsets of each and of the end. Both engines give the same bytes."""
    if engine == "native":
        offsets = np.empty(rows + 1, np.int64)
        described = tuple((name.encode(), KINDS.index(kind) + 1, *arrays) for name, kind, *arrays in columns)
        return kernels.frame_rows(described, offsets), offsets
    frames = []
    for row in range(rows):
        # One map at a time, since protobuf would choose an order of its own.
        entries = b"".join(_entry(column, row) for column in columns if column.present[row])
        frames.append(frame(protos.Envelope(features=[entries]).SerializeToString()))
    return b"".join(frames), splits_of(list(map(len, frames)))


def _entry(column: FlatColumn, row: int) -> Any:
    start, stop = column.row_splits[row : row + 2].tolist()
    features = protos.Features()
    values = getattr(features.feature[column.name], column.kind)
    values.SetInParent()
    if column.kind == "bytes_list":
        splits = column.value_splits[start : stop + 1].tolist()
        values.value.extend(column.values[cut].tobytes() for cut in map(slice, splits, splits[1:]))
    else:
        values.value.extend(column.values[start:stop].tolist())
    return features.SerializeToString()
