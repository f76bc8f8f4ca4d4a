"""What a stream has done, and where it waits."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from .._errors import DecodeError, logger
from .._format.framing.records import CorruptRange
from .._storage.urls import public

_IDLE_SHARE = 0.15  # A consumer that waits less than this is the one who sets the pace.


@dataclass(frozen=True)
class StageStats:
    """One stage's figures in `Stats.stages`."""

    fill: float  # how full the stage's output is right now, from 0 to 1
    wait_seconds: float  # how long the next stage has waited for this one


@dataclass(frozen=True)
class SourceStats:
    """One source's figures in `Stats.sources`."""

    rows: int  # in the batches that you have received
    epoch: int  # of the last of them
    files_waiting: int = 0  # of a `Follow`: those that have arrived, and are in no round that you have begun


@dataclass(frozen=True)
class Stats:
    """What a stream has read and skipped so far, and what holds it back.

    records: rows in the batches that you have received.
    bytes: read from storage, before inflating. It includes reading ahead and indexing.
    retries: requests that were repeated, also to confirm a bad checksum.
    skipped: records lost under `on_corrupt="skip"`. Unindexed, a damaged range counts as one.
    repeated: rows that were repeated to keep the shape under `drop_remainder`.
    bottleneck: "storage", "decoding", "transform" or "consumer".
    stages: figures for each stage. Their names may change between releases.
    truncated: rows that `Pack(overflow="truncate")` has cut short.
    padding: the share of padding in the rows that have been packed or bucketed, from 0 to 1.
    sources: figures for each source of a `Mix`; or for a lone `Follow`, whose name is "".
    cached_bytes: read from the `cache`, and so not in `bytes`.
    hedged: reads of URLs that stalled, and were sent a second time.
    """

    records: int
    bytes: int
    retries: int
    skipped: int
    repeated: int
    bottleneck: str
    stages: dict[str, StageStats]
    truncated: int = 0
    padding: float = 0.0
    sources: dict[str, SourceStats] = field(default_factory=dict)
    cached_bytes: int = 0
    hedged: int = 0

    def __repr__(self) -> str:
        sources = {public(name): stats for name, stats in self.sources.items()}  # A name may be a URL.
        figures = (f"{name}={value!r}" for name, value in (vars(self) | {"sources": sources}).items())
        return f"Stats({', '.join(figures)})"


class Stopwatch:
    """Adds up the time in which at least one `with` block is open. Threads may share it.

    It has no lock, which Ctrl-C could leave held. A race can miscount one wait, but none after it.
    """

    def __init__(self) -> None:
        self._total = self._since = 0.0
        self._open: list[None] = []  # An item for each block: `+= 1` is not atomic without the GIL.

    def __enter__(self) -> None:
        if not self._open:
            self._since = time.perf_counter()
        self._open += [None]  # Ctrl-C could land after a call of `append`.

    def __exit__(self, *_: object) -> None:
        del self._open[-1]
        if not self._open:
            now = time.perf_counter()
            since, self._since = self._since, now  # Another thread may also have found no block open.
            self._total += now - since

    @property
    def seconds(self) -> float:
        return self._total + (time.perf_counter() - self._since if self._open else 0.0)


class Metrics:
    """The live counters behind `Stats`. Each number has one thread that writes it; any may read it."""

    def __init__(self) -> None:
        self.bytes = self.retries = self.skipped = self.repeated = self.truncated = 0
        self.cached_bytes = self.hedged = 0
        self.arrived: dict[str, int] = {}  # the files that each `Follow` has counted
        self._packed = 0, 0
        self.waits = {
            name: Stopwatch() for name in ("read", "inflate", "frame", "decode", "transform", "deliver")
        }
        self._fills: dict[str, Callable[[], float]] = {}
        self._first_batch: tuple[float, float] | None = None  # when, and the consumer's wait until then
        self._ended: float | None = None

    @contextlib.contextmanager
    def watching(self, fills: dict[str, Callable[[], float]]) -> Iterator[None]:
        """Report how full each stage is through these functions, for as long as the block lasts."""
        self._fills = fills
        try:
            yield
        finally:
            self._fills = {}

    def count_packed(self, places: int, padding: int) -> None:
        self._packed = self._packed[0] + places, self._packed[1] + padding

    def note_first_batch(self) -> None:
        self._first_batch = time.perf_counter(), self.waits["deliver"].seconds

    def note_end(self) -> None:
        self._ended = self._ended or time.perf_counter()

    def snapshot(self, records: int) -> Stats:
        fills = self._fills
        stages = {
            name: StageStats(min(fills[name](), 1.0) if name in fills else 0.0, watch.seconds)
            for name, watch in self.waits.items()
        }
        counts, (places, padding) = (self.bytes, self.retries, self.skipped, self.repeated), self._packed
        rows = self.truncated, padding / (places or 1)
        return Stats(records, *counts, self.bottleneck(), stages, *rows, {}, self.cached_bytes, self.hedged)

    def bottleneck(self) -> str:
        waits = {name: watch.seconds for name, watch in self.waits.items()}
        if self._first_batch:
            since, start_up = self._first_batch
            if waits["deliver"] - start_up < _IDLE_SHARE * ((self._ended or time.perf_counter()) - since):
                return "consumer"
        # An inflater that waits for a read keeps its own reader waiting too.
        decoding = waits["decode"] + waits["frame"] + max(waits["inflate"] - waits["read"], 0.0)
        causes = {"storage": waits["read"], "decoding": decoding, "transform": waits["transform"]}
        return max(causes, key=causes.__getitem__)


def log_skip(what: CorruptRange | DecodeError) -> None:
    if isinstance(what, CorruptRange):
        logger.warning("skipped %d bytes: %s", what.end - what.offset, what.error())
    else:
        logger.warning("skipped a record: %s", what)
