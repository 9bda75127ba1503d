"""A controller and two units on three hosts: network namespaces that reach only one another."""

import json
import subprocess
import sys
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path

import pytest

pytestmark = pytest.mark.server

ROOT = Path(__file__).parents[2]
WIDTH = 65_536
ROW_BYTES = 4 * WIDTH


class Host:
    """Its namespace lives as long as a `cat` does, so that even a killed test leaves none."""

    def __init__(self, stack, number, first=None):
        self._stack = stack
        self._enter = first._enter if first else []
        self.number = number
        self.ip = f"10.77.0.{number}"
        # In a user namespace, which all the hosts share, none of this needs root.
        user = [] if first else ["--user", "--map-root-user"]
        holder = self.start("unshare", *user, "--net", "sh", "-c", "echo ready; exec cat")
        assert holder.stdout.readline() == "ready\n", "this test needs user and network namespaces"
        self.pid = holder.pid
        self._enter = [
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]
        self.ip_command("link set lo up")

    def start(self, *command):
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            [*self._enter, *command], cwd=ROOT, stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def python(self, *arguments):
        return self.start(sys.executable, "-m", *arguments)

    def ip_command(self, words):
        subprocess.run([*self._enter, "ip", *words.split()], check=True)

    def wire_to(self, other):
        near, far = f"to{other.number}", f"to{self.number}"
        self.ip_command(f"link add {near} type veth peer name {far} netns {other.pid}")
        for host, device, peer in ((self, near, other), (other, far, self)):
            host.ip_command(f"address add {host.ip} peer {peer.ip} dev {device}")
            host.ip_command(f"link set {device} up")

    def traffic(self):
        """Bytes in and out so far, on all the wires to other hosts."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        counters = [line.partition(":")[2].split() for line in lines if line.strip()[:2] == "to"]
        return sum(int(columns[0]) + int(columns[8]) for columns in counters)


def ask(resident, *order):
    print(json.dumps(order), file=resident.stdin, flush=True)
    answer = resident.stdout.readline()
    assert answer, resident.stderr.read()
    return json.loads(answer)


@pytest.fixture
def hosts():
    with ExitStack() as stack:
        first = Host(stack, 1)
        hosts = [first, Host(stack, 2, first), Host(stack, 3, first)]
        for host, other in combinations(hosts, 2):
            host.wire_to(other)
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
