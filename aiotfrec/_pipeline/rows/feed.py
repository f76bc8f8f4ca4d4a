"""One source's rows as the mix stage sees them: a line to take from, which ends, fails or goes on."""

from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..._errors import logger
from ..._order.row_state import RowPosition
from ..._order.subset import Subset
from ..._rows.bucketed import BATCH
from ..._rows.columns import Columns, PadValues, name_of, part_of
from ..._rows.layout import Layout, MismatchError
from ..._rows.padding import source_column
from ..._tasks.channel import Channel
from ..items import EpochEnd, RowBatch, Rows, release
from ..planning import SourcePlan, naming_source

_BARREN_RECORDS = 1000  # in epochs without a row, before an endless stream gives up


class Span(NamedTuple):
    """Consecutive rows of one `RowBatch`, from number `first` on, without their values."""

    epoch: int
    position_after: Callable[[int], RowPosition]
    first: int
    rows: int
    paths: Mapping[int, list[str]]


class SharedColumns:
    """Holds all sources to the columns of the first that gives a row."""

    def __init__(self) -> None:
        self._layout, self._first = Layout(), ""
        self.pads: PadValues = {}

    def fit(self, source: str, columns: Columns, pads: PadValues) -> Columns:
        if not self._first:
            self._first, self.pads = source, pads
        try:
            columns = self._layout.fit(columns)
            for path in {*self.pads, *pads}:
                if repr(self.pads.get(path)) != repr(pads.get(path)):
                    raise MismatchError(f"column {name_of(path)!r} is not padded as it is in earlier rows")
        except MismatchError as problem:
            raise ValueError(f"{source} must give the columns of {self._first}: {problem}") from None
        return columns


class Feed:
    """Buffers a source's rows. An error waits here until the schedule has used the rows before it.

    `has_a_row` looks through the whole source, whichever rank owns its records.
    """

    def __init__(
        self,
        inbox: Channel[Rows],
        plan: SourcePlan,
        shared: SharedColumns,
        has_a_row: Callable[[], Awaitable[bool]] | None,
    ) -> None:
        self._inbox, self._plan, self._shared, self._look = inbox, plan, shared, has_a_row
        self._spec, self._source = plan.spec, plan.source
        self._items: deque[RowBatch] = deque()
        self._taken = 0  # of the first item's rows
        self.ready, self.follows = 0, bool(plan.source.follow)
        self.row_bytes = 1.0  # of the latest rows
        self.error: BaseException | None = None
        self.ended = False
        self.end: RowPosition | None = None  # after the last epoch that has ended
        self._epoch_rows = self._epoch_records = self._empty_rows = 0
        self._barren_records = self._empty_epochs = 0
        self._has_a_row = self._has_warned = False

    async def fill(self, rows: int, wait: bool = True) -> None:
        """Go on until so many rows are `ready`, or no more will come; or none has, if it may not `wait`."""
        while self.ready < rows and not self.ended and (wait or not self._inbox.empty()):
            try:
                with naming_source(self._source):
                    item = await anext(self._inbox, None)
                    if isinstance(item, EpochEnd):
                        await self._end_epoch(item)
            except Exception as error:
                self.error, item = error, None
            if item is None:
                self.ended = True
                return
            release(item.leases)  # Now, or a source with few leases could not give all that one block needs.
            if isinstance(item, RowBatch):
                self._add(item)

    def take(self, rows: int) -> tuple[list[Columns], list[Span]]:
        parts, spans = [], []
        self.ready -= rows
        while rows:
            item, first = self._items[0], self._taken
            count = min(rows, item.rows - first)
            parts.append(item.columns if count == item.rows else part_of(item.columns, first, first + count))
            spans.append(Span(item.epoch, item.position_after, first, count, item.paths))
            rows, self._taken = rows - count, (first + count) % item.rows
            if not self._taken:
                self._items.popleft()
        return parts, spans

    @property
    def rest_of_item(self) -> int:
        return self._items[0].rows - self._taken if self._items else 0

    def _add(self, item: RowBatch) -> None:
        self._epoch_rows += item.rows
        self._epoch_records += item.records
        self._empty_rows += item.empty_rows
        if not item.rows:
            return
        columns, label, self._has_a_row = item.columns, self._source.label, True
        if self._spec.bucket:
            layout = columns[BATCH][0].layout
            self._shared.fit(label, layout.columns, layout.pads)
        else:
            columns = self._shared.fit(label, columns, item.pads)
            if self._spec.origin and self._spec.is_mix:
                columns |= source_column(self._source.name, item.rows)
        self._items.append(replace(item, columns=columns))
        self.ready += item.rows
        self.row_bytes = max(item.value_bytes / item.rows, 8.0 * len(columns))

    async def _end_epoch(self, end: EpochEnd) -> None:
        assert end.following
        rows, records, self._epoch_rows, self._epoch_records = self._epoch_rows, self._epoch_records, 0, 0
        self.end = RowPosition.at(end.following)
        if self.follows:
            return self._end_round(end.epoch, rows, records)
        self._barren_records = 0 if rows else self._barren_records + records * end.whole
        self._empty_epochs = 0 if rows or records else self._empty_epochs + end.whole
        spec, source = self._spec, self._source
        is_stored_empty = self._empty_rows and not (source.map or source.flat_map or self._has_a_row)
        if is_stored_empty and end.whole and not await self._looked_for_a_row():
            names = ", ".join(repr(field.name) for field in self._plan.decoder.fields)
            raise ValueError(
                f"no record of {source.label} has a value of {names} to pack; check the features' names"
            )
        if spec.epochs is not None:
            return
        hint, table = "so epochs=None would never end", self._plan.table
        if self._barren_records >= _BARREN_RECORDS:
            problem = (
                f"{source.label} gave no row for {self._barren_records} records, up to epoch {end.epoch}"
            )
            if spec.world_size == 1 or not await self._looked_for_a_row():
                raise ValueError(
                    f"{problem}, {hint}: filter passes nothing, or there are no rows or only empty ones"
                )
            shares = len(Subset(table.records, source.subset)) if table else len(self._plan.files)
            if not spec.shuffle and shares >= spec.world_size:  # With fewer, the ranks take turns.
                raise ValueError(
                    f"{problem}, {hint}: other ranks have its rows, and without a shuffle this rank's share "
                    "never changes; pass shuffle=True"
                )
        # With an index, each rank's turn comes within a round. Without one, it may be dealt empty files.
        if self._empty_epochs >= spec.world_size + (0 if table or spec.world_size == 1 else _BARREN_RECORDS):
            raise ValueError(f"{source.label} is empty, or this rank's files are, {hint}")

    def _end_round(self, number: int, rows: int, records: int) -> None:
        """The next file may have rows, so a `Follow` that finds none goes on waiting."""
        self._barren_records = 0 if rows else self._barren_records + records
        is_barren = self._barren_records >= _BARREN_RECORDS
        self._plan.barren_round[0] = number if is_barren else -1
        if is_barren and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "waiting for %s, which gave no row for %d records: filter passes none, or all are empty",
                self._source.label,
                self._barren_records,
            )

    async def _looked_for_a_row(self) -> bool:
        """Say whether the source has a row. That takes a look at all of it, unless this rank has had one."""
        self._has_a_row = self._has_a_row or bool(self._look and await self._look())
        return self._has_a_row
