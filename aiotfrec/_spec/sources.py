"""`Follow`, `Source` and `Mix`: files that arrive, files with options of their own, and several by weight."""

import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

from .._features import FeatureMap
from .._format.decode.decoder import AnyDecoder
from .._listing.find import as_patterns
from .._listing.names import listed
from .._options import Cache, whole_number
from .._paths import Files, PathLike
from .._shown import shown
from .._storage.urls import public
from .files import KnownFile


@dataclass(frozen=True, repr=False)
class Follow:
    """A folder or a glob that is read, in rounds, while files arrive in it. Give it as `files`.

    newest: None reads each record once, oldest file first. N replays the N newest files in each round.
    min_new: the files that must arrive before a round begins. With `newest` it may be 0.
    poll_seconds: the time between two listings.
    settle_seconds: how old a file must be that a program may have written in place.
    until: the name of a marker in the top folder, such as "_SUCCESS", which ends the stream.
    """

    pattern: PathLike
    _: KW_ONLY
    newest: int | None = None
    min_new: int = 1
    poll_seconds: float = 1.0
    settle_seconds: float = 30
    until: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, str | bytes | os.PathLike):
            raise ValueError(
                f"Follow takes one folder or glob, not a {type(self.pattern).__name__}; a Mix takes several"
            )
        newest = None if self.newest is None else whole_number("newest", self.newest, 1)
        min_new = whole_number("min_new", self.min_new, 0 if newest else 1)
        for name, value in {
            "pattern": as_patterns(self.pattern)[0],
            "newest": newest,
            "min_new": min_new,
        }.items():
            object.__setattr__(self, name, value)
        _check_amount("settle_seconds", self.settle_seconds)
        if not _check_amount("poll_seconds", self.poll_seconds):
            raise ValueError("poll_seconds must be above 0")
        until: Any = self.until
        if until is not None and not (isinstance(until, str) and until and "/" not in until):
            raise ValueError(
                f'until must be a name in the top folder, such as "_SUCCESS", not {shown(until)}'
            )

    def __repr__(self) -> str:
        return f"Follow({public(str(self.pattern))!r}, newest={self.newest!r})"


def _check_amount(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number of at least 0, not {shown(value)}")
    return float(value)


@dataclass(frozen=True, eq=False)
class Source:
    """Files with options of their own, for a `Mix` or in place of `files`.

    `weight` is its share of a mix's rows, relative to the others'. 0 pauses it.
    An option that is left as `None` is the stream's.
    """

    files: Files | Follow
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
        if any(isinstance(item, Follow) for item in items):
            raise ValueError(
                "a Follow never ends, so it cannot be one of a list of files; to read it beside others, pass "
                "aiotfrec.Mix({name: aiotfrec.Source(files, weight)})"
            )
        object.__setattr__(self, "files", files if isinstance(files, Follow) else as_patterns(files))
        _check_amount("weight", self.weight)

    def __repr__(self) -> str:
        files = (
            self.files if isinstance(self.files, Follow) else listed(list(as_patterns(self.files)), public)
        )
        return f"Source({files!r}, weight={self.weight!r})"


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


Input: TypeAlias = Files | Follow | Source | Mix


def as_source(files: Files | Follow | Source) -> Source:
    return files if isinstance(files, Source) else Source(files)
