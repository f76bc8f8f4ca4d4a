"""Row streams against a model: each row of an epoch once, exact resume, and no effect of tuning."""

import json
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotfrec import Limits, Mix, Pack, Shard, Shuffle, Source, stream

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


def expand(record, rng):
    number = int(record["id"])
    return {"id": np.arange(number % 4) + number * 100, "draw": rng.integers(1 << 60, size=number % 4)}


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

    def open(self, paths, weights=None, **options):
        weights = weights or {name: data.weight for name, data in self.sources.items()}
        sources = {
            name: Source(paths[name], weight, subset=self.sources[name].subset)
            for name, weight in weights.items()
        }
        return stream(Mix(sources) if self.is_mix else sources["a"], ID, **self.options | options)

    def write(self, folder):
        return {name: data.write(Path(folder), 1000 * ord(name)) for name, data in self.sources.items()}

    def expected(self):
        """Return the ids or tokens of one epoch, in file order."""
        numbers = flat(data.numbers(1000 * ord(name)) for name, data in self.sources.items())
        if "filter" in self.options:
            numbers = [number for number in numbers if keep({"id": number})]
        if pack := self.options.get("pack"):
            end = WIDTH if pack.overflow == "truncate" else None
            return flat(row[:end] for number in numbers for row in tokens_of(number))
        if "flat_map" in self.options:
            return [number * 100 + row for number in numbers for row in range(number % 4)]
        return numbers


@st.composite
def cases(draw, indexed):
    indexed, skip = draw(indexed), draw(st.booleans())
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
    names = draw(st.sampled_from(["a", "a", "ab", "abc"]))
    is_mix = len(names) > 1 or draw(st.booleans())
    options = draw(
        st.sampled_from([{"flat_map": expand}, {}])
        | st.sampled_from([{"flat_map": tokenize, "pack": pack} for pack in PACKS])
    )
    shuffles = st.builds(
        Shuffle,
        st.integers(0, 9),
        st.sampled_from([1, 200, 500_000, 1 << 27]),
        st.integers(1, 3),
        rows=st.sampled_from([5, 1, 2, 17, None] if options else [None]),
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
            tuple((name, np.asarray(column[row]).tolist()) for name, column in sorted(batch.items()))
            for batch in islice(source, batches)
            for row in range(len(next(iter(batch.values()))))
        ]
    return rows, json.loads(json.dumps(source.state_dict()))


def values(rows):
    rows = list(map(dict, rows))
    return flat([row["id"]] if "id" in row else filter(None, row["tokens"]) for row in rows)


def shards_of(world_size):
    return [Shard(rank, world_size, False) for rank in range(world_size)] if world_size > 1 else [None]


def tuning(data):
    return {"batch_size": data.draw(st.sampled_from([1, 2, 3, 7])), "limits": data.draw(LIMITS)}


@settings(max_examples=EXAMPLES)
@given(cases(st.booleans()), st.integers(1, 4), st.data())
def test_resume_is_exact_whatever_the_limits_and_the_batch_size(case, world_size, data):
    with tempfile.TemporaryDirectory() as folder:
        paths, shards = case.write(folder), shards_of(world_size)
        wholes = [take(case.open(paths, shard=shard))[0] for shard in shards]
        expected = case.expected() * case.options["epochs"]
        assert Counter(values(flat(wholes))) == Counter(expected)
        if (
            world_size == len(case.sources) == 1
            and not case.options["shuffle"]
            and "pack" not in case.options
        ):
            assert values(wholes[0]) == expected

        rank, got, state = data.draw(st.integers(0, world_size - 1)), [], None
        for batches in [*data.draw(st.lists(st.sampled_from([1, 0, 2, 3, 5, 11]), max_size=4)), None, None]:
            rows, state = take(case.open(paths, shard=shards[rank], state=state, **tuning(data)), batches)
            got += rows
        assert got == wholes[rank]


@settings(max_examples=EXAMPLES)
@given(cases(st.just(True)), st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data())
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
            assert Counter(got) == Counter(take(case.open(paths, shuffle=another))[0])
