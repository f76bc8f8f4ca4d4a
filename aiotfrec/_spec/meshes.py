"""What the names of a device mesh's axes say about which ranks read the same data."""

import re
from collections.abc import Sequence
from typing import TypeAlias

from .._options import Shard

Axes: TypeAlias = Sequence[tuple[str, int, int]]  # each one's name and size, and this rank's place on it

_MODEL = re.compile(r"[tcspm]p|(tensor|context|sequence|pipeline|pipe|model)(_?parallel)?", re.I)
_DATA = re.compile(r"d?dp|[fh]sdp|batch|data(_?parallel)?|(dp_)?(replicate|shard)", re.I)


def splits_model(axes: Axes) -> bool:
    return any(size > 1 and _MODEL.fullmatch(name) for name, size, _ in axes)


def shard_in_meshes(meshes: Sequence[Axes]) -> Shard:
    """Return this rank's place on the data axes. A mesh with an unknown axis may be a view of another."""
    shards = set()
    for axes in meshes:
        others = [
            (name, size, place) for name, size, place in axes if size > 1 and not _MODEL.fullmatch(name)
        ]
        if all(_DATA.fullmatch(name) for name, _, _ in others):
            rank, world_size = 0, 1
            for _, size, place in others:
                rank, world_size = rank * size + place, world_size * size
            shards.add(Shard(rank, world_size))
    if len(shards) != 1:
        shapes = [{name: size for name, size, _ in axes} for axes in meshes]
        raise ValueError(
            f"the device meshes {shapes} split the model, but do not tell which ranks need the same batches; "
            "pass the data-parallel process group as shard"
        )
    return shards.pop()
