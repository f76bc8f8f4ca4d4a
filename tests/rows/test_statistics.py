"""How well the defaults mix, beside a uniform shuffle. All of it is seeded."""

import json
from collections import Counter

import numpy as np
import pytest

import aiotfrec
from aiotfrec import Mix, Pack, Shard, Shuffle, Source, VarLenFeature, stream

from support import ID, batches, flat, head_and_state, ids, make_files, write

TOKENS = {"t": VarLenFeature("int64")}


def kinds_in(labels):
    return np.mean([len(set(batch.tolist())) for batch in labels])


def uniform_kinds(labels, batch_size):
    """Return how many of the labels a batch has after a uniform shuffle."""
    shuffled = np.random.default_rng(0).permutation(labels)
    return kinds_in(shuffled[: len(shuffled) // batch_size * batch_size].reshape(-1, batch_size))


def shard_of(world_size):
    return Shard(world_size // 3, world_size) if world_size > 1 else None


@pytest.fixture(scope="module")
def sorted_file(tmp_path_factory):
    """100 classes in order, in 128 MB. Beside a window of 32 MiB, that is as 500 MB are by default."""
    rows = ({"id": n // 256, "p": bytes(5000)} for n in range(25600))
    return aiotfrec.write_shards(tmp_path_factory.mktemp("sorted") / "t", rows, 1)


@pytest.mark.parametrize("kind", [{}, {"filter": lambda batch: batch["id"] >= 0}], ids=["plain", "rows"])
def test_a_shuffle_draws_from_all_over_a_sorted_file(sorted_file, kind):
    options = kind | {"shuffle": Shuffle(0, 32 << 20), "batch_size": 256}
    found = kinds_in(batch["id"] for batch in stream(sorted_file, ID, **options))
    assert found > 0.75 * uniform_kinds(np.arange(25600) // 256, 256)
    assert found > 2 * kinds_in(batch["id"] for batch in stream(sorted_file, ID, indexed=False, **options))


@pytest.mark.parametrize(("world_size", "sampled", "batch_size"), [(8, 8, 32), (512, 32, 1)])
def test_so_do_the_ranks_of_one_step_together(sorted_file, world_size, sampled, batch_size):
    options = {"shuffle": Shuffle(0, 32 << 20), "batch_size": batch_size, "steps": 10}
    shards = [Shard(rank, world_size) for rank in range(0, world_size, world_size // sampled)]
    steps = np.hstack([batches(sorted_file, shard=shard, **options) for shard in shards])
    assert kinds_in(steps) > 0.9 * uniform_kinds(np.arange(25600) // 256, sampled * batch_size)


@pytest.mark.parametrize("world_size", [1, 8, 512])
def test_frames_of_many_episodes_share_a_batch(tmp_path, world_size):
    files = aiotfrec.write_shards(
        tmp_path / "t", [aiotfrec.encode_example({"id": n}) for n in range(400)] * world_size, 4
    )
    options = {
        "shuffle": True,
        "batch_size": 256,
        "epochs": None,
        "steps": 100,
        "shard": shard_of(world_size),
    }
    frames = stream(files, ID, flat_map=lambda record: {"id": np.full(500, record["id"])}, **options)
    assert kinds_in(batch["id"] for batch in frames) > 0.97 * uniform_kinds(
        np.repeat(np.arange(400), 500), 256
    )


@pytest.mark.parametrize("world_size", [1, 8, 512])
def test_concatenated_rows_of_many_books_share_a_batch(tmp_path, world_size):
    files = write(tmp_path / "t", [aiotfrec.encode_example({"id": n}) for n in range(100)] * world_size)
    options = {"shuffle": True, "epochs": None, "steps": 40, "shard": shard_of(world_size)}
    options["flat_map"] = lambda record: {"id": [np.full(6000, record["id"])]}
    rows = stream(files, ID, pack=Pack(200, concatenate=True), **options)
    uniform = uniform_kinds(np.repeat(np.arange(100), 30), 32)
    assert kinds_in(batch["id"][:, 0] for batch in rows) > 0.95 * uniform


@pytest.mark.parametrize("world_size", [1, 8])
@pytest.mark.parametrize("pack", [Pack(64), Pack(32, overflow="split"), Pack(64, concatenate=True)])
def test_unshuffled_packed_rows_come_in_the_order_of_their_first_rows(tmp_path, pack, world_size):
    lengths = np.random.default_rng(0).integers(1, 65, 1000)
    tokens = np.split(np.arange(1, lengths.sum() + 1), lengths.cumsum()[:-1])
    files = aiotfrec.write_shards(tmp_path / "t", [{"t": t} for t in tokens])
    (batch,) = stream(files, pack=pack, batch_size=9999, shard=Shard(world_size // 3, world_size, False))
    rows = [[token for token in row if token] for row in batch["t"].tolist()]
    assert rows == sorted(map(sorted, rows))


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("world_size", [1, 32, 512])
@pytest.mark.exhaustive
def test_a_small_source_keeps_its_share_of_tokens(tmp_path, world_size, indexed):
    big, small = (
        Source(
            aiotfrec.write_shards(
                tmp_path / name, [aiotfrec.encode_example({"t": [token] * 100})] * count, shards
            )
        )
        for name, token, count, shards in [("big", 1, 40000, 4), ("small", 2, 1000, 4 if indexed else 512)]
    )
    options = {"shuffle": True, "epochs": None, "steps": 4, "shard": shard_of(world_size), "indexed": indexed}
    mixed = stream(Mix({"big": big, "small": small}), TOKENS, pack=Pack(2048), **options)
    padding, of_big, of_small = np.bincount(np.concatenate([batch["t"].ravel() for batch in mixed]))
    assert 0.45 < of_small / (of_big + of_small) < 0.55
    assert padding < 0.1 * (of_big + of_small)


@pytest.mark.parametrize("world_size", [1, 8, 512])
def test_a_rare_source_gets_its_share_while_the_weights_are_annealed(tmp_path, world_size):
    files, state, given, due = make_files(tmp_path, [world_size]), None, Counter(), Counter()
    for steps in range(1, 21):
        weights = {"web": 0.998 - steps / 50, "code": steps / 50, "rare": 0.002}
        mix = Mix({name: Source(files, weight) for name, weight in weights.items()})
        options = {"epochs": None, "steps": steps, "batch_size": 200, "shard": shard_of(world_size)}
        options["flat_map"] = lambda _: {"id": np.arange(2000)}
        (batch,) = source = stream(mix, ID, origin=True, state=state, **options)
        state = json.loads(json.dumps(source.state_dict()))
        given.update(batch["_source"].tolist())
        due.update({name: 200 * weight for name, weight in weights.items()})
        assert all(abs(given[name] - due[name]) <= 2 for name in weights)
    assert given["rare"] >= 6


@pytest.mark.parametrize("indexed", [True, False])
def test_an_endless_filter_goes_on_where_a_share_has_no_match(tmp_path, indexed):
    files = aiotfrec.write_shards(tmp_path / "t", [{"id": n // 1000} for n in range(16000)], 16)
    options = {"filter": lambda batch: batch["id"] < 4, "epochs": None, "steps": 100, "indexed": indexed}
    for rank in range(8):
        assert len(ids(files, shard=Shard(rank, 8), shuffle=True, **options)) == 3200
    for rank in range(0, 512, 100):
        assert len(ids(files, shard=Shard(rank, 512), shuffle=True, **options | {"steps": 10})) == 320
    with pytest.raises(ValueError, match=r"never changes; pass shuffle=True"):
        ids(files, shard=Shard(7, 8), **options)
    with pytest.raises(ValueError, match="filter passes nothing"):
        ids(files, shard=Shard(7, 8), shuffle=True, **options | {"filter": lambda batch: batch["id"] < 0})


@pytest.mark.parametrize(("world_size", "records"), [(1, 16), (8, 16), (512, 256)])
def test_a_rank_sees_all_parts_of_a_small_source_as_often(tmp_path, world_size, records):
    """A group that outlasts its epoch neither loses a record nor holds one back."""
    options = {"flat_map": lambda record: {"id": [[record["id"] * 16 // records + 1]]}, "pack": Pack(4)}
    options |= {"shuffle": True, "epochs": None, "shard": shard_of(world_size), "batch_size": 144}
    got = flat(flat(head_and_state(make_files(tmp_path, [records]), 1, **options)[0]))
    padding, *counts = np.bincount(got, minlength=17)
    uniform = np.random.default_rng(0).multinomial(len(got), [1 / 16] * 16, 1000).std()
    assert padding == 0
    assert np.abs(np.subtract(counts, len(got) / 16)).max() < 2.9 * uniform
