"""The quick pass of `verify` must stop exactly where the ordinary reader is needed."""

import os
from itertools import accumulate

import pytest

from aiotfrec._storage.files import File
from aiotfrec._storage.local.fast_verify import fast_verify

from support import flip, write

SIZES = [1000] * 3000 + [3 << 20] + [0] * 700 + [200_000] * 20
OFFSETS = [0, *accumulate(size + 16 for size in SIZES)]


def verified(path, stop, max_record_bytes=1 << 30):
    status = os.stat(path)
    identity = status.st_ino, status.st_ctime_ns, status.st_nlink
    file = File(
        str(path), str(path), str(path), None, status.st_size, str(status.st_mtime_ns), False, identity
    )
    return fast_verify(file, 0, stop, max_record_bytes)[1:]


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "data", [b"x" * size for size in SIZES])


@pytest.mark.parametrize("record", [1, 1032, 1033, 1288, 2999, 3000, 3001, 3300, 3701, 3715, len(SIZES)])
def test_it_ends_at_the_first_header_from_the_stop_on(path, record):
    for stop in (OFFSETS[record - 1] + 1, OFFSETS[record]):
        assert verified(path, stop) == (OFFSETS[record], record)


@pytest.mark.parametrize("record", [0, 1500, 3000, 3400, len(SIZES) - 1])
@pytest.mark.parametrize("byte", [2, 13])
def test_it_ends_before_damage(path, record, byte):
    flip(path, OFFSETS[record] + byte)
    assert verified(path, OFFSETS[-1]) == (OFFSETS[record], record)


def test_it_ends_before_a_cut_or_a_record_over_the_limit(path):
    assert verified(path, OFFSETS[-1], max_record_bytes=1000) == (OFFSETS[3000], 3000)
    os.truncate(path, OFFSETS[-1] - 1)
    assert verified(path, OFFSETS[-1] - 1) == (OFFSETS[-2], len(SIZES) - 1)
