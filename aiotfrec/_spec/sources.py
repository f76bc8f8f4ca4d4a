"""`Source` and `Mix`: files with options of their own, and several of those by weight."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from .._features import FeatureMap
from .._format.decode.decoder import AnyDecoder
from .._listing.find import as_patterns
from .._listing.names import listed
from .._options import Cache
from .._paths import Files, PathLike
from .._shown import shown
from .._storage.urls import public
from .files import KnownFile


@dataclass(frozen=True, eq=False)
class Source:
    """Files with options of their own, for a `Mix` or in place of `files`.

    `weight` is its share of a mix's rows, relative to the others'. 0 pauses it.
    An option that is left as `None` is the stream's.
    """

    files: Files
    weight: float = 1
    _: KW_ONLY
    features: FeatureMap | None = None
    sequence_features: FeatureMap | None = None
    filter: Callable[[Any], Any] | None = None
    map: Callable[[Any], Any] | None = None
    flat_map: Callable[..., Any] | None = None
    subset: slice | None = None
    compression: str | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    cache: PathLike | Cache | None = None

    def __post_init__(self) -> None:
        files: Any = self.files
        if isinstance(files, Source | Mix):
            raise ValueError(f"only files will do here, not a {type(files).__name__}; pass source.files")
        items = (
            files.values() if isinstance(files, Mapping) else files if isinstance(files, Collection) else ()
        )
        if any(isinstance(item, Source | Mix) for item in items):
            raise ValueError(
                f"files is a {type(files).__name__} that holds a Source or a Mix; to mix by weight, pass "
                "aiotfrec.Mix({name: source}), and to read files one after another, list each source.files"
            )
        object.__setattr__(self, "files", as_patterns(self.files))
        weight: Any = self.weight
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise ValueError(f"weight must be a finite number of at least 0, not {shown(weight)}")

    def __repr__(self) -> str:
        return f"Source({listed(list(as_patterns(self.files)), public)!r}, weight={self.weight!r})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PreparedSource(Source):
    """A source of which an adapter knows more than a caller could say."""

    make_decoder: Callable[[], AnyDecoder] | None = None  # in place of features. A decoder does not pickle.
    known: tuple[KnownFile, ...] | None = None  # for each of `files`


@dataclass(frozen=True, eq=False)
class Mix:
    """Takes rows from sources by a fixed schedule, in which each stays within 2 rows of its weight's share.

    A source's order depends on its name. On resume, weights may change, and sources may come or go.
    """

    sources: Mapping[str, Source]

    def __post_init__(self) -> None:
        if not isinstance(self.sources, Mapping) or not self.sources:
            raise ValueError(f"Mix needs a dict from names to Sources, not {shown(self.sources)}")
        for name, source in self.sources.items():
            if not isinstance(name, str) or not name:
                raise ValueError(f"the names in a Mix must be strings that are not empty, not {shown(name)}")
            if not isinstance(source, Source):
                raise ValueError(
                    f"source {shown(name)} of the Mix is a {type(source).__name__}; "
                    "give a Source(files, weight)"
                )
        if not any(source.weight for source in self.sources.values()):
            raise ValueError("every weight in the Mix is 0")
        object.__setattr__(self, "sources", dict(self.sources))

    def __repr__(self) -> str:
        return f"Mix(sources={ {public(name): source for name, source in self.sources.items()}!r})"


Input: TypeAlias = Files | Source | Mix


def as_source(files: Files | Source) -> Source:
    return files if isinstance(files, Source) else Source(files)
