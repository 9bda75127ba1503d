"""Makes two hosts on this machine: network namespaces that reach only each other."""

import ctypes
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.server.hosts import wired_hosts

OWN_NAMESPACE = Path("/proc/thread-self/ns/net")


@dataclass(frozen=True)
class Host:
    ip: str
    namespace: Path
    python: Path
    """A program that runs this interpreter on the host, and keeps its process id."""

    @property
    def is_current(self) -> bool:
        """Whether the calling thread is on this host."""
        return self.namespace.samefile(OWN_NAMESPACE)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Move the calling thread here from the other host, so that its new children are here."""
        with OWN_NAMESPACE.open() as before, self.namespace.open() as here:
            _set_namespace(here.fileno())
            try:
                yield
            finally:
                _set_namespace(before.fileno())


@dataclass(frozen=True)
class Link:
    """The producer's host, the consumer's, and a count of the bytes that have passed between."""

    producer: Host
    consumer: Host
    traffic: Callable[[], int]


@contextmanager
def make_link() -> Iterator[Link]:
    with wired_hosts(2) as wired, TemporaryDirectory() as folder:
        hosts = []
        for host in wired:
            python = Path(folder, f"python-{host.ip}")
            command = shlex.join([*host.prefix, sys.executable])
            python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            python.chmod(0o700)
            hosts.append(Host(host.ip, Path(f"/proc/{host.pid}/ns/net"), python))
        producer, consumer = hosts
        yield Link(producer, consumer, wired[0].traffic)


def _set_namespace(descriptor: int) -> None:
    # Python 3.11 has no `os.setns`.
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
