"""`SourceSpec`: one source of a stream, checked."""

from dataclasses import dataclass, replace
from typing import Self, cast

from .._features import FeatureMap
from .._format.decode.decoder import AnyDecoder, PayloadDecoder, decoder_for
from .._options import check_type, whole_number
from .._order.row_state import LONE_SOURCE
from .._storage.urls import public
from .files import FileSpec, make_spec
from .functions import UserFunction, checked_function
from .options import ColumnOptions, StreamOptions
from .sources import Follow, PreparedSource, Source


class Slices(tuple[slice, ...]):
    """Several slices as the `subset`, for a joined TFDS split. They must be as `Subset` needs them."""


@dataclass(frozen=True)
class SourceSpec:
    """A source, with the stream's options where it has none of its own."""

    name: str  # `LONE_SOURCE`, unless it is in a mix
    files: FileSpec
    follow: Follow | None
    weight: float
    features: FeatureMap | None
    sequence_features: FeatureMap | None
    decoder: AnyDecoder | None  # None if the features are to be inferred
    own_decoder: bool  # Its batches are other than features give, as those of TensorFlow Datasets are.
    subset: tuple[slice, ...]
    indexed: bool | None  # None: planning chooses, or the state has; that changes only the order
    filter: UserFunction | None
    map: UserFunction | None
    flat_map: UserFunction | None

    @classmethod
    def of(
        cls,
        name: str,
        source: Source,
        features: FeatureMap | None,
        sequence_features: FeatureMap | None,
        options: StreamOptions,
        payloads: bool,
    ) -> Self:
        """`options` are the stream's, with their defaults."""
        inherited = {**options, "features": features, "sequence_features": sequence_features}
        own = {option: value for option, value in vars(source).items() if value is not None}
        merged = {option: own.get(option, value) for option, value in inherited.items()}
        for option in (*ColumnOptions.__annotations__, "features", "sequence_features") if payloads else ():
            if merged[option]:
                raise ValueError(f"{option} needs columns, and records() has none; use stream()")
        schema = cast(
            tuple[FeatureMap | None, FeatureMap | None], (merged["features"], merged["sequence_features"])
        )
        given = cast(StreamOptions, merged)
        if name == LONE_SOURCE and not source.weight:
            raise ValueError("the only Source has a weight of 0")

        subset, indexed = _checked_subset(given["subset"]), check_type("indexed", given["indexed"], bool)
        if indexed is False and subset:
            raise ValueError("subset needs the index, so it cannot go with indexed=False")
        follow = source.files if isinstance(source.files, Follow) else None
        if follow and (indexed or subset):
            raise ValueError("a Follow has no index, so it cannot go with indexed=True or subset")
        if follow and not payloads and schema == (None, None):
            raise ValueError(
                "a Follow needs features, since there may be nothing yet to infer them from; "
                "`aiotfrec inspect` prints those of a file"
            )
        files = make_spec(
            source.files.pattern if isinstance(source.files, Follow) else source.files,
            given["compression"],
            given["storage_options"],
            given["limits"],
            given["on_corrupt"],
            given["cache"],
        )
        if (map_function := checked_function("map", given["map"])) and map_function.takes_rng:
            raise ValueError(
                "map gets no rng, since a row's result must not depend on its batch; use flat_map"
            )
        make_decoder = None
        if isinstance(source, PreparedSource):
            files, make_decoder = replace(files, known=source.known), source.make_decoder
        return cls(
            name,
            files,
            follow,
            float(source.weight),
            *schema,
            PayloadDecoder() if payloads else make_decoder() if make_decoder else decoder_for(*schema),
            bool(make_decoder),
            subset,
            False if follow else indexed,
            checked_function("filter", given["filter"]),
            map_function,
            checked_function("flat_map", given["flat_map"]),
        )

    @property
    def has_functions(self) -> bool:
        return bool(self.filter or self.map or self.flat_map)

    @property
    def replays(self) -> bool:
        """Whether its files are read again and again, and may be deleted at any time."""
        return bool(self.follow and self.follow.newest)

    @property
    def label(self) -> str:
        """What messages call it."""
        return "the stream" if self.name == LONE_SOURCE else f"source {public(self.name)!r}"


def _checked_subset(subset: Slices | slice | None) -> tuple[slice, ...]:
    if isinstance(subset, Slices | None):
        return subset or ()
    check_type("subset", subset, slice)
    parts = (("start", subset.start, None), ("stop", subset.stop, None), ("step", subset.step, 1))
    checked = (
        None if value is None else whole_number(f"subset.{name}", value, low) for name, value, low in parts
    )
    return (slice(*checked),)
