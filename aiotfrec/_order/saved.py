"""The saved form of the parts that all states share. docs/states.md gives the format."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._options import MAX_WORLD_SIZE, whole_number
from .._shown import shown
from .backlog import Backlog, Leg, OpenGroup, RecordPosition, Shares
from .migration import check_version, migrated
from .position import Cursor, Position
from .rounds import RoundFiles, Taken
from .shares import Segment

# As a state's `indexed`, it says that planning chose the index; None, that planning has yet to choose.
# As a source's `run_bytes`, it says that planning has yet to choose. Without one, the shuffle's counts.
AUTO = "auto"
_LEFT_OUT = ("intact", None), ("checksums", ()), ("taken", None)


def as_json(value: Any) -> Any:
    if isinstance(value, Shares):
        fields = value._asdict() | ({"start": value.epoch} if value.start == Position(value.epoch) else {})
        value = {name: item for name, item in fields.items() if name != "files" or item}
    elif isinstance(value, Position | Backlog):
        value = {name: item for name, item in vars(value).items() if (name, item) not in _LEFT_OUT}
    elif isinstance(value, RoundFiles):
        return value.text
    elif isinstance(value, Taken):
        return {"files": value.text, "last": value.last}
    if isinstance(value, Mapping):
        return {name: as_json(item) for name, item in value.items()}
    return [as_json(item) for item in value] if isinstance(value, tuple | list) else value


@contextlib.contextmanager
def reading_state(saved: Any, of_rows: bool) -> Iterator[Mapping[str, Any]]:
    """Give the fields of a state of any version, and turn whatever a wrong form causes into one error."""
    check_version(saved)
    if ("sources" in saved) != of_rows:
        has, one = ("without", "one") if of_rows else ("with", "none")
        raise ValueError(
            f"the state is for a stream {has} filter, map, flat_map, pack, bucket, Mix or Follow, "
            f"but this one has {one}"
        )
    try:
        yield migrated(saved)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError, zlib.error) as error:
        raise ValueError(f"the state is damaged, or not from state_dict(): {shown(error)}") from None


def natural(value: Any, minimum: int = 0) -> int:
    return whole_number("a number", value, minimum)


def optional(value: Any) -> int | None:
    return None if value is None else natural(value)


def load_world_size(value: Any) -> int:
    return whole_number("a world size", value, 1, MAX_WORLD_SIZE)


def load_order(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Check the values that an option which is left out may be taken from."""
    order: dict[str, Any] = as_json(dict(saved))
    if order.get("indexed") not in (None, False, True, AUTO):
        raise ValueError(f"indexed is {order['indexed']!r}")
    for size in ("rows", "run_bytes"):
        natural((order.get("shuffle") or {}).get(size, 1), 1)
    if order.get("run_bytes", AUTO) != AUTO:
        natural(order["run_bytes"], 1)
    return order


def with_runs(order: dict[str, Any], run_bytes: int | None) -> dict[str, Any]:
    """Return a source's order with planning's choice. None is for single blocks."""
    rest = {name: value for name, value in order.items() if name != "run_bytes"}
    return rest | {"run_bytes": run_bytes} if run_bytes else rest


def load_position(saved: Mapping[str, Any], indexed: Any, of_rows: bool) -> RecordPosition:
    if not (indexed and of_rows) and (indexed or "legs" not in saved):
        return _load_place(saved)
    legs = tuple(
        _load_leg(*leg) if indexed and isinstance(leg, Sequence) else _load_shares(leg)
        for leg in saved["legs"]
    )
    taken = Taken.load(saved["taken"]["files"], saved["taken"]["last"]) if "taken" in saved else None
    backlog = Backlog(legs, natural(saved["next_epoch"]), taken)
    if any(isinstance(leg, Shares) and bool(leg.files) != bool(taken) for leg in legs):
        raise ValueError("only the legs of a Follow have files, and all of those do")
    if any((leg.epoch + 1 if isinstance(leg, Leg) else leg.end) > backlog.next_epoch for leg in legs):
        raise ValueError("a leg lies past next_epoch")
    return backlog if indexed or legs or taken else Position(backlog.next_epoch)


def load_group(numbers: Sequence[Any] | None) -> OpenGroup | None:
    if numbers is None:
        return None
    records, rows, packed_rows, consumed = (natural(number, 1) for number in numbers[:-2])
    group = OpenGroup(records, rows, packed_rows, consumed, natural(numbers[-2]), optional(numbers[-1]))
    if consumed >= packed_rows:
        raise ValueError(f"{group} has no row left")
    return group


def load_fingerprint(saved: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if saved is None:
        return None
    files = {name: natural(saved[name]) for name in ("count", "bytes")}
    digests = {name: list(map(str, saved[name])) for name in ("names", "sizes", *saved.keys() & {"samples"})}
    if any(len(found) != len(digests["names"]) for found in digests.values()):
        raise ValueError("the files' digests differ in number")
    return files | digests


def check_order(saved: dict[str, Any], current: dict[str, Any], whose: str = "the stream") -> None:
    for name, value in current.items():
        if saved.get(name) != value:
            problem = f"the state is for {name}={saved.get(name)!r}, but {whose} has {value!r}"
            hint = "; to resume on another rank or world size, pass the states of all ranks, as a list"
            raise ValueError(problem + hint * (name == "shard"))


def _load_place(saved: Mapping[str, Any]) -> Position:
    return Position(
        history=tuple((load_world_size(size), natural(rows)) for size, rows in saved["history"]),
        cursors=tuple(Cursor(*map(natural, cursor)) for cursor in saved["cursors"]),
        **{name: natural(saved[name]) for name in ("epoch", "window", "next_run", "rows")},
        intact=natural(saved["intact"]) if "intact" in saved else None,
        checksums=tuple(map(optional, saved.get("checksums", ()))),
    )


def _load_leg(epoch: int, world_size: int, segments: Sequence[Sequence[int]], group: Any) -> Leg:
    parts = tuple(Segment(*map(natural, segment)) for segment in segments)
    if any(rank >= world_size or start >= stop for rank, start, stop in parts):
        raise ValueError(f"{segments} are no segments of {world_size} ranks")
    return Leg(natural(epoch), load_world_size(world_size), parts, load_group(group))


def _load_shares(saved: Mapping[str, Any]) -> Shares:
    start = (
        _load_place(saved["start"])
        if isinstance(saved["start"], Mapping)
        else Position(natural(saved["start"]))
    )
    world_size = load_world_size(saved["world_size"])
    rank = whole_number("a rank", saved["rank"], 0, world_size - 1)
    end, group = natural(saved["end"], start.epoch + 1), load_group(saved["group"])
    return Shares(
        start, end, rank, world_size, group, RoundFiles.load(saved["files"]) if "files" in saved else None
    )
