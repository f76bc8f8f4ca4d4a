"""Taking a table's columns and nulls through the stages that know only dicts of arrays.

Those are the stages of `filter`, `Mix`, `origin` and `pad_remainder`. The columns travel under one key of
the dict, and become a record batch at the end.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .._buffers import Allowance
from .._features import FeatureMap
from .._format.decode.decoder import Decoded, Decoder
from .._format.decode.engines import Empty, Source, as_payloads
from .._format.decode.padded import Batching
from .._rows.padding import FILE, MASK, RECORD, SOURCE
from .arrays import arrow_array
from .decode import TableDecoder

_TABLE, _NULLS = "(table)", "(nulls)"
_ADDED = (FILE, RECORD, SOURCE, MASK)


class TableRowDecoder(TableDecoder):
    """Gives dicts for `record_batch`. For a filter, they also have the columns of `streamed`.

    `streamed` is the decoder that `stream` would use. If features are inferred, it has other ones than
    the table, and each record is decoded by both.
    """

    def __init__(
        self,
        features: FeatureMap | None,
        sequence_features: FeatureMap | None,
        text: Collection[str],
        inferred: bool,
        streamed: Decoder | None,
    ) -> None:
        super().__init__(features, sequence_features, text, inferred)
        self._streamed = streamed
        self.suits_jobs &= not (streamed and inferred)
        self.pad_values = streamed.pad_values if streamed else {}
        self._nullable = [field.name for field in self.fields if field.nullable]

    def decode(
        self, source: Source, allowance: Allowance, batching: Batching | None = None, draws: Any = None
    ) -> Decoded:
        if not (self._streamed and self._inferred):
            return super().decode(source, allowance, None, draws)
        more, failures = self._streamed.decode(source, allowance)
        more_bytes = allowance.used_bytes
        columns, own_failures = super().decode(source, allowance)
        allowance.charge(more_bytes)
        if failures.keys() == own_failures.keys():
            return columns + more, own_failures
        failures = dict(sorted((failures | own_failures).items()))
        good = [record for row, record in enumerate(as_payloads(source)) if row not in failures]
        return self.decode(good, allowance)[0], failures

    def batches(self, columns: list[Any], cuts: Sequence[slice], empty: Empty = np.empty) -> list[Any]:
        return [self.unpadded([column[cut] for column in columns]) for cut in cuts]

    def unpadded(self, columns: list[Any]) -> Any:
        rest = iter(columns)
        table = {field.name: next(rest) for field in self.fields}
        nulls = {name: next(rest) for name in self._nullable}
        visible = self._streamed.unpadded(list(rest) or list(table.values())) if self._streamed else {}
        return visible | {_TABLE: table, _NULLS: nulls}

    def record_batch(self, batch: dict[str, Any]) -> Any:
        columns = [batch[_TABLE][field.name] for field in self.fields]
        arrays = dict(self._arrays(columns + [batch[_NULLS][name] for name in self._nullable]))
        for name in _ADDED:
            if name in batch and name not in arrays:
                arrays[name] = arrow_array(name, batch[name], text=True)
        return pa.record_batch(arrays)

    def schema_with(self, added: dict[str, Any]) -> Any:
        """Return the schema, given the `added_columns`."""
        blank = self.blank()
        for name in added.keys() & self.record_batch(blank).schema.names:
            raise ValueError(
                f"origin or pad_remainder adds the column {name!r}, but the table has that already"
            )
        return self.record_batch(blank | added).schema


def added_columns(origin: bool, is_mix: bool, pad_remainder: bool) -> dict[str, Any]:
    """Return the columns that these options add, with no rows."""
    dtypes: dict[str, Any] = {FILE: object, RECORD: np.int64} if origin else {}
    dtypes |= ({SOURCE: object} if origin and is_mix else {}) | ({MASK: bool} if pad_remainder else {})
    return {name: np.empty(0, dtype) for name, dtype in dtypes.items()}


def hiding_table(function: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    """Return a filter that shows `function` only the columns that `stream` would."""
    if function is None:
        return None
    return lambda batch: function({name: batch[name] for name in batch if name not in (_TABLE, _NULLS)})
