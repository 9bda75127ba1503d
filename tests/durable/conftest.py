import subprocess

import pytest

from tests.backends.conftest import storage  # noqa: F401
from tests.durable.controllers import restartable


@pytest.fixture
def controller(tmp_path):
    with restartable(tmp_path) as running:
        yield running


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 2 MB. Mounting it takes root, as the tests' network namespaces do."""
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
