"""The portable back end's check of all the records in a buffer at once."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiotfrec._format.framing import frames

from support import framed

RECORDS = [b"first", b"", random.Random(0).randbytes(70), framed(b"nested"), bytes(40), b"last"]


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    monkeypatch.setattr(frames, "backend", "portable")
    monkeypatch.setattr(frames, "_BULK_BYTES", 0)


def ahead(data, max_record_bytes=1 << 30):
    """Return the bulk CRC's verdict, which must be the ordinary scan's, and leave the bytes as they were."""
    buffer = bytearray(data)
    found = frames.scan_ahead(memoryview(buffer), max_record_bytes).ahead
    assert buffer == data
    if found is None:
        return None
    starts, *rest = frames.scan(memoryview(data), int(found[0][0]), max_record_bytes)
    assert (found[0].tolist(), *found[1:]) == (starts.tolist(), *rest)
    return found[0].tolist()


@given(st.binary(max_size=9), st.lists(st.binary(max_size=50), min_size=1), st.integers(0, 30))
def test_whole_records_are_found_between_parts_of_others(before, records, after):
    starts = ahead(before + framed(*records) + framed(b"x" * 30)[:after])
    assert starts == [len(before + framed(*records[:count])) for count in range(len(records))]


def test_no_flipped_bit_gets_by():
    clean, start = framed(*RECORDS), 0
    for record in RECORDS:
        end = start + len(record) + 16
        for bit in range(8 * start, 8 * end):
            data = bytearray(clean)
            data[bit // 8] ^= 1 << bit % 8
            assert start not in (ahead(data) or [])
        start = end


def test_equal_damage_in_equal_records_does_not_cancel_out():
    damaged = bytearray(framed(b"x" * 16))
    damaged[20] ^= 1
    assert [ahead(damaged * count) for count in range(1, 70)] == [None] * 69


def test_it_stops_before_a_record_that_is_too_large():
    assert ahead(framed(*RECORDS), max_record_bytes=69) == [0, 21]


def test_the_search_for_a_header_gives_up_in_data_full_of_false_ones():
    small_integers = b"\x07\0\0\0"
    assert ahead(small_integers * 100 + framed(b"a")) == [400]
    assert ahead(small_integers * 10_000 + framed(b"a")) is None
