import io
import random
import tracemalloc
import zipfile

import pytest

import aiotfrec
from aiotfrec import DataLossError, DecodeError, FixedLenFeature, Limits, Shard, Shuffle, stream

from support import (
    COMPRESS,
    ID,
    batches,
    example,
    flat,
    flip,
    framed,
    head_and_state,
    header,
    ids,
    make_files,
    offset_of,
    until_error,
    write,
)

BAD = aiotfrec.encode_example({"id": b"not a number"})


@pytest.mark.parametrize("indexed", [False, True])
def test_a_flipped_bit_comes_after_the_whole_batches(tmp_path, indexed):
    paths = make_files(tmp_path, [10, 10])
    flip(paths[1], offset_of(5, first=10) + 15)
    got, error = until_error(stream(paths, ID, batch_size=4, indexed=indexed), DataLossError)
    assert flat(batch["id"].tolist() for batch in got) == list(range(12))
    assert str(error).startswith(f"{paths[1]}, record 5, byte {offset_of(5, first=10)}: the checksum")


@pytest.mark.parametrize("compression", COMPRESS)
def test_a_cut_at_any_byte(tmp_path, compression):
    whole = make_files(tmp_path, [3], compression=compression)[0].read_bytes()
    boundaries = [offset_of(record) for record in range(4)]
    for size in range(1, len(whole)):
        (path := tmp_path / "cut").write_bytes(whole[:size])
        if compression == "none" and size in boundaries:
            assert len(ids(path)) == boundaries.index(size)
            continue
        got, error = until_error(stream(path, ID, batch_size=1), DataLossError)
        assert "truncated" in str(error)
        assert (len(got), error.offset) == (error.record, boundaries[error.record])
        assert compression != "none" or boundaries[error.record] < size < boundaries[error.record + 1]


