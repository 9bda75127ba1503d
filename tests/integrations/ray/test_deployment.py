import os
import signal

import pytest
import torch

import tqasync
from tests.servers.process import free_ports
from tests.servers.ray import NODES


@pytest.fixture
def on_ray(ray):
    from tqasync.integrations import ray as integration

    return integration


def living_actors(ray):
    actors = ray._private.state.actors().values()
    return [
        actor
        for actor in actors
        if actor["State"] != "DEAD" and actor["ActorClassName"] in ("Controller", "Unit")
    ]


def pid_of(ray, actor):
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def test_rows_stream_between_nodes_and_closing_removes_every_actor(ray, on_ray):
    @ray.remote(resources={NODES[1]: 0.01})
    def produce():
        # Over HTTP, as between two hosts.
        with on_ray.connect_sync(shared_memory=False) as tq:
            for first in range(0, 12, 3):
                tq.put("train", {"x": torch.arange(first, first + 3)})
            tq.seal("train")

    with pytest.raises(tqasync.NotFound, match="no queue named 'tqasync'"):
        on_ray.address()
    with on_ray.launch(capacity="32MB", reserve="1MB") as deployment:
        units = [actor for actor in living_actors(ray) if actor["ActorClassName"] == "Unit"]
        assert len({unit["Address"]["NodeID"] for unit in units}) == len(units) == 2
        with pytest.raises(tqasync.ConfigError, match="already has a queue named 'tqasync'"):
            on_ray.launch()

        tq = tqasync.sync.connect(deployment.address)
        ray.get(produce.remote())
        batches = tq.stream("train", task="t", fields=["x"], batch_size=4)
        assert [row for batch, _ in batches for row in batch["x"].tolist()] == list(range(12))
        assert tq.status().capacity == 65 << 20
    with tq, pytest.raises(tqasync.Disconnected):
        tq.status()
    assert living_actors(ray) == []


async def test_a_killed_controller_recovers_from_its_state_dir(ray, on_ray, tmp_path):
    with on_ray.launch(name="durable", state_dir=tmp_path, node_resource=NODES[1]) as deployment:
        address = deployment.address
        async with on_ray.connect("durable") as tq:
            await tq.put("train", {"x": torch.arange(6)})
            stream = tq.stream("train", task="t", fields=["x"], batch_size=2)
            rows = (await anext(stream))[0]["x"].tolist()

            os.kill(pid_of(ray, ray.get_actor("durable", "tqasync")), signal.SIGKILL)
            await tq.put("train", {"x": torch.arange(6, 10)})
            await tq.seal("train")
            rows += [row async for batch, _ in stream for row in batch["x"].tolist()]
        assert rows == list(range(10))
        assert deployment.address == address


def test_restore_applies_only_to_a_first_start_even_if_actors_inherit_it(ray, on_ray, tmp_path):
    with tqasync.sync.open() as tq:
        tq.put("train", {"x": [1, 2]})
        tq.checkpoint(tmp_path / "saved")
    [port] = free_ports(1)
    variables = {"RESTORE": tmp_path / "saved", "STATE_DIR": tmp_path / "state", "PORT": port}

    # As after a local `ray.init()`, whose actors all get the launcher's environment.
    @ray.remote(runtime_env={"env_vars": {f"TQASYNC_{k}": str(v) for k, v in variables.items()}})
    class Launcher:
        def launch(self):
            self.deployment = on_ray.launch(name="restored", node_resource=NODES[1])

        def close(self):
            self.deployment.close()

    launcher = Launcher.remote()
    ray.get(launcher.launch.remote())
    os.kill(pid_of(ray, ray.get_actor("restored", "tqasync")), signal.SIGKILL)
    with on_ray.connect_sync("restored") as tq:
        assert tq.get(tq.find("train"))["x"].tolist() == [1, 2]
        tq.delete("train")
    ray.get(launcher.close.remote())
    with pytest.raises(tqasync.ConfigError, match="back in time"):
        ray.get(launcher.launch.remote())
    ray.kill(launcher)


def test_without_a_state_dir_a_controller_restarts_empty_and_gets_its_units_again(ray, on_ray):
    with on_ray.launch(name="volatile", capacity="8MB", reserve="1MB", node_resource=NODES[1]):
        with on_ray.connect_sync("volatile", reconnect_timeout=0) as tq:
            tq.put("train", {"x": [1]})
            ray.kill(ray.get_actor("volatile", "tqasync"), no_restart=False)
            with pytest.raises(tqasync.Disconnected):
                tq.wait_version("train", 1)
        with on_ray.connect_sync("volatile") as tq:
            assert tq.status().partitions == {}
            # Room for the second half comes only with the unit.
            for _ in range(2):
                tq.put("train", {"x": torch.ones(1, 700 << 10, dtype=torch.uint8)})


def test_a_launch_that_fails_says_why_and_leaves_nothing(ray, on_ray):
    with pytest.raises(tqasync.ConfigError, match="no node has the resource 'third'"):
        on_ray.launch(node_resource="third")
    with pytest.raises(tqasync.ConfigError, match="no setting 'capacty'"):
        on_ray.launch(capacty="1GB")
    with pytest.raises(tqasync.ConfigError, match="nowhere"):
        on_ray.launch("nowhere://")
    assert living_actors(ray) == []
