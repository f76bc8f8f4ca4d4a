import gc
import uuid

import pytest
from bucket import serving
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_finish():
    """Keep the collected tests out of each later `gc.collect()`."""
    gc.freeze()


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has an index cache of its own."""
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex  # `mktemp` lists all earlier ones.
    folder.mkdir(parents=True)
    monkeypatch.setenv("AIOTFREC_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def store(files):
    """A bucket that serves the folder of the test's `files`."""
    with serving(files[0].parent) as store:
        yield store


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("aiotfrec._storage.retry._FIRST_DELAY_SECONDS", 1e-4)


@pytest.fixture
def python_reads(monkeypatch):
    """Have local files read through `os`, where a test can stand in for the storage."""
    monkeypatch.setattr("aiotfrec._storage.local.reads.backend", "portable")
    monkeypatch.setattr("aiotfrec._io.ranges.backend", "portable")
