"""Hosts for a test: network namespaces that reach only one another."""

import ctypes
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path

from tqasync import _settings
from tqasync._net import silence, sockets
from tqasync.backends.memory import _storage

ROOT = Path(__file__).parents[2]

_UNUSED_MAC = "02:00:00:00:00:00"


class Host:
    """Its namespace lives as long as a `cat` does, so that even a killed test leaves none."""

    def __init__(self, stack, number, first=None):
        self._stack = stack
        self._neighbours = []
        self.prefix = first.prefix if first else []
        """The words that make a command run on this host. The command keeps its process id."""

        self.number = number
        self.ip = f"10.77.0.{number}"
        # In a user namespace, which all the hosts share, none of this needs root.
        user = [] if first else ["--user", "--map-root-user"]
        holder = self.start("unshare", *user, "--net", "sh", "-c", "echo ready; exec cat")
        assert holder.stdout.readline() == "ready\n", "this test needs user and network namespaces"
        self.pid = holder.pid
        self.prefix = [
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
            [*self.prefix, *command], cwd=ROOT, stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def enter(self):
        """Move the calling process to this host. It must have one thread, as a forked child has."""
        libc = ctypes.CDLL(None, use_errno=True)
        for kind in ("user", "net"):
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())

    def python(self, *arguments):
        return self.start(sys.executable, "-m", *arguments)

    def ip_command(self, words):
        subprocess.run([*self.prefix, "ip", *words.split()], check=True)

    def wire_to(self, other):
        near, far = f"to{other.number}", f"to{self.number}"
        self.ip_command(f"link add {near} type veth peer name {far} netns {other.pid}")
        for host, device, peer in ((self, near, other), (other, far, self)):
            host.ip_command(f"address add {host.ip} peer {peer.ip} dev {device}")
            host.ip_command(f"link set {device} up")
            host._neighbours.append(peer)

    def silence(self, *others):
        """Lose every packet between this host and `others`, or all hosts, with no error to either.

        Each end sends its frames to a MAC address that the other does not have.
        """
        for host, peer in self._link_ends(others):
            host.ip_command(f"neighbour replace {peer.ip} lladdr {_UNUSED_MAC} dev to{peer.number}")

    def reset(self, *others):
        """Answer every packet between this host and `others`, or all hosts, with a TCP reset.

        Each end takes the other's address itself, where nothing listens.
        """
        for host, peer in self._link_ends(others):
            host.ip_command(f"address add {peer.ip} dev lo")

    def restore(self, *others):
        """Undo `silence` and `reset`."""
        for host, peer in self._link_ends(others):
            host.ip_command(f"neighbour flush nud permanent dev to{peer.number}")
            host.ip_command(f"address flush dev lo to {peer.ip}")

    def _link_ends(self, others):
        for other in others or self._neighbours:
            yield from ((self, other), (other, self))

    def traffic(self):
        """Bytes in and out so far, on all the wires to other hosts."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        counters = [line.partition(":")[2].split() for line in lines if line.strip()[:2] == "to"]
        return sum(int(columns[0]) + int(columns[8]) for columns in counters)


def scale_timeouts(assign=setattr):
    """Have this process, and those that it forks, give up a silent host after about 6 s."""
    assign(sockets, "PROBE_SECONDS", 1)
    assign(silence, "CHECK_SECONDS", 0.25)
    assign(silence, "SILENCE_SECONDS", 2.0)
    assign(_settings, "OUTAGE_SECONDS", 5.0)
    assign(_storage, "_REPORT_SECONDS", 2.0)


@contextmanager
def wired_hosts(count):
    with ExitStack() as stack:
        first = Host(stack, 1)
        hosts = [first, *(Host(stack, number, first) for number in range(2, count + 1))]
        for host, other in combinations(hosts, 2):
            host.wire_to(other)
        yield hosts
