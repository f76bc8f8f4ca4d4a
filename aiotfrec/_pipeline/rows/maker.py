"""Turning decoded records into rows: the caller's functions, checks for `pack` or `bucket`, and `origin`."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._errors import DecodeError
from ..._listing.names import listed
from ..._order.blocks import Ints
from ..._order.hashing import Purpose, key
from ..._ragged import splits_of
from ..._rows import bucketed, packed
from ..._rows.columns import (
    Columns,
    batches_of,
    bytes_before,
    count_rows,
    flatten,
    join,
    nest,
    part_of,
    take,
    value_bytes,
)
from ..._rows.layout import Layout, MismatchError
from ..._rows.padding import FILE, RECORD, SOURCE, source_column
from ..._rows.results import as_columns, kept_rows
from ..._rows.sequences import as_sequences
from ..._spec.functions import UserFunction, noted
from ..items import ColumnBatch, RecordRows, RowBatch
from ..planning import SourcePlan
from ..positions import PositionMap

T = TypeVar("T")

_PADDED_CALL_ROWS = 256  # One long row pads all the others of a call.
_NAMED_RECORDS = 10


class Made(NamedTuple):
    """The rows of the first of some records, and the error that the next one caused, if any."""

    rows: RowBatch
    error: BaseException | None
    seconds: float  # in `map` and `flat_map`


class _Draft(NamedTuple):
    """Rows, the place of each one's record, and the first place that is not dealt with."""

    columns: Columns
    places: Ints
    stop: int
    error: BaseException | None = None

    def before(self, place: int, error: BaseException) -> "_Draft":
        rows = int(self.places.searchsorted(place))
        return _Draft(part_of(self.columns, 0, rows), self.places[:rows], place, error)


