"""redis-server: plain, behind TLS, or as a cluster."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import redis

from tests.servers.process import Process, free_ports
from tests.servers.programs import REDIS, locate

_SLOTS = 16384


class RedisServer:
    """One redis-server on free loopback ports, with a folder of its own."""

    def __init__(
        self,
        parent: Path,
        *flags: str,
        password: str | None = None,
        tls: bool = False,
        cluster: bool = False,
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.port, self.bus_port = free_ports(2)
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}"
        self.certificate = str(self.folder / "certificate.pem")
        self._password = password
        self._flags = ["--bind", "127.0.0.1", "--save", "", *flags]
        self._flags += self._tls_flags() if tls else ["--port", str(self.port)]
        if password:
            self._flags += ["--requirepass", password]
        if cluster:
            self._flags += ["--cluster-enabled", "yes", "--cluster-port", str(self.bus_port)]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    def start(self) -> None:
        """Start, or start again on the same port with whatever was saved."""
        self.process = Process([locate(REDIS), *self._flags], self.folder)
        self.process.wait_for("Ready to accept connections")

    def command(self, *arguments: Any) -> Any:
        with redis.Redis.from_url(self.url, password=self._password) as client:
            return client.execute_command(*arguments)

    def _tls_flags(self) -> list[str]:
        key = str(self.folder / "key.pem")
        request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=tqasync-test"
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(
            ["openssl", *request.split(), *names, "-keyout", key, "-out", self.certificate],
            check=True,
            capture_output=True,
        )
        return [
            *("--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no"),
            *("--tls-cert-file", self.certificate, "--tls-key-file", key),
        ]


@contextmanager
def run_cluster(parent: Path, *, password: str | None = None) -> Iterator[list[RedisServer]]:
    """Start a cluster of three primaries that share the slots."""
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(RedisServer(parent, password=password, cluster=True))
            for _ in range(3)
        ]
        for index, node in enumerate(nodes):
            first, last = index * _SLOTS // 3, (index + 1) * _SLOTS // 3 - 1
            node.command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            node.command("CLUSTER", "ADDSLOTSRANGE", first, last)
            for peer in nodes[:index]:
                node.command("CLUSTER", "MEET", "127.0.0.1", peer.port, peer.bus_port)
        for node in nodes:
            node.process.wait_for("Cluster state changed: ok")
        yield nodes
