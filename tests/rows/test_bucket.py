"""`Bucket`: batches of similar length under a budget of tokens."""

from collections import Counter

import numpy as np
import pytest

import aiotfrec
from aiotfrec import (
    Bucket,
    DecodeError,
    FixedLenFeature,
    FixedLenSequenceFeature,
    Mix,
    Pack,
    Shard,
    Source,
    VarLenFeature,
    stream,
)

from support import ID, flat, until_error

FEATURES = ID | {"t": VarLenFeature("int64")}


def written(folder, lengths, **more):
    rows = [{"id": n, "t": np.full(length, n + 1), **more} for n, length in enumerate(lengths)]
    return aiotfrec.write_shards(folder / "t", rows, 2)


def listed(batches, name="id"):
    return [batch[name].tolist() for batch in batches]


def test_rows_are_cut_from_the_longest_down_and_come_by_their_first_rows(tmp_path):
    batches = list(
        source := stream(written(tmp_path, [1, 5, 2, 4, 0, 9, 3]), FEATURES, bucket=Bucket(10, pad=-1))
    )
    assert listed(batches) == [[0, 2, 6], [1, 3], [4], [5]]
    assert batches[0]["t"].tolist() == [[1, -1, -1], [3, 3, -1], [7, 7, 7]]
    assert listed(batches, "t_length") == [[1, 2, 3], [5, 4], [0], [9]]
    assert (batches[0]["t_length"].dtype, batches[2]["t"].shape, "_mask" in batches[0]) == (
        np.int32,
        (1, 0),
        False,
    )
    assert (source.stats().records, source.stats().padding) == (7, pytest.approx(4 / 28))


def test_log_normal_lengths_fill_the_budget_and_are_shuffled(tmp_path):
    lengths = np.random.default_rng(0).lognormal(4.5, 0.8, 20000).clip(1, 2000).astype(int)
    batches = list(stream(written(tmp_path, lengths), FEATURES, bucket=Bucket(4096), shuffle=True))
    assert sorted(flat(listed(batches))) == list(range(len(lengths)))
    assert max(batch["t"].size for batch in batches) <= 4096
    assert lengths.sum() / (4096 * len(batches)) > 0.9
    widths = [batch["t"].shape[1] for batch in batches]
    assert abs(np.corrcoef(widths[:-1], widths[1:])[0, 1]) < 0.2
    for batch in batches:
        used = np.arange(batch["t"].shape[1]) < lengths[batch["id"]][:, None]
        assert np.array_equal(batch["t"], used * (batch["id"][:, None] + 1))


def test_with_lengths_each_batch_has_one_of_a_few_shapes(tmp_path):
    bucket = Bucket(16, lengths=[8, 2, 4], max_rows=5, pad=9)
    batches = list(stream(written(tmp_path, [7, 3, 1, 5, 1, 6, 1, 2, 2, 1, 1]), FEATURES, bucket=bucket))
    assert [batch["t"].shape for batch in batches] == [(2, 8), (2, 8), (5, 2), (5, 2)]
    assert sorted(flat(batch["id"][batch["_mask"]].tolist() for batch in batches)) == list(range(11))
    assert [batches[-1][name][2:].tolist() for name in ("t", "t_length", "id")] == [
        [[9, 9]] * 3,
        [0] * 3,
        [0] * 3,
    ]


def test_a_row_is_as_long_as_its_longest_column_and_others_stay(files):
    def pair(record):
        n = int(record["id"]) % 5
        return {"x": {"mel": [np.ones((n, 3), "f")]}, "y": [[7] * (4 - n)], "words": [[b"w"] * n], "id": [n]}

    bucket = Bucket(8, by=["x/mel", "y"], pad={"y": -100})
    for batch in stream(files, ID, flat_map=pair, bucket=bucket, shuffle=True):
        width = max(batch["id"].max(), 4 - batch["id"].min())
        assert batch["x"]["mel"].shape == (len(batch["id"]), width, 3)
        assert batch["x"]["mel"].sum(axis=(1, 2)).tolist() == (3 * batch["x"]["mel_length"]).tolist()
        assert batch["y"].tolist() == [[7] * (4 - n) + [-100] * (width - 4 + n) for n in batch["id"]]
        assert batch["words"].row_lengths.tolist() == batch["id"].tolist()


