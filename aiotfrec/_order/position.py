"""A place in one rank's epochs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .shares import History


class Cursor(NamedTuple):
    """Where the reading of one file goes on."""

    run: int  # the file's place in this rank's order for the epoch
    offset: int
    record: int


@dataclass(frozen=True)
class Position:
    """What comes next. With only `epoch`, the start of that epoch."""

    epoch: int
    history: History = ()  # indexed
    # Unindexed: the window's number, the open files and the next one at its start, and its rows consumed.
    window: int = 0
    cursors: tuple[Cursor, ...] = ()
    next_run: int = 0
    rows: int = 0
    intact: int | None = None  # the records of a shuffle window in which damage was skipped
    checksums: tuple[int | None, ...] = ()  # as stored with the record at each cursor, where that was read

    @property
    def numbers(self) -> list[int]:
        """Numbers that tell this place from the others of its rank."""
        nested = [number for entry in (*self.history, *self.cursors) for number in entry]
        return [self.epoch, self.window, self.next_run, self.rows, *nested]


def check_window(start: Position, records: int, damage: str | None, may_drop: bool) -> Position:
    """Return the start of an unindexed shuffle window that has turned out to hold `records` intact ones.

    The permutation depends on their number. So a partly consumed window can only be resumed if it has
    lost as many as it had when the state was saved. Otherwise its rest is left out, if it `may_drop` that.
    """
    intact = records if damage else None
    if start.rows and start.intact != intact:
        if may_drop:
            return replace(start, intact=intact, rows=records)
        raise ValueError(
            f"the shuffle window that the state is in now has {records} intact records, which is not what "
            f"the state recorded ({damage or 'no damage is left'}), so resuming would lose some records and "
            f"repeat others. To read the window again, which repeats up to {start.rows}, set "
            "state['position']['rows'] to 0; a row stream has that in state['sources']. "
            "If the state is from a release that did not record damage, and "
            f"the damage is older than the state, set state['position']['intact'] to {records}"
        )
    return replace(start, intact=intact)
