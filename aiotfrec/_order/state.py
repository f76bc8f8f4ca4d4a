"""A stream's position, and its saved form. docs/shuffling.md gives the format."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._options import whole_number
from .._shown import shown
from .shares import History, cut

_VERSIONS = (1, 2)
_FILE_GROUPS = 32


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

    @property
    def numbers(self) -> list[int]:
        nested = [number for entry in (*self.history, *self.cursors) for number in entry]
        return [self.epoch, self.window, self.next_run, self.rows, *nested]


@dataclass(frozen=True)
class State:
    """A position, with all that must stay the same for it to keep its meaning."""

    position: Position
    order: dict[str, Any]  # the options that decide the order
    epoch: int | None = None  # of the last batch received
    step: int | None = None
    files: dict[str, Any] | None = None  # their fingerprint, once they have been listed
    records: int | None = None  # if indexed

    @property
    def batches(self) -> int:
        return 0 if self.step is None else self.step + 1

    @property
    def version(self) -> int:
        """The lowest format that can hold this state, so that older releases read what they can."""
        return 2 if "run_bytes" in (self.order.get("shuffle") or {}) else 1

    def to_dict(self) -> dict[str, Any]:
        saved = {"version": self.version, **vars(self), "position": position_dict(self.position)}
        return as_json(saved)  # type: ignore[no-any-return]


def position_dict(position: Position) -> dict[str, Any]:
    return {name: value for name, value in vars(position).items() if value is not None}


def as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: as_json(item) for name, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, tuple | list) else value


def natural(value: Any, minimum: int = 0) -> int:
    return whole_number("a number", value, minimum)


def optional(value: Any) -> int | None:
    return None if value is None else natural(value)


def check_version(saved: Any) -> None:
    if not isinstance(saved, Mapping) or "version" not in saved:
        raise ValueError(f"state must be a dict from state_dict(), or a list of them, not {shown(saved)}")
    if saved["version"] not in _VERSIONS:
        raise ValueError(
            f"the state has format version {shown(saved['version'])}, "
            f"but this release reads up to {_VERSIONS[-1]}"
        )


def is_row_state(saved: Mapping[str, Any]) -> bool:
    return saved["version"] == 2 and "sources" in saved


@contextlib.contextmanager
def reading_state() -> Iterator[None]:
    """Turn whatever a wrong form causes into one error."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the state is damaged, or not from state_dict(): {shown(error)}") from None


def load_position(saved: Mapping[str, Any]) -> Position:
    return Position(
        history=tuple((natural(world_size, 1), natural(rows)) for world_size, rows in saved["history"]),
        cursors=tuple(Cursor(*map(natural, cursor)) for cursor in saved["cursors"]),
        **{name: natural(saved[name]) for name in ("epoch", "window", "next_run", "rows")},
        intact=natural(saved["intact"]) if "intact" in saved else None,
    )


def load_fingerprint(saved: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if saved is None:
        return None
    numbers = {name: natural(saved[name]) for name in ("count", "bytes")}
    return numbers | {name: list(saved[name]) for name in ("names", "sizes")}


def load_state(saved: Any) -> State:
    """Check the form of what `state_dict()` once returned."""
    check_version(saved)
    if is_row_state(saved):
        raise ValueError(
            "the state is for a stream with filter, flat_map, pack or Mix, but this one has none"
        )
    with reading_state():
        epoch, step, records = (optional(saved[name]) for name in ("epoch", "step", "records"))
        position, files = load_position(saved["position"]), load_fingerprint(saved["files"])
        state = State(position, as_json(dict(saved["order"])), epoch, step, files, records)
        if state.version != saved["version"]:
            raise ValueError(f"its options belong to version {state.version}")
        return state


def own_state(saved: Any, rank: int, world_size: int) -> State:
    """Return a rank's start, from one state or from the states of all ranks, in their order."""
    if not isinstance(saved, list | tuple) or not saved:
        return load_state(saved)
    states = list(map(load_state, saved))
    if len(states) == world_size:
        return states[rank]
    if any(state != states[0] for state in states):
        raise ValueError(
            f"the list has {len(states)} states for {world_size} ranks, and they differ; to resume on "
            "another world size, the stream must be indexed, and all ranks must have saved at the same step"
        )
    return states[0]


def check_order(saved: dict[str, Any], current: dict[str, Any], whose: str = "the stream") -> None:
    for name, value in current.items():
        if saved.get(name) != value:
            hint = "; only an indexed stream can resume on another rank or world size" * (name == "shard")
            raise ValueError(f"the state is for {name}={saved.get(name)!r}, but {whose} has {value!r}{hint}")


def check_window(start: Position, records: int, damage: str | None) -> Position:
    """Return the start of an unindexed shuffle window that has turned out to hold `records` intact ones.

    The permutation depends on their number. So a partly consumed window can only be resumed if it has
    lost as many as it had when the state was saved.
    """
    intact = records if damage else None
    if start.rows and start.intact != intact:
        raise ValueError(
            f"the shuffle window that the state is in now has {records} intact records, which is not what "
            f"the state recorded ({damage or 'no damage is left'}), so resuming would lose some records and "
            f"repeat others. To read the window again, which repeats up to {start.rows}, set "
            "state['position']['rows'] to 0. If the state is from a release that did not record damage, and "
            f"the damage is older than the state, set state['position']['intact'] to {records}"
        )
    return replace(start, intact=intact)


def fingerprint(names: Sequence[str], sizes: Sequence[int]) -> dict[str, Any]:
    """Describe files in a bounded size. They are hashed in groups, so that a difference can be located."""
    import hashlib

    def digests(values: Sequence[object]) -> list[str]:
        texts = ("\0".join(map(str, values[group.start : group.stop])) for group in _groups(len(values)))
        return [
            hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=6).hexdigest() for text in texts
        ]

    return {"count": len(names), "bytes": sum(sizes), "names": digests(names), "sizes": digests(sizes)}


def check_files(saved: dict[str, Any], current: dict[str, Any], names: Sequence[str]) -> None:
    if saved["count"] != current["count"]:
        raise ValueError(f"the state is for {saved['count']} files, but the stream has {current['count']}")
    for aspect, word in (("names", "name (or place in the list)"), ("sizes", "size")):
        for number, group in enumerate(_groups(len(names))):
            if saved[aspect][number : number + 1] != [current[aspect][number]]:
                which = (
                    names[group[0]] if len(group) == 1 else f"one of {names[group[0]]} to {names[group[-1]]}"
                )
                raise ValueError(
                    f"the state is for other files: the {word} of {which} differs "
                    f"({saved['bytes']} bytes in all then, {current['bytes']} now)"
                )


def _groups(count: int) -> list[range]:
    groups = min(count, _FILE_GROUPS)
    return [cut(count, groups, group, even=False) for group in range(groups)]
