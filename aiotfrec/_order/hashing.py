"""The randomness behind every order. Saved states depend on it, so it must never change."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import backend, kernels

_MASK = (1 << 64) - 1
_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's finalizer
_HASHED_AT_ONCE = 1 << 16  # This bounds the temporary arrays.


class Purpose(IntEnum):
    """The first number of each `key`, which keeps the uses of one seed apart."""

    RUNS = 1
    OFFSET = 2
    WINDOW = 3
    TRANSFORM = 4
    FLAT_MAP = 5
    GROUP = 6
    PACKED = 7
    IMAGES = 8


def key(*numbers: int) -> int:
    """Hash integers, each modulo 2^64, to 64 bits. Their order matters."""
    state = 0
    for number in numbers:
        state = ((state ^ number) + _GAMMA) & _MASK
        for shift, factor in _ROUNDS:
            state = ((state ^ state >> shift) * factor) & _MASK
        state ^= state >> 31
    return state


def uniforms(seed: int, columns: Sequence[NDArray[np.int64]], count: int) -> NDArray[np.float64]:
    """Return `count` numbers from 0 to 1 for each row of the columns, which depend on that row alone."""
    state: NDArray[Any] = np.full((len(columns[0]), 1), seed, np.uint64)
    for numbers in (*(column[:, None] for column in columns), np.arange(count)):
        state = (state ^ numbers.astype(np.uint64)) + np.uint64(_GAMMA)  # These are the steps of `key`.
        for shift, factor in _ROUNDS:
            state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
        state ^= state >> np.uint64(31)
    return np.asarray((state >> np.uint64(11)) / (1 << 53), np.float64)


def permutation(count: int, seed: int) -> NDArray[np.int64]:
    """Order `range(count)` by a hash of each number."""
    if backend != "native":
        return _sorted_by_hash(count, seed)
    kernels.permute(seed, order := np.empty(count, np.int64))
    return order


def permuted(values: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    """Return `values[permutation(len(values), seed)]`, in little memory, since a window can have millions."""
    if backend == "native":
        kernels.permute(seed, out := np.empty_like(values), values)
        return out
    out = _sorted_by_hash(len(values), seed)
    for start in range(0, len(out), _HASHED_AT_ONCE):
        part = out[start : start + _HASHED_AT_ONCE]
        part[:] = values[part]
    return out


def _sorted_by_hash(count: int, seed: int) -> NDArray[np.int64]:
    hashes: NDArray[Any] = np.arange(count, dtype=np.uint64)
    # With the number in the low bits no two are equal, so every sort gives the same result.
    low = np.uint64((1 << count.bit_length()) - 1)
    for start in range(0, count, _HASHED_AT_ONCE):
        index = hashes[start : start + _HASHED_AT_ONCE]
        part = index * np.uint64(_GAMMA)
        part += np.uint64(seed)
        for shift, factor in _ROUNDS:
            part ^= part >> np.uint64(shift)
            part *= np.uint64(factor)
        part &= ~low
        index |= part
    hashes.sort()
    hashes &= low
    return hashes.view(np.int64)
