"""When the controller ends groups and leases, on a made-up clock and in exact orders of events."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.controller.driver import GRACE
from tests.rl.messages import ack, new_driver, put
from tqasync import ConfigError, LeaseLost, Timeout
from tqasync import _wire as wire
from tqasync._controller.state.fences import Fences

TASK = ("prompts", "roll", 0)


@pytest.fixture
def driver():
    """A queue with two prompts, and one admission slot."""
    driver = new_driver()
    client = driver.connect()
    client.put("prompts", [{"q": 0}, {"q": 1}])
    client.declare("train", tasks=("update",), max_staleness=0, groups_per_version=1)
    yield driver
    driver.check_replay()


class Rollout:
    """A request to open a group, which may have to wait."""

    def __init__(self, client, prompt=None, *, timeout=None, deadline=None):
        self.client, self.id, self.replies = client, client.driver.new_id(), []
        request = wire.OpenGroup(self.id, "train", "a", prompt, timeout, deadline)
        client.send(request, self.replies.append)

    @property
    def admitted(self):
        return any(isinstance(reply, wire.GroupAdmitted) for reply in self.replies)

    @property
    def error(self):
        return self.client.ended_groups.get(self.id)

    def confirm(self):
        assert self.replies[0].must_confirm
        self.client.call(wire.ConfirmAdmission, self.id)

    def put(self):
        put(self.client, [1], grouping=self.replies[0].group)

    def close(self, *, complete=True):
        self.client.call(wire.CloseGroup, self.id, complete)


def worker(driver, *, batch_size=1, max_deliveries=1, manual=True, prefetch=0, **params):
    """A new client's stream of prompts, which has asked for a step."""
    config = wire.TaskConfig(("q",), batch_size, max_deliveries=max_deliveries)
    stream = driver.connect().join(TASK, config, manual=manual, prefetch=prefetch, **params)
    stream.ask()
    return stream


def prompt_of(stream, position=0):
    return stream.lease_ref(stream.begun[-1], [position])


def begun(stream):
    return [row for lease in stream.begun for row in lease.ids.values()]


def failed(driver):
    return driver.machine.ledger.partitions["prompts"].tasks[TASK].dropped["failed"]


def restart(driver, *, compact):
    if compact:
        driver.compact()
    driver.restart()


both_restarts = pytest.mark.parametrize("compact", [False, True], ids=["facts", "snapshot"])


def test_a_deadline_counts_from_admission_and_frees_the_slot(driver):
    first = Rollout(driver.connect(), deadline=5)
    second = Rollout(driver.connect(), deadline=2)
    first.put()
    driver.wait(4.5)
    assert not first.error
    assert not second.admitted
    driver.wait(0.5)
    assert isinstance(first.error, Timeout)
    assert second.admitted
    assert driver.machine.ledger.partitions["train"].table.rows == 0
    driver.wait(1.5)
    assert not second.error
    driver.wait(0.5)
    assert isinstance(second.error, Timeout)


@pytest.mark.parametrize("exit_first", [True, False])
def test_an_exit_at_the_deadline_has_one_outcome(driver, exit_first):
    stream = worker(driver)
    rollout = Rollout(stream.client, prompt_of(stream), deadline=1)
    rollout.put()
    driver.machine.tick(1)
    if exit_first:
        rollout.close()
    else:
        driver.run_until_idle()
        for late in rollout.put, rollout.close:
            with pytest.raises(ConfigError):  # for which a client raises the cause
                late()
    driver.wait(10)
    partitions = stream.client.status().partitions
    outcome = partitions["train"].rows, partitions["prompts"].tasks["roll"].done, failed(driver)
    assert (*outcome, bool(rollout.error)) == ((1, 1, 0, False) if exit_first else (0, 0, 1, True))


