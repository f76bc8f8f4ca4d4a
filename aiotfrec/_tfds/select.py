"""Which features of a TensorFlow Datasets folder are read, and how."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any

from .._shown import shown
from .layout import Json, Leaf, Unknown, check_defaults, leaves


@dataclass(frozen=True)
class FeatureSelection:
    """All that a decoder is made from. Unlike a decoder, it can be pickled."""

    description: Json | None  # features.json
    select: tuple[str, ...] | None = None
    decode_images: bool = True
    stored: Mapping[str, Any] = field(default_factory=dict)  # inferred, if an `Unknown` is selected

    def unknown(self) -> list[Unknown]:
        """Return the features that only inference can describe, if they or their parts are selected."""
        return [
            part
            for part in self.parts()
            if isinstance(part, Unknown)
            and (self._has(part) or any(_is_under(path, key_of(part)) for path in self.select or ()))
        ]

    def leaves(self) -> list[Leaf]:
        """Return the selected features. A path that selects none is a `ValueError`."""
        parts = self.parts()
        found = [part for part in parts if isinstance(part, Leaf)]
        found += [leaf for part in self.unknown() for leaf in self._as_stored(part)]
        for path in self.select or ():
            if not any(_is_under(key_of(leaf), path) for leaf in found):
                choices = ", ".join(sorted({key_of(part) for part in (*parts, *found)} - {""}))
                raise ValueError(
                    f"select has {shown(path)}, which matches no feature; the features are {choices}"
                )
        return list(filter(self._has, found))

    def parts(self) -> list[Leaf | Unknown]:
        """Return all features, selected or not."""
        if not self.description:
            return [Unknown((), "no features.json")]
        parts, default_values = [], 0
        for part in leaves(self.description, self.decode_images):
            parts.append(part)
            default_values += part.default_values if isinstance(part, Leaf) else 0
            check_defaults(part.path, default_values)
        return parts

    def has_stored(self, key: str) -> bool:
        """Say whether a key of the records is a selected part of a feature that only inference describes."""
        selected = self.select is None or any(_is_under(key, path) for path in self.select)
        return selected and any(_is_under(key, prefix) for prefix in self._unknown_keys)

    @cached_property
    def _unknown_keys(self) -> list[str]:
        return list(map(key_of, self.unknown()))

    def _has(self, part: Leaf | Unknown) -> bool:
        return self.select is None or any(_is_under(key_of(part), path) for path in self.select)

    def _as_stored(self, part: Unknown) -> list[Leaf]:
        key = key_of(part)
        return [
            Leaf(
                part.path if name == key else (*part.path, name.removeprefix(f"{key}/")),
                {name: feature},
                itemgetter(name),
            )
            for name, feature in self.stored.items()
            if _is_under(name, key)
        ]


def checked_paths(select: Iterable[str] | None) -> tuple[str, ...] | None:
    """Check the option `select`. One string is one path."""
    if select is None:
        return None
    paths: list[Any] = [select] if isinstance(select, str) or not isinstance(select, Iterable) else [*select]
    if (
        isinstance(select, Mapping)
        or not paths
        or not all(isinstance(p, str) and p.strip("/") for p in paths)
    ):
        raise ValueError(f"select must list paths such as 'steps/observation/image', not {shown(select)}")
    return tuple(path.strip("/") for path in paths)


def key_of(part: Leaf | Unknown) -> str:
    return "/".join(part.path)


def _is_under(key: str, prefix: str) -> bool:
    return not prefix or key == prefix or key.startswith(f"{prefix}/")
