"""A host that falls silent is lost, whatever is in flight. A pause or an outage loses nothing."""

from contextlib import ExitStack

import pytest

import tqasync
from tests.server import cluster
from tests.server.hosts import Host, scale_timeouts, wired_hosts
from tqasync._net import silence
from tqasync._net.outages import SHORT_SECONDS
from tqasync._net.silence import PeerWatch, TcpInfo


@pytest.mark.server
def test_a_silent_host_is_lost_on_every_kind_of_socket_and_a_paused_process_is_not(monkeypatch):
    scale_timeouts(monkeypatch.setattr)
    cluster.lose_a_host()


@pytest.mark.server
def test_resets_for_longer_than_the_short_grace_lose_no_client_no_unit_and_no_transfer():
    cluster.ride_out(Host.reset, SHORT_SECONDS + 2)  # a keepalive is reset within 3 s


async def serve_on_every_address(state):
    state.tq = await tqasync.open(host="::", advertise_host="10.77.0.1", capacity="1MB")
    return state.tq.address


@pytest.mark.server
def test_a_controller_on_every_ipv6_address_serves_ipv4_too():
    with wired_hosts(2) as (near, far), ExitStack() as stack:
        head, client = cluster.Node(stack, near), cluster.Node(stack, far)
        address = head.call(serve_on_every_address)
        client.call(cluster.connect, address)
        client.call(cluster.put, "p", 7)
        over_ipv6 = cluster.Node(stack, near)
        over_ipv6.call(cluster.connect, address.replace(near.ip, "[::1]"))
        assert over_ipv6.call(cluster.get, "p") == [7]


def silence_after(readings, elapsed=silence.CHECK_SECONDS):
    watch = PeerWatch()
    for reading in readings:
        watch.update(reading, elapsed)
    return watch.silent_for


def reading(received, *, probes=0, unacked=0, ms_since_ack=0):
    return TcpInfo(probes, unacked, ms_since_ack, received)


@pytest.mark.parametrize("unanswered", [{"probes": 1}, {"unacked": 1}])
def test_silence_counts_from_the_last_packet_while_an_answer_is_due(unanswered):
    assert silence_after([reading(1, **unanswered)] * 11) == 10 * silence.CHECK_SECONDS
    assert silence_after([reading(1, **unanswered)] * 11 + [reading(2, **unanswered)]) == 0


def test_a_full_socket_behind_a_proxy_that_sends_no_keepalives_is_not_silent():
    between_probes = [reading(1)] * 80
    assert silence_after([*between_probes, reading(1, probes=1)]) == silence.CHECK_SECONDS


def test_a_full_socket_is_silent_once_the_keepalives_of_its_paused_peer_stop():
    keepalive = reading(2, ms_since_ack=60_000)
    assert silence_after([reading(1), *[keepalive] * 21]) >= silence.SILENCE_SECONDS


def test_a_blocked_event_loop_is_not_taken_for_a_silent_peer():
    assert silence_after([reading(1, probes=1)] * 2, elapsed=600) < silence.SILENCE_SECONDS
