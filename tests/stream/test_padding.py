"""Padded batches, wherever windows, skipped records and budgets make them begin and end."""

import numpy as np
import pytest

from aiotfrec import (
    FixedLenFeature,
    FixedLenSequenceFeature,
    Limits,
    Shuffle,
    encode_sequence_example,
    stream,
)

from support import write

COUNT = 500
BROKEN = {3, 130, 131, 499}


def frames_of(number):
    length = number * 7 % 23
    return np.arange(length * 64, dtype=np.float32).reshape(length, 64) + number + 1


@pytest.mark.parametrize("drop_remainder", [False, True])
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("broken", [set(), BROKEN], ids=["sound", "broken"])
@pytest.mark.parametrize("shuffle", [False, Shuffle(window_bytes=300_000)], ids=["in order", "shuffled"])
@pytest.mark.parametrize("limits", [Limits(), Limits(buffer_bytes=1 << 16)], ids=["roomy", "tight"])
def test_each_batch_is_padded_to_its_own_longest_row(
    tmp_path, limits, shuffle, broken, indexed, drop_remainder
):
    payloads = [
        encode_sequence_example({"id": n}, {"frames": np.ones((2, 5)) if n in broken else frames_of(n)})
        for n in range(COUNT)
    ]
    batches = stream(
        write(tmp_path / "data.tfrecord", payloads),
        {"id": FixedLenFeature([], "int64")},
        sequence_features={"frames": FixedLenSequenceFeature([64], "float32", lengths_key="steps")},
        batch_size=4,  # It divides both 500 and 496.
        shuffle=shuffle,
        indexed=indexed,
        drop_remainder=drop_remainder,
        on_corrupt="skip",
        limits=limits,
    )
    seen = set()
    for batch in batches:
        rows = [frames_of(number) for number in batch["id"]]
        expected = np.zeros((len(rows), max(map(len, rows)), 64), np.float32)
        for place, row in zip(expected, rows, strict=True):
            place[: len(row)] = row
        np.testing.assert_array_equal(batch["frames"], expected)
        assert batch["steps"].tolist() == list(map(len, rows))
        seen.update(batch["id"].tolist())
    assert seen == set(range(COUNT)) - broken


def test_a_batch_size_beyond_any_array_gives_one_batch(tmp_path):
    path = write(
        tmp_path / "data.tfrecord", [encode_sequence_example({}, {"x": frames_of(n)}) for n in range(4)]
    )
    (batch,) = stream(
        path, sequence_features={"x": FixedLenSequenceFeature([64], "float32")}, batch_size=10**30
    )
    assert batch["x"].shape == (4, 21, 64)
