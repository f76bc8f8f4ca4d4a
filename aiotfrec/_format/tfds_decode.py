"""Decoding TensorFlow Datasets' flat Examples into its nested dicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._buffers import Allowance
from .._errors import DecodeError
from .decode import Decoded, Decoder
from .engines import Empty, Source, count_records
from .padded import Batching
from .tfds_layout import Batch, Leaf


class NestingDecoder(Decoder):
    """Decodes the flat features, fails the records whose parts do not fit, and nests each batch."""

    def __init__(self, leaves: list[Leaf]) -> None:
        super().__init__({name: feature for leaf in leaves for name, feature in leaf.features.items()})
        self._leaves = leaves

    def decode(self, source: Source, allowance: Allowance, batching: Batching | None = None) -> Decoded:
        columns, failures = super().decode(source, allowance, batching)
        flat = {field.name: column for field, column in zip(self.fields, columns, strict=True)}
        misfits = {
            row: DecodeError(problem, feature="/".join(leaf.path))
            for leaf in self._leaves
            for row, problem in leaf.check(flat).items()
        }
        if not misfits:
            return columns, failures
        records = np.delete(np.arange(count_records(source)), list(failures))  # of each row
        failures |= {int(records[row]): error for row, error in misfits.items()}
        kept = np.delete(np.arange(len(records)), list(misfits))
        return [column[kept] for column in columns], dict(sorted(failures.items()))

    def batches(self, columns: list[Any], cuts: Sequence[slice], empty: Empty = np.empty) -> list[Any]:
        return [self._nested(flat) for flat in super().batches(columns, cuts, empty)]

    def _nested(self, flat: Batch) -> Batch:
        batch: Batch = {}
        for leaf in self._leaves:
            parent = batch
            for name in leaf.path[:-1]:
                parent = parent.setdefault(name, {})
            parent[leaf.path[-1]] = leaf.build(flat)
        return batch
