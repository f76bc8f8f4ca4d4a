"""Which features of a TensorFlow Datasets folder are read, and how."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any, TypeAlias

from .._features import ImageFeature
from .._shown import shown
from .layout import Json, Leaf, Unknown, check_defaults, leaves

ImageChoices: TypeAlias = Mapping[str, bool | ImageFeature]
DecodeImages: TypeAlias = bool | ImageFeature | ImageChoices


@dataclass(frozen=True)
class FeatureSelection:
    """All that a decoder is made from. Unlike a decoder, it can be pickled."""

    description: Json | None  # features.json
    select: tuple[str, ...] | None = None
    images: ImageChoices = field(default_factory=dict)  # by path. The longest that fits counts.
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
        for part in leaves(self.description, self._image_choice):
            parts.append(part)
            default_values += part.default_values if isinstance(part, Leaf) else 0
            check_defaults(part.path, default_values)
        return parts

    def check_images(self) -> None:
        """Refuse a path of `images` that names no image."""
        keys: list[str] = []

        def note(key: str) -> bool:
            keys.append(key)
            return False

        list(leaves(self.description or {}, note))
        for path, choice in self.images.items():
            if (path or isinstance(choice, ImageFeature)) and not any(_is_under(key, path) for key in keys):
                found = ", ".join(keys) or "none"
                raise ValueError(
                    f"decode_images has {shown(path or choice)}, but no image matches; they are {found}"
                )

    def _image_choice(self, key: str) -> bool | ImageFeature:
        paths = [path for path in self.images if _is_under(key, path)]
        return self.images[max(paths, key=len)] if paths else True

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


def checked_images(decode_images: Any) -> ImageChoices:
    """Check the option `decode_images`. One choice is that for all paths."""
    choices = decode_images if isinstance(decode_images, Mapping) else {"": decode_images}
    if not all(
        isinstance(path, str) and isinstance(each, bool | ImageFeature) for path, each in choices.items()
    ):
        raise ValueError(
            f"decode_images must be a bool, an ImageFeature or those by path, not {shown(decode_images)}"
        )
    return {path.strip("/"): choice for path, choice in choices.items()}


def key_of(part: Leaf | Unknown) -> str:
    return "/".join(part.path)


def _is_under(key: str, prefix: str) -> bool:
    return not prefix or key == prefix or key.startswith(f"{prefix}/")
