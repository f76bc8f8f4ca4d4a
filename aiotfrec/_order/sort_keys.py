"""The keys that a whole data set is sorted by, to shuffle it. A seed must always give the same ones."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .hashing import _GAMMA, _ROUNDS, key

Keys: TypeAlias = NDArray[np.uint64]


def sort_keys(first: int, count: int, seed: int) -> Keys:
    """Return the keys of `count` rows from number `first` on. Each step is one to one, so none are equal."""
    keys = np.arange(first, first + count, dtype=np.uint64)
    keys *= np.uint64(_GAMMA)
    keys += np.uint64(key(seed))
    for shift, factor in _ROUNDS:
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    return keys
