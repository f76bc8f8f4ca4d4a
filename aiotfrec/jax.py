"""Batches of global `jax.Array`s, on one host or many. Each process reads the rows that its devices hold."""

import asyncio
import inspect
import json
from collections.abc import Callable
from typing import Any, Unpack, cast

import numpy as np

from ._errors import missing_extra
from ._features import FeatureMap
from ._options import Shard, whole_number
from ._ragged import Ragged
from ._shown import shown
from ._spec.functions import checked_function
from ._spec.options import DEFAULTS, StreamOptions
from ._spec.sources import Input
from ._spec.stream_spec import StreamSpec
from ._stream import Stream

try:
    import jax
    from jax.experimental.multihost_utils import process_allgather
    from jax.sharding import NamedSharding, PartitionSpec, Sharding
except ImportError as error:
    raise missing_extra("aiotfrec.jax", "JAX", "jax") from error

__all__ = ["gather_state", "stream"]

_SHAPES = "column {!r} would differ in shape between processes; pad it to one length in a transform"


def stream(
    files: Input,
    features: FeatureMap | None = None,
    *,
    sharding: Sharding,
    sequence_features: FeatureMap | None = None,
    **options: Unpack[StreamOptions],
) -> Stream[Any]:
    """Stream batches of global arrays with this `sharding`. It has the options of `stream` but `shard`.

    `batch_size` is that of the global arrays. `transform` gets this process's rows, and the copy to the
    devices follows it, ahead of your loop. Every batch must be full, so most streams need `drop_remainder`
    or `pad_remainder`.
    """
    if "shard" in options:
        raise ValueError("sharding says which rows each process reads, so leave out shard")
    if not isinstance(cast(object, sharding), Sharding):
        raise ValueError(
            f"sharding must be one such as NamedSharding(mesh, P('data')), not {shown(sharding)}"
        )
    if options.get("bucket"):
        raise ValueError("the batches of bucket differ in shape, and global arrays cannot; use pack")
    placer = _Placer(
        sharding, whole_number("batch_size", options.get("batch_size", DEFAULTS["batch_size"]), 1)
    )
    options = options | {"shard": placer.shard, "batch_size": placer.rows}
    spec = StreamSpec(files, features, sequence_features, options)
    _check(spec, placer.is_replicated)
    return Stream(spec.replace(transform=_then(options.get("transform"), placer.place)))


def gather_state(batches: Stream[Any]) -> list[dict[str, Any]]:
    """Return the list to pass as `state=`, on any number of processes. Every process must call it."""
    own = np.frombuffer(json.dumps([batches._spec.rank, batches.state_dict()]).encode(), np.uint8)
    longest = int(process_allgather(np.int32(len(own))).max())
    size = 1 << longest.bit_length()  # Each new size is compiled anew.
    texts = process_allgather(np.pad(own, (0, size - len(own)), constant_values=ord(" ")))
    states = dict(json.loads(text.tobytes()) for text in np.asarray(texts).reshape(-1, size))
    return [states[rank] for rank in sorted(states)]


def _check(spec: StreamSpec, is_replicated: bool) -> None:
    """Refuse what would give the processes other shapes, other numbers of batches, or the wrong rows."""
    if not (spec.drop_remainder or spec.pad_remainder or (spec.is_row_stream and spec.is_endless)):
        raise ValueError(
            "the last batch could be short; pass drop_remainder=True to train, or pad_remainder=True"
        )
    if spec.world_size > 1 and not (
        spec.is_endless or spec.is_row_stream or spec.indexed or spec.fixed_length
    ):
        raise ValueError(
            "without the index, processes get different numbers of batches; leave out indexed=False"
        )
    if is_replicated and (spec.follows or not spec.ordered):
        raise ValueError(
            "processes that hold the same rows would read different ones from a Follow, or with "
            "ordered=False; shard the batch over all processes"
        )
    for source in spec.sources.values() if spec.world_size > 1 and not (spec.transform or spec.pack) else ():
        if source.decoder and source.decoder.pad_values and not (source.map or source.flat_map):
            raise ValueError(_SHAPES.format(next(iter(source.decoder.pad_values))))


