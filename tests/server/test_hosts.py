"""A controller and two units on three hosts: network namespaces that reach only one another."""

import json

import pytest

from tests.server.hosts import wired_hosts

pytestmark = pytest.mark.server

WIDTH = 65_536
ROW_BYTES = 4 * WIDTH


def ask(resident, *order):
    print(json.dumps(order), file=resident.stdin, flush=True)
    answer = resident.stdout.readline()
    assert answer, resident.stderr.read()
    return json.loads(answer)


@pytest.fixture
def hosts():
    with wired_hosts(3) as hosts:
        yield hosts


def test_rows_pass_between_hosts_around_the_controller_and_stay_home_if_they_can(hosts):
    head, *others = hosts
    controller = head.python("tqasync", "serve", "--host", head.ip, "--capacity", "256MB")
    address = controller.stdout.readline().strip()
    for host in others:
        unit = host.python("tqasync", "unit", "--address", address, "--capacity", "64MB")
        assert "without TLS" in unit.stderr.readline()
        assert f"at {host.ip}:" in unit.stderr.readline()
    left, right = (host.python("tests.server.resident", address) for host in others)

    ask(left, "declare", ["lockstep", "competing"])
    for n in range(0, 128, 8):
        ask(left, "put", list(range(n, n + 4)), WIDTH)
        ask(right, "put", list(range(n + 4, n + 8)), WIDTH)
    payload = 128 * ROW_BYTES
    assert sum(host.traffic() for host in hosts) < payload / 100

    # Each rank's share happens to be what the other host wrote.
    for n in range(0, 128, 8):
        assert ask(right, "take", "lockstep", 4, [0, 2]) == list(range(n, n + 4))
        assert ask(left, "take", "lockstep", 4, [1, 2]) == list(range(n + 4, n + 8))
    assert all(host.traffic() > payload for host in others)

    # Alone, a consumer takes the oldest rows. In company, it leaves the others theirs.
    assert ask(left, "take", "competing", 8) == list(range(8))
    before = sum(host.traffic() for host in others)
    for n in range(8, 120, 16):
        for resident, first in ((right, n + 4), (left, n)):
            own = [*range(first, first + 4), *range(first + 8, first + 12)]
            assert ask(resident, "take", "competing", 8) == own
    assert sum(host.traffic() for host in others) - before < payload / 100
    assert ask(left, "take", "competing", 8) == list(range(120, 128))

    print(f"the controller's traffic is {head.traffic() / payload:.2%} of the payload")
    assert head.traffic() < payload / 100
