"""SeaweedFS as an S3 server that contacts nothing beyond loopback."""

import json
from pathlib import Path
from typing import Any, Self

from tests.servers.process import Process, free_ports
from tests.servers.programs import SEAWEEDFS, locate

# SeaweedFS creates a missing bucket for an admin who writes to it. S3 does not, so tests are users.
_RIGHTS = {"admin": ["Admin"], "user": ["Read", "Write", "List"], "reader": ["Read", "List"]}


class S3Server:
    """One SeaweedFS server with a bucket, and keys for an admin, a user and a reader."""

    bucket = "tqasync"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._views: dict[str, Any] = {}

    def options(self, identity: str = "user") -> dict[str, str]:
        """Explicit keys and endpoint, so that botocore looks for neither anywhere else."""
        return {"key": f"{identity}-id", "secret": f"{identity}-s3cret", "endpoint_url": self._url}

    def __enter__(self) -> Self:
        services = [
            f"{s}.port{p}" for s in ("s3", "master", "volume", "filer") for p in ("", ".grpc")
        ]
        ports = dict(zip(services, free_ports(len(services)), strict=True))
        self._url = f"http://127.0.0.1:{ports['s3.port']}"
        self._ports = ports.values()
        self._write_identities()
        flags = ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "filer.localSocket": "filer.sock",
            "master.telemetry": "false",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "100ms",
            "master.volumeSizeLimitMB": 1024,
            "s3": "true",
            "s3.config": "identities.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
        }
        command = [locate(SEAWEEDFS), "server", *(f"-{k}={v}" for k, v in flags.items())]
        self.process = Process(command, self._folder)
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        for port in self._ports:  # no flag moves these sockets into the server's own folder
            for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                socket.unlink()

    def files(self, identity: str = "user"):
        """A blocking view of the server, from outside the backend.

        The server keeps it, since a forked child that collects it makes it hang in this process.
        """
        from s3fs import S3FileSystem

        self._views[identity] = S3FileSystem(**self.options(identity), use_listings_cache=False)
        return self._views[identity]

    def make_ready(self) -> None:
        self.process.wait_for("Start Seaweed S3 API Server")
        self.process.wait_for("added volume server")
        files = self.files("admin")
        files.mkdir(self.bucket)
        # In its first 15 seconds a server takes one write, and holds the next. No test should.
        for _ in range(3):
            files.pipe_file(f"{self.bucket}/first", b"x")
        files.rm_file(f"{self.bucket}/first")

    def _write_identities(self) -> None:
        identities = [
            {
                "name": name,
                "actions": actions,
                "credentials": [{"accessKey": keys["key"], "secretKey": keys["secret"]}],
            }
            for name, actions in _RIGHTS.items()
            for keys in [self.options(name)]
        ]
        (self._folder / "identities.json").write_text(json.dumps({"identities": identities}))
