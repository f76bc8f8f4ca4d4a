"""The schedule of a mix: which source gives each row, and each source's share of the shuffle's sizes.

A source's *lag* is its share of the rows so far, less the rows that it has given. Each row goes to the
source that would be the first to lag by a whole row, among those that lag at all (earliest deadline first).
That keeps every lag between -1 and 1, and so, counted from wherever a rank enters, within 2 rows.
When the weights change, the lags stay, or a rare source would never get its turn while they keep changing.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native import backend, kernels
from .._options import MIB, Shuffle
from .hashing import key

GROUP_ROWS = 8192
_WEIGHT_UNITS = 1 << 56  # Weights become integers, so that every machine makes the same choices.
_MOST_LAG = 64  # rows, in a state. In those units, twice as many would overflow.
_LEAST_WINDOW_BYTES, _LEAST_INTERLEAVE, _LEAST_ROWS = 2 * MIB, 2, 1024
_RARE_PERIOD = 8  # rows. A source that comes more often is in most batches anyway.
_PHASES = 1 << 32  # in a source's period
_COMPARED_STRIDES = _COMPARED_RANKS = 64


class Sizes(NamedTuple):
    """One source's `Shuffle.window_bytes`, `interleave` and `rows`."""

    window_bytes: int
    interleave: int
    rows: int


def shares_of(weights: Sequence[float]) -> list[Fraction]:
    total = sum(map(Fraction, weights)) or Fraction(1)
    return [Fraction(weight) / total for weight in weights]


def sizes_for(share: Fraction, shuffle: Shuffle) -> Sizes:
    def divided(whole: int, least: int) -> int:
        return max(round(whole * share), min(least, whole))

    return Sizes(
        divided(shuffle.window_bytes, _LEAST_WINDOW_BYTES),
        divided(shuffle.interleave, _LEAST_INTERLEAVE),
        divided(shuffle.rows or GROUP_ROWS, _LEAST_ROWS),
    )


class MixSchedule:
    """The choices that come next. For each source it gets a positive weight, the rows that it has given
    under these weights, and its lag before those, in rows; or None, to enter where this rank does.
    """

    def __init__(
        self, sources: Sequence[tuple[float, int, float | None]], rank: int, world_size: int
    ) -> None:
        weights, counts, owed = zip(*sources, strict=True)
        units = [max(round(share * _WEIGHT_UNITS), 1) for share in shares_of(weights)]
        total, rows = sum(units), sum(counts)
        entry = _lags_at(units, rank * _stride(units, world_size) if rank and None in owed else 0)
        entry = [
            new if old is None else round(Fraction(old) * total) for new, old in zip(entry, owed, strict=True)
        ]
        # The lags of the sources that came or went are not made up for. All share that, by weight.
        surplus = sum(entry)
        entry = [lag - surplus * unit // total for lag, unit in zip(entry, units, strict=True)]
        entry[units.index(max(units))] -= sum(entry)
        lags = [
            lag + unit * rows - total * given for lag, unit, given in zip(entry, units, counts, strict=True)
        ]
        if any(abs(lag) > min(len(lags) + 1, _MOST_LAG) * total for lag in lags):
            raise ValueError("the state is damaged: its sources' rows do not fit their weights")
        self._units, self._lags = np.array(units, np.int64), np.array(lags, np.int64)

    def owed(self) -> list[float]:
        """Return each source's lag, in rows."""
        return [lag / int(self._units.sum()) for lag in self._lags.tolist()]

    def next(self, rows: int) -> NDArray[np.int64]:
        """Return the source of each of the next rows."""
        picks = np.zeros(rows, np.int64)
        (kernels.schedule_mix if backend == "native" else schedule_mix)(self._units, self._lags, picks)
        return picks


def schedule_mix(units: NDArray[np.int64], lags: NDArray[np.int64], picks: NDArray[np.int64]) -> None:
    """The portable twin of `tfr_schedule_mix`."""
    weights, current = units.tolist(), lags.tolist()
    total = sum(weights)
    for row in range(len(picks)):
        best = -1
        for source, weight in enumerate(weights):
            lag = current[source] = current[source] + weight
            if lag > 0 and (best < 0 or (total - lag) * weights[best] < (total - current[best]) * weight):
                best = source
        current[best] -= total
        picks[row] = best
    lags[:] = current


def _lags_at(units: list[int], row: int) -> list[int]:
    """Return lags that the schedule could have at some row, without making the choices before it."""
    total = sum(units)
    lags = [unit * row % total for unit in units]
    # Each has given its whole rows. The rest go to the earliest deadlines, which is never worse.
    lagging = [source for source, lag in enumerate(lags) if lag]
    lagging.sort(key=lambda source: Fraction(total - lags[source], units[source]))
    for source in lagging[: sum(lags) // total]:
        lags[source] -= total
    return lags


def _stride(units: list[int], world_size: int) -> int:
    """Return how many rows apart the ranks enter.

    The rarest source's period, divided among the ranks, suits that source. But it may be a multiple of
    another's period, which would then come to all ranks at once. So it competes with some arbitrary strides,
    and the one wins that leaves no source's turns bunched: whose widest gap between ranks is the least.
    """
    total = sum(units)
    period = total // min(units)
    ranks = np.arange(min(world_size, _COMPARED_RANKS))
    # A source gets the rows that the commoner ones leave, so the rate of those rows counts too.
    rates = {*units, *accumulate(sorted(units))}
    rare = [rate for rate in rates if rate * _RARE_PERIOD <= total] or units

    def widest_gap(stride: int) -> int:
        steps = [rate * stride % total * _PHASES // total for rate in rare]
        return int(np.diff(np.sort(np.outer(steps, ranks) % _PHASES), append=_PHASES).max())

    others = (1 + key(number) % period for number in range(_COMPARED_STRIDES))
    return min([max(period // world_size, 1), *others], key=widest_gap)