@pytest.mark.parametrize("compression", COMPRESS)
def test_a_huge_length_allocates_nothing(tmp_path, compression):
    (path := tmp_path / "huge").write_bytes(
        COMPRESS[compression](framed(example(0)) + header(2**40) + bytes(100))
    )
    tracemalloc.start()
    with pytest.raises(DataLossError, match=f"record 1.*claims {2**40} bytes"):
        ids(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 << 20


def zipped():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("a", "b")
    return data.getvalue()


@pytest.mark.parametrize(
    ("content", "word"),
    [
        (b"id,label\n1,2\n3,4\n", "CSV"),
        (b"a,b\n1,2\n", "CSV"),
        (b"x^2,y\n1,2\n3,4\n5,6\n", "CSV"),
        ("größe;preis\r\n1;2\r\n".encode("utf-16"), "CSV"),
        (COMPRESS["gzip"](b"id,label\n1,2\n3,4\n"), "CSV"),
        (b'{"id": 1, "label": 2}', "JSON"),
        (zipped(), "zip"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (random.Random(0).randbytes(100), "first header is damaged"),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("on_corrupt", ["raise", "skip"])
def test_other_formats_are_named(tmp_path, content, word, on_corrupt):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(DataLossError, match=f"not a TFRecord file.*{word}"):
        ids(tmp_path / "data", on_corrupt=on_corrupt)


@pytest.mark.parametrize("options", [{}, {"indexed": True}, {"shuffle": True}], ids=str)
def test_a_decode_error_names_file_and_record(tmp_path, options):
    first = make_files(tmp_path, [5])[0]
    second = write(tmp_path / "second", [example(5), example(6), BAD, example(7)], "gzip")
    got, error = until_error(stream([first, second], ID, batch_size=2, **options), DecodeError)
    assert (error.path, error.record, error.feature) == (str(second), 2, "id")
    assert "shuffle" in options or len(got) == 3
    assert "shuffle" in options or len(ids([first, second], batch_size=2, steps=3, **options)) == 6


@pytest.fixture
def damaged(tmp_path):
    """60 records. Number 7 has a bad header, 8 and 25 bad data, and 44 does not decode."""
    paths = make_files(tmp_path, [20, 20], padding=30_000)
    paths.append(
        write(tmp_path / "third", [BAD if n == 44 else example(n, 30_000) for n in range(40, 60)], "gzip")
    )
    flip(paths[0], offset_of(7, 30_000) + 1)
    flip(paths[0], offset_of(8, 30_000) + 100)
    flip(paths[1], offset_of(5, 30_000, first=20) + 100)
    return paths


GOOD = [number for number in range(60) if number not in (7, 8, 25, 44)]


def test_skipping_keeps_batches_full_and_logs_each_loss(damaged, caplog):
    source = stream(damaged, ID, batch_size=5, on_corrupt="skip")
    assert [batch["id"].tolist() for batch in source] == [GOOD[i : i + 5] for i in range(0, 56, 5)]
    assert source.stats().skipped == 4
    assert f"{damaged[1]}, record 5, byte {offset_of(5, 30_000, first=20)}" in caplog.text
    assert caplog.text.count("skipped") == 4


def test_indexed_skips_keep_their_places(damaged):
    expected = [[n for n in range(first, first + 5) if n in GOOD] for first in range(0, 60, 5)]
    assert batches(damaged, batch_size=5, on_corrupt="skip", indexed=True) == expected
    source = stream(damaged, ID, batch_size=5, on_corrupt="skip", indexed=True, drop_remainder=True)
    assert [batch["id"].tolist() for batch in source] == [(rows * 5)[:5] for rows in expected]
    assert (source.stats().skipped, source.stats().repeated, source.stats().records) == (4, 4, 56)
    with pytest.raises(DataLossError, match="drop_remainder needs its shape"):
        ids(damaged, batch_size=1, on_corrupt="skip", indexed=True, drop_remainder=True)
    with pytest.raises(DataLossError, match="record 7"):  # The damaged index was not kept.
        aiotfrec.count(damaged)


def test_ranks_stay_equal_when_skipping(damaged):
    ranks = [
        batches(damaged, batch_size=2, on_corrupt="skip", shuffle=True, shard=Shard(r, 3)) for r in range(3)
    ]
    assert list(map(len, ranks)) == [10] * 3
    assert sorted(flat(flat(ranks))) == GOOD


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("shuffle", [False, Shuffle(window_bytes=400_000)])
def test_resume_is_exact_when_skipping(damaged, indexed, shuffle):
    options = {"batch_size": 4, "on_corrupt": "skip", "indexed": indexed, "shuffle": shuffle}
    whole = batches(damaged, **options)
    for taken in range(len(whole) + 1):
        head, state = head_and_state(damaged, taken, **options)
        assert head + batches(damaged, state=state, **options) == whole


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_skipping_can_be_switched_on_after_a_crash(tmp_path, indexed, seed):
    paths = make_files(tmp_path, [30, 30], padding=30_000)
    flip(paths[1], offset_of(20, 30_000, first=30) + 100)
    options = {"batch_size": 4, "indexed": indexed, "shuffle": seed > 0 and Shuffle(seed, 400_000)}
    source = stream(paths, ID, **options)
    head = [batch["id"].tolist() for batch in until_error(source, DataLossError)[0]]
    tail = batches(paths, on_corrupt="skip", state=source.state_dict(), **options)
    assert head + tail == batches(paths, on_corrupt="skip", **options)


@pytest.mark.parametrize("byte", [1, 100], ids=["header", "payload"])
@pytest.mark.parametrize("record", range(10))
@pytest.mark.parametrize("taken", [1, 5, 7])
def test_damage_newer_than_a_state_in_file_order_loses_only_itself(tmp_path, taken, record, byte):
    paths = make_files(tmp_path, [5, 5], padding=200)
    state = head_and_state(paths, taken, batch_size=1)[1]
    flip(paths[record // 5], offset_of(record % 5, 200, first=record // 5 * 5) + byte)
    assert ids(paths, state=state, on_corrupt="skip") == [n for n in range(taken, 10) if n != record]


@pytest.mark.parametrize("older_damage", [False, True])
def test_damage_newer_than_a_state_in_a_shuffle_is_exact_or_refused(tmp_path, older_damage):
    options = {"batch_size": 4, "shuffle": Shuffle(window_bytes=500_000), "on_corrupt": "skip"}
    options["indexed"], outcomes = False, set()
    for record in range(1, 50, 3):
        (path,) = make_files(tmp_path, [50], padding=30_000)
        if older_damage:
            flip(path, offset_of(20, 30_000) + 100)
        head, state = head_and_state(path, 6, **options)
        flip(path, offset_of(record, 30_000) + 100)
        good = set(range(50)) - {record} - ({20} if older_damage else set())
        try:
            assert sorted(ids(path, state=state, **options)) == sorted(good - set(flat(head)))
            outcomes.add("exact")
        except ValueError as refusal:
            outcomes.add(str(path) in str(refusal) and "refused")
            state["position"]["rows"] = 0  # As the message advises.
            assert good <= {*flat(head), *ids(path, state=state, **options)}
    assert outcomes == {"exact", "refused"}


def test_a_state_that_did_not_record_older_damage_continues_as_the_error_says(damaged):
    options = {"batch_size": 4, "shuffle": True, "on_corrupt": "skip"}
    head, state = head_and_state(damaged, 3, **options)
    del state["position"]["intact"]
    with pytest.raises(ValueError, match=r"\['intact'\] to 57$"):
        batches(damaged, state=state, **options)
    state["position"]["intact"] = 57
    assert head + batches(damaged, state=state, **options) == batches(damaged, **options)


def test_damage_newer_than_the_index_keeps_the_places(tmp_path):
    rows = [example(number, 30_000) for number in range(60)]
    (path,) = aiotfrec.write_shards(tmp_path / "data", rows, 1, index=True)
    with open(path, "r+b") as file:  # A hole across the end of the first block.
        file.seek(offset_of(7, 30_000) + 50)
        file.write(bytes(4 * 30_000))
    expected = [[n for n in range(first, first + 4) if not 7 <= n <= 10] for first in range(0, 60, 4)]
    assert batches(path, batch_size=4, indexed=True, on_corrupt="skip") == expected
    lost = set(range(60)) - set(ids(path, indexed=True, shuffle=True, on_corrupt="skip"))
    assert lost == {7, 8, 9, 10}
    assert ids(path, subset=slice(7)) == list(range(7))


@pytest.mark.parametrize("indexed", [False, True])
def test_skipping_hides_no_mistake(tmp_path, indexed):
    options = {"on_corrupt": "skip", "indexed": indexed, "batch_size": 10, "limits": Limits(buffer_bytes=1)}
    assert ids(write(tmp_path / "a", [BAD] * 99 + [example(1)] + [BAD] * 200), **options) == [1]
    for rows in ([BAD] * 100 + [example(1)], [BAD] * 3):
        got, error = until_error(stream(write(tmp_path / "b", rows), ID, **options), DecodeError)
        assert (got, error.record) == ([], 0)
    with pytest.raises(DecodeError, match="'di'"):
        list(stream(tmp_path / "a", {"di": FixedLenFeature([], "int64")}, epochs=None, **options))
    for damage in (b"", b"damage"):
        (tmp_path / "c").write_bytes(framed(example(0)) + damage + framed(example(1), example(2, 500)))
        with pytest.raises(DataLossError, match="max_record_bytes"):
            ids(tmp_path / "c", **options | {"limits": Limits(max_record_bytes=100)})