@both_restarts
def test_a_restart_gives_deadlines_and_leases_their_whole_time_again(driver, compact):
    rollout, stream = Rollout(driver.connect(), deadline=5), worker(driver, lease_timeout=5)
    driver.wait(4)
    driver.machine.tick(1000)  # the outage
    restart(driver, compact=compact)
    driver.wait(4.5)
    assert not rollout.error
    assert not failed(driver)
    driver.wait(0.5)
    assert isinstance(rollout.error, Timeout)
    assert failed(driver) == 1
    restart(driver, compact=compact)
    with pytest.raises(LeaseLost, match="lease_timeout=5 s"):
        stream.client.call(wire.Settle, prompt_of(stream), wire.pack_ids([0]))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_frozen_worker_that_has_asked_for_more_does_not_get_its_prompt_again(driver, prefetch):
    limits = {"max_deliveries": None, "max_unacked": 1, "prefetch": prefetch}
    frozen = worker(driver, **limits)
    Rollout(frozen.client, prompt_of(frozen), deadline=1)
    frozen.ask()
    driver.wait(1)
    other = worker(driver, **limits)
    assert (begun(frozen), begun(other)) == ([0], [0])
    frozen.catch_up()
    assert begun(frozen) == [0, 1]


@pytest.mark.parametrize("compact", [None, False, True], ids=["running", "facts", "snapshot"])
def test_a_worker_that_dies_fails_only_its_admitted_prompt(driver, compact):
    stream = worker(driver, batch_size=2)
    rollouts = [Rollout(stream.client, prompt_of(stream, position)) for position in range(2)]
    assert [rollout.admitted for rollout in rollouts] == [True, False]
    stream.client.cut()
    if compact is not None:
        stream.client._pending.clear()  # a dead client asks for nothing again
        restart(driver, compact=compact)
    driver.wait(GRACE)
    assert (failed(driver), begun(worker(driver))) == (1, [1])


@pytest.mark.parametrize("dies", [False, True], ids=["freezes", "dies"])
@pytest.mark.parametrize("has_begun", [False, True])
def test_an_admission_counts_once_its_worker_has_begun_the_block(driver, has_begun, dies):
    first, stream = Rollout(driver.connect()), worker(driver)
    second = Rollout(stream.client, prompt_of(stream), deadline=None if dies else 1)
    first.close(complete=False)
    assert second.admitted
    if has_begun:
        second.confirm()
    if dies:
        stream.client.cut()
    driver.wait(GRACE)
    assert (failed(driver), begun(worker(driver))) == ((1, [1]) if has_begun else (0, [0]))


def test_a_cancellation_that_crosses_the_admission_is_no_failure(driver):
    stream = worker(driver)
    stream.client.tell(wire.Cancel(Rollout(stream.client, prompt_of(stream)).id))
    assert Rollout(driver.connect()).admitted
    assert (failed(driver), begun(worker(driver))) == (0, [0])


def test_releasing_a_prompt_whose_wait_timed_out_is_no_failure(driver):
    Rollout(driver.connect())
    stream = worker(driver)
    waiting = Rollout(stream.client, prompt_of(stream), timeout=1)
    driver.wait(1)
    assert "'a', has no deadline: drop_group ends it" in waiting.replies[0].failure.message
    stream.settle(stream.begun[0], [0], release=True)
    assert (failed(driver), begun(worker(driver))) == (0, [0])


def test_a_lease_timeout_takes_only_the_unacked_rows_of_its_own_step(driver):
    driver.connect().put("prompts", [{"q": 2}, {"q": 3}])
    limits = {"batch_size": 2, "max_deliveries": None}
    slow = worker(driver, **limits, lease_timeout=2)
    slow.settle(slow.begun[0], [0])
    driver.wait(1)
    slow.ask()
    driver.connect().call(wire.Seal, "prompts")
    other = worker(driver, **limits)
    driver.wait(1)
    assert begun(other) == [1]
    slow.client.call(wire.Settle, slow.lease_ref(slow.begun[0], [0]), wire.pack_ids([0]))
    ack(slow, slow.begun[1])
    driver.wait(10)
    assert slow.client.status().partitions["prompts"].tasks["roll"].done == 3


