"""What `filter` and `flat_map` get and may return, and how their rows are grouped."""

import numpy as np
import pytest

import aiotfrec
from aiotfrec import FixedLenFeature, Limits, Mix, Ragged, Shard, Shuffle, Source, VarLenFeature, stream

from support import ID, batches, example, flat, ids, make_files, write


def even(batch):
    return batch["id"] % 2 == 0


def thrice(record):
    return {"id": record["id"] * 10 + np.arange(3)}


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("shuffle", [False, True, Shuffle(3, 1, 2)])
def test_filtered_rows_keep_their_order_and_batches_span_epochs(files, shuffle, indexed):
    options = {"shuffle": shuffle, "indexed": indexed, "epochs": 3, "batch_size": 16}
    got = batches(files, filter=even, **options)
    assert flat(got) == [number for number in ids(files, **options) if number % 2 == 0]
    assert list(map(len, got)) == [16] * 9 + [6]
    assert batches(files, filter=even, drop_remainder=True, **options) == got[:-1]


def test_filter_comes_first_and_a_source_overrides_the_stream(files):
    assert ids(files, filter=even, flat_map=thrice)[:6] == [0, 1, 2, 20, 21, 22]
    source = Source(files, filter=lambda batch: batch["id"] > 97, subset=slice(99))
    assert ids(source, filter=even, flat_map=thrice, subset=slice(3)) == [980, 981, 982]


def test_flat_map_gets_what_parse_single_example_gives(tmp_path):
    rows = [{"n": n, "text": b"a\0" * n, "list": list(range(n)), "pair": [n, 0.5]} for n in range(4)]
    payloads, got = list(map(aiotfrec.encode_example, rows)), {}
    features = {
        "n": FixedLenFeature([], "int64"),
        "text": FixedLenFeature([], "bytes"),
        "list": VarLenFeature("int64"),
        "pair": FixedLenFeature([2], "float32"),
    }
    path = write(tmp_path / "a", payloads)
    assert not list(stream(path, features, flat_map=lambda record: got.update({int(record["n"]): record})))
    for number, payload in enumerate(payloads):
        assert repr(got[number]) == repr(aiotfrec.parse_single_example(payload, features))


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_kind_of_column(files, shuffle):
    def columns(record):
        n = int(record["id"])
        if n % 5 > 2:
            return None if n % 5 == 3 else {"id": [], "other": np.empty((0, 9))}
        return {
            "id": [n, n],
            "deep": {"er": {"wide": np.full((2, 3, 2), n, np.float16)}},
            "listed": [np.full(n % 3, n, np.uint8), np.full(1, n, np.uint8)],
            "ragged": Ragged(np.full((3, 2), n, np.int32), [0, 1, 3]),
            "shared": [bytes([n, 0]) * 50] * 2,
            "fixed": np.array([b"x" * n + b"y"] * 2),
            "inner": Ragged(np.array([b"x" * n + b"y"] * 2), [0, 1, 2]),
        }

    (batch,) = stream(files, ID, flat_map=columns, batch_size=500, shuffle=shuffle)
    numbers = batch["id"].tolist()
    assert sorted(numbers) == [n for n in range(100) for _ in range(2) if n % 5 < 3]
    wide = batch["deep"]["er"]["wide"]
    assert (wide.dtype, wide.shape, wide[:, 2, 1].tolist()) == (np.float16, (120, 3, 2), numbers)
    assert (batch["listed"].dtype, batch["ragged"].dtype) == (np.uint8, np.int32)
    for name in ("listed", "ragged"):
        assert batch[name].values.reshape(len(batch[name].values), -1)[:, 0].tolist() == (
            np.repeat(numbers, batch[name].row_lengths).tolist()
        )
    assert batch["shared"].tolist() == [bytes([n, 0]) * 50 for n in numbers]
    assert len(set(map(id, batch["shared"]))) == 60
    assert batch["fixed"].dtype == batch["inner"].dtype == object
    assert batch["fixed"].tolist() == batch["inner"].values.tolist() == [b"x" * n + b"y" for n in numbers]


def test_the_generator_depends_on_the_seed_the_epoch_and_the_identity(files):
    def draws(source=files, **options):
        def draw(record, rng):
            return {"id": [[record["id"], rng.integers(1 << 60)]]}

        return {tuple(row) for row in ids(source, flat_map=draw, **options)}

    first = draws()
    assert len({draw for _, draw in first}) == 100
    assert (
        first
        == draws(shuffle=Shuffle(0, 1))
        == draws(shard=Shard(0, 2, False)) | draws(shard=Shard(1, 2, False))
    )
    others = [
        draws(first_epoch=1),
        draws(shuffle=Shuffle(1)),
        *(draws(Mix({n: Source(files)})) for n in "ab"),
    ]
    assert len(first.union(*others)) == 500


