"""Bringing a saved state of any release to the current format. Nothing else knows the older ones."""

from collections.abc import Mapping
from typing import Any

from .._shown import shown

VERSION = 3


def check_version(saved: Any) -> None:
    if not isinstance(saved, Mapping) or "version" not in saved:
        raise ValueError(f"state must be a dict from state_dict(), or a list of them, not {shown(saved)}")
    if saved["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"the state has format version {shown(saved['version'])}, but this release reads up to {VERSION}"
        )


def migrated(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a state in the current format. One of the wrong form may raise anything."""
    if saved["version"] == VERSION:
        return saved
    # Version 1 is a plain stream's. Version 2 is a row stream's, or a plain one's with `run_bytes`.
    needs = 2 if "sources" in saved or "run_bytes" in (saved["order"].get("shuffle") or {}) else 1
    if saved["version"] != needs:
        raise ValueError(f"its options belong to version {needs}")
    state = {**saved, "version": VERSION, "first_epoch": None}
    if "sources" in saved:
        state["order"] = {**saved["order"], "bucket": None}
        state["sources"] = {name: _source(source) for name, source in saved["sources"].items()}
        state["by_turns"] = False
    return state


def _source(source: Mapping[str, Any]) -> dict[str, Any]:
    position = dict(source["position"])
    if "legs" in position:
        legs = position["legs"] = [[*leg[:3], _group(leg[3], leg[0])] for leg in position["legs"]]
        epoch = legs[0][0] if legs else position["next_epoch"]
    else:
        epoch = position["epoch"]
    changed = {"position": position, "group": _group(source["group"], epoch), "owed": None}
    return {**source, **changed, "order": {**source["order"], "map": False}}


def _group(counts: Any, epoch: int) -> list[Any] | None:
    """It lay in one epoch. With no `digest`, it keeps the order that its packed rows had then."""
    return None if counts is None else [*counts, epoch, None]
