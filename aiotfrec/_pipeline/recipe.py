"""From the arguments of `stream` to what its pipeline is made of."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

from .._features import FeatureMap
from .._format.decode.decoder import Decoder, PayloadDecoder
from .._order.row_state import LONE_SOURCE
from .._spec.functions import UserFunction, WeakFunction, is_async
from .._spec.options import StreamOptions
from .._spec.sources import Input, Mix, Source
from .._spec.start import RowSettings, SourceSpec
from .._spec.stream_spec import Settings
from .decode.tasks import AnyDecoder
from .planning import Stages

_SOURCE_OPTIONS = ("filter", "flat_map", "subset", "compression", "storage_options")
_COLUMN_OPTIONS = ("flat_map", "pack", "pad_remainder", "origin")


class Recipe(NamedTuple):
    """The arguments of a `Stream`. A row stream has its decoders and stages in its settings."""

    settings: Settings | RowSettings
    decoder: AnyDecoder | None = None
    stages: Stages = Stages()
    functions: tuple[UserFunction, ...] = ()  # that the settings refer to weakly


def make_recipe(
    files: Input,
    features: FeatureMap | None,
    sequence_features: FeatureMap | None,
    options: StreamOptions,
    payloads: bool = False,
) -> Recipe:
    """Check everything, with no I/O. With `payloads`, records are not decoded."""
    if isinstance(files, Mix):
        sources = dict(sorted(files.sources.items()))
    else:
        sources = {LONE_SOURCE: files if isinstance(files, Source) else Source(files)}
    held: list[UserFunction] = []

    def weakly(name: str, function: Callable[..., Any] | None) -> WeakFunction | None:
        if function is None:
            return None
        if not callable(function) or is_async(function):
            raise ValueError(f"{name} must be a plain function, not {function!r}")
        held.append(UserFunction(function))
        return WeakFunction(held[-1])

    specs = {}
    for name, source in sources.items():
        own = {option: value for option in _SOURCE_OPTIONS if (value := getattr(source, option)) is not None}
        given = cast(StreamOptions, {**options, **own})
        if payloads:
            _refuse_columns(source, given)
        decoder = PayloadDecoder() if payloads else source._decoder(features, sequence_features)
        stages = Stages(list_files=replace(source, filter=None, flat_map=None)._list_files)
        functions = weakly("filter", given.get("filter")), weakly("flat_map", given.get("flat_map"))
        if name == LONE_SOURCE and not source.weight:
            raise ValueError("the only Source has a weight of 0")
        if name == LONE_SOURCE and not any(functions) and given.get("pack") is None:
            return Recipe(Settings(source.files, given), decoder, stages)
        if isinstance(decoder, Decoder) and not decoder.fields:  # Rows are counted by their columns.
            raise ValueError("features is empty, but filter, flat_map, pack and Mix need a column")
        specs[name] = SourceSpec.of(source, given, decoder, stages, *functions)
    return Recipe(RowSettings(specs, options), functions=tuple(held))


def _refuse_columns(source: Source, options: StreamOptions) -> None:
    given = {**options, "features": source.features, "sequence_features": source.sequence_features}
    for name in (*_COLUMN_OPTIONS, "features", "sequence_features"):
        if given.get(name):
            raise ValueError(f"{name} needs columns, and records() has none; use stream()")
