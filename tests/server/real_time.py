"""Checks the times that the docs give for lost hosts and outages. `nox -s outages` runs this."""

import os
import signal
import time

import pytest

from tests.server import cluster
from tests.server.hosts import Host


def test_a_silent_host_is_lost_within_40_seconds():
    seconds = cluster.lose_a_host()
    print(f"every loss was noticed after {seconds:.1f} s")
    assert 20 < seconds < 40


@pytest.mark.parametrize("fault", [Host.silence, Host.reset])
def test_an_outage_of_20_seconds_loses_nothing(fault):
    cluster.ride_out(fault, 20)


def test_a_killed_client_of_the_controllers_host_and_any_killed_unit_go_in_seconds():
    with cluster.running_queue(2) as ((near, far), head, node_on):
        head.call(cluster.put, "p", 0)
        client, unit = node_on(near), node_on(far, cluster.attach_unit)
        assert client.call(cluster.take, "p") == [0]
        start = time.monotonic()
        for node in (client, unit):
            os.kill(node.pid, signal.SIGKILL)
        head.call(cluster.until_units, 1)
        assert head.call(cluster.take, "p") == [0]
        assert time.monotonic() - start < 10
