"""A finite row stream on several ranks gives every row once, and every rank as many batches."""

import pytest

from aiotfrec import Pack, Shard, VarLenFeature, stream

from support import ID, flat, head_and_state, ids, until_error

OPTIONS = {
    "filter": lambda batch: (batch["id"] < 40) | (batch["id"] % 6 == 0),
    "pad_remainder": True,
    "batch_size": 4,
}
KEPT = [n for n in range(100) if n < 40 or n % 6 == 0]


def real(batches):
    return flat(batch["id"][batch["_mask"]].tolist() for batch in batches)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("world_size", [2, 4, 13, 20])
def test_without_steps_ranks_take_turns(files, world_size, indexed):
    transformed = []

    def noted(batch):
        transformed.append(batch)
        return batch

    sources = [
        stream(files, ID, shard=Shard(n, world_size), indexed=indexed, transform=noted, **OPTIONS)
        for n in range(world_size)
    ]
    ranks = list(map(list, sources))
    assert {len(batches) for batches in ranks} == {-(-len(KEPT) // (4 * world_size))}
    assert real(flat(zip(*ranks, strict=True))) == KEPT
    assert len(transformed) == len(flat(ranks))
    assert [source.stats().records for source in sources] == [len(real(batches)) for batches in ranks]


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("as_list", [False, True])
def test_turns_resume_on_any_world_size(files, world_size, as_list):
    heads, states = zip(
        *(head_and_state(files, 2, shard=Shard(n, 3), **OPTIONS) for n in range(3)), strict=True
    )
    assert states[0] == states[1] == states[2]
    state = states if as_list else states[0]
    ranks = [
        list(stream(files, ID, shard=Shard(n, world_size), state=state, **OPTIONS)) for n in range(world_size)
    ]
    assert sorted(flat(flat(heads)) + real(flat(ranks))) == KEPT


def test_a_state_binds_the_way(files):
    for then, now in [(None, 20), (20, None)]:
        states = [head_and_state(files, 1, shard=Shard(n, 2), steps=then, **OPTIONS)[1] for n in range(2)]
        with pytest.raises(ValueError, match="the state is for a run in which"):
            stream(files, ID, shard=Shard(0, 2), steps=now, state=states, **OPTIONS)


def test_too_few_steps_raise_in_place_of_the_last_batch_and_lose_nothing(files):
    source = stream(files, ID, shard=Shard(0, 4), steps=5, **OPTIONS)
    head, error = until_error(source, ValueError)
    assert (len(head), "pass more steps" in str(error)) == (4, True)
    rest = stream(files, ID, shard=Shard(0, 4), steps=7, state=source.state_dict(), **OPTIONS)
    assert real([*head, *rest]) == list(range(25))


def test_steps_that_are_just_enough(files):
    assert ids(files, shard=Shard(0, 5), steps=5, **OPTIONS) == list(range(20))


def test_padding_rows_have_the_pad_of_pack(files):
    def pair(record):
        return {"x": [[1, 2]], "labels": [[1]]}

    pack = Pack(3, pad={"labels": -100})
    (batch,) = stream(files, ID, subset=slice(1), flat_map=pair, pack=pack, batch_size=2, pad_remainder=True)
    assert (batch["x"].tolist(), batch["labels"].tolist()) == (
        [[1, 2, 0], [0, 0, 0]],
        [[1, -100, -100], [-100] * 3],
    )
    assert batch["labels_segment_ids"].tolist() == [[1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("options", [{}, {"epochs": None}, {"shard": Shard(1, 3, even=False)}])
def test_a_packed_feature_that_no_record_has(files, options):
    with pytest.raises(ValueError, match="has a value of 'tokns' to pack"):
        list(stream(files, {"tokns": VarLenFeature("int64")}, pack=Pack(8), **options))


def test_a_shuffle_of_fewer_records_than_ranks(files):
    with pytest.raises(ValueError, match=r"100 records make no batch for each of 101 ranks.*even=False"):
        ids(files, shuffle=True, shard=Shard(0, 101))


def test_absurd_sizes_are_refused_by_name(files):
    with pytest.raises(ValueError, match="length must be at most"):
        Pack(1 << 30)
    for options in ({"pad_remainder": True}, {"epochs": None, "filter": OPTIONS["filter"]}):
        with pytest.raises(ValueError, match="batch_size must be at most"):
            stream(files, ID, batch_size=10**9, **options)
        with pytest.raises(ValueError, match=r"a batch_size of 16777216 needs .* GiB"):
            ids(
                files,
                batch_size=1 << 24,
                map=lambda b: {"id": b["id"][:, None].repeat(1 << 16, 1)},
                **options,
            )
