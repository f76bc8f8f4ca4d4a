"""The one declaration of a stream's options. `StreamSpec` checks them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, TypeVar, get_args, get_type_hints

from .._options import Bucket, Cache, Limits, Pack, Shard, Shuffle
from .._paths import PathLike

F = TypeVar("F", bound=Callable[..., Any])
SavedState: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]  # of one rank, or of all


# Each option is declared once, with its type and default.
class _BatchOptions(TypedDict, total=False):
    batch_size: Annotated[int, 32]
    epochs: Annotated[int | None, 1]
    first_epoch: Annotated[int | None, None]
    steps: Annotated[int | None, None]
    drop_remainder: Annotated[bool, False]
    shuffle: Annotated[bool | Shuffle | None, False]
    subset: Annotated[slice | None, None]
    filter: Annotated[Callable[[Any], Any] | None, None]


class ColumnOptions(TypedDict, total=False):
    """These need columns, so `records` lacks them."""

    map: Annotated[Callable[[Any], Any] | None, None]
    flat_map: Annotated[Callable[..., Any] | None, None]
    pack: Annotated[Pack | None, None]
    bucket: Annotated[Bucket | None, None]
    pad_remainder: Annotated[bool, False]
    origin: Annotated[bool, False]


class _CallOptions(TypedDict, total=False):
    concurrency: Annotated[int | None, None]
    ordered: Annotated[bool, True]


class _TransformOption(TypedDict, total=False):
    transform: Annotated[Callable[..., Any] | None, None]


class _FileOptions(TypedDict, total=False):
    compression: Annotated[str | None, "auto"]
    on_corrupt: Annotated[Literal["raise", "skip"], "raise"]
    storage_options: Annotated[Mapping[str, Any] | None, None]
    cache: Annotated[PathLike | Cache | None, None]
    limits: Annotated[Limits | None, Limits()]


class _RankOptions(TypedDict, total=False):
    """The PyTorch adapter has its own meaning for these."""

    shard: Annotated[Shard | None, None]
    indexed: Annotated[bool | None, None]
    state: Annotated[SavedState | None, None]


class DatasetOptions(_BatchOptions, ColumnOptions, _TransformOption, _CallOptions, _FileOptions):
    """The options that mean the same in `stream` and in every adapter."""


class StreamOptions(DatasetOptions, _RankOptions):
    """All options of `stream`."""


class ReadOptions(_BatchOptions, ColumnOptions, _CallOptions, _FileOptions, _RankOptions):
    """All but `transform`, for functions that have none, or whose return type depends on it."""


class PayloadOptions(_BatchOptions, _CallOptions, _FileOptions, _RankOptions):
    """Those of `records`, but for `transform`."""


_HINTS = get_type_hints(StreamOptions, include_extras=True)
DEFAULTS = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}


def spell_out_options(function: F) -> F:
    """Have `help` and `inspect.signature` show each option that `**options` stands for, in its place."""
    signature = inspect.signature(function)
    (declared,) = get_args(signature.parameters["options"].annotation)
    options = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=DEFAULTS[name], annotation=hint.__origin__
        )
        for name, hint in _HINTS.items()
        if name in declared.__annotations__ or name in signature.parameters
    ]
    own = [parameter for name, parameter in signature.parameters.items() if name not in (*_HINTS, "options")]
    function.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    return function
