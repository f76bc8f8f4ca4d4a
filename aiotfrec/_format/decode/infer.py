"""Working out the features from a sample of records."""

from dataclasses import dataclass, field
from typing import Any

from ..._claims import MAX_INFERRED_FEATURES
from ..._errors import DecodeError
from ..._features import FixedLenFeature, FixedLenSequenceFeature, Schema, VarLenFeature
from ..._native import backend
from .. import protos
from ..framing.records import Place, RecordRefs, payloads
from .decoder import Decoder
from .engines import Key
from .fallback import PARSE_ERRORS, USE_RECORDS, map_of
from .fields import KIND_DTYPES, OptionalFeature

_FIRST_SLICE_RECORDS, _SLICE_RECORDS = 8, 256  # Python looks at all of the first slice.


def as_example(record: bytes) -> Any:
    """Parse either kind of example as a SequenceExample; None if the payload is something else.

    Other protos often parse without an error, as no features at all or as garbled empty ones.
    """
    try:
        message = protos.SequenceExample.FromString(record)
    except PARSE_ERRORS:
        return None
    features, lists = map_of(message, False), map_of(message, True)
    if any(feature.WhichOneof("kind") for feature in features.values()):
        return message
    if any(step.WhichOneof("kind") for steps in lists.values() for step in steps.feature):
        return message
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return message if message.ByteSize() == size and all(map(str.isprintable, [*features, *lists])) else None


def unparsable_rows(rows: RecordRefs) -> list[int]:
    return [row for row, record in enumerate(payloads([rows])) if as_example(record) is None]


@dataclass
class _Seen:
    """What the sample has shown of one feature so far."""

    kind: str | None = None
    lengths: set[int] = field(default_factory=set)  # of a record's values, or a step's
    step_counts: set[int] = field(default_factory=set)
    records: int = 0


class Inference:
    """Infers a `Schema`: `add` the sample, then call `schema`. If `lenient`, bad records are ignored."""

    def __init__(self, lenient: bool) -> None:
        self._lenient = lenient
        self._seen: dict[Key, _Seen] = {}
        self._records = 0  # that were looked at, which is all that could change the result
        self._first: Place | None = None
        self._guess: tuple[int, Decoder] | None = None  # with the `_records` that it was made from

    def add(self, rows: RecordRefs) -> None:
        while len(rows):
            size = _SLICE_RECORDS if self._records else _FIRST_SLICE_RECORDS
            part, rows = rows[:size], rows[size:]
            records = payloads([part])
            self._first = self._first or part.place(0)
            for index in self._worth_a_look(records):
                try:
                    self._observe(records[index])
                except DecodeError as error:
                    if not self._lenient:
                        path, record, offset = part.place(index)
                        raise DecodeError(error.problem, path, record, error.feature, offset) from None
                if len(self._seen) > MAX_INFERRED_FEATURES:
                    path, record, offset = part.place(index)
                    raise DecodeError(_TOO_MANY, path, record, offset=offset)

    def schema(self, whole: bool) -> Schema:
        """Return the features. `whole` says that the sample was all of the data."""
        if self._first and not any(seen.kind for seen in self._seen.values()):
            raise DecodeError(_NOT_EXAMPLES, self._first.path, self._first.record)
        for name, is_list in self._seen:
            if is_list and (name, False) in self._seen:
                problem = "is both in the context and a feature list; pass the one that you want"
                raise DecodeError(problem, self._first and self._first.path, feature=name)
        return self._schema(whole)

    def _worth_a_look(self, records: list[bytes]) -> list[int]:
        """Let the C decoder pass over the records that agree with the guess so far."""
        if backend != "native" or not self._records or any(is_list for _, is_list in self._seen):
            return list(range(len(records)))
        # An older guess only flags more. Making one for each slice would take the square of the time.
        if not self._guess or 2 * self._guess[0] <= self._records:
            if any(seen.kind is None for seen in self._seen.values()):  # Bytes would agree with those.
                return list(range(len(records)))
            self._guess = self._records, Decoder(self._schema(False).features, inferred=True)
        return [index for index, flag in enumerate(self._guess[1].flags(records)) if flag]

    def _observe(self, record: bytes) -> None:
        message = as_example(record)
        if message is None:
            raise DecodeError(_NOT_EXAMPLES)
        self._records += 1
        for is_list in (False, True):
            for name, value in map_of(message, is_list).items():
                seen = self._seen.get((name, is_list)) or self._seen.setdefault((name, is_list), _Seen())
                steps = value.feature if is_list else (value,)
                seen.records += 1
                seen.step_counts.add(len(steps))
                for step in steps:
                    kind = step.WhichOneof("kind")
                    if kind and seen.kind and kind != seen.kind:
                        problem = f"is stored as {kind} here, but as {seen.kind} before; no feature fits both"
                        raise DecodeError(problem, feature=name)
                    seen.kind = seen.kind or kind
                    seen.lengths.add(len(getattr(step, kind).value) if kind else 0)

    def _schema(self, whole: bool) -> Schema:
        schema = Schema({}, {})
        taken = {name for name, _ in self._seen}
        for (name, is_list), seen in sorted(self._seen.items()):
            dtype = KIND_DTYPES[seen.kind or "bytes_list"]
            length = min(seen.lengths) if len(seen.lengths) == 1 else 0
            shape, everywhere = [length] if length > 1 else [], seen.records == self._records
            if not is_list:
                fixed = length and everywhere
                schema.features[name] = FixedLenFeature(shape, dtype) if fixed else VarLenFeature(dtype)
            elif not length:
                schema.sequence_features[name] = VarLenFeature(dtype)
            else:
                # Padding cannot be told from data, so the batch gets the lengths if there may be any.
                padded = not (whole and everywhere and len(seen.step_counts) == 1)
                key = f"{name}_length"
                while key in taken:
                    key += "_"
                taken.add(key)
                schema.sequence_features[name] = FixedLenSequenceFeature(
                    shape, dtype, not everywhere, lengths_key=key if padded else None
                )
        return schema


class TableInference(Inference):
    """Infers a table's columns: a feature with at most one value is a plain one, and any other a list."""

    def _schema(self, whole: bool) -> Schema:
        schema = Schema({}, {})
        for (name, is_list), seen in sorted(self._seen.items()):
            kind = VarLenFeature if is_list or max(seen.lengths) > 1 else OptionalFeature
            (schema.sequence_features if is_list else schema.features)[name] = kind(
                KIND_DTYPES[seen.kind or "bytes_list"]
            )
        return schema


_TOO_MANY = (
    f"the records have over {MAX_INFERRED_FEATURES:,} features, too many to infer; pass those that you want"
)
_NOT_EXAMPLES = (
    "no features can be inferred: the records are not Examples or SequenceExamples, or are empty ones "
    f"(other protos, such as event logs and ranking lists, look like that); {USE_RECORDS}"
)