def test_arrays_and_padded_features_are_sequences_too(tmp_path):
    files = written(tmp_path, [1, 3], fixed=[4, 5], words=[b"a", b"b"])
    features = {"fixed": FixedLenFeature([2], "int64"), "words": VarLenFeature("bytes")}
    features["t"] = FixedLenSequenceFeature([], "int64", allow_missing=True, default_value=-7)
    (batch,) = stream(files, features, bucket=Bucket(6, by=list(features)))
    assert {name: batch[name].tolist() for name in features} == {
        "fixed": [[4, 5, 0]] * 2,
        "words": [[b"a", b"b", b""]] * 2,
        "t": [[1, -7, -7], [2, 2, 2]],
    }


def test_in_a_mix_a_batch_has_one_source_and_weights_count_batches(tmp_path):
    mix = Mix(
        {
            "long": Source(written(tmp_path / "a", [8] * 30), 3),
            "short": Source(written(tmp_path / "b", [1] * 64)),
        }
    )
    batches = list(stream(mix, FEATURES, bucket=Bucket(16), epochs=None, steps=40, origin=True))
    assert Counter(tuple(batch["_source"]) for batch in batches) == {("long",) * 2: 30, ("short",) * 16: 10}
    with pytest.raises(ValueError, match="must give the columns of"):
        next(
            stream(
                Mix(
                    {
                        "a": mix.sources["long"],
                        "b": Source(mix.sources["short"].files, features={"t": FEATURES["t"]}),
                    }
                ),
                FEATURES,
                bucket=Bucket(16),
            )
        )


@pytest.mark.parametrize("steps", [None, 9])
@pytest.mark.parametrize("lengths", [None, [4, 8]])
@pytest.mark.parametrize("records", [2, 23])
def test_an_evaluation_gives_each_row_once(tmp_path, steps, lengths, records):
    files, options = (
        written(tmp_path, np.arange(records) % 8),
        {"bucket": Bucket(16, lengths=lengths), "steps": steps},
    )
    ranks = [
        list(stream(files, FEATURES, shard=Shard(rank, 4), pad_remainder=True, **options))
        for rank in range(4)
    ]
    assert len(set(map(len, ranks))) == 1
    assert sorted(flat(batch["id"][batch["_mask"]].tolist() for batch in flat(ranks))) == list(range(records))
    assert all(len(batch["t"]) == len(batch["_mask"]) > 0 for batch in flat(ranks))
    assert not lengths or {batch["t"].shape for batch in flat(ranks)} <= {(4, 4), (2, 8)}


@pytest.mark.parametrize("bucket", [Bucket(8), Bucket(64, lengths=[8])])
def test_a_row_that_fits_no_batch_names_its_record(tmp_path, bucket):
    error = until_error(
        stream(written(tmp_path, [1, 2, 3, 9]), FEATURES, bucket=bucket, on_corrupt="skip"), DecodeError
    )[1]
    assert (error.path[-23:-9], error.record, error.feature) == ("00001-of-00002", 1, "t")


@pytest.mark.parametrize(
    ("features", "options", "problem"),
    [
        (ID, {"bucket": Bucket(8)}, "needs by="),
        (FEATURES, {"bucket": Bucket(8, by="u")}, r"by=\['u'\].*'t'"),
        (FEATURES, {"bucket": Bucket(8, by="id")}, "sequence in each row of column 'id'"),
        (FEATURES, {"bucket": Bucket(8, pad=0.5)}, "cannot hold the pad 0.5"),
        (FEATURES, {"bucket": Bucket(8, pad={"id": 1})}, "pad has values for"),
        (
            FEATURES | {"u": VarLenFeature("int64")},
            {"bucket": Bucket(8, by="t", lengths=[4])},
            "'u' cannot be a Ragged",
        ),
        (
            FEATURES | {"t_length": FixedLenFeature([], "int64", 0)},
            {"bucket": Bucket(8)},
            "adds the column 't_length'",
        ),
        (FEATURES, {"bucket": Bucket(8), "batch_size": 32}, "cannot go with"),
        (FEATURES, {"bucket": Bucket(8), "pack": Pack(8)}, "cannot go with"),
        (FEATURES, {"bucket": Bucket(8), "drop_remainder": True}, "cannot go with"),
        (FEATURES, {"bucket": 8}, "must be a Bucket"),
    ],
)
def test_what_cannot_be_bucketed(tmp_path, features, options, problem):
    with pytest.raises(ValueError, match=problem):
        next(stream(written(tmp_path, [1, 2]), features, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"lengths": [9]},
        {"lengths": []},
        {"lengths": 4},
        {"by": []},
        {"by": [1]},
        {"max_rows": 0},
        {"pad": None},
    ],
)
def test_a_wrong_bucket(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Bucket(8, **options)
