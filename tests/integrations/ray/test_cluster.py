import os

from tests.servers.ray import NODES


def test_the_test_cluster_has_two_nodes_on_loopback_and_keeps_its_settings_to_itself(ray):
    @ray.remote
    def locate():
        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

    locations = ray.get([locate.options(resources={node: 0.01}).remote() for node in NODES])
    assert len({node for node, _ in locations}) == 2
    assert {host for _, host in locations} == {"127.0.0.1"}
    assert "RAY_ADDRESS" not in os.environ
