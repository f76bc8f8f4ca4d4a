"""Which rows of a group share a batch of `Bucket`. Saved states depend on these choices."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from .._options import Bucket
from .._ragged import splits_of
from .blocks import Ints
from .packing import arranged


class Batches(NamedTuple):
    """Rows in their final order. Batch `i` has those from `splits[i]` to `splits[i + 1]`."""

    rows: Ints
    splits: Ints
    widths: Ints  # the length that each batch is padded to


def shape_for(bucket: Bucket, longest: int) -> tuple[int, int]:
    """Return how many rows a batch may have, and its length, given its longest row."""
    length = bucket.lengths[bisect_left(bucket.lengths, longest)] if bucket.lengths else longest
    return min(bucket.max_tokens // max(length, 1), bucket.max_rows or bucket.max_tokens), length


def plan_batches(lengths: Ints, bucket: Bucket, order: Ints, seed: int | None) -> Batches:
    """Cut rows into batches, from the longest down; `order` settles ties. A `seed` permutes them."""
    longest_first = order[np.argsort(-lengths[order], kind="stable")]
    sizes, widths, start = [], [], 0
    while start < len(lengths):
        rows, width = shape_for(bucket, lengths.item(longest_first.item(start)))
        sizes.append(min(rows, len(lengths) - start))
        widths.append(width)
        start += rows
    batches = np.repeat(np.arange(len(sizes)), sizes)
    chosen, counts = arranged(longest_first, batches, len(sizes), seed)
    splits = splits_of(counts)
    return Batches(longest_first[chosen], splits, np.array(widths)[batches[chosen[splits[:-1]]]])
