"""What the records of a data set hold, feature by feature."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._features import FixedLenFeature, FixedLenSequenceFeature, ImageFeature, Schema, TensorFeature
from .._format.codecs import TENSOR_TYPES
from .._format.decode.fallback import map_of
from .._format.decode.fields import KIND_DTYPES
from .._format.decode.infer import Inference, as_example
from .._format.framing.records import Chunk, RecordRefs, payloads
from .._format.images.metadata import stored_mode
from .values import seems, tensor_type

_SHEET_IMAGES = 64
_PENDING_NUMBERS = 4096


def _widened(bounds: tuple[Any, Any] | None, low: Any, high: Any) -> tuple[Any, Any]:
    return (min(bounds[0], low), max(bounds[1], high)) if bounds else (low, high)


@dataclass
class FeatureStats:
    """What `inspect` reports of one feature: its types, lengths, range and likely content."""

    name: str
    is_list: bool
    kinds: set[str] = field(default_factory=set)
    present: int = 0  # records
    lengths: set[int] = field(default_factory=set)  # of a record's values, or a step's
    steps: set[int] = field(default_factory=set)
    contents: Counter[str] = field(default_factory=Counter)
    tensors: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)
    sizes: tuple[int, int] | None = None  # of bytes values
    sample: bytes | None = None
    images: list[bytes] = field(default_factory=list)
    image_modes: set[str | None] = field(default_factory=set)
    palette: bytes | None = b""  # the longest so far; None if they disagree
    _range: tuple[Any, Any] | None = None
    _nans: int = 0
    _pending: list[Any] = field(default_factory=list)  # numbers; numpy is slow on a few at a time

    def add(self, steps: Any) -> None:
        self.steps.add(len(steps))
        present = self.is_list
        for step in steps:
            if not (kind := step.WhichOneof("kind")):
                continue
            present, values = True, getattr(step, kind).value[:]
            if kind not in self.kinds:
                self._flush()
                self.kinds.add(kind)
            self.lengths.add(len(values))
            if kind == "bytes_list":
                for value in values:
                    self.add_bytes(value)
            else:
                self._pending += values
        self.present += present
        if len(self._pending) > _PENDING_NUMBERS:
            self._flush()

    def as_json(self, records: int) -> dict[str, Any]:
        self._flush()
        return {
            "type": "/".join(sorted(KIND_DTYPES[kind] for kind in self.kinds)) or None,
            "lengths": [min(self.lengths), max(self.lengths)] if self.lengths else None,
            "steps": [min(self.steps), max(self.steps)] if self.is_list else None,
            "missing": 1 - self.present / records,
            "range": self._range,
            "nans": self._nans,
            "content": [kind for kind, _ in self.contents.most_common()],
            "sizes": self.sizes,
            "sample": self.sample,
        }

    def richer_feature(self) -> Any:
        """Return the feature that decodes these bytes, if all of them allow it."""
        if self.contents and set(self.contents) <= {"PNG", "JPEG"}:
            return (mode := self._image_mode()) and ImageFeature(mode=mode)
        if (
            set(self.contents) == {"tensor"}
            and len({(dtype, len(shape)) for dtype, shape in self.tensors}) == 1
        ):
            dtypes, shapes = zip(*self.tensors, strict=True)
            if dtypes[0] in (name for name, _ in TENSOR_TYPES.values()):
                shape = [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True)]
                with contextlib.suppress(ValueError):  # bfloat16 needs a package.
                    return TensorFeature(shape, dtypes[0])
        return None

    def add_bytes(self, value: bytes) -> None:
        kind = seems(value)
        self.contents[kind] += 1
        self.sizes = _widened(self.sizes, len(value), len(value))
        if kind == "text" and self.sample is None:
            self.sample = value[:400].decode(errors="ignore")[:100].encode()
        elif kind in ("PNG", "JPEG"):
            mode, palette = stored_mode(value)
            self.image_modes.add(mode)
            if self.palette is not None:
                shorter, longer = sorted((self.palette, palette), key=len)
                self.palette = longer if longer.startswith(shorter) else None
            self.images += [value] * (len(self.images) < _SHEET_IMAGES)
        elif kind == "tensor" and (found := tensor_type(value)):
            self.tensors.add((found[0], tuple(found[1])))

    def _image_mode(self) -> str | None:
        """Masks share a palette. Pictures each have their own, and their indices mean nothing."""
        modes = self.image_modes
        if len(modes) == 1 and (modes != {"P"} or self.palette is not None):
            return next(iter(modes))
        if modes & {None, "I;16"}:
            return None
        return ("RGB" if modes & {"RGB", "RGBA", "P"} else "L") + "A" * bool(modes & {"LA", "RGBA"})

    def _flush(self) -> None:
        numbers, self._pending = np.array(self._pending), []
        if numbers.dtype.kind == "f":
            self._nans += int(np.isnan(numbers).sum())
            numbers = numbers[~np.isnan(numbers)]
        if len(numbers):
            self._range = _widened(self._range, numbers.min().item(), numbers.max().item())


class DatasetStats:
    """Collects a `FeatureStats` for each feature, and the schema to suggest, from chunks of records."""

    def __init__(self) -> None:
        self.features: dict[tuple[bool, str], FeatureStats] = {}
        self.others = FeatureStats("payload", False)  # the records that are not Examples
        self.records = self.examples = 0
        self._inference = Inference(lenient=True)

    def add(self, chunk: Chunk) -> None:
        rows = RecordRefs.of([chunk])
        self._inference.add(rows)
        self.records += len(rows)
        for record in payloads([rows]):
            if (message := as_example(record)) is None:
                self.others.add_bytes(record)
                continue
            self.examples += 1
            for is_list in (False, True):
                for name, value in map_of(message, is_list).items():
                    if (is_list, name) not in self.features:
                        self.features[is_list, name] = FeatureStats(name, is_list)
                    self.features[is_list, name].add(value.feature if is_list else (value,))

    @property
    def payload(self) -> str:
        if not any(feature.kinds for feature in self.features.values()):
            return "other" if self.records else "none"
        kind = "SequenceExample" if any(is_list for is_list, _ in self.features) else "Example"
        return kind if self.examples == self.records else f"{kind} and other"

    def schema(self, whole: bool) -> Schema:
        """Return the inferred features, with images and tensors decoded where that is safe."""
        schema = self._inference.schema(whole)
        for (is_list, name), stats in self.features.items():
            features = schema.sequence_features if is_list else schema.features
            stored = features.get(name)
            single = isinstance(stored, FixedLenFeature | FixedLenSequenceFeature) and stored.shape == ()
            if single and stats.present == self.examples:
                features[name] = stats.richer_feature() or stored
        return schema
