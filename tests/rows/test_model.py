"""Row streams against a model: each row of an epoch once, exact resume, and no effect of tuning."""

import json
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from aiotfrec import Bucket, Limits, Mix, Pack, Shard, Shuffle, Source, stream

from support import COMPRESS, ID, example, flat, framed

EXAMPLES = 35
WIDTH = 8
PACKS = [
    Pack(16),
    Pack(16, max_segments=2),
    Pack(WIDTH, overflow="truncate"),
    Pack(WIDTH, overflow="split"),
    Pack(WIDTH, concatenate=True),
]
BUCKETS = [Bucket(24), Bucket(40, max_rows=3), Bucket(24, by="tokens", lengths=[4, 12])]
LIMITS = st.sampled_from(
    [
        Limits(),
        Limits(buffer_bytes=1, readers=1, decoders=1, prefetch=1),
        Limits(buffer_bytes=1 << 20, readers=2, decoders=3, prefetch=2),
    ]
)


def keep(batch):
    return batch["id"] % 7 % 3 != 1


def tokens_of(number):
    """Return a record's rows, some of them empty. No token occurs twice in a data set."""
    return [
        [number * 100 + row * 20 + at + 1 for at in range((number + row * 5) % 13)]
        for row in range(number % 4)
    ]


def tokenize(record):
    return {"tokens": tokens_of(int(record["id"]))}


def document_of(number):
    return flat(tokens_of(number))[: number % 13]


def tokenize_all(batch):
    return {"tokens": [document_of(number) for number in batch["id"].tolist()]}


def renumber(batch):
    return {"id": batch["id"] + 501}


def expand(record, rng):
    number = int(record["id"])
    return {"id": np.arange(number % 4) + number * 100, "draw": rng.integers(1 << 60, size=number % 4)}


TOKENIZERS = [{"flat_map": tokenize}, {"map": tokenize_all}, {"map": renumber, "flat_map": tokenize}]
UNCUT = st.sampled_from([{"flat_map": expand}, {}, {"map": renumber}, {"map": renumber, "flat_map": expand}])
PACKED, BUCKETED = (
    st.sampled_from([tokenizer | {name: way} for way in ways for tokenizer in TOKENIZERS])
    for name, ways in (("pack", PACKS), ("bucket", BUCKETS))
)


