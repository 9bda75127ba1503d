import gc
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

import tqasync
from tqasync._server.malloc import trim_malloc
from tqasync._settings import Settings

gc.disable()  # until the tests are collected, since scanning their imports takes seconds

# Every run draws the same cases, and none fails for being slow on a busy machine.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """A full collection over torch's modules stops every thread for longer than a short grace."""
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()


@pytest.fixture(autouse=True, scope="module")
def settled_memory():
    """Later collections need not scan what a module's tests have kept, nor forks map the rest."""
    yield
    gc.collect()
    gc.freeze()
    trim_malloc()


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    """No test reaches the queue or the storage that its developer's shell names."""
    for name in Settings.model_fields:
        monkeypatch.delenv(f"TQASYNC_{name.upper()}", raising=False)


@pytest.fixture(autouse=True)
def index_cache(tmp_path_factory, monkeypatch):
    """The test's own folder for indexes, which is made by the first one that is built."""
    folder = tmp_path_factory.getbasetemp() / "indexes" / uuid4().hex
    monkeypatch.setenv("TQASYNC_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
async def tq():
    """An embedded queue that notices a dead client quickly."""
    async with tqasync.open(capacity="256MB", grace=0.2) as queue:
        yield queue


@pytest.fixture(params=[True, False], ids=["shared memory", "http"])
def shared_memory(request):
    """Each of the memory backend's two paths."""
    return request.param
