"""From records to columns, and from columns to batches."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..._buffers import Allowance
from ..._errors import DecodeError
from ..._features import BYTES, FeatureMap
from ..._native import backend, kernels
from ..._ragged import Array, Column, Ragged, object_array, pad, slices, unchecked_ragged
from ..codecs import ARRAY_BYTES, view_raw
from ..images.crops import Draws
from . import fallback
from .engines import (
    BYTES_OBJECT_BYTES,
    NEEDS_FALLBACK,
    Empty,
    Flat,
    Key,
    NativeEngine,
    Source,
    as_payloads,
    count_records,
    pads_with_zeros,
)
from .fields import Field, Layout, compile_fields, feature_maps
from .padded import Batching, Padded, padded_lengths
from .portable import PortableEngine

_ENGINES: dict[str, type[NativeEngine | PortableEngine]] = {
    "native": NativeEngine,
    "portable": PortableEngine,
}


# The columns of the good rows, and the others' errors by row. Those don't say yet where a record came from.
Decoded: TypeAlias = tuple[list[Any], dict[int, DecodeError]]

# What the decoder takes besides the arrays that it allocates itself, in bytes:
_VARIABLE_ROW_BYTES = 32  # for each row of a variable-length feature: scratch, and a batch's row splits


class MissedFeatureError(DecodeError):
    """A sound record has a feature that the sample lacked. That is no damage, so it is never skipped."""


class PayloadDecoder:
    """The decoder of `records()`: one column, which is the batch."""

    slow = draws = suits_jobs = only_slices = False
    fields = ()
    pad_values: Mapping[str, Any] = {}

    def decode(
        self,
        source: Source,
        allowance: Allowance,
        batching: Batching | None = None,
        draws: Draws | None = None,
    ) -> Decoded:
        allowance.charge(count_records(source) * BYTES_OBJECT_BYTES)
        return [as_payloads(source)], {}

    def batches(self, columns: list[Any], cuts: Sequence[slice], empty: Empty = np.empty) -> list[Any]:
        return [columns[0][cut] for cut in cuts]

    def unpadded(self, columns: list[Any]) -> Any:
        return object_array(columns[0])

    def blank(self) -> Any:
        return []


class Decoder:
    """Decodes Examples into columns, and cuts columns into batches. Threads may share one.

    If the features were `inferred`, errors say what to declare, and any other key fails its record.
    Giving `unwanted` also makes other keys fail, except for those in it.
    There is a column for each field, and then for each nullable one a mask of the rows that lack it.
    """

    pads = True  # whether `batches` pads the features in `pad_values`

    def __init__(
        self,
        features: FeatureMap | None,
        sequence_features: FeatureMap | None = None,
        inferred: bool = False,
        engine: str = backend,
        unwanted: Collection[str] | None = None,
    ) -> None:
        features, sequence_features = feature_maps(features, sequence_features)
        self.fields = [self._adapt(field) for field in compile_fields(features, sequence_features)]
        self._names = [field.name for field in self.fields]
        self.slow = any(field.codec and field.codec.slow for field in self.fields)
        self.draws = [field.name for field in self.fields if field.codec and field.codec.draws]
        self.pad_values = {
            field.name: field.pad_value for field in self.fields if field.pad_value is not None
        }
        variable = sum(field.layout in (Layout.RAGGED, Layout.STEPS) for field in self.fields)
        self._row_bytes = variable * _VARIABLE_ROW_BYTES
        self._batch_bytes = (len(self.fields) + 2 * variable) * ARRAY_BYTES
        self._inferred = inferred
        self._known: set[Key] | None = None
        if inferred or unwanted is not None:
            self._known = {(field.name, field.is_list) for field in self.fields}
            self._known |= {(name, False) for name in unwanted or ()}
        self._read_lists = self._known is not None or sequence_features is not None
        self._engine = _ENGINES[engine](self.fields, self._read_lists, self._known)
        # A job can do all of the work on the values, and what is left is quick enough for the loop.
        self.suits_jobs = isinstance(self._engine, NativeEngine) and all(map(self._is_plain, self.fields))

    @property
    def only_slices(self) -> bool:
        """Whether a batch is just a slice of each column of `unpadded`."""
        return not self.pad_values and type(self).batches is Decoder.batches

    def decoding(self, limit_bytes: int, batch_size: int | None) -> Any:
        """Return what tells a job how to decode. With a `batch_size` it pads, if it knows the batches."""
        assert isinstance(self._engine, NativeEngine)
        row_bytes = self._row_bytes + (self._batch_bytes // batch_size if batch_size else 0)
        return self._engine.decoding(limit_bytes, row_bytes, bool(batch_size and self.pads))

    def columns_of(self, job: "kernels.Job", rows: int, batching: Batching | None) -> list[Any] | None:
        """Take the columns of a job that has finished. None if `decode` must have a look at the records."""
        assert isinstance(self._engine, NativeEngine)
        batching, bad = batching if self.pads else None, dict[int, DecodeError]()
        columns = self._columns(self._engine.flat(job, batching), rows, bad, Allowance(), batching, None)
        return None if bad else columns

    def flags(self, records: list[bytes]) -> bytes:
        """Return a byte for each record that is 0 if it surely fits the features; none if all do."""
        return self._engine.decode(records, Allowance())[1]

    def decode(
        self,
        source: Source,
        allowance: Allowance,
        batching: Batching | None = None,
        draws: Draws | None = None,
    ) -> Decoded:
        """Decode what can be decoded. All that it takes, and that `batches` will take, is charged first.

        `batching` says how the rows will probably be cut. With it, `batches` is quicker for those cuts.
        `draws` has each record's random numbers, for the features in `self.draws`.
        """
        if self.draws and draws is None and count_records(source):
            raise ValueError(
                f"feature {self.draws[0]!r} crops or flips at random, which needs a stream's seed and epoch; "
                "here, read it as bytes, and call decode_images(values, feature, rng)"
            )
        batching, failures = batching if self.pads else None, dict[int, DecodeError]()
        rows: Sequence[int] = ()  # For each record left in `source`, its row; once any has been dropped.
        while True:
            count = count_records(source)
            allowance.reset()
            allowance.charge(
                count * self._row_bytes + (count // batching.size if batching else 1) * self._batch_bytes
            )
            flat, flags = self._engine.decode(source, allowance, batching)
            bad: dict[int, DecodeError] = {}
            columns = self._columns(flat or [], count, bad, allowance, batching, draws)
            changed = False
            if any(flags):
                source = list(as_payloads(source))
                changed = self._fall_back(source, flags, bad)
            if flat is not None and not bad:
                return columns, dict(sorted(failures.items()))
            if not (bad or changed):
                raise RuntimeError("the decoder refused records that protobuf finds correct")
            records = as_payloads(source)
            rows = rows or range(count)
            failures |= {rows[index]: error for index, error in bad.items()}
            source = [record for index, record in enumerate(records) if index not in bad]
            draws = None if draws is None else np.delete(draws, list(bad), axis=0)
            rows = [row for index, row in enumerate(rows) if index not in bad]

    def batches(self, columns: list[Any], cuts: Sequence[slice], empty: Empty = np.empty) -> list[Any]:
        """Return a dict for each slice of the rows."""
        batches: list[dict[str, Any]] = [{} for _ in cuts]
        for field, column in zip(self.fields, columns, strict=False):
            name = field.name
            if field.pad_value is None:
                for batch, rows in zip(batches, slices(column, cuts), strict=True):
                    batch[name] = rows
                continue
            for batch, cut in zip(batches, cuts, strict=True):
                batch[name], lengths = _padded(field, column, cut, empty)
                if field.lengths_key:
                    batch[field.lengths_key] = lengths
        return batches

    def unpadded(self, columns: list[Any]) -> Any:
        """Return all rows as one batch, but with a `Ragged` for each of the features in `pad_values`."""
        if self.only_slices:
            return dict(zip(self._names, columns, strict=False))
        if not self.pad_values:
            return self.batches(columns, [slice(0, None)])[0]
        batch = {}
        for field, column in zip(self.fields, columns, strict=True):
            batch[field.name] = column
            if field.lengths_key:
                batch[field.lengths_key] = column.row_lengths
        return batch

    def blank(self) -> Any:
        """Return a batch of no rows."""
        return self.batches(self.decode([], Allowance())[0], [slice(0, 0)])[0]

    def _is_plain(self, field: Field) -> bool:
        if field.codec or (field.pad_value is not None and self.pads and not pads_with_zeros(field)):
            return False
        return field.dtype.kind != "b" if field.layout == Layout.RAW else field.dtype == field.stored_dtype

    def _columns(
        self,
        flat: list[Flat],
        count: int,
        bad: dict[int, DecodeError],
        allowance: Allowance,
        batching: Batching | None,
        draws: Draws | None,
    ) -> list[Any]:
        columns, masks = [], []
        for field, parts in zip(self.fields, flat, strict=False):  # Unwanted keys come last.
            try:
                columns.append(_shaped(field, parts, count, bad, allowance, batching, draws))
            except MemoryError as error:
                raise field.out_of_memory(error) from None
            if field.nullable:
                masks.append(np.frombuffer(parts[3], bool))
        self._check_values(columns, bad)
        return columns + masks

    def _adapt(self, field: Field) -> Field:
        """For subclasses: change how a field is decoded."""
        return field

    def _check_values(self, columns: list[Any], bad: dict[int, DecodeError]) -> None:
        """For subclasses: add to `bad` the rows whose values will not do. `columns` may be empty."""

    def _missed(self, name: str, is_list: bool, steps: Sequence[Any]) -> str | None:
        """Word the problem with a feature that is not known. A subclass may let it pass, with None."""
        return f"has no column in the batches{fallback.advice(name, is_list, steps)}"

    def _check_keys(self, message: Any, known: set[Key]) -> None:
        for is_list in (False, True):
            values = fallback.map_of(message, is_list)
            for name in sorted(name for name in values if (name, is_list) not in known):
                steps = values[name].feature if is_list else [values[name]]
                has_values = any(step.WhichOneof("kind") for step in steps)
                if has_values and (problem := self._missed(name, is_list, steps)):
                    raise MissedFeatureError(problem, feature=name)

    def _fall_back(self, records: list[bytes], flags: bytes, bad: dict[int, DecodeError]) -> bool:
        """Fail the flagged records, or rewrite them in the ordinary encoding. Say if any was rewritten."""
        changed = False
        for index in np.flatnonzero(np.frombuffer(flags, np.uint8)).tolist():
            record = records[index]
            try:
                message = fallback.parse(record, self.fields, self._read_lists)
                if self._known is not None:
                    self._check_keys(message, self._known)
                if flags[index] & NEEDS_FALLBACK:
                    fallback.check(message, record, self.fields, self._inferred)
                    message.DiscardUnknownFields()
                    records[index] = message.SerializeToString(deterministic=True)
                    changed |= records[index] != record
            except DecodeError as error:
                bad[index] = error.with_traceback(None)
        return changed


AnyDecoder: TypeAlias = Decoder | PayloadDecoder


def decoder_for(features: FeatureMap | None, sequence_features: FeatureMap | None) -> Decoder | None:
    """Check the features. None means that they are to be inferred."""
    return None if features is None and sequence_features is None else Decoder(features, sequence_features)


def _padded(field: Field, column: Ragged | Padded, cut: slice, empty: Empty) -> tuple[Array, Array]:
    """Return a batch's padded rows, and their lengths."""
    if isinstance(column, Padded) and (ready := column.batch(cut)):
        return ready
    try:
        rows = column[cut]
        return pad(rows, field.pad_value, None, empty), rows.row_lengths
    except MemoryError as error:
        raise field.out_of_memory(error) from None