@dataclass(frozen=True)
class Data:
    """One source's files, and the numbers of the records that it should give."""

    counts: list
    compressions: list
    padding: int
    damaged: frozenset
    subset: slice | None
    weight: float

    @property
    def lost(self):
        """A file with no intact record is an error even under `skip`, so each keeps its middle one."""
        return self.damaged - {sum(self.counts[:at]) + count // 2 for at, count in enumerate(self.counts)}

    def write(self, folder, first):
        paths, number = [], 0
        for count, compression in zip(self.counts, self.compressions * 4, strict=False):
            frames = [bytearray(framed(example(first + number + at, self.padding))) for at in range(count)]
            for at, frame in enumerate(frames):
                frame[-1] ^= number + at in self.lost
            paths.append(folder / f"{first}-{len(paths)}.tfrecord")
            paths[-1].write_bytes(COMPRESS[compression](b"".join(frames)))
            number += count
        return paths

    def numbers(self, first):
        return [first + n for n in range(sum(self.counts))[self.subset or slice(None)] if n not in self.lost]


@dataclass(frozen=True)
class Case:
    sources: dict
    is_mix: bool
    options: dict

    @property
    def has_tokens(self):
        return "pack" in self.options or "bucket" in self.options

    def open(self, paths, weights=None, **options):
        weights = weights or {name: data.weight for name, data in self.sources.items()}
        sources = {
            name: Source(paths[name], weight, subset=self.sources[name].subset)
            for name, weight in weights.items()
        }
        if "bucket" in self.options:
            options.pop("batch_size", None)
        return stream(Mix(sources) if self.is_mix else sources["a"], ID, **self.options | options)

    def write(self, folder):
        return {name: data.write(Path(folder), 1000 * ord(name)) for name, data in self.sources.items()}

    def expected(self):
        """Return the ids or tokens of one epoch, in file order."""
        numbers = flat(data.numbers(1000 * ord(name)) for name, data in self.sources.items())
        if "filter" in self.options:
            numbers = [number for number in numbers if keep({"id": number})]
        if self.options.get("map") is renumber:
            numbers = [number + 501 for number in numbers]
        if self.has_tokens:
            end = WIDTH if getattr(self.options.get("pack"), "overflow", None) == "truncate" else None
            rows = flat(map(tokens_of, numbers)) if "flat_map" in self.options else map(document_of, numbers)
            return flat(row[:end] for row in rows)
        if "flat_map" in self.options:
            return [number * 100 + row for number in numbers for row in range(number % 4)]
        return numbers


@st.composite
def cases(draw, kinds=UNCUT | PACKED | BUCKETED, names=("a", "a", "ab", "abc")):
    indexed, skip = draw(st.booleans()), draw(st.booleans())
    ends = st.none() | st.integers(-30, 40)
    data = st.builds(
        Data,
        st.lists(st.sampled_from([9, 0, 1, 2, 5, 14, 23]), min_size=1, max_size=4),
        st.lists(st.sampled_from(["none", "gzip"]), min_size=1, max_size=2),
        st.sampled_from([0, 0, 70_000]),
        st.frozensets(st.integers(0, 30), max_size=3 * skip),
        st.none() | st.builds(slice, ends, st.none(), st.integers(1, 3)) if indexed else st.none(),
        st.sampled_from([1, 3, 0.1, 2.5]),
    )
    names = draw(st.sampled_from(names))
    is_mix = len(names) > 1 or draw(st.booleans())
    options = draw(kinds)
    has_groups = options.keys() - {"map"}
    shuffles = st.builds(
        Shuffle,
        st.integers(0, 9),
        st.sampled_from([1, 200, 500_000, 1 << 27]),
        st.integers(1, 3),
        rows=st.sampled_from([5, 1, 2, 17, None] if has_groups else [None]),
        run_bytes=st.sampled_from([None, None, 600_000]),
    )
    if draw(st.booleans()) or not (options or is_mix):
        options = options | {"filter": keep}
    options = options | {
        "shuffle": draw(shuffles) if draw(st.integers(0, 3)) < 3 else False,
        "indexed": indexed,
        "on_corrupt": "skip" if skip else "raise",
        "epochs": draw(st.integers(1, 3)),
        "first_epoch": draw(st.sampled_from([0, 5])),
        "origin": draw(st.booleans()),
    }
    return Case({name: draw(data) for name in names}, is_mix, options)


def take(source, batches=None):
    """Return the rows of some batches, each as sorted pairs of a column and its value, and the state."""
    with source:
        rows = [
            tuple((name, np.asarray(batch[name][row]).tolist()) for name in sorted(batch.keys() - {"_mask"}))
            for batch in islice(source, batches)
            for row in range(len(next(iter(batch.values()))))
            if "_mask" not in batch or batch["_mask"][row]
        ]
    return rows, json.loads(json.dumps(source.state_dict()))


def values(rows):
    rows = list(map(dict, rows))
    return flat([row["id"]] if "id" in row else filter(None, row["tokens"]) for row in rows)


def unpadded(rows):
    """Count rows, whichever batch of `bucket` each was in."""
    return Counter(
        tuple((name, tuple(filter(None, value)) if name == "tokens" else value) for name, value in row)
        for row in rows
    )


def shards_of(world_size):
    return [Shard(rank, world_size, False) for rank in range(world_size)] if world_size > 1 else [None]


def tuning(data):
    return {"batch_size": data.draw(st.sampled_from([1, 2, 3, 7])), "limits": data.draw(LIMITS)}


@settings(max_examples=EXAMPLES)
@given(cases(), st.integers(1, 4), st.data())
def test_resume_is_exact_whatever_the_limits_and_the_batch_size(case, world_size, data):
    with tempfile.TemporaryDirectory() as folder:
        paths, shards = case.write(folder), shards_of(world_size)
        wholes = [take(case.open(paths, shard=shard))[0] for shard in shards]
        expected = case.expected() * case.options["epochs"]
        assert Counter(values(flat(wholes))) == Counter(expected)
        if world_size == len(case.sources) == 1 and not case.options["shuffle"] and not case.has_tokens:
            assert values(wholes[0]) == expected

        rank, got, state = data.draw(st.integers(0, world_size - 1)), [], None
        for batches in [*data.draw(st.lists(st.sampled_from([1, 0, 2, 3, 5, 11]), max_size=4)), None, None]:
            rows, state = take(case.open(paths, shard=shards[rank], state=state, **tuning(data)), batches)
            got += rows
        assert got == wholes[rank]


@settings(max_examples=EXAMPLES)
@given(cases(), st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data())
@pytest.mark.exhaustive
def test_no_row_is_lost_or_repeated_as_ranks_and_sources_come_and_go(case, world_sizes, data):
    some_weights = st.dictionaries(
        st.sampled_from(list(case.sources)), st.sampled_from([1, 4, 0]), min_size=1
    )
    with tempfile.TemporaryDirectory() as folder:
        paths, got, states = case.write(folder), [], None
        for number, world_size in enumerate(world_sizes, 1):
            last, options = number == len(world_sizes), tuning(data)
            weights = None if last else data.draw(st.none() | some_weights.filter(lambda w: any(w.values())))
            runs = [
                take(
                    case.open(paths, weights, shard=shard, state=states, **options),
                    None if last else data.draw(st.sampled_from([1, 2, 0, 3, 5, 11, None])),
                )
                for shard in shards_of(world_size)
            ]
            got, states = got + flat(rows for rows, _ in runs), [state for _, state in runs]
        assert Counter(values(got)) == Counter(case.expected() * case.options["epochs"])
        assert take(case.open(paths, state=states))[0] == []
        if "pack" not in case.options:  # The draws tell the epochs apart, and the origins the records.
            another = case.options["shuffle"] and replace(case.options["shuffle"], window_bytes=1)
            assert unpadded(got) == unpadded(take(case.open(paths, shuffle=another))[0])


@settings(max_examples=EXAMPLES // 3)
@given(cases(), st.lists(st.integers(1, 4), min_size=2, max_size=3), st.data())
def test_ranks_that_take_turns_give_the_rows_of_one(case, world_sizes, data):
    assume(case.expected())
    with tempfile.TemporaryDirectory() as folder:
        paths, got, states = case.write(folder), [], None
        options = tuning(data) | {"pad_remainder": True}
        for number, world_size in enumerate(world_sizes, 1):
            batches = None if number == len(world_sizes) else data.draw(st.sampled_from([1, 0, 2, 5, None]))
            runs = [
                take(case.open(paths, shard=Shard(rank, world_size), state=states, **options), batches)
                for rank in range(world_size)
            ]
            got, states = got + flat(rows for rows, _ in runs), [state for _, state in runs]
            assert states == states[:1] * world_size
        assert sorted(got) == sorted(take(case.open(paths, **options))[0])


def epochs_named(value):
    """Yield every epoch that a state has begun, or may be about to."""
    if isinstance(value, dict):
        yield from (value[name] or 0 for name in value.keys() & {"epoch", "next_epoch"})
        yield from (value.get("group") or [])[4:5]
        yield from flat(map(epochs_named, value.values()))


@settings(max_examples=EXAMPLES // 3)
@given(cases(PACKED, names="a"), st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data())
@pytest.mark.exhaustive
def test_groups_that_outlast_their_epochs_lose_and_repeat_no_row(case, world_sizes, data):
    """An endless run is at last given an end, after all the epochs that it has begun."""
    assume(case.expected() and case.options["shuffle"])
    with tempfile.TemporaryDirectory() as folder:
        paths, got, states = case.write(folder), [], None
        for world_size in world_sizes:
            options = tuning(data) | {"epochs": None, "state": states}
            runs = [
                take(case.open(paths, shard=shard, **options), data.draw(st.sampled_from([1, 2, 0, 5])))
                for shard in shards_of(world_size)
            ]
            got, states = got + flat(rows for rows, _ in runs), [state for _, state in runs]
        epochs = max(flat(map(epochs_named, states))) + 1 - case.options["first_epoch"]
        for shard in shards_of(data.draw(st.integers(1, 3))):
            got += take(case.open(paths, shard=shard, state=states, epochs=epochs))[0]
        assert Counter(values(got)) == Counter(case.expected() * epochs)
