"""Packing against a plain model, and the C kernels against their portable twins."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotfrec
from aiotfrec import DecodeError, Limits, Mix, Pack, Shuffle, Source, VarLenFeature, stream
from aiotfrec._native import backend, kernels
from aiotfrec._order.packing import best_fit
from aiotfrec._rows.sequences import fill_packed

from support import ID, flat, make_files, write

native = pytest.mark.skipif(backend != "native", reason="it needs the C kernels")


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    """A file of one record, for `flat_map` to turn into any rows."""
    return make_files(tmp_path_factory.mktemp("one"), [1])


def packed(one, columns, pack, **options):
    (batch,) = source = stream(one, ID, flat_map=lambda _: columns, pack=pack, batch_size=10**5, **options)
    return batch, source.stats()


def segments(batch, name, padding=0):
    """Return each packed row as a dict from segment ids to values, and check its form."""
    rows = []
    assert batch[f"{name}_segment_ids"].dtype == batch[f"{name}_positions"].dtype == np.int32
    for row in zip(*(batch[name + end].tolist() for end in ("", "_segment_ids", "_positions")), strict=True):
        rows.append(found := {})
        for value, segment, position in zip(*row, strict=True):
            if segment:
                assert position == len(found.setdefault(segment, []))
                found[segment].append(value)
            else:
                assert (value, position) == (padding, 0)
        assert row[1] == sorted(row[1], key=lambda segment: segment or np.inf)
    return rows


def numbered(lengths, first=1):
    return np.split(np.arange(sum(lengths)) + first, np.cumsum(lengths)[:-1])


def plain_best_fit(lengths, width, most):
    bins = []
    for length in sorted(lengths, reverse=True):
        fitting = [bin for bin in bins if sum(bin) + length <= width and len(bin) < most]
        if fitting:
            bins.remove(best := max(reversed(fitting), key=sum))  # Of equals, the one that changed last.
        bins.append([*best, length] if fitting else [length])
    return sorted(bins)


@settings(max_examples=80)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=40).filter(any),
    st.integers(1, 70),
    st.sampled_from(["truncate", "split"]),
    st.none() | st.integers(1, 4),
    st.booleans(),
)
def test_best_fit_longest_first(one, lengths, width, overflow, most, shuffle):
    rows = numbered(lengths)
    batch, stats = packed(
        one, {"x": rows}, Pack(width, overflow=overflow, max_segments=most), shuffle=shuffle
    )
    pieces = [
        row[at : at + width].tolist()
        for row in rows
        for at in range(0, len(row), width)[: overflow == "truncate" or None]
    ]
    got = segments(batch, "x")
    assert all(list(row) == list(range(1, len(row) + 1)) for row in got)
    assert sorted(flat(row.values() for row in got)) == pieces
    sizes = [list(map(len, row.values())) for row in got]
    if not shuffle:  # Packed rows, and their segments, come in the order of the input.
        assert [list(row.values()) for row in got] == sorted(sorted(row.values()) for row in got)
        sizes = [sorted(row, reverse=True) for row in sizes]
    assert sorted(sizes) == plain_best_fit(map(len, pieces), width, most or 999)
    assert stats.truncated == (overflow == "truncate") * sum(length > width for length in lengths)
    assert stats.padding == pytest.approx((batch["x"] == 0).mean())


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 9)), min_size=1, max_size=40), st.booleans())
def test_the_columns_of_a_row_share_a_packed_row_and_a_segment_id(one, lengths, shuffle):
    first, second = map(numbered, zip((1, 1), *lengths, strict=True))
    columns = {"in": first, "out": {"y": [row.astype(np.float32) for row in second]}}
    batch, _ = packed(one, columns, Pack({"in": 6, "out/y": 11}), shuffle=shuffle)
    assert (batch["in"].shape[1], batch["out"]["y"].shape[1], batch["out"]["y"].dtype) == (6, 11, np.float32)
    rows = zip(segments(batch, "in"), segments(batch["out"], "y"), strict=True)
    got = [(a.get(segment, []), b.get(segment, [])) for a, b in rows for segment in a | b]
    assert sorted(got) == sorted(
        (a.tolist(), b.tolist()) for a, b in zip(first, second, strict=True) if len(a) + len(b)
    )


def test_concatenate_cuts_anywhere_and_carries_nothing_over(one):
    batch, _ = packed(one, {"x": numbered([2, 0, 7, 1])}, Pack(4, concatenate=True), epochs=2)
    assert segments(batch, "x") == [{1: [1, 2], 2: [3, 4]}, {1: [5, 6, 7, 8]}, {1: [9], 2: [10]}] * 2


def test_lengths_of_32_to_1024_pad_under_half_a_percent_and_packed_rows_are_permuted(one):
    rows = [np.ones(length, np.int8) for length in np.random.default_rng(0).integers(32, 1025, 1024)]
    (plain, stats), (shuffled, _) = (packed(one, {"x": rows}, Pack(2048), shuffle=s) for s in (False, True))
    assert stats.padding < 0.005
    longest = [batch["x_positions"].max(axis=1).tolist() for batch in (plain, shuffled)]
    assert sorted(longest[0]) == sorted(longest[1]) and longest[0] != longest[1]
    assert abs(np.corrcoef(longest[1], range(len(longest[1])))[0, 1]) < 0.2


def test_features_are_packed_without_flat_map_and_bytes_are_padded_empty(tmp_path):
    rows = [{"x": [b"a\0"] * n, "y": [n] * n} for n in (1, 0, 3, 2)]
    path = write(tmp_path / "a", map(aiotfrec.encode_example, rows))
    features = {"x": VarLenFeature("bytes"), "y": VarLenFeature("int64")}
    (batch,) = stream(Mix({"a": Source(path)}), features, pack=Pack(4), origin=True)
    assert segments(batch, "x", b"") == [{1: [b"a\0"], 2: [b"a\0"] * 3}, {1: [b"a\0"] * 2}]
    assert batch["y"].tolist() == [[1, 3, 3, 3], [2, 2, 0, 0]]
    assert [name for name in batch if name.startswith("_")] == ["_source"]


@pytest.mark.parametrize("dtype", [bool, np.uint16, np.complex128, "datetime64[s]", ">i4"])
def test_values_keep_their_dtype_and_shape(one, dtype):
    values = np.arange(24).reshape(6, 4).astype(dtype)[::2, ::2]
    batch, _ = packed(one, {"x": aiotfrec.Ragged(values, [0, 2, 3])}, Pack(4))
    assert batch["x"].dtype == dtype
    assert np.array_equal(batch["x"][0], np.concatenate([values, np.zeros((1, 2), dtype)]))


@pytest.mark.parametrize("limits", [Limits(), Limits(buffer_bytes=1)], ids=["roomy", "tight"])
@pytest.mark.parametrize("pack", [None, Pack(4)])
def test_empty_rows_do_not_settle_the_dtype(files, pack, limits):
    def tokenize(record):
        return {"x": [np.ones(2, np.uint8) if record["id"] > 30 else np.array([])], "y": [[1]]}

    (batch,) = stream(files, ID, flat_map=tokenize, pack=pack, limits=limits, batch_size=100)
    assert batch["x"].dtype == np.uint8
    assert Counter((batch["x"] if pack else batch["x"].values).flat)[1] == 138


def test_a_row_that_is_too_long_is_a_decode_error_even_under_skip(files):
    source = Source(files, flat_map=lambda record: {"x": [[1] * (5 if record["id"] == 57 else 4)]})
    with pytest.raises(DecodeError, match=r"part-001.*17.*'x'.*source 'web'.*5 values"):
        list(stream(Mix({"web": source}), ID, pack=Pack(4), on_corrupt="skip"))


@pytest.mark.parametrize(
    ("columns", "pack", "problem"),
    [
        ({"x": [[1]], "y": [1]}, Pack(4), "sequence in each row of column 'y'"),
        (
            {"x": aiotfrec.Ragged(aiotfrec.Ragged([1], [0, 1]), [0, 1])},
            Pack(4),
            "column 'x': a one-level Ragged",
        ),
        ({"x": [[1]], "x_positions": [[1]]}, Pack(4), "'x_positions'"),
        ({"x": [[1]]}, Pack({"y": 4}), "lengths for"),
        ({"x": [[1]], "y": [[1, 2]]}, Pack(4, concatenate=True), "equal lengths"),
        ({"x": [[1]], "y": [[1, 2]]}, Pack(4, overflow="split"), "equal lengths"),
    ],
)
def test_columns_that_cannot_be_packed(one, columns, pack, problem):
    with pytest.raises(ValueError, match=f"record 0: .*{problem}"):
        packed(one, columns, pack, shuffle=Shuffle(rows=5))


@native
@settings(max_examples=150)
@given(st.lists(st.sampled_from([1, 5, 63, 64, 200]), min_size=1, max_size=3), st.integers(0, 200), st.data())
def test_best_fit_and_its_twin_agree(widths, items, data):
    rng, widths = np.random.default_rng(data.draw(st.integers(0, 999))), np.array(widths)
    sizes = rng.integers(widths // data.draw(st.integers(1, 3)) + 1, size=(items, len(widths)))
    most, bins = data.draw(st.sampled_from([1, 3, 999])), np.zeros((2, items), np.int64)
    assert kernels.best_fit(sizes, widths, most, bins[0]) == best_fit(sizes, widths, most, bins[1])
    assert np.array_equal(*bins)


@native
@given(
    st.lists(st.lists(st.tuples(st.just(0), st.integers(0, 6), st.integers(0, 3)), max_size=3), min_size=2)
)
def test_fill_packed_and_its_twin_agree(rows):
    parts, table = (
        (np.arange(1, 19, dtype=np.int16).reshape(9, 2),),
        np.array(flat(rows), np.int64).reshape(-1, 3),
    )
    splits, results = np.cumsum(list(map(len, rows))), []
    for fill in (kernels.fill_packed, fill_packed):
        arrays = np.full((len(rows) - 1, 9, 2), -1, np.int16), *np.full((2, len(rows) - 1, 9), -1, np.int32)
        fill(parts, table, splits, *arrays)
        results.append([array.tolist() for array in arrays])
    assert results[0] == results[1]