def _shaped(
    field: Field,
    flat: Flat,
    count: int,
    bad: dict[int, DecodeError],
    allowance: Allowance,
    batching: Batching | None,
    draws: Draws | None,
) -> Column | Padded:
    """Give flat values their type and shape. Values that a codec refuses go to `bad`."""
    values, row_splits, step_splits, _, *padded_for = flat
    if field.codec:
        values = _through_codec(field, values, row_splits, bad, allowance, draws)
        return values if row_splits is None else unchecked_ragged(values, row_splits)
    if field.layout == Layout.RAW:
        values = view_raw(values, field.dtype)
    elif field.dtype == BYTES:
        values = object_array(values)
    elif values.dtype != field.dtype:
        allowance.charge(len(values) * field.dtype.itemsize)
        with np.errstate(over="ignore", invalid="ignore"):
            values = values.astype(field.dtype)
    if field.shape:
        values = values.reshape(count if row_splits is None else -1, *field.shape)
    if row_splits is None:
        return values  # type: ignore[no-any-return]
    if field.is_list and not field.count:
        values = unchecked_ragged(values, step_splits)
    elif not field.is_list and field.count > 1:
        row_splits = row_splits // field.count
    if padded_for:
        return Padded(values, row_splits, *padded_for)
    if field.pad_value is not None and batching:  # `batches` will pad it, with the help of a mask.
        step_bytes = field.count * field.dtype.itemsize + 1
        allowance.charge(int(padded_lengths(np.diff(row_splits), batching).sum()) * step_bytes)
    return unchecked_ragged(values, row_splits)


def _through_codec(
    field: Field,
    values: list[bytes],
    row_splits: Any,
    bad: dict[int, DecodeError],
    allowance: Allowance,
    draws: Draws | None,
) -> Any:
    codec = field.codec
    assert codec
    # With a fixed shape, each array is copied to its place while it is still in the cache.
    fixed = codec.shape is not None and -1 not in codec.shape
    arrays: Any = (
        allowance.empty((len(values), *(codec.shape or ())), codec.dtype) if fixed else [None] * len(values)
    )
    if draws is not None and row_splits is not None:
        draws = np.repeat(draws, np.diff(row_splits), axis=0)
    for index, problem in codec.fill(values, draws, arrays, allowance).items():
        row = index if row_splits is None else int(row_splits.searchsorted(index, "right")) - 1
        step = "" if row_splits is None else f"value {index - row_splits[row]}: "
        bad.setdefault(row, DecodeError(f"{step}{problem}", feature=field.name))
    return arrays if fixed or bad else codec.stack(arrays)
