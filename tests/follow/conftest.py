import pytest
from live import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "live")
