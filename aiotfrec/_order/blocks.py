"""The blocks of a whole indexed data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._options import BLOCK_BYTES
from .._ragged import splits_of

Ints: TypeAlias = NDArray[np.int64]

_MAX_BLOCKS = 1 << 23


def planning_block_bytes(total_bytes: int) -> int:
    """Double the block size until the files' stored size gives few enough blocks to plan with."""
    block_bytes = BLOCK_BYTES
    while total_bytes > block_bytes * _MAX_BLOCKS:
        block_bytes *= 2
    return block_bytes


class FileBlocks(NamedTuple):
    """One file's blocks. Only an uncompressed file is `seekable`."""

    offsets: Ints
    counts: Ints
    end: int
    seekable: bool


class BlockRead(NamedTuple):
    """Read one block, which holds `count` records, and keep some of them."""

    file: int
    offset: int
    end: int
    record: int  # the number of its first record, in the file
    count_: int
    keep: Sequence[int]  # ascending
    run: int  # Reads of one run share a reader, which ends at `run_end`.
    run_end: int


@dataclass(frozen=True)
class BlockTable:
    """Every block of a data set, in file order, as flat arrays that planning can search."""

    offsets: Ints  # of each block, in its file
    firsts: Ints  # the number of each block's first record in the data set; then the total
    file_starts: Ints  # each file's first block; then the number of blocks
    file_ends: Ints  # each file's size, after inflating
    seekable: NDArray[np.bool_]  # of each file

    @classmethod
    def of(cls, files: Sequence[FileBlocks]) -> Self:
        return cls(
            np.concatenate([file.offsets for file in files]),
            splits_of(np.concatenate([file.counts for file in files])),
            splits_of([len(file.offsets) for file in files]),
            np.array([file.end for file in files], np.int64),
            np.array([file.seekable for file in files], bool),
        )

    @property
    def records(self) -> int:
        return int(self.firsts[-1])

    def run_starts(self, whole_files: bool, run_bytes: int | None = None) -> Ints:
        """Return each run's first block, then the number of blocks."""
        starts = np.zeros(len(self.offsets) + 1, bool)
        if not whole_files:
            starts[:-1] = np.repeat(self.seekable, np.diff(self.file_starts))
            if run_bytes:
                starts[:-1] &= np.diff(self.offsets // min(run_bytes, 1 << 62), prepend=-1) != 0
        starts[self.file_starts] = True
        return np.flatnonzero(starts)

    def files_of(self, blocks: Ints) -> Ints:
        return self.file_starts.searchsorted(blocks, "right") - 1

    def ends_of(self, blocks: Ints) -> Ints:
        files = self.files_of(blocks)
        following = self.offsets[np.minimum(blocks + 1, len(self.offsets) - 1)]
        return np.where(blocks + 1 == self.file_starts[files + 1], self.file_ends[files], following)

    def reads(
        self, blocks: Ints, keeps: Sequence[Sequence[int]], runs: Ints, last_blocks: Ints
    ) -> list[BlockRead]:
        files = self.files_of(blocks)
        records = self.firsts[blocks] - self.firsts[self.file_starts[files]]
        counts = self.firsts[blocks + 1] - self.firsts[blocks]
        before = (
            array.tolist() for array in (files, self.offsets[blocks], self.ends_of(blocks), records, counts)
        )
        return list(map(BlockRead, *before, keeps, runs.tolist(), self.ends_of(last_blocks).tolist()))

    def reads_of_records(self, records: Ints) -> list[BlockRead]:
        """Return the reads for some records, whose numbers must be ascending and distinct."""
        if not len(records):
            return []
        owners = self.firsts.searchsorted(records, "right") - 1
        blocks, splits = np.unique(owners, return_index=True)
        keeps = [part.tolist() for part in np.split(records - self.firsts[owners], splits[1:])]
        files = self.files_of(blocks)
        runs = np.where(self.seekable[files], blocks, self.file_starts[files])
        return self.reads(blocks, keeps, runs, last_of_run(blocks, runs))


def last_of_run(blocks: Ints, runs: Ints) -> Ints:
    """For each block, return the last of those given that is in the same run."""
    _, last, inverse = np.unique(runs[::-1], return_index=True, return_inverse=True)
    return blocks[::-1][last][inverse][::-1]
