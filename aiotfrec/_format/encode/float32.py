"""Which values must not be rounded to float32, the only float that an Example holds.

Rounding a measurement is what the format is for. Rounding ids or timestamps merges distinct ones, and
nothing shows it later. They are told by their values: whole numbers, and any number that is as large as
the seconds since 1970. From 2^63 on no integer type could hold them, so those count as measurements.
"""

import numpy as np

from ..._ragged import Array

EXACT_UP_TO = 1 << 24  # float32 holds every whole number up to here.
_LIKE_A_TIME = 10**9
_BEYOND_INT64 = 1 << 63


def first_changed(values: Array) -> int | None:
    """Return the flat index of the first value that looks like an id or a time and would be changed.

    `values` holds floats, integers, or Python numbers as objects, which are all compared exactly.
    """
    is_float = values.dtype.kind == "f"
    if is_float and values.itemsize <= 4:
        return None
    flat = values.ravel()
    sizes = np.abs(flat if is_float else flat.astype(np.float64))
    (places,) = (sizes > EXACT_UP_TO).nonzero()
    if not len(places):
        return None
    places = places[sizes[places] <= _BEYOND_INT64]
    exact = np.abs(flat[places] if is_float else flat[places].astype(object))
    rounded = sizes[places].astype(np.float32).astype(exact.dtype)
    changed = (rounded != exact) & (exact < _BEYOND_INT64) & ((exact > _LIKE_A_TIME) | (exact % 1 == 0))
    return int(places[changed.argmax()]) if changed.any() else None
