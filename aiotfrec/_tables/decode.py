"""Decoders whose batches are Arrow record batches."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from .._errors import DecodeError
from .._features import BYTES, FeatureMap, VarLenFeature
from .._format.decode.decoder import AnyDecoder, Decoder
from .._format.decode.engines import Empty
from .._format.decode.fields import Field
from .._ragged import Array, Ragged
from .._shown import shown
from .arrays import arrow_array


def batch_rows(batch_bytes: int, record_bytes: int, decoder: AnyDecoder | None) -> int:
    """Return a batch size for tables. Images take far more than their records, so they come in few rows."""
    return min(max(batch_bytes // record_bytes, 1), 64 if decoder and decoder.slow else 1 << 16)


class ArrowDecoder(Decoder):
    """Gives record batches. Whatever varies in length is a list, without padding."""

    pads = False
    large = False  # Whether all lists and bytes take Arrow's types with 64-bit offsets.
    _text: Collection[str] = ()

    def batches(self, columns: list[Any], cuts: Sequence[slice], empty: Empty = np.empty) -> list[Any]:
        return [pa.record_batch(dict(self._arrays([column[cut] for column in columns]))) for cut in cuts]

    def _arrays(self, columns: list[Any]) -> Iterator[tuple[str, Any]]:
        masks = iter(columns[len(self.fields) :])
        for field, column in zip(self.fields, columns, strict=False):
            missing = next(masks) if field.nullable else None
            yield field.name, self._column(field, column, missing)
            if field.lengths_key:
                yield field.lengths_key, arrow_array(field.name, column.row_lengths)

    def _column(self, field: Field, column: Any, missing: Array | None) -> Any:
        """For subclasses: give a whole column another type."""
        rank = 3 if field.codec and field.codec.shape is None else None  # images, each of its own size
        text = field.name in self._text
        return arrow_array(field.name, column, missing, large=self.large, text=text, rank=rank)


class TableDecoder(ArrowDecoder):
    """The decoder of `arrow.read`. A missing list is null, and the columns in `text` are strings."""

    def __init__(
        self,
        features: FeatureMap | None,
        sequence_features: FeatureMap | None,
        text: Collection[str],
        inferred: bool,
    ) -> None:
        super().__init__(features, sequence_features, inferred)
        self._text = text
        stored_as_bytes = [field.name for field in self.fields if field.dtype == BYTES and not field.codec]
        for name in text:
            if name not in stored_as_bytes and self.fields:
                raise ValueError(f"text names {shown(name)}, but the columns of bytes are {stored_as_bytes}")
        for field in self.fields:
            if (dtype := field.codec.dtype if field.codec else field.dtype).kind in "cV":
                raise ValueError(f"feature {field.name!r}: Arrow has no type for {dtype}")

    def schema(self) -> Any:
        return self.blank().schema

    def _adapt(self, field: Field) -> Field:
        return replace(field, nullable=True) if isinstance(field.feature, VarLenFeature) else field

    def _check_values(self, columns: list[Any], bad: dict[int, DecodeError]) -> None:
        for field, column in zip(self.fields, columns, strict=False):
            if field.name in self._text and not _is_utf8(column):
                problem = "is not UTF-8; leave it out of `text` to get its bytes"
                for row in range(len(column)):
                    if not _is_utf8(column[row : row + 1]):
                        bad.setdefault(row, DecodeError(problem, feature=field.name))


def _is_utf8(column: Any) -> bool:
    while isinstance(column, Ragged):
        column = column.values
    try:
        b" ".join(column.ravel().tolist()).decode()  # The spaces keep two halves from making a character.
    except UnicodeDecodeError:
        return False
    return True
