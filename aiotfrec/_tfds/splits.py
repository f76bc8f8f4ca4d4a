"""TensorFlow Datasets' split expressions, such as "train[:80%]+test", and the shards that they select."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from .._shown import shown
from .layout import Json

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_TERM = re.compile(r"(?P<name>[^\[\]]+)(\[(?P<selector>[^\[\]]*)\])?")
_BOUND = re.compile(r"((?P<number>-?[\d_.]+)(?P<unit>%|shard)?)?")
_FIELD = re.compile(r"\{([^{}]*)\}")
_MAX_NAME_LENGTH = 1024
_MAX_UNLISTED_SHARDS = 100_000  # in all splits. Unlike `shardLengths`, `numShards` can claim any number.
_MAX_RECORDS = 1 << 40  # of a shard
_FORMS = "train, train[:80%], train[100:], train[:2shard] or train[3shard], or several joined by +"


class ShardFile(NamedTuple):
    """A shard's file name, and its number of records if the metadata has that."""

    name: str
    records: int | None


class Selection(NamedTuple):
    """Shards to read, and slices of their records, counted through all of them. No slice means all."""

    shards: list[ShardFile]
    slices: tuple[slice, ...]


def select_split(info: Json, expression: str) -> Selection:
    """Return what an expression selects from the data set whose `dataset_info.json` is `info`."""
    terms = list(_terms(info, expression))
    if not any(shards for shards, _ in terms):
        raise ValueError(f"the split {shown(expression)} has no shards")
    if len(terms) == 1 and terms[0][1]:  # Saved states hold this list of files, and this very slice.
        return Selection(terms[0][0], (terms[0][1],))
    listed = [shard for shards, _ in terms for shard in shards]
    if not any(part for _, part in terms):
        return Selection(listed, ())
    # Each term has its own entries in the list, so terms may overlap and come in any order, as in TFDS.
    slices, first = [], 0
    for shards, part in terms:
        records = range(first, first + sum(_lengths(shards, expression)))
        chosen, first = records[part or slice(None)], records.stop
        slices.append(slice(chosen.start, max(chosen.stop, chosen.start)))
    return Selection(listed, tuple(slices))


def _terms(info: Json, expression: str) -> Iterator[tuple[list[ShardFile], slice | None]]:
    kind = info.get("fileFormat") or "tfrecord"
    if "tfrecord" not in (kind, *info.get("alternativeFileFormats", ())):
        raise ValueError(
            f"the data set is stored as {kind}, not as tfrecord; "
            "`tfds convert_format --out_file_format=tfrecord` adds that format"
        )
    splits = {item["name"]: item for item in info.get("splits", [])}
    unlisted = (
        abs(int(item.get("numShards", 0))) for item in splits.values() if not item.get("shardLengths")
    )
    if sum(unlisted) > _MAX_UNLISTED_SHARDS:
        raise ValueError(f"numShards claims over {_MAX_UNLISTED_SHARDS:,} shards, without their shardLengths")
    for text in "".join(expression.split()).split("+"):
        if not (match := _TERM.fullmatch(text)):
            raise ValueError(f"{shown(expression)} is not a split; write {_FORMS}")
        if match["name"] in splits:
            shards = _shards(info, splits[match["name"]])
            yield shards, None if match["selector"] is None else _slice(text, match["selector"], shards)
        elif text == "all":
            yield from ((_shards(info, split), None) for split in splits.values())
        elif match["name"] == "all":
            raise ValueError(f"{shown(text)}: 'all' cannot be sliced; slice each split, and join them with +")
        else:
            has = ", ".join(map(repr, splits))
            raise ValueError(f"there is no split {match['name']!r}; the data set has {has}")


def _shards(info: Json, split: Json) -> list[ShardFile]:
    lengths = [int(length) for length in split.get("shardLengths", [])]
    count = len(lengths) or int(split.get("numShards", 0))
    if not all(0 <= length <= _MAX_RECORDS for length in lengths):
        raise ValueError(f"shardLengths must be from 0 to {_MAX_RECORDS:,}")
    fields = {
        "DATASET": info["name"],
        "SPLIT": split["name"],
        "FILEFORMAT": "tfrecord",
        "NUM_SHARDS": f"{count:05d}",
    }
    # Not `str.format`, to which a template could give any width.
    pieces, shards = _FIELD.split(split.get("filepathTemplate") or _TEMPLATE), []
    for number in range(count):
        fields |= {"SHARD_INDEX": f"{number:05d}", "SHARD_X_OF_Y": f"{number:05d}-of-{count:05d}"}
        parts = [fields[piece] if index % 2 else piece for index, piece in enumerate(pieces)]
        if len(parts) + sum(map(len, parts)) > _MAX_NAME_LENGTH:
            raise ValueError(f"the names of the shards have over {_MAX_NAME_LENGTH} characters")
        shards.append(ShardFile("".join(parts), lengths[number] if lengths else None))
    return shards


def _lengths(shards: list[ShardFile], text: str) -> list[int]:
    if any(shard.records is None for shard in shards):
        raise ValueError(
            f"{shown(text)} needs shardLengths, which dataset_info.json lacks; use subset= instead"
        )
    return [shard.records or 0 for shard in shards]


def _slice(text: str, selector: str, shards: list[ShardFile]) -> slice | None:
    start, stop, unit = _bounds(text, selector)
    if start is None and stop is None:
        return None
    if not unit and any(shard.records is None for shard in shards):
        return slice(start, stop)
    lengths = _lengths(shards, text)
    total = sum(lengths)
    if unit == "shard":
        firsts = [0, *accumulate(lengths)]
        if stop is not None and stop <= 0:  # TFDS counts 0 from the end too, for "train[-1shard]".
            stop += len(lengths)
        first, last, _ = slice(start, stop).indices(len(lengths))
        return slice(firsts[first], firsts[last])

    def record(bound: float | None) -> float | None:
        if bound is not None and abs(bound) > (100 if unit else total):
            raise ValueError(f"{shown(text)} reaches past the end: the split has {total} records")
        if bound is None or not unit:
            return bound
        number = round(bound * total / 100)
        return number + total if number < 0 else number

    return slice(record(start), record(stop))


def _bounds(text: str, selector: str) -> tuple[float | None, float | None, str | None]:
    """Return both ends and their unit. As in TFDS, the first unit that is given counts for both."""
    bounds = [_BOUND.fullmatch(part) for part in selector.split(":")]
    try:
        numbers, units = zip(*(bound.group("number", "unit") for bound in bounds), strict=True)  # type: ignore[union-attr]
        unit = next(filter(None, units), None)
        values = [None if number is None else (float if unit == "%" else int)(number) for number in numbers]
        if len(values) == 1 and unit == "shard":
            values.append(int(numbers[0]) + 1)
        start, stop = values
    except (AttributeError, ValueError):
        raise ValueError(f"{shown(text)} is not a slice of a split; write {_FORMS}") from None
    return start, stop, unit
