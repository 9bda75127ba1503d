"""`rendezvous` under torchrun, on two hosts that are network namespaces."""

import json
import sys
from contextlib import ExitStack

import pytest

from tests.server.hosts import wired_hosts

pytestmark = pytest.mark.server


@pytest.fixture
def hosts():
    with wired_hosts(2) as hosts:
        yield hosts


def run(hosts, flags, *arguments):
    """Run the job with each host's flags, and return the rows that each rank printed last."""
    with ExitStack() as stack:
        agents = []
        for host, own_flags in zip(hosts, flags, strict=True):
            agent = host.start(
                *("env", f"GLOO_SOCKET_IFNAME=to{3 - host.number}"),
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", *own_flags.split()),
                *("-m", "tests.launch.job", *arguments),
            )
            stack.callback(agent.wait)
            stack.callback(agent.terminate)  # unlike a kill, this stops its ranks too
            agents.append(agent)
        results = [agent.communicate() for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], results
    assert not any("chosen" in errors for _, errors in results)
    return dict(json.loads(line) for output, _ in results for line in output.splitlines())


def test_a_static_job_meets_before_and_after_its_process_group(hosts):
    """The first host knows itself only by its loopback address, as Debian's hosts file has it."""
    flags = ["--node-rank=0 --master-addr=127.0.1.1", f"--node-rank=1 --master-addr={hosts[0].ip}"]
    assert run(hosts, flags) == {0: [0, 1, 4, 5, 7], 1: [2, 3, 6, 7, 7]}


def test_an_elastic_job_meets_again_after_a_rank_is_killed(hosts, tmp_path):
    flags = [
        f"--rdzv-backend=c10d --rdzv-endpoint={hosts[0].ip}:29400 --rdzv-id=job --max-restarts=2 "
        f"--rdzv-conf=is_host={host is hosts[0]} --local-addr={host.ip}"
        for host in hosts
    ]
    assert run(hosts, flags, tmp_path / "crashed") == {0: [0, 1, 4, 5], 1: [2, 3, 6, 7]}
    assert (tmp_path / "crashed").exists()
