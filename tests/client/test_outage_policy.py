"""How long each end waits for the other: by default, and with the settings given."""

import os
import signal

import pytest

from tests.client.forked import child, say_and_hang
from tqasync._net.outages import suggested_policy
from tqasync._net.processes import this_process
from tqasync._settings import Settings
from tqasync._wire import ProcessId, Welcome


def client_policy(controller, client, process=None):
    settings = Settings.load(**controller)
    terms = {"restart_timeout": settings.restart_timeout, "outage_timeout": settings.outage_timeout}
    welcome = Welcome("queue", 1, "memory://", {}, process_id=process, **terms)
    return Settings.load(**client).reconnect_policy(suggested_policy(welcome))


@pytest.mark.parametrize(
    ("settings", "after_reset", "after_silence"),
    [({}, 30, 3), ({"grace": 3}, 3, 3), ({"grace": 0}, 0, 0), ({"grace": 600}, 600, 600)],
)
def test_the_controllers_grace(settings, after_reset, after_silence):
    policy = Settings.load(**settings).grace_policy(this_process())
    assert (policy.limit(0), policy.limit(28)) == (after_reset, after_silence)


@pytest.mark.parametrize(
    ("controller", "client", "after_reset", "after_silence"),
    [
        ({}, {}, 30, 3),
        ({}, {"reconnect_timeout": 3}, 3, 3),
        ({}, {"reconnect_timeout": 90}, 90, 90),
        ({"grace": 0.1}, {}, 3, 3),
        ({"grace": 600}, {}, 30, 3),
        ({"state_dir": "state"}, {}, 60, 60),
        ({"state_dir": "state", "reconnect_timeout": 5}, {}, 5, 5),
        ({"state_dir": "state"}, {"reconnect_timeout": 1}, 1, 1),
    ],
)
def test_a_clients_reconnect_timeout(controller, client, after_reset, after_silence):
    policy = client_policy(controller, client)
    assert (policy.limit(0), policy.limit(28)) == (after_reset, after_silence)


def test_only_the_default_waits_shrink_for_a_process_of_this_host_that_has_exited():
    with child(lambda pipe: say_and_hang(pipe, this_process())) as peer:
        process = peer.hear()
        defaults = [Settings.load().grace_policy(process), client_policy({}, {}, process)]
        assert [policy.limit(0) for policy in defaults] == [30, 30]
        os.kill(process.pid, signal.SIGKILL)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # and it is not reaped
        assert [policy.limit(0) for policy in defaults] == [3, 3]
    assert [policy.limit(0) for policy in defaults] == [3, 3]
    assert Settings.load(grace=9).grace_policy(process).limit(0) == 9
    assert client_policy({"state_dir": "state"}, {}, process).limit(0) == 60
    assert Settings.load().grace_policy(ProcessId("another host", process.pid)).limit(0) == 30
