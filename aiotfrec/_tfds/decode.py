"""Decoding TensorFlow Datasets' flat Examples into its nested dicts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._errors import DecodeError
from .._format.decode.decoder import Decoder
from .._format.decode.engines import Empty
from .._format.images.pixels import require_pillow
from .layout import Batch
from .select import FeatureSelection


class NestingDecoder(Decoder):
    """Decodes the flat features, fails the records whose parts do not fit, and nests each batch."""

    def __init__(self, selection: FeatureSelection) -> None:
        leaves = selection.leaves()
        if any(leaf.needs_pillow for leaf in leaves):
            require_pillow()
        super().__init__(
            {name: feature for leaf in leaves for name, feature in leaf.features.items()},
            unwanted=selection.stored if selection.unknown() else None,
        )
        self._leaves, self._selection = leaves, selection

    def batches(self, columns: list[Any], cuts: Sequence[slice], empty: Empty = np.empty) -> list[Any]:
        return [self._nested(flat) for flat in super().batches(columns, cuts, empty)]

    def _missed(self, name: str, is_list: bool, steps: Sequence[Any]) -> str | None:
        if not self._selection.has_stored(name):
            return None
        return (
            "has no column in the batches: the metadata does not describe it, and a sample of the records "
            "lacked it; leave it out with select=, or pass the features to aiotfrec.stream"
        )

    def _check_values(self, columns: list[Any], bad: dict[int, DecodeError]) -> None:
        if columns and not bad:  # The decoder drops the bad rows, and asks again.
            flat = {field.name: column for field, column in zip(self.fields, columns, strict=True)}
            for leaf in self._leaves:
                for row, problem in leaf.check(flat).items():
                    bad.setdefault(row, DecodeError(problem, feature="/".join(leaf.path)))

    def _nested(self, flat: Batch) -> Batch:
        batch: Batch = {}
        for leaf in self._leaves:
            parent = batch
            for name in leaf.path[:-1]:
                parent = parent.setdefault(name, {})
            parent[leaf.path[-1]] = leaf.build(flat)
        return batch
