"""What needs the named actor: starting, attaching and closing, and whole programs on the shim."""

from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from tensordict import TensorDict

from tqasync.integrations import transfer_queue as tq

PROGRAMS = Path(__file__).parent / "programs"


def our_actors(ray):
    """Ray Data leaves two of its own on the shared cluster."""
    actors = ray.util.list_named_actors(all_namespaces=True)
    of_ray_data = "AutoscalingCoordinator", "_dataset_stats_actor"
    return [actor for actor in actors if actor["namespace"] not in of_ray_data]


@pytest.mark.timeout(300)
def test_a_tour_of_the_calls_runs_with_a_sampler_from_main(ray_cluster):
    assert ray_cluster.run(PROGRAMS / "tour.py").splitlines() == [
        "put [0, 1, 2, 3] ['ids'] True",
        "produced [True, False]",
        "scored [{'uid': 'u2'}, {'uid': 'u3'}] [[4, 5], [6, 7]]",
        "swapped [1.5, 0.5]",
        "picked [1, 3] False",
        "picked [1, 3] False",
        "picked [0, 2] True",
        "listed {'keyed': {'a': {'step': 1, 'ok': 1}, 'b': {}}}",
        "got ['ids'] torch.jagged [[1], [1]]",
        "left {'keyed': {}}",
    ]


@pytest.mark.timeout(300)
def test_replicas_stream_the_same_rows_and_groups_different_ones(ray_cluster):
    assert ray_cluster.run(PROGRAMS / "streaming.py", "2").splitlines() == [
        "different rows: [10, 10, 10, 10]",
        "the pairs agree: True",
        "the groups are disjoint: True",
    ]


def test_init_follows_its_config_and_close_removes_every_actor(ray, monkeypatch):
    monkeypatch.setenv("TQ_PRE_ALLOC_SAMPLE_NUM", "3")
    storage = {"total_storage_size": 2, "required_node_resource": "second"}
    config = tq.init({"metrics": {"enabled": True}, "backend": {"SimpleStorage": storage}})
    try:
        client = tq.get_client()
        assert tq.init() is None
        assert tq.get_client() is client
        controller = ray.get_actor("TransferQueueController", namespace="transfer_queue")
        assert ray.get(controller.get_config.remote()) == config
        assert config.controller.sampler == "SequentialSampler"
        assert "***" in repr(config.controller.zmq_info)

        client.close()
        assert tq.init() is None
        assert tq.kv_list() == {}
        client = tq.get_client()

        rows = TensorDict({"x": torch.ones(2)}, [2])
        client.put(rows, partition_id="p")
        assert client.get_consumption_status("t", "p")[0].tolist() == [0, 1, 2]
        with pytest.raises(RuntimeError, match="total_storage_size is 2"):
            client.put(rows, partition_id="p")
        url = f"http://{tq.get_metrics_endpoint()}/metrics"
        with build_opener(ProxyHandler({})).open(url) as response:
            assert b'partition="p"' in response.read()
    finally:
        tq.close()

    assert our_actors(ray) == []
    assert tq.get_metrics_endpoint() is None
    with pytest.raises(RuntimeError, match="closed"):
        client.get_partition_list()
    with pytest.raises(AssertionError, match=r"call init\(\) first"):
        tq.kv_list()


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"backend": {"storage_backend": "MooncakeStore"}}, ValueError, "backend 'MooncakeStore'"),
        ({"backend": {"SimpleStorage": {"total_storage_size": "1GB"}}}, ValueError, "of rows"),
        ({"backend": {"SimpleStorage": {"ssd_offload": {"enabled": True}}}}, ValueError, "a path"),
        ({"controller": {"sampler": "Unknown"}}, ValueError, "sampler is 'Unknown'"),
        ({"controller": {"sampler": object}}, TypeError, "give a BaseSampler"),
    ],
)
def test_a_config_that_cannot_run_is_refused_before_any_actor_starts(ray, config, error, message):
    with pytest.raises(error, match=message):
        tq.init(config)
    assert our_actors(ray) == []
