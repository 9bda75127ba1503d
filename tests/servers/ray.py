"""A Ray cluster of two nodes on this machine, which contacts no other host.

The nodes belong to a child process, which runs this module, so their settings stay out of the
environment of the tests. They end when that child reads a line, or when its input closes because
the test run was killed.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging import ERROR
from pathlib import Path
from types import ModuleType
from unittest import mock

import pytest

from benchmarks.offline_ray import offline_environment

ROOT = Path(__file__).parents[2]

# Each node has a resource of its name: `task.options(resources={"second": 0.01})` runs there.
NODES = ("first", "second")
_CPUS_PER_NODE = 16
_ATTEMPTS = 3


class RayCluster:
    """A running cluster, which this process or a child can join as a driver."""

    def __init__(self, address: str, settings: dict[str, str]) -> None:
        self.address = address
        self._settings = settings | {"RAY_ADDRESS": address}

    def environment(self) -> dict[str, str]:
        """The environment in which a child's bare `ray.init()` joins this cluster."""
        return os.environ | self._settings

    def run(self, *arguments: str | Path, cwd: Path | None = None, **variables: str) -> str:
        """Run Python as a driver of this cluster, and return what it printed."""
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=cwd,
            env=self.environment() | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextmanager
    def joined(self) -> Iterator[ModuleType]:
        """Make this process a driver."""
        with mock.patch.dict(os.environ, self._settings), warnings.catch_warnings():
            # Ray leaves files and processes for the collector, and announces future defaults.
            warnings.simplefilter("ignore")
            import ray
            from ray._private.authentication_test_utils import reset_auth_token_state

            # Ray reads these two settings on import, which may have come earlier.
            reset_auth_token_state()
            with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
                ray.init(self.address, logging_level=ERROR, log_to_driver=False)
        try:
            yield ray
        finally:
            with warnings.catch_warnings(action="ignore"):
                ray.shutdown()


@contextmanager
def run_ray_cluster(
    transfer_queue: Path | None = ROOT / "shim", gpus: int = 0
) -> Iterator[RayCluster]:
    """Start a cluster whose workers and drivers import `transfer_queue` from that folder, if any.

    Its last node has `gpus` logical GPUs. Ray needs no real ones for that.
    """
    # Ray's sockets lie in this folder, and pytest's or nox's would make their paths too long.
    with tempfile.TemporaryDirectory(
        prefix="ray", dir="/tmp", ignore_cleanup_errors=True
    ) as folder:
        # The original has a package `tests` too, so the root goes first.
        paths = [str(ROOT), transfer_queue and str(transfer_queue), os.environ.get("PYTHONPATH")]
        settings = offline_environment(Path(folder)) | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "disabled",
            # Otherwise Ray starts an idle worker for each logical CPU.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_worker_niceness": "0",  # or tests that run beside them would starve the workers
            "RAY_agent_register_timeout_ms": "120000",  # on a busy machine, a node starts slowly
            "RAY_memory_monitor_refresh_ms": "0",
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TQASYNC_", "RAY_"))}
        log = Path(folder, "cluster.log")
        # A node waits only so long for its agents, which a busy machine may start too slowly.
        for _ in range(_ATTEMPTS):
            with (
                log.open("w") as errors,
                subprocess.Popen(
                    [sys.executable, "-m", __name__, str(gpus)],
                    cwd=ROOT,
                    env=inherited | settings,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    text=True,
                ) as owner,
            ):
                if address := owner.stdout.readline().strip():
                    try:
                        yield RayCluster(address, settings)
                    finally:
                        # Closing the pipe would not do: any fork of this process holds it open.
                        print(file=owner.stdin, flush=True)
                    return
        pytest.fail(f"Ray did not start:\n{log.read_text()}")


def _run_nodes(gpus: int) -> None:
    from ray.cluster_utils import Cluster

    report, sys.stdout = sys.stdout, sys.stderr
    cluster = Cluster(enable_token_auth=False)
    try:
        for name in NODES:
            cluster.add_node(
                num_cpus=_CPUS_PER_NODE,
                num_gpus=gpus if name == NODES[-1] else 0,
                resources={name: 1},
                include_dashboard=False,
                no_monitor=True,
            )
        print(cluster.address, file=report, flush=True)
        sys.stdin.readline()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _run_nodes(int(sys.argv[1]))
