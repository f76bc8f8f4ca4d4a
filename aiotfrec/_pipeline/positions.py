"""Where an item's rows stand in the data. A `Position` is only worked out when someone asks for it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from .._format.framing.records import Chunk, paths_of
from .._io.ranges import FileRange, Reading
from .._listing.names import listed
from .._order.backlog import RecordPosition
from .._order.blocks import Ints
from .._ragged import object_array, splits_of


class Numbering:
    """Finds the file and the record number of a raw item's refs. It holds none of the records' data."""

    def __init__(self, starts: Sequence[Ints], firsts: Sequence[int], files: Sequence[int]) -> None:
        """For each chunk or range: the low halves of its refs, its first record's number, and its file."""
        self._starts, self._firsts, self._files = starts, firsts, files

    @classmethod
    def of_chunks(cls, chunks: Sequence[Chunk], files: Sequence[int]) -> Self:
        return cls([chunk.starts for chunk in chunks], [chunk.record for chunk in chunks], files)

    def of(self, refs: Ints) -> tuple[Ints, Ints]:
        every_ref, files, shifts = self._tables
        chunks = refs >> 32
        return files[chunks], every_ref.searchsorted(refs) + shifts[chunks]

    @cached_property
    def _tables(self) -> tuple[Ints, Ints, Ints]:
        counts = list(map(len, self._starts))
        every_ref = np.concatenate(self._starts) + np.repeat(np.arange(len(counts)) << 32, counts)
        return every_ref, np.array(self._files), np.array(self._firsts) - splits_of(counts)[:-1]


class RangeRecords(NamedTuple):
    """Where the records lie that a job has decoded from ranges. The first of those has its `record`."""

    ranges: list[FileRange]
    reading: Reading

    def locate(self, row: int) -> tuple[FileRange, int, int, int]:
        """Return a record's range, its offset, its number in the file, and its stored checksum."""
        refs, checksums = self.reading.refs, np.frombuffer(self.reading.data, np.uint32)
        index, position = divmod(refs.item(row), 1 << 32)
        part, first = self.ranges[index], bisect_left(refs.data, index << 32)
        offset = self.reading.taken[index][0] + position
        return part, offset, (part.record or 0) + row - first, checksums.item(row)

    def numbering(self) -> Numbering:
        edges = list(accumulate((rows for _, _, rows, _ in self.reading.taken), initial=0))
        low, parts = self.reading.refs & 0xFFFFFFFF, self.ranges[: len(edges) - 1]
        starts = [low[start:stop] for start, stop in pairwise(edges)]
        return Numbering(starts, [part.record or 0 for part in parts], [part.file.place for part in parts])


class Excerpt(NamedTuple):
    """Consecutive records of one raw item, from number `first` on, without their data."""

    position_after: Callable[[int], RecordPosition]
    first: int
    paths: list[str]
    refs: NDArray[np.int64]
    numbering: Numbering | None  # only if the stream needs it: it takes 8 bytes for each record of a window


class PositionMap:
    """Maps an item's places to positions in the epoch, and to files."""

    def __init__(self, excerpts: Sequence[Excerpt]) -> None:
        self._excerpts = excerpts
        self._ends = list(accumulate(len(excerpt.refs) for excerpt in excerpts))

    def __len__(self) -> int:
        return self._ends[-1]

    @staticmethod
    def joined(maps: Sequence["PositionMap"]) -> "PositionMap":
        return PositionMap([excerpt for part in maps for excerpt in part._excerpts])

    def after(self, places: int) -> RecordPosition:
        index = bisect_left(self._ends, places)
        position_after, first, _, refs, _ = self._excerpts[index]
        return position_after(first + places - (self._ends[index] - len(refs)))

    def origins(self, places: Ints) -> tuple[Ints, Ints]:
        """Return, for ascending places, their files' places in the list and their numbers there."""
        files, numbers = np.empty_like(places), np.empty_like(places)
        for excerpt, part, refs in self._parts(places):
            assert excerpt.numbering
            files[part], numbers[part] = excerpt.numbering.of(refs)
        return files, numbers

    def paths(self, places: Ints) -> NDArray[np.object_]:
        """Return, for ascending places, their files' paths."""
        paths = np.empty(len(places), object)
        for excerpt, part, refs in self._parts(places):
            paths[part] = object_array(excerpt.paths)[refs >> 32]
        return paths

    def path_lists(self) -> dict[int, list[str]]:
        """Return, by their ids, the items' lists of files, which may have more than those of the places."""
        return {id(excerpt.paths): excerpt.paths for excerpt in self._excerpts}

    def _parts(self, places: Ints) -> Iterator[tuple[Excerpt, slice, Ints]]:
        edges = places.searchsorted([0, *self._ends]).tolist()
        for excerpt, end, start, stop in zip(self._excerpts, self._ends, edges, edges[1:], strict=False):
            if start < stop:
                yield (
                    excerpt,
                    slice(start, stop),
                    excerpt.refs[places[start:stop] - (end - len(excerpt.refs))],
                )

    def files(self, start: int, stop: int) -> str:
        """Name the files of these places, for an error message."""
        paths: dict[str, None] = {}
        for excerpt, end in zip(self._excerpts, self._ends, strict=True):
            base = end - len(excerpt.refs)
            refs = excerpt.refs[max(start - base, 0) : max(stop - base, 0)]
            paths |= dict.fromkeys(paths_of(excerpt.paths, refs))
        return listed(list(paths), str) or "no file"


class Progress(Protocol):
    """How far a stream has come with some batch. `str` names the batch for an error message."""

    step: int  # the batch's number, across epochs and resumes
    records: int  # in this stream's batches so far, with this one and without repeats

    @property
    def epoch(self) -> int: ...

    @property
    def entropy(self) -> list[int]:
        """Numbers that tell the batch from the others of its epoch, and that a resume repeats."""

    def after(self) -> Any:
        """Return the `position` of a state."""


@dataclass(slots=True)
class BatchPosition:
    """The places `[start, stop)` of a `PositionMap`, wrapped with the batcher's own counters."""

    positions: PositionMap
    start: int
    stop: int
    epoch: int
    step: int
    records: int

    @property
    def entropy(self) -> list[int]:
        return self.after().numbers

    def after(self) -> RecordPosition:
        return self.positions.after(self.stop)

    def __str__(self) -> str:
        return f"batch {self.step} (epoch {self.epoch}), from {self.positions.files(self.start, self.stop)}"
