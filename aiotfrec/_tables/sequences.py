"""From columns, of which some are lists of lists, to framed SequenceExamples."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from .._format import protos
from .._format.encode.columns import FlatColumn
from .._format.framing.frames import frame
from .._ragged import Array, splits_of


class StepsColumn(NamedTuple):
    """One feature list of some rows."""

    present: Array  # a bool for each row
    row_splits: Array  # counted in steps
    steps: FlatColumn  # with a row for each step


def frame_sequences(columns: Sequence[FlatColumn | StepsColumn], rows: int) -> tuple[bytes, Array]:
    """Return the frames, and the offsets of each and of the end."""
    examples = [protos.SequenceExample(context={}) for _ in range(rows)]
    for column in columns:
        flat = column.steps if isinstance(column, StepsColumn) else column
        values = _listed(flat)
        for row in column.present.nonzero()[0].tolist():
            if isinstance(column, StepsColumn):
                steps = examples[row].feature_lists.feature_list[flat.name].feature
                for step in range(*column.row_splits[row : row + 2]):
                    _fill(steps.add(), flat, values, step)
            else:
                _fill(examples[row].context.feature[flat.name], flat, values, row)
    frames = [frame(example.SerializeToString(deterministic=True)) for example in examples]
    return b"".join(frames), splits_of(list(map(len, frames)))


def _listed(column: FlatColumn) -> list[list[Any]]:
    values: list[Any]
    if column.kind == "bytes_list":
        values = [
            column.values[start:stop].tobytes() for start, stop in pairwise(column.value_splits.tolist())
        ]
    else:
        values = column.values.tolist()
    return [values[start:stop] for start, stop in pairwise(column.row_splits.tolist())]


def _fill(feature: Any, column: FlatColumn, values: list[list[Any]], row: int) -> None:
    if column.present[row]:
        stored = getattr(feature, column.kind)
        stored.SetInParent()
        stored.value.extend(values[row])
