import pytest

from aiotfrec._cli import _run


@pytest.fixture
def convert(capsys):
    def run(line, status=0):
        code = _run(["convert", *line.split()])
        output = "".join(capsys.readouterr())
        assert code == status, output
        return output

    return run
