import os
import time

import pytest

from aiotfrec import Limits, stream
from aiotfrec._format.decode.decoder import Decoder

from support import ID, make_files


def slowed(function):
    def slow(*arguments):
        time.sleep(0.04)
        return function(*arguments)

    return slow


@pytest.mark.parametrize("cause", ["storage", "decoding", "transform", "consumer"])
@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.usefixtures("python_reads")
def test_the_bottleneck_is_named(tmp_path, monkeypatch, cause, compression):
    paths = make_files(tmp_path, [10] * 30, padding=400, compression=compression)
    if cause == "storage":
        monkeypatch.setattr(os, "preadv", slowed(os.preadv))
    if cause == "decoding":
        monkeypatch.setattr(Decoder, "decode", slowed(Decoder.decode))
        monkeypatch.setattr(Decoder, "_is_plain", lambda *_: False)  # No job would call it.
    transform = slowed(len) if cause == "transform" else None
    source = stream(
        paths, ID, batch_size=10, transform=transform, limits=Limits(buffer_bytes=1 << 16, readers=1)
    )
    for _ in source:
        time.sleep(0.04 * (cause == "consumer"))
        assert all(0 <= stage.fill <= 1 for stage in source.stats().stages.values())
    assert source.stats().bottleneck == cause