@pytest.mark.parametrize(
    ("shuffle", "records"),
    [
        (Shuffle(rows=10), 4),
        (Shuffle(rows=9), 3),
        (Shuffle(rows=1 << 70), 100),
        (Shuffle(window_bytes=1 << 70), 100),
        (Shuffle(window_bytes=4 * 3 * (8 + 24)), 4),
        (Shuffle(window_bytes=4 * 3 * (8 + 24) + 1), 5),
        (Shuffle(0, 1, rows=30), 10),
    ],
)
def test_a_group_closes_after_the_record_that_fills_it_or_with_the_epoch(files, shuffle, records):
    order = ids(files, shuffle=Shuffle(0, shuffle.window_bytes), epochs=2)
    got, plain = (
        ids(files, flat_map=thrice, shuffle=shuffle, epochs=2),
        [n * 10 + k for n in order for k in range(3)],
    )
    groups = [
        slice(epoch + start, epoch + min(start + 3 * records, 300))
        for epoch in (0, 300)
        for start in range(0, 300, 3 * records)
    ]
    assert all(sorted(got[group]) == sorted(plain[group]) for group in groups)
    halves = [slice(group.start, (group.start + group.stop) // 6 * 3) for group in groups]
    assert any(sorted(got[half]) != sorted(plain[half]) for half in halves)


def test_the_default_group_has_8192_rows_and_1024_records_and_counts_each_occurrence_of_bytes(tmp_path):
    files = make_files(tmp_path, [2100])

    def records_in_group(rows, text, shuffle):
        with stream(files, ID, flat_map=lambda _: {"text": [text] * rows}, shuffle=shuffle) as source:
            next(source)
        return source.state_dict()["sources"][""]["group"][0]

    assert records_in_group(4, b"", True) == records_in_group(4, b"", False) == 2048
    assert records_in_group(64, b"", True) == records_in_group(64, b"", False) == 1024
    assert records_in_group(100, b"x" * 100, Shuffle(window_bytes=5 * 100 * (100 + 24))) == 5


def test_a_skipped_record_gives_no_row(tmp_path):
    path = write(tmp_path / "a", [example(0), aiotfrec.encode_example({"id": b"?"}), b"\xff", example(3)])
    for indexed in (False, True):
        options = {"on_corrupt": "skip", "indexed": indexed, "origin": True}
        (batch,) = source = stream(path, ID, flat_map=thrice, **options)
        assert (batch["id"].tolist(), source.stats().skipped) == ([0, 1, 2, 30, 31, 32], 2)
        assert batch["_record"].tolist() == [0, 0, 0, 3, 3, 3]


def test_records_takes_a_filter_and_a_mix(files):
    mix = Mix(
        {"a": Source(files[0], filter=lambda batch: [p == example(7) for p in batch]), "b": Source(files[1])}
    )
    assert sorted(flat(aiotfrec.records(mix))) == sorted(map(example, [7, *range(40, 100)]))
    for name, value in {
        "flat_map": thrice,
        "pack": aiotfrec.Pack(4),
        "origin": True,
        "pad_remainder": True,
    }.items():
        with pytest.raises(ValueError, match=name):
            aiotfrec.records(files, **{name: value})


def test_the_transform_of_a_row_stream_draws_the_same_after_a_resume(files):
    options = {"filter": even, "batch_size": 10, "transform": lambda _, rng: int(rng.integers(1 << 60))}
    with stream(files, ID, **options) as source:
        head = [next(source), next(source)]
    whole = list(stream(files, ID, **options))
    assert head + list(stream(files, ID, state=source.state_dict(), **options)) == whole
    assert len(set(whole)) == 5


def test_records_that_expand_beyond_every_limit_keep_their_order(tmp_path):
    def expand(record):
        rows = 40 if record["id"] % 16 == 15 else 1
        return {"id": np.full(rows, record["id"]), "wide": np.zeros((rows, 50_000), np.uint8)}

    limits = Limits(buffer_bytes=1 << 16, prefetch=1)
    got = ids(make_files(tmp_path, [64]), flat_map=expand, limits=limits)
    assert got == [n for n in range(64) for _ in range(40 if n % 16 == 15 else 1)]


@pytest.mark.parametrize(
    "index",
    [[True, False, True], np.array([False] * 3), np.array([2, -3, 2, 1]), np.array([1], np.uint8), []],
    ids=str,
)
def test_ragged_takes_a_mask_or_indexes(index):
    inner = Ragged([1, 2, 3, 4], [0, 1, 1, 4])
    for ragged in (inner, Ragged(inner, [0, 2, 2, 3])):
        assert ragged[index].tolist() == [ragged.tolist()[row] for row in np.arange(3)[index]]


@pytest.mark.parametrize("index", [[True], [3], np.zeros((1, 1), int), [0.5]], ids=str)
def test_ragged_refuses_what_numpy_would(index):
    with pytest.raises(IndexError):
        Ragged([1, 2, 3, 4], [0, 1, 1, 4])[index]


def test_very_wide_records_are_filtered_by_the_batch(tmp_path):
    """Each call costs time for every column, so calls must not shrink as the columns grow."""
    row = {f"f{number}": 1 for number in range(1024)}
    aiotfrec.write_shards(tmp_path / "wide", [aiotfrec.encode_example(row)] * 256, 1)
    sizes = []

    def keep(batch):
        sizes.append(len(batch["f0"]))
        return batch["f0"] == 1

    limits = aiotfrec.Limits(buffer_bytes=8 << 20)  # Its groups hold 25 such records.
    assert len(list(aiotfrec.stream(tmp_path, filter=keep, batch_size=64, limits=limits))) == 4
    assert sizes == [64] * 4
