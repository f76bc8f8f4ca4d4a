"""These tests need frameworks or servers. In CI a missing piece is a failure, except for the public files."""

import importlib
import os
import shutil
import sys

import pytest

from servers import FASHION, PUBLIC_FILES, ROOT

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
sys.path.append(str(ROOT / "examples"))


def pytest_itemcollected(item):
    if "integration" in item.path.parts:
        item.add_marker(pytest.mark.filterwarnings("default"))  # The frameworks have many of their own.


@pytest.fixture(scope="session")
def need():
    def check(present, what):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")
        return present

    check.program = lambda name: check(shutil.which(name), name)
    check.module = lambda name: check(importlib.util.find_spec(name), name) and importlib.import_module(name)
    check.loopback = lambda: check(os.environ.get("AIOTFREC_ON_LOOPBACK"), "to run under on-loopback")
    return check


@pytest.fixture(scope="session")
def tf(need):
    return need.module("tensorflow")


@pytest.fixture(scope="session")
def public_files():
    """Files that other projects wrote. They have licences of their own, so no clone has them."""
    if not PUBLIC_FILES.is_dir():
        pytest.skip(f"this test needs the public files: {PUBLIC_FILES} is missing; set AIOTFREC_PUBLIC_FILES")
    return PUBLIC_FILES


@pytest.fixture(scope="session")
def fashion(need, tmp_path_factory):
    """Fashion-MNIST as shards. Each record also has its number, as `id`."""
    import aiotfrec

    import digits

    need(FASHION.is_dir(), "Fashion-MNIST")
    folder = tmp_path_factory.mktemp("fashion")
    for split, (images, labels) in digits.load(FASHION).items():
        rows = [{"image_raw": image.tobytes(), "label": labels[n], "id": n} for n, image in enumerate(images)]
        aiotfrec.write_shards(folder / split, rows, 5)
    return folder
