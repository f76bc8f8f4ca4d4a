"""`origin=True` where each record is one row: two more columns, which the batcher cuts with the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..._format.decode.decoder import AnyDecoder
from ..._format.decode.engines import Empty
from ..._rows.padding import FILE, RECORD
from ..._tasks.channel import Channel
from ..items import ColumnBatch, Decoded


async def add_origins(inbox: Channel[Decoded], outbox: Channel[Decoded]) -> None:
    async for item in inbox:
        if isinstance(item, ColumnBatch):
            places, positions = np.arange(item.places) if item.good is None else item.good, item.positions
            item = replace(
                item, columns=[*item.columns, positions.paths(places), positions.origins(places)[1]]
            )
        await outbox.put(item)


class OriginCutter:
    """Cuts batches as a decoder does, from its columns and the two that `add_origins` has added."""

    def __init__(self, decoder: AnyDecoder) -> None:
        self._decoder = decoder

    def batches(self, columns: list[Any], cuts: Sequence[slice], empty: Empty = np.empty) -> list[Any]:
        *decoded, paths, numbers = columns
        batches = self._decoder.batches(decoded, cuts, empty)
        for batch, cut in zip(batches, cuts, strict=True):
            for name, column in ((FILE, paths), (RECORD, numbers)):
                if name in batch:
                    raise ValueError(f"origin adds the column {name!r}, but the batches have that already")
                batch[name] = column[cut]
        return batches

    def blank(self) -> Any:
        return self._decoder.blank() | {FILE: np.empty(0, object), RECORD: np.empty(0, np.int64)}
