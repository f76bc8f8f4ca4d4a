"""Serializing the rows of one writer, and noticing what is valid but surely not meant."""

from collections.abc import Mapping, Sized
from typing import Any

from ..._errors import logger
from ..._ragged import Ragged
from .examples import build_example, is_table, serialized

_COPY = "to copy records, run `aiotfrec convert`, or write each item of each batch of aiotfrec.records()"
_TABLE = "to write a table, use aiotfrec.arrow.write()"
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
        self._first_kinds: dict[str, tuple[str, int]] = {}  # by feature, with the row
        self._mixed: set[str] = set()
        # A batch looks like any row of arrays, so only its source tells: a Stream, or a DataLoader.
        is_stream = hasattr(rows, "state_dict") and hasattr(rows, "stats")
        self._expects_batches = is_stream or getattr(rows, "batch_sampler", None) is not None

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
            self._check_kinds(example.features.feature)
            if self._expects_batches:
                self._check_for_batch(record)
            return serialized(example)
        if hasattr(record, "SerializeToString"):
            return serialized(record)
        cure = f"; {_TABLE}" if is_table(record) else f"; {_COPY}" if isinstance(record, list) else ""
        raise TypeError(
            f"a record must be bytes, a protobuf message or a mapping, not {type(record).__name__}{cure}"
        )

    def _check_kinds(self, features: Any) -> None:
        """Only warn: the file is valid, and a program that parses each record itself can read it."""
        for name in features:
            if not (kind := features[name].WhichOneof("kind")):
                continue
            first_kind, first_row = self._first_kinds.setdefault(name, (kind, self._row))
            if kind != first_kind and name not in self._mixed:
                self._mixed.add(name)
                logger.warning(
                    "%s: feature %r holds %s in row %d but %s in row %d, and no feature can read both; "
                    "give it one type in all rows (0.0 for 0 among floats), and None, not NaN, if missing",
                    *(self.place, name, _KINDS[first_kind], first_row, _KINDS[kind], self._row),
                )

    def _check_for_batch(self, record: Mapping[str, Any]) -> None:
        columns = (value for value in record.values() if isinstance(value, Ragged) or hasattr(value, "ndim"))
        lengths = [len(column) for column in columns if isinstance(column, Ragged) or column.ndim]
        if lengths and min(lengths) > 1:
            self._expects_batches = False
            logger.warning(
                "%s: rows gives batches, and each batch of %d is written as one record; %s; %s",
                *(self.place, min(lengths), _COPY, _TABLE),
            )