class RowMaker:
    """Makes one source's rows. It keeps nothing between calls, so threads may share it."""

    def __init__(self, plan: SourcePlan) -> None:
        spec, source, decoder = plan.spec, plan.source, plan.decoder
        self._decoder = decoder
        self._filter, self._map, self._flat_map = source.filter, source.map, source.flat_map
        self._bucket, self._mixed_as = spec.bucket, source.name if spec.is_mix else None
        self._pack, self._origin, self._has_groups = spec.pack, spec.origin, bool(plan.group_size)
        self._source = f"{source.label}, " if spec.is_mix else ""
        self._decoded_pads = {(name,): value for name, value in decoder.pad_values.items()}
        self._seed, self.calls_functions = plan.seed, source.has_functions
        self.expands, self.in_bulk = bool(self._map or self._flat_map), bool(self._map)
        self._pads = {} if self.expands or self._pack else self._decoded_pads

    def make(self, item: ColumnBatch, start: int, stop: int, enough: Callable[[int], bool]) -> Made:
        """Make the rows of some places. It ends early once the bytes that it has made are `enough`."""
        first, last = (start, stop) if item.good is None else item.good.searchsorted([start, stop]).tolist()
        places = np.arange(start, stop) if item.good is None else item.good[first:last]
        columns = (
            item.columns
            if last - first == item.places and item.good is None
            else [column[first:last] for column in item.columns]
        )
        draft = _Draft(flatten(self._decoder.unpadded(columns)) if len(places) else {}, places, stop)
        if self._filter and draft.columns:
            draft = self._filtered(draft, item.positions)
        began = time.perf_counter()
        if self._map and len(draft.places):
            draft = self._mapped(draft, item.positions)
        if self._flat_map and len(draft.places):
            draft = self._expanded(draft, item, enough)
        seconds = time.perf_counter() - began
        if len(draft.places):
            draft = self._checked(draft._replace(columns=self._as_sequences(draft.columns)), item.positions)
        return Made(self._finished(draft, item, start), draft.error, seconds)

    def mismatch(self, problem: object, positions: PositionMap, places: Ints) -> ValueError:
        return ValueError(f"{self._describe(positions, places)}: {problem}")

    def _filtered(self, draft: _Draft, positions: PositionMap) -> _Draft:
        assert self._filter
        draft, kept = self._in_bulk(
            "filter",
            self._filter,
            lambda mask, rows: kept_rows(mask, rows.stop - rows.start) + rows.start,
            draft,
            positions,
        )
        chosen = np.concatenate([draft.places[:0], *kept])
        if len(chosen) == count_rows(draft.columns):
            return draft
        return draft._replace(columns=take(draft.columns, chosen), places=draft.places[chosen])

    def _mapped(self, draft: _Draft, positions: PositionMap) -> _Draft:
        assert self._map
        layout = Layout()

        def checked(result: Any, rows: slice) -> Columns:
            columns = as_columns(result, "map")
            if (found := count_rows(columns)) != rows.stop - rows.start:
                raise MismatchError(
                    f"map must give one row for each of its {rows.stop - rows.start} records, "
                    f"but gave {found}; for other numbers, use filter or flat_map"
                )
            return layout.fit(columns if self._flat_map else self._as_sequences(columns))

        draft, parts = self._in_bulk("map", self._map, checked, draft, positions)
        return draft._replace(columns=join(parts) if parts else {})

    def _in_bulk(
        self,
        name: str,
        function: UserFunction,
        check: Callable[[Any, slice], T],
        draft: _Draft,
        positions: PositionMap,
    ) -> tuple[_Draft, list[T]]:
        """Call a function on batches of the records. Return those before any error, and its results."""

        def call(rows: slice) -> tuple[Any, BaseException | None]:
            (batch,) = batches_of(draft.columns, self._decoded_pads, [rows])
            try:
                return function(batch), None
            except BaseException as error:  # Even SystemExit belongs to the caller, and not to our loop.
                return None, error

        count, results = len(draft.places), []
        step = _PADDED_CALL_ROWS if self._decoded_pads else count
        for start in range(0, count, step):
            result, error = call(rows := slice(start, min(start + step, count)))
            if error:
                culprits = _culprits(call, rows) if isinstance(error, Exception) else rows
                error = noted(error, name, self._describe(positions, draft.places[culprits]))
            else:
                try:
                    results.append(check(result, rows))
                except MismatchError as problem:
                    error = self.mismatch(problem, positions, draft.places[rows])
            if error:
                return draft.before(int(draft.places[start]), error), results
        return draft, results

    def _as_sequences(self, columns: Columns) -> Columns:
        """Do this before rows are held to one layout, since arrays such as `[1, n]` differ in shape."""
        if self._pack or (self._bucket and self._bucket.by):
            return as_sequences(columns, self._bucket.by if self._bucket else None)
        return columns

    def _expanded(self, draft: _Draft, item: ColumnBatch, enough: Callable[[int], bool]) -> _Draft:
        flat_map, positions = self._flat_map, item.positions
        assert flat_map
        records = nest(list(draft.columns), [list(column) for column in draft.columns.values()])
        seeds: list[int | None] = [None] * len(records)
        if flat_map.takes_rng:
            origins = zip(*(numbers.tolist() for numbers in positions.origins(draft.places)), strict=True)
            seeds = [key(Purpose.FLAT_MAP, self._seed, item.epoch, *origin) for origin in origins]
        layout, parts, counts, size = Layout(), [], [], 0
        for index, record in enumerate(records):
            place, error = draft.places[index : index + 1], None
            try:
                result = flat_map(record, seeds[index])
            except BaseException as raised:
                error = noted(raised, "flat_map", self._describe(positions, place))
            else:
                try:
                    if columns := as_columns(result, "flat_map"):
                        parts.append(layout.fit(self._as_sequences(columns)))
                except MismatchError as problem:
                    error = self.mismatch(problem, positions, place)
            if error:
                draft = draft._replace(stop=int(place[0]), error=error)
                break
            counts.append(rows := count_rows(columns))
            size += value_bytes(columns) + 8 * rows * len(columns)
            if index + 1 < len(records) and enough(size):
                draft = draft._replace(stop=int(place[0]) + 1, error=None)
                break
        places = np.repeat(draft.places[: len(counts)], counts)
        return draft._replace(columns=join(parts) if parts else {}, places=places)

    def _checked(self, draft: _Draft, positions: PositionMap) -> _Draft:
        """Cut the rows off before the first record whose rows `pack`, `bucket` or `origin` cannot take."""
        try:
            for name in (FILE, RECORD, SOURCE) if self._origin else ():
                if (name,) in draft.columns:
                    raise MismatchError(f"origin adds the column {name!r}, but the rows have that already")
            if self._bucket:
                misfit = bucketed.first_misfit(self._bucket, draft.columns, self._pads)
            else:
                misfit = packed.first_misfit(self._pack, draft.columns) if self._pack else None
        except MismatchError as problem:
            return draft.before(int(draft.places[0]), self.mismatch(problem, positions, draft.places[:1]))
        if not misfit:
            return draft
        place = draft.places[misfit.row : misfit.row + 1]
        if misfit.too_long is None:
            return draft.before(int(place[0]), self.mismatch(misfit.problem, positions, place))
        (path,), (record,) = positions.paths(place), positions.origins(place)[1]
        text = f"in {self._source}{misfit.problem}" if self._source else misfit.problem
        return draft.before(int(place[0]), DecodeError(text, path, int(record), misfit.too_long))

    def _finished(self, draft: _Draft, item: ColumnBatch, start: int) -> RowBatch:
        records, rows = draft.stop - start, len(draft.places)
        columns = draft.columns if rows else {}
        rows_before = splits_of(np.bincount(draft.places - start, minlength=records))
        sizes = bytes_before(columns)[rows_before] if self._has_groups else None
        by_record = RecordRows(item.positions, start, rows_before, sizes)
        size = value_bytes(columns) if sizes is None else int(sizes[-1])
        if self._origin and rows and not self._pack:
            paths, numbers = item.positions.paths(draft.places), item.positions.origins(draft.places)[1]
            columns = columns | {(FILE,): paths, (RECORD,): numbers}
            columns |= source_column(self._mixed_as, rows) if self._mixed_as and self._bucket else {}
        return RowBatch(
            item.epoch,
            columns,
            self._pads,
            rows,
            size,
            records,
            by_record.after_rows,
            (),
            by_record,
            0,
            item.positions.path_lists(),
        )

    def _describe(self, positions: PositionMap, places: Ints) -> str:
        paths, numbers = positions.paths(places), positions.origins(places)[1]
        parts = []
        for path in dict.fromkeys(paths.tolist()):
            found = np.sort(numbers[paths == path]).tolist()
            if len(found) == 1:
                records = f"record {found[0]}"
            elif len(found) <= _NAMED_RECORDS:
                records = f"records {', '.join(map(str, found))}"
            else:
                records = f"{len(found)} of the records {found[0]} to {found[-1]}"
            parts.append(f"{path}, {records}")
        return self._source + listed(parts, str)


def _culprits(call: Callable[[slice], tuple[Any, BaseException | None]], rows: slice) -> slice:
    """Narrow down the rows that a function raises on. It is pure, so it may be called again."""
    while (middle := (rows.start + rows.stop) // 2) > rows.start:
        halves = slice(rows.start, middle), slice(middle, rows.stop)
        if not (failing := next((half for half in halves if call(half)[1]), None)):
            break
        rows = failing
    return rows