@pytest.mark.parametrize("manual", [True, False])
def test_a_lease_does_not_time_out_while_its_group_waits_for_admission(driver, manual):
    first, stream = Rollout(driver.connect()), worker(driver, lease_timeout=2, manual=manual)
    driver.wait(1)
    second = Rollout(stream.client, prompt_of(stream), deadline=100)
    driver.wait(20)
    first.close(complete=False)
    second.confirm()
    driver.wait(1.5)
    assert (second.admitted, second.error) == (True, None)
    driver.wait(0.5)
    assert isinstance(second.error, LeaseLost)
    assert failed(driver) == 1
    assert Rollout(driver.connect()).admitted


def test_a_lease_runs_again_once_the_wait_for_admission_has_timed_out(driver):
    Rollout(driver.connect())
    stream = worker(driver, lease_timeout=2)
    Rollout(stream.client, prompt_of(stream), timeout=5)
    for seconds in 5, 1.5:
        driver.wait(seconds)
    assert stream.leases
    driver.wait(0.5)
    assert not stream.leases
    assert not failed(driver)


def test_a_lease_does_not_time_out_while_its_output_waits_for_room(driver):
    stream, replies = worker(driver, lease_timeout=2), []
    client = stream.client
    client.declare("out", tasks=("next",), capacity=16)
    filling = client.put("out", [{"y": 0}, {"y": 1}])
    output = client.store("out", [{"y": 2}], consumes=prompt_of(stream))
    client.send(wire.Write(driver.new_id(), *output), replies.append)
    driver.wait(10)
    assert not replies
    client.call(wire.Clear, "out", wire.pack_ids(filling))
    driver.wait(10)
    assert (type(replies[0]), failed(driver)) == (wire.Written, 0)


def test_a_hung_group_times_out_while_another_row_of_its_step_waits_for_its_slot(driver):
    stream = worker(driver, batch_size=2, lease_timeout=2)
    hung, waiting = (Rollout(stream.client, prompt_of(stream, position)) for position in range(2))
    driver.wait(2)
    assert isinstance(hung.error, LeaseLost)
    waiting.close()


def test_prefetched_steps_do_not_time_out_and_a_quick_consumer_gets_no_consent(driver):
    driver.connect().put("prompts", [{"q": number} for number in range(2, 40)])
    stream = worker(driver, max_deliveries=None, lease_timeout=2, prefetch=2, ahead=8)
    for _ in range(5):
        ack(stream, stream.begun[-1])
        driver.wait(10)
        assert (len(stream.offers), stream.consent) == (2, [])
        stream.ask()
    assert begun(stream) == list(range(6))


def test_a_consumer_that_acks_late_is_not_evicted_while_it_waits_for_a_step(driver):
    stream = worker(driver, batch_size=2, manual=False, has_ack_lag=True, lease_timeout=2)
    stream.ask()
    driver.wait(9)
    driver.connect().call(wire.Seal, "prompts")
    driver.wait(1.5)
    assert (stream.ended, stream.error) == (True, None)
    driver.wait(0.5)
    assert isinstance(stream.error, LeaseLost)


@both_restarts
def test_an_old_holder_is_refused_even_once_its_fence_is_forgotten(driver, monkeypatch, compact):
    monkeypatch.setattr("tqasync._controller.state.fences._MAX_WORDS", 1)
    client, limits = driver.connect(), {"max_deliveries": None}
    holder, frozen = worker(driver, **limits), worker(driver, **limits, lease_timeout=1)
    for _ in range(2):
        driver.wait(1)
        latest = worker(driver, **limits, lease_timeout=1)
    restart(driver, compact=compact)

    def save_progress(stream, row):
        header, *stored = client.store("prompts", [{"q": 9}], ids=[row])
        origin = {"origin": TASK, "origin_step": stream.begun[0].offer.step}
        client.call(wire.Write, replace(header, **origin), *stored)

    with pytest.raises(LeaseLost, match="forgotten how"):
        save_progress(frozen, 1)
    save_progress(latest, 1)
    save_progress(holder, 0)  # whose step is older still, and has kept its row


def test_only_the_latest_fences_are_kept():
    fences, ids = Fences(), np.arange(100_000)
    for step in range(100):
        fences.add(step, ids, "too slow")
    assert [step for step in range(100) if fences.cause(step, ids[:1])] == [95, 96, 97, 98, 99]
