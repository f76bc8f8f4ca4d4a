"""The framer, the salvager and the inflater, fed in pieces of every size."""

import random

import pytest
from crc32c import crc32c
from hypothesis import given
from hypothesis import strategies as st

from aiotfrec._buffers import BufferPool
from aiotfrec._format.framing import checksummed, frames, resync
from aiotfrec._format.framing.framer import Bounds, Framer
from aiotfrec._format.framing.inflate import Inflater
from aiotfrec._format.framing.records import Chunk, RecordRefs, payloads

from support import COMPRESS, framed, header


def run(kind, data, step):
    """Return the payloads, and the ranges that were lost."""
    bounds = Bounds("file", len(data), 1 << 30)
    framer = Framer(bounds, 0, 0, BufferPool(), True) if kind is Framer else kind(bounds, 0, 0)
    pieces = []
    for start in range(0, len(data), step):
        pieces += framer.feed(*frames.scan_ahead(memoryview(data)[start : start + step], 1 << 30))
    pieces += framer.finish()
    assert [piece.offset for piece in pieces] == [0, *(piece.end for piece in pieces)][: len(pieces)]
    assert getattr(framer, "fault", None) is None
    good = [piece for piece in pieces if isinstance(piece, Chunk)]
    return payloads([RecordRefs.of(good)]), [
        (piece.offset, piece.end) for piece in pieces if not isinstance(piece, Chunk)
    ]


@given(st.lists(st.binary(max_size=50) | st.just(framed(b"nested", b"frames"))), st.integers(1, 120))
def test_any_split_gives_the_same_records(records, step):
    assert run(Framer, framed(*records), step) == (records, [])


def test_checksums_of_every_length_class():
    data = random.Random(0).randbytes(40_000)
    records = [data[:size] for size in [*range(300), *range(12_200, 12_400, 7), 24_576, 40_000]]
    assert run(Framer, framed(*records), 1 << 30)[0] == records


@pytest.mark.parametrize("step", [1, 7, 1000])
@pytest.mark.parametrize(
    "inner", [framed(b"a", b"b"), b"junk" + framed(b"a") + b"more" + framed(b"b") + b"end"]
)
def test_a_flip_anywhere_loses_that_record_alone(step, inner):
    records = [b"first", inner, b"", b"last"]
    clean = framed(*records)
    start = 0
    for index, record in enumerate(records):
        end = start + len(record) + 16
        for position in range(start, end):
            data = bytearray(clean)
            data[position] ^= 1
            assert run(resync.ResyncingParser, bytes(data), step) == (
                records[:index] + records[index + 1 :],
                [(start, end)],
            )
        start = end


def test_long_nested_frames_are_dropped():
    inner = framed(*[bytes([number]) * 100_000 for number in range(30)])
    data = framed(b"before") + bytes(12) + framed(inner)[12:] + framed(b"x" * 200_000, b"after")
    assert run(resync.ResyncingParser, data, 65_536)[0] == [b"before", b"x" * 200_000, b"after"]


def test_records_are_held_back_only_up_to_the_horizon(monkeypatch):
    monkeypatch.setattr(resync, "_HORIZON_BYTES", 50_000)
    salvager = resync.ResyncingParser(Bounds("file", 1 << 40, 1 << 30), 0, 0)
    assert salvager.feed(memoryview(b"garbage" + framed(b"x" * 1000))) == []
    released = sum(len(piece) for _ in range(200) for piece in salvager.feed(memoryview(framed(b"x" * 1000))))
    assert released == 202
    assert len(salvager._buffer.data) < 20_000


def test_false_headers_cost_linear_work(monkeypatch):
    """Each claims a long stretch; checksumming each claim would be quadratic."""
    work = []
    monkeypatch.setattr(
        checksummed, "crc32c", lambda data, value=0: work.append(len(data)) or crc32c(data, value)
    )

    def cost(count):
        work.clear()
        data = (header(count * 5000) + framed(b"good")) * count + bytes(count * 5000 + 16)
        assert run(resync.ResyncingParser, data, 1 << 20)[0] == [b"good"] * count
        return sum(work) / count

    assert cost(1600) < 3 * cost(400)


@given(st.integers(0, 300_000), st.integers(0, 300_000))
def test_range_checksums(start, size):
    data = random.Random(0).randbytes(600_000)
    buffer = checksummed.ChecksummedBuffer(5)
    buffer.append(memoryview(data))
    buffer.forget_before(5 + start)
    assert buffer.crc(5 + start, 5 + start + size) == crc32c(data[start : start + size])


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
@pytest.mark.parametrize("careful", [False, True])
@pytest.mark.parametrize(
    ("step", "max_bytes"), [(1, 1000), (3, 7), (100, 1), (10**6, 1000), (10**6, 10**6), (10**6, 5000)]
)
def test_inflating_members_in_any_steps(compression, careful, step, max_bytes):
    members = [bytes(5000), b"", random.Random(0).randbytes(700), b"tail"]
    data = b"".join(map(COMPRESS[compression], members)) + bytes(9)
    inflater, output = Inflater(compression, careful), []
    for start in range(0, len(data), step):
        inflater.feed(memoryview(data)[start : start + step])
        while not inflater.needs_input and not inflater.problem:
            pieces = inflater.inflate(max_bytes)
            assert sum(map(len, pieces)) <= max_bytes
            output += pieces
    inflater.finish()
    assert (inflater.problem, b"".join(output)) == (None, b"".join(members))
