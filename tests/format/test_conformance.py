import gzip

import pytest

from aiotfrec import Limits

import conformance
from conformance import FOLDER

FRAMING = conformance.load(FOLDER, "framing")
DAMAGED = conformance.skippable(FRAMING)


def name(case):
    return case["name"]


@pytest.mark.parametrize("case", conformance.load(FOLDER, "parse"), ids=name)
def test_parsing(case):
    conformance.check_parsing(case)


@pytest.mark.parametrize("case", FRAMING, ids=name)
@pytest.mark.parametrize("buffer_bytes", [1, 1 << 27])
def test_framing(case, buffer_bytes):
    conformance.check_framing(FOLDER, case, limits=Limits(buffer_bytes=buffer_bytes))


@pytest.mark.parametrize("case", DAMAGED, ids=name)
@pytest.mark.parametrize("indexed", [False, True])
def test_skipping_gives_the_intact_records(case, indexed):
    conformance.check_skipping(FOLDER, case, indexed=indexed)


@pytest.mark.parametrize("case", [case for case in DAMAGED if not case["compression"]], ids=name)
def test_skipping_inside_sound_gzip(case, tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress((FOLDER / case["file"]).read_bytes()))
    conformance.check_skipping(tmp_path, case | {"file": "packed", "compression": "gzip"})
