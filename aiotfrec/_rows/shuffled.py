"""A group whose rows are not packed."""

from typing import Any

import numpy as np

from .._format.decode.engines import Empty
from .._order.blocks import Ints
from .._ragged import Ragged
from .columns import Columns, join_column, take


class ShuffledGroup:
    """A group's rows in another order. They are gathered on request."""

    truncated = 0

    def __init__(self, parts: list[Columns], order: Ints) -> None:
        """It empties `parts` as it joins them, so that the group is never in memory twice."""
        self._columns = {path: moved([part.pop(path) for part in parts]) for path in list(parts[0])}
        self._order = order
        self.row_bytes = 8 * len(self._columns)  # at least: a reference, or a row split

    def __len__(self) -> int:
        return len(self._order)

    def cells(self, start: int, stop: int) -> tuple[int, int]:
        return 0, 0

    def take(self, start: int, stop: int, empty: Empty) -> Columns:
        return take(self._columns, self._order[start:stop], empty)


def moved(parts: list[Any]) -> Any:
    if isinstance(parts[0], Ragged):
        return join_column(parts)
    end = sum(map(len, parts))
    whole = np.empty((end, *parts[0].shape[1:]), parts[0].dtype)  # Its pages cost nothing until written.
    while parts:
        end, stop = end - len(parts[-1]), end
        whole[end:stop] = parts.pop()
    return whole
