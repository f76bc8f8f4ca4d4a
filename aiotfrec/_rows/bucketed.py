"""Making the batches of `Bucket` from a group, as `_order.bucketing` plans them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._format.decode.engines import Empty
from .._options import Bucket
from .._order.blocks import Ints
from .._order.bucketing import plan_batches, shape_for
from .._ragged import Ragged, object_array
from .columns import Columns, PadValues, Path, batches_of, join, name_of, part_of, take, with_suffix
from .layout import MismatchError
from .padding import LENGTH, masked
from .sequences import Misfit, Sequences, check_sequences, pad_for
from .shuffled import moved

BATCH: Path = ("batch",)  # the one column that `ReadyBatch`es travel in


def sequence_columns(bucket: Bucket, columns: Columns) -> list[Path]:
    """Return the columns that `by` stands for."""
    if bucket.by is None:
        return [path for path, column in columns.items() if isinstance(column, Ragged)]
    return [path for path in columns if name_of(path) in bucket.by]


def first_misfit(bucket: Bucket, columns: Columns, pads: PadValues) -> Misfit | None:
    """Return a row that fits no batch, or raise a `MismatchError` if the columns cannot be bucketed."""
    paths, names = sequence_columns(bucket, columns), list(map(name_of, columns))
    if not paths or len(paths) < len(bucket.by or ()):
        problem = f"has by={list(bucket.by)}" if bucket.by else "needs by=, since no column is a Ragged"
        raise MismatchError(f"Bucket {problem}; the columns are {names}")
    check_sequences("bucket", {path: columns[path] for path in paths}, bucket.pad)
    for path, column in columns.items():
        # A padded feature's `lengths_key` may have this name, and then has the same numbers.
        if path in paths and path not in pads and name_of(path) + LENGTH in names:
            raise MismatchError(f"bucket adds the column {name_of(path) + LENGTH!r}, which the rows have")
        if path not in paths and bucket.lengths and isinstance(column, Ragged):
            raise MismatchError(
                f"with lengths, each batch has a fixed shape, so column {name_of(path)!r} cannot be a "
                "Ragged; add it to by, or leave it out"
            )
    most = bucket.lengths[-1] if bucket.lengths else bucket.max_tokens
    lengths = np.stack([columns[path].row_lengths for path in paths], axis=1)
    for row, column in np.argwhere(lengths > most)[:1].tolist():
        problem = (
            f"a row of {lengths[row, column]} values fits no batch, whose length is at most {most}; raise "
            f"{'the last of lengths' if bucket.lengths else 'max_tokens'}, or filter or shorten such rows"
        )
        return Misfit(row, problem, name_of(paths[column]))
    return None


@dataclass(frozen=True)
class BatchLayout:
    """What the batches of one source have in common. It holds no values."""

    bucket: Bucket
    columns: Columns  # of no rows
    pads: PadValues  # of the features that are padded without `bucket` too
    has_mask: bool

    def blank(self) -> Any:
        """Return a batch that is all padding."""
        width = shape_for(self.bucket, 1)[1]
        made = {}
        for path in sequence_columns(self.bucket, self.columns):
            values = self.columns[path].values
            made[path] = np.empty((0, width, *values.shape[1:]), values.dtype), np.empty(0, np.int32)
        return self.batch(made, self.columns, width)

    def batch(self, sequences: dict[Path, tuple[Any, Any]], others: Columns, width: int) -> Any:
        """Put a batch together, from its sequences' padded values and lengths, and its other columns."""
        columns = {path: others.get(path) for path in self.columns}
        for path, (values, lengths) in sequences.items():
            columns[path], columns[with_suffix(path, LENGTH)] = values, lengths
        pads = {path: value for path, value in self.pads.items() if path not in sequences}
        (batch,) = batches_of(columns, pads, [slice(0, None)])
        if not self.has_mask:
            return batch
        rows = shape_for(self.bucket, width)[0] if self.bucket.lengths else max(len(lengths), 1)
        return masked(batch, rows, self.bucket.pad, LENGTH)


class ReadyBatch(NamedTuple):
    """A whole batch. In the stages that follow it counts as one row, so a mix's weights count batches."""

    value: Any
    rows: int
    layout: BatchLayout


class BucketedGroup:
    """A group's batches. They are made on request."""

    truncated = 0

    def __init__(
        self, parts: list[Columns], pads: PadValues, bucket: Bucket, order: Ints, seed: int | None, mask: bool
    ) -> None:
        blank = join([part_of(_with_values(parts), 0, 0)])
        self._layout = BatchLayout(bucket, blank, pads, mask or bool(bucket.lengths))
        paths = sequence_columns(bucket, blank)
        self._sequences = {path: Sequences([part.pop(path) for part in parts]) for path in paths}
        self._others = {path: moved([part.pop(path) for part in parts]) for path in list(parts[0])}
        lengths = np.max([column.lengths for column in self._sequences.values()], axis=0)
        self._plan = plan_batches(lengths, bucket, order, seed)
        cells = int(np.diff(self._plan.splits) @ self._plan.widths) // len(self)
        self.row_bytes = cells * sum(column.model.nbytes for column in self._sequences.values())

    def __len__(self) -> int:
        return len(self._plan.widths)

    def cells(self, start: int, stop: int) -> tuple[int, int]:
        """Return how many places the real rows of these batches have, and how many of those are padding."""
        rows, splits, widths = self._plan
        cells = int(np.diff(splits[start : stop + 1]) @ widths[start:stop]) * len(self._sequences)
        chosen = rows[splits[start] : splits[stop]]
        return cells, cells - sum(int(column.lengths[chosen].sum()) for column in self._sequences.values())

    def take(self, start: int, stop: int, empty: Empty) -> Columns:
        layout, splits = self._layout, self._plan.splits[start : stop + 1]
        rows = self._plan.rows[splits[0] : splits[-1]]
        others, one_each = take(self._others, rows, empty), np.arange(len(rows) + 1)
        columns = []
        for path, column in self._sequences.items():
            pad = pad_for(layout.bucket.pad, name_of(path), column.model.dtype) or layout.pads.get(path)
            pad = pad_for(0, "", column.model.dtype) if pad is None else pad
            lengths = column.lengths[rows]
            columns.append((path, column, column.segments(rows, 0, lengths), lengths.astype(np.int32), pad))
        edges, batches = (splits - splits[0]).tolist(), []
        for low, high, width in zip(edges, edges[1:], self._plan.widths[start:stop].tolist(), strict=False):
            made = {
                path: (
                    column.fill(segments, one_each[low : high + 1], width, pad, np.empty)[0],
                    lengths[low:high],
                )
                for path, column, segments, lengths, pad in columns
            }
            batches.append(
                ReadyBatch(layout.batch(made, part_of(others, low, high), width), high - low, layout)
            )
        return {BATCH: object_array(batches)}


def _with_values(parts: Sequence[Columns]) -> Columns:
    """Return, of each column, a part that has values, and so the right dtype."""

    def has_values(column: Any) -> bool:
        return not isinstance(column, Ragged) or bool(len(column.values))

    return {path: max((part[path] for part in parts), key=has_values) for path in parts[0]}
