import pytest

from support import COMPRESS, example, framed


@pytest.fixture(params=["", "local://"])
def root(request, tmp_path):
    return f"{request.param}{tmp_path}"


@pytest.fixture
def lay_out(tmp_path):
    def make(contents):
        """A number stands for a file with that one record."""
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else framed(example(content))
            (tmp_path / name).write_bytes(COMPRESS["gzip" if name.endswith(".gz") else "none"](data))

    return make
