import pytest

from support import make_files


@pytest.fixture
def files(tmp_path):
    """Records 0 to 39, and 40 to 99 in gzip."""
    return make_files(tmp_path, [40, 60], compression=["none", "gzip"])