def _then(transform: Any, place: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return a transform that calls the caller's, of whichever kind, and then `place` on a thread."""

    async def later(result: Any) -> Any:
        return await asyncio.to_thread(place, await result)

    def call(batch: Any, **keywords: Any) -> Any:
        result = transform(batch, **keywords) if transform else batch
        return later(result) if inspect.iscoroutine(result) else place(result)

    checked = checked_function("transform", transform, may_be_async=True)
    return (lambda batch, rng: call(batch, rng=rng)) if checked and checked.takes_rng else call


class _Placer:
    """Knows which of a global batch's rows this process holds, and puts them on its devices."""

    def __init__(self, sharding: Sharding, batch_size: int) -> None:
        self._sharding, self._batch_size = sharding, batch_size
        self._shapes: dict[str, tuple[int, ...]] = {}
        try:
            indices = self._sharding_of(1).devices_indices_map((batch_size,))
        except ValueError:
            raise ValueError(f"batch_size={batch_size} does not divide evenly under {sharding}") from None
        held: dict[int, set[range]] = {}
        for device, (rows,) in indices.items():
            held.setdefault(device.process_index, set()).add(range(batch_size)[rows])
        starts = {process: tuple(sorted(part.start for part in parts)) for process, parts in held.items()}
        shares, own = sorted(set(starts.values())), starts.get(jax.process_index(), ())
        self._part_rows = len(next(iter(next(iter(held.values())))))
        self.rows = len(own) * self._part_rows
        if not own or {len(share) for share in shares} != {len(own)} or self.rows * len(shares) != batch_size:
            raise ValueError(
                f"under {sharding}, the processes do not hold equal shares of the rows; "
                "use a mesh in which any two hold either the same rows or none in common"
            )
        self._offsets = {start: number * self._part_rows for number, start in enumerate(own)}
        self.shard, self.is_replicated = Shard(shares.index(own), len(shares)), len(shares) < len(held)

    def place(self, batch: Any) -> Any:
        return jax.tree_util.tree_map_with_path(
            self._global, batch, is_leaf=lambda leaf: isinstance(leaf, Ragged)
        )

    def _global(self, path: Any, column: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if isinstance(column, Ragged):
            raise ValueError(
                f"column {name!r} is a Ragged; use pack, or call its to_dense(length=) in a transform"
            )
        if (column := np.asarray(column)).dtype.kind in "OSU":
            raise ValueError(
                f"column {name!r} holds bytes or text; decode or drop it in a transform, or in features"
            )
        if column.shape[:1] != (self.rows,):
            raise ValueError(
                f"column {name!r} has shape {column.shape}, but must keep this process's {self.rows} rows"
            )
        if self.shard.world_size > 1 and self._shapes.setdefault(name, column.shape) != column.shape:
            raise ValueError(_SHAPES.format(name))
        narrow = column.astype(jax.dtypes.canonicalize_dtype(column.dtype), copy=False)
        if column.dtype.kind in "iu" and narrow is not column and (narrow != column).any():
            raise ValueError(
                f"column {name!r} has values beyond {narrow.dtype}; turn on jax_enable_x64, or drop it"
            )

        def part(index: Any) -> Any:
            first = self._offsets[index[0].start or 0]
            return narrow[(slice(first, first + self._part_rows), *index[1:])]

        return jax.make_array_from_callback(
            (self._batch_size, *column.shape[1:]), self._sharding_of(column.ndim), part
        )

    def _sharding_of(self, dimensions: int) -> Sharding:
        """A column with fewer dimensions than the sharding names takes its first ones."""
        sharding = self._sharding
        if isinstance(sharding, NamedSharding):
            return sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:dimensions]))
        return sharding
