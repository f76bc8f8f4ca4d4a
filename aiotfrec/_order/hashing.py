"""The randomness behind every order. Saved states depend on it, so it must never change."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK = (1 << 64) - 1
_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's finalizer


class Purpose(IntEnum):
    RUNS = 1
    OFFSET = 2
    WINDOW = 3
    TRANSFORM = 4


def key(*numbers: int) -> int:
    """Hash integers, each modulo 2^64, to 64 bits. Their order matters."""
    state = 0
    for number in numbers:
        state = ((state ^ number) + _GAMMA) & _MASK
        for shift, factor in _ROUNDS:
            state = ((state ^ state >> shift) * factor) & _MASK
        state ^= state >> 31
    return state


def permutation(count: int, seed: int) -> NDArray[np.int64]:
    """Order `range(count)` by a hash of each number."""
    index = np.arange(count, dtype=np.uint64)
    hashes: NDArray[Any] = index * np.uint64(_GAMMA)
    hashes += np.uint64(seed)
    for shift, factor in _ROUNDS:
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    # With the number in the low bits no two are equal, so every sort gives the same result.
    low = np.uint64((1 << count.bit_length()) - 1)
    hashes &= ~low
    hashes |= index
    hashes.sort()
    hashes &= low
    return hashes.view(np.int64)
