import warnings

import pytest

from tests.servers.ray import run_ray_cluster

with warnings.catch_warnings(action="ignore"):  # verl warns of each GPU engine that is missing
    import verl.trainer.ppo.v1  # noqa: F401


@pytest.fixture(scope="session")
def ray_cluster():
    """A cluster that finds `transfer_queue` as this environment has installed it."""
    with run_ray_cluster(transfer_queue=None) as cluster:
        yield cluster
