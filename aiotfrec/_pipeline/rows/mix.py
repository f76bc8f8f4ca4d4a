"""The mix stage: it takes rows from each source as the schedule says. A lone source just passes through."""

from dataclasses import dataclass, replace

import numpy as np

from ..._errors import logger
from ..._io.context import IOContext
from ..._order.blocks import Ints
from ..._order.row_state import MixPosition, reweighted, schedule_of
from ..._rows.columns import Columns, PadValues, merge
from ..._shown import shown
from ..._spec.stream_spec import StreamSpec
from ..._tasks.channel import Channel
from ..items import Leases
from .feed import Feed, SharedColumns, Span

_MANY_SOURCES = 8  # Each costs every block some time, so theirs are larger.
_MAX_BLOCK_ROWS = 16384
_MAX_SCHEDULED_ROWS = 1 << 20  # A batch_size that means "everything" takes several blocks.


@dataclass(slots=True)
class MixMap:
    """Maps a block's rows to the positions of all sources. They are only worked out when someone asks."""

    start: MixPosition  # of the schedule
    before: dict[str, tuple[Span, int]]  # of each source, its last rows since then, and the number of all
    spans: dict[str, list[Span]]  # of the sources in the schedule, in its order
    picks: Ints | None  # the source of each row; None if there is one

    def latest(self, rows: int) -> dict[str, tuple[Span, int]]:
        """Return what `before` would be after so many rows."""
        counts = [rows] if self.picks is None else np.bincount(self.picks[:rows]).tolist()
        latest = dict(self.before)
        for (name, spans), left in zip(self.spans.items(), counts, strict=False):
            given = left + (latest[name][1] if name in latest else 0)
            for span in spans if left else ():
                if left <= span.rows:
                    latest[name] = span if left == span.rows else span._replace(rows=left), given
                    break
                left -= span.rows
        return latest

    def paths(self) -> list[str]:
        """Return the files that the block's rows, and those just before, may come from."""
        spans = [
            *(span for spans in self.spans.values() for span in spans),
            *(span for span, _ in self.before.values()),
        ]
        return list(dict.fromkeys(path for span in spans for paths in span.paths.values() for path in paths))

    def after(self, rows: int) -> MixPosition:
        return _moved(self.start, self.latest(rows))


def _moved(start: MixPosition, latest: dict[str, tuple[Span, int]]) -> MixPosition:
    sources = dict(start)
    for name, (span, given) in latest.items():
        position = span.position_after(span.first + span.rows)
        sources[name] = replace(
            start[name], position=position, epoch=span.epoch, rows=start[name].rows + given
        )
    return sources


@dataclass(slots=True)
class MixedRows:
    """A block of rows in their final order."""

    columns: Columns
    pads: PadValues
    rows: int
    positions: MixMap
    leases: Leases  # of the stream's `Memory.groups`


async def mix_rows(
    feeds: dict[str, Feed],
    outbox: Channel[MixedRows],
    io: IOContext,
    spec: StreamSpec,
    sources: MixPosition,
    shared: SharedColumns,
) -> None:
    """Send blocks of rows until every source has dropped out."""
    sent = 0
    for feed in feeds.values():  # So that sources that disagree are found before the first batch.
        await feed.fill(1)
    while feeds:
        names, schedule = (
            list(feeds),
            schedule_of(sources, spec.rank, spec.world_size) if len(feeds) > 1 else None,
        )
        starved, latest, due = None, dict[str, tuple[Span, int]](), None
        while starved is None:
            lease = await io.memory.groups.lease()
            if schedule and (due is None or not len(due)):
                due = schedule.next(_block_rows(io, spec, sources, feeds, sent))
            picks, counts, starved = await _available(due, list(feeds.values()))
            due = None if due is None else due[sum(counts) :]
            if not (rows := sum(counts)):
                lease.release()
                continue
            taken = [feed.take(count) for feed, count in zip(feeds.values(), counts, strict=True)]
            parts = [part for columns, _ in taken for part in columns]
            if picks is None:
                (columns,) = parts
            else:
                with io.metrics.waits["decode"]:
                    columns = await io.workers.decode.submit(merge, parts, picks, io.memory.arrays.empty)
            positions = MixMap(
                sources, latest, {name: spans for name, (_, spans) in zip(names, taken, strict=True)}, picks
            )
            del parts, taken
            await outbox.put(
                MixedRows(columns, {} if spec.bucket else shared.pads, rows, positions, (lease,))
            )
            latest, sent = positions.latest(rows), sent + rows
        name, sources = names[starved], _moved(sources, latest)
        if error := (feed := feeds.pop(name)).error:
            feed.error = None  # Or it would be in a cycle with its traceback.
            raise error
        if feed.follows and not any(other.follows for other in feeds.values()):
            return  # The other sources are endless.
        if feeds:
            cause = "seen its marker" if feed.follows else "given its epochs"
            logger.warning("source %s has %s, and drops out of the mix", shown(name), cause)
        sources = sources | {name: replace(sources[name], position=feed.end or sources[name].position)}
        sources = reweighted(
            sources, {name: sources[name].weight for name in feeds}, spec.rank, spec.world_size
        )


def _block_rows(
    io: IOContext, spec: StreamSpec, sources: MixPosition, feeds: dict[str, Feed], sent: int
) -> int:
    """Return the rows of a few MiB. They end with a batch, which then need not be copied again."""
    weights = [sources[name].weight for name in feeds]
    row_bytes = float(np.average([feed.row_bytes for feed in feeds.values()], weights=weights))
    block_bytes = io.memory.group_bytes * (1 if len(feeds) < _MANY_SOURCES else 2)
    rows = min(block_bytes / row_bytes, _MAX_BLOCK_ROWS, sent)  # The first batches come sooner so.
    size = 1 if spec.bucket else spec.batch_size
    whole = max(int(rows) // size, 1) * size - sent % size
    return min(whole, _MAX_SCHEDULED_ROWS)


async def _available(picks: Ints | None, feeds: list[Feed]) -> tuple[Ints | None, list[int], int | None]:
    """Wait for the rows. Return the picks that can be served, their counts, and the source that ran dry.

    A `Follow` is waited for only when it has the first pick, since its rows must not wait for later ones.
    """
    if picks is None:
        await feeds[0].fill(1)
        return None, [feeds[0].rest_of_item], None if feeds[0].ready else 0
    stop, starved = len(picks), None
    for source, count in enumerate(np.bincount(picks, minlength=len(feeds)).tolist()):
        feed = feeds[source]
        await feed.fill(int(picks[0] == source) if feed.follows else count)
        await feed.fill(count, wait=False)
        if feed.ready < count and (row := int((picks == source).nonzero()[0][feed.ready])) < stop:
            stop, starved = row, source if feed.ended else None
    return picks[:stop], np.bincount(picks[:stop], minlength=len(feeds)).tolist(), starved
