"""Reading the blocks that a plan asks for, and holding them to what the index says."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from .._errors import DataLossError
from .._format.rows import Chunk, Loss
from .._order.blocks import Take
from .._ragged import splits_of
from .._storage.files import File
from .reader import RunReader
from .session import Session
from .stats import log_skip


class Readers:
    """Gives each take the reader of its run, which is made when the run is first seen."""

    def __init__(self, session: Session, files: Sequence[File], compact: bool) -> None:
        self._session, self._files, self._compact = session, files, compact
        self._open: dict[int, RunReader] = {}

    def pair(self, takes: Iterable[Take]) -> Iterator[tuple[Take, RunReader]]:
        for take in takes:
            reader = self._open.pop(take.run, None) or RunReader(
                self._session,
                self._files[take.file],
                take.offset,
                take.record,
                take.run_end,
                compact=self._compact,
            )
            if take.end < take.run_end:
                self._open[take.run] = reader
            yield take, reader


class Gathering:
    """The records of some takes. A lost record keeps its place."""

    def __init__(self) -> None:
        self.pieces: list[Chunk | Loss] = []
        self.size = 0
        self._keeps: list[tuple[int, Sequence[int]]] = []
        self._count = 0

    @property
    def keep(self) -> NDArray[np.int64] | None:
        """The rows that the takes keep; None for all."""
        if sum(len(keep) for _, keep in self._keeps) == self._count:
            return None
        arrays = (
            np.arange(k.start, k.stop, k.step) if isinstance(k, range) else np.array(k, np.int64)
            for _, k in self._keeps
        )
        return np.concatenate([first + array for (first, _), array in zip(self._keeps, arrays, strict=True)])

    def copies(self) -> list[Chunk]:
        """Return each row that is kept in a buffer of its own. There must be no loss."""
        chunks = [piece for piece in self.pieces if isinstance(piece, Chunk)]
        firsts = splits_of(list(map(len, chunks)))
        rows = np.arange(self._count) if (keep := self.keep) is None else keep
        owners = firsts.searchsorted(rows, "right") - 1
        pairs = zip(owners.tolist(), (rows - firsts[owners]).tolist(), strict=True)
        return [chunks[owner].part(row, row + 1).compact() for owner, row in pairs]

    async def add(self, take: Take, reader: RunReader) -> None:
        """Read a take. If it raises, the rows before the damage have been added."""
        pieces: list[Chunk | Loss] = []
        try:
            while await reader.next(take.offset):
                pass
            while piece := await reader.next(take.end):
                pieces.append(piece)
        except DataLossError:
            found = sum(map(len, pieces))
            if found <= take.keep[-1]:
                self._extend(take._replace(keep=[row for row in take.keep if row < found]), pieces)
                raise
        else:
            pieces = _fitted(take, pieces, reader)
        finally:
            if take.end >= take.run_end:
                reader.close()
        self._extend(take, pieces)

    def _extend(self, take: Take, pieces: list[Chunk | Loss]) -> None:
        self._keeps.append((self._count, take.keep))
        row = 0
        for piece in pieces:
            if isinstance(piece, Loss) and row in take.keep:
                log_skip(piece)
            row += len(piece)
        self._count += row
        self.pieces += pieces
        self.size += take.end - take.offset


def _fitted(take: Take, pieces: list[Chunk | Loss], reader: RunReader) -> list[Chunk | Loss]:
    """Damage that is newer than the index can hide several records, or split one. Even that out."""
    found = sum(map(len, pieces))
    if not reader.last_loss and found == take.count_:
        return pieces
    losses = [index for index, piece in enumerate(pieces) if isinstance(piece, Loss)]
    if not reader.last_loss or found - len(losses) > take.count_:
        raise DataLossError(
            f"the index counts {take.count_} records in the block here, but there are {found}; the file was "
            "changed in place, so delete its sidecar or its entry in the cache folder",
            reader.file.path,
            take.record,
            take.offset,
        )
    if found > take.count_:
        dropped = set(losses[take.count_ - found :])
        pieces = [piece for index, piece in enumerate(pieces) if index not in dropped]
    else:
        at = losses[0] + 1 if losses and pieces[0].offset == take.offset else 0
        cause = pieces[at - 1] if at else reader.last_loss
        hidden = Loss(cause.path, 0, cause.offset, cause.offset, "the record was in the same damaged range")
        pieces[at:at] = [hidden] * (take.count_ - found)
    numbers = np.cumsum([take.record, *map(len, pieces)]).tolist()
    return [replace(piece, record=number) for piece, number in zip(pieces, numbers, strict=False)]
