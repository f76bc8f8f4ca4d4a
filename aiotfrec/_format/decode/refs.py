"""Decoding records by their refs, which know where each came from, and may have holes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._buffers import Allowance
from ..._errors import DecodeError
from ..framing.records import HOLE, RecordRefs, place_in
from ..images.crops import Draws
from .decoder import AnyDecoder
from .padded import Batching


def decode_records(
    decoder: AnyDecoder,
    parts: list[RecordRefs],
    allowance: Allowance,
    batching: Batching | None = None,
    draws_of: Callable[[NDArray[np.int64]], Draws] | None = None,
) -> tuple[list[Any], Any, dict[int, DecodeError]]:
    """Return the columns, the place of each row (None if all places have rows), and the errors by place."""
    present = None
    if any(part.holes for part in parts):
        present = np.flatnonzero(np.concatenate([part.refs for part in parts]) != HOLE)
        parts = [part[part.refs != HOLE] for part in parts]
    draws = None
    if draws_of:
        draws = draws_of(np.arange(sum(map(len, parts))) if present is None else present)
    columns, errors = decoder.decode(parts, allowance, batching, draws)
    good, failures = present, {}
    if errors:
        places = np.arange(sum(map(len, parts))) if present is None else present
        good = np.delete(places, list(errors))
        for index, error in errors.items():
            path, record, offset = place_in(parts, index)
            failures[int(places[index])] = type(error)(error.problem, path, record, error.feature, offset)
    return columns, good, failures
