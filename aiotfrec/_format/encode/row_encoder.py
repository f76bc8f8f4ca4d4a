"""Serializing the rows of one writer, and refusing those that would make its files useless."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

from ..._ragged import Ragged
from .examples import build_example, is_table, message_name, serialized

_COPY = "to copy records, run `aiotfrec convert`, or write each item of each batch of aiotfrec.records()"
_TABLE = "to write a table, use aiotfrec.arrow.write()"
_ONE_KIND = (
    "give it one type in all rows: 0.0 for 0 among floats, a dtype for an empty array, "
    "and None, not NaN, where it is missing"
)
_KINDS = {"int64_list": "integers", "float_list": "floats", "bytes_list": "bytes or text"}


def row_count(rows: Any) -> int | None:
    """Return the number of rows, if that is known. Refuse what can be iterated, but not row by row."""
    if isinstance(rows, Mapping | bytes | str):
        raise TypeError(f"rows must be an iterable of records, not one {type(rows).__name__}")
    if is_table(rows) or hasattr(rows, "read_next_batch"):
        raise TypeError(f"rows must be an iterable of records, not a {type(rows).__name__}; {_TABLE}")
    try:
        return len(rows) if isinstance(rows, Sized) else None
    except TypeError:  # A progress bar around a generator, say.
        return None


class RowEncoder:
    """Serializes the records that go to `place`: bytes, protobuf messages or mappings.

    `rows` is the iterable that they come from, if there is one.
    """

    def __init__(self, place: str, rows: object = None) -> None:
        self.place, self._row = place, 0
        self._first_kinds: dict[tuple[str, str], tuple[str, int]] = {}  # each with its row
        self._expects_batches = _gives_batches(rows)

    def encode(self, record: Any) -> bytes:
        try:
            payload = self._payload(record)
        except (TypeError, ValueError) as error:
            error.add_note(f"This is row {self._row} of {self.place}.")
            raise
        self._row += 1
        return payload

    def _payload(self, record: Any) -> bytes:
        if isinstance(record, bytes | bytearray | memoryview):
            return bytes(record)
        if isinstance(record, Mapping):
            example = build_example(record)
            self._check_for_batch(record)
            self._check_kinds(example, may_change=True)
            return serialized(example)
        if hasattr(record, "SerializeToString"):
            self._check_kinds(record, may_change=False)
            return serialized(record)
        cure = f"; {_TABLE}" if is_table(record) else f"; {_COPY}" if isinstance(record, list) else ""
        raise TypeError(
            f"a record must be bytes, a protobuf message or a mapping, not {type(record).__name__}{cure}"
        )

    def _check_kinds(self, message: Any, may_change: bool) -> None:
        """If the message may be changed, an empty list in it takes the kind of the earlier rows."""
        new = {}  # Noted at the end, since a row that is refused sets no kind.
        for key, feature in _features(message):
            if not (kind := feature.WhichOneof("kind")):
                continue
            if not (first := self._first_kinds.get(key)):
                new[key] = kind, self._row
            elif kind != first[0]:
                if getattr(feature, kind).value or not may_change:
                    raise ValueError(
                        f"{key[0]} {key[1]!r} holds {_KINDS[first[0]]} in row {first[1]} but {_KINDS[kind]} "
                        f"in row {self._row}, and no feature can read both; {_ONE_KIND}"
                    )
                getattr(feature, first[0]).SetInParent()
        self._first_kinds |= new

    def _check_for_batch(self, record: Mapping[str, Any]) -> None:
        """A batch looks like any row of arrays. Only its source tells, or a `Ragged` among its columns."""
        if self._expects_batches:
            lengths = set(map(_length, record.values())) - {None}
        elif Ragged in map(type, record.values()):
            lengths = set(map(_length, record.values()))
            if len(lengths) > 1:
                return
        else:
            return
        if (rows := min(filter(None, lengths), default=0)) > 1:
            raise TypeError(
                f"this is a batch of {rows} rows, which would become one record. Write each of its rows; "
                f"{_COPY}; {_TABLE}. If one record is meant, write aiotfrec.encode_example(batch)"
            )


def _gives_batches(rows: object) -> bool:
    """Say whether these are our streams or loaders, a DataLoader that batches, or a progress bar of one."""
    if any(kind.__module__.startswith("aiotfrec.") for kind in type(rows).__mro__):
        return True
    if hasattr(rows, "batch_sampler") and hasattr(rows, "dataset"):
        return rows.batch_sampler is not None or _gives_batches(rows.dataset)
    return hasattr(rows, "iterable") and _gives_batches(rows.iterable)


def _length(value: Any) -> int | None:
    dimensions = getattr(value, "ndim", 0)
    return len(value) if dimensions or isinstance(value, Ragged | list | tuple) else None


def _features(message: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    """Yield each feature of an Example or a SequenceExample, and of each sequence a step that has a kind."""
    if (message_type := message_name(message)) not in ("Example", "SequenceExample"):
        return
    features = (message.features if message_type == "Example" else message.context).feature
    for name in features:
        yield ("feature", name), features[name]
    if message_type == "SequenceExample":
        for name, steps in message.feature_lists.feature_list.items():
            if step := next((step for step in steps.feature if step.WhichOneof("kind")), None):
                yield ("sequence", name), step
