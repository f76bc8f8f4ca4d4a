"""What travels between the stages."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._errors import DecodeError
from .._format.rows import Rows
from .._order.state import Position

Mark: TypeAlias = Callable[[int], Position]  # the position after that many rows; it holds no data


@dataclass(slots=True)
class Piece:
    """Raw records in their final order."""

    epoch: int
    rows: Rows
    size: int  # in bytes
    mark: Mark
    taken: int = 0  # rows that are already in a job


@dataclass(slots=True)
class EpochEnd:
    epoch: int
    whole: bool  # whether the stream began at its start


@dataclass(slots=True)
class Trail:
    """The marks of a job's parts. Positions are only worked out when someone asks for a state."""

    ends: list[int] = field(default_factory=list)
    marks: list[tuple[Mark, int]] = field(default_factory=list)

    def add(self, mark: Mark, first: int, count: int) -> None:
        before = self.ends[-1] if self.ends else 0
        self.ends.append(before + count)
        self.marks.append((mark, first - before))

    def position(self, rows: int) -> Position:
        mark, shift = self.marks[bisect_left(self.ends, rows)]
        return mark(rows + shift)


@dataclass(slots=True)
class Result:
    columns: list[Any]
    good: NDArray[np.int64] | None  # the job's rows that are in the columns; None for all
    failures: dict[int, DecodeError]  # by the job's row. The other rows that are not good were holes.


@dataclass(slots=True)
class Job:
    epoch: int
    count: int
    trail: Trail
    result: asyncio.Future[Result]


@dataclass(slots=True)
class Delivery:
    batch: Any
    count: int  # of rows that are not repeats
    epoch: int
    trail: Trail
    end: int  # the trail's rows up to the end of this batch
    taken: Callable[[], None] | None = None  # to call when the caller has it


# An error is an item too, so that it waits its turn behind the batches that come before it.
Raw: TypeAlias = Piece | EpochEnd | Exception
Decoding: TypeAlias = Job | EpochEnd | Exception
