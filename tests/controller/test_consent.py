"""Who gets consent and extra steps, and what the controller makes of a step under consent."""

import pytest

from tests.controller.driver import Driver
from tqasync import _wire as wire
from tqasync._controller.scheduling import delivery
from tqasync.samplers.fifo import Fifo

TASK = ("p", "t", 0)
CONFIG = wire.TaskConfig(("x",), 1)


class Plugin(Fifo):
    """A sampler whose order may depend on when it is asked, as far as the controller knows."""


@pytest.fixture
def driver():
    return Driver(samplers={"plugin": Plugin})


def quick_stream(driver, rows, config=CONFIG, **params):
    """A stream that has begun two steps by asking."""
    client = driver.connect()
    client.put("p", [{"x": row} for row in range(rows)])
    stream = client.join(TASK, config, ahead=wire.MAX_AHEAD, **params)
    for _ in range(2):
        stream.consent.clear()
        stream.ask()
    return stream


def take_all(stream):
    while not stream.asking:
        stream.ask()


def rows_of(stream):
    return [row for lease in stream.begun for row in lease.ids.values()]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_competitor_gets_half_of_the_rows_and_none_that_may_have_been_yielded(driver, restarts):
    silent = quick_stream(driver, 42)
    for _ in range(5):
        silent.ask()
    if restarts:
        driver.compact()
        driver.restart()
    other = driver.connect().join(TASK, CONFIG)
    take_all(other)
    assert sorted(rows_of(other)) == list(range(22, 42))
    silent.catch_up()
    take_all(other)
    assert sorted(rows_of(silent) + rows_of(other)) == list(range(42))
    assert sorted(lease.number for lease in silent.begun + other.begun) == list(range(42))


def test_a_step_under_consent_counts_only_once_it_is_reported(driver):
    stream = quick_stream(driver, 42)
    stream.ask()

    def position():
        return stream.client.call(wire.GetPositions, "p").tasks[0].mark.steps

    assert position() == 2
    stream.catch_up()
    assert position() == 3


def test_another_connection_may_consume_a_step_before_its_report_arrives(driver):
    stream = quick_stream(driver, 42)
    stream.ask()
    lease_ref = stream.lease_ref(stream.begun[-1], [0])
    driver.connect().put("out", [{"x": 0}], consumes=lease_ref)
    stream.catch_up()
    assert stream.client.status().partitions["p"].tasks["t"].done == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_extra_steps_that_ranks_leave_behind_are_undone_by_an_update(driver, restarts):
    stream = quick_stream(driver, 42, wire.TaskConfig(("x",), 1, ranked=True, dp_size=1))
    stream.leave()
    if restarts:
        driver.restart()
    stream.client.update("p", [rows_of(stream)[0] + 10], [{"x": -1}])
    assert stream.client.status().partitions["p"].tasks["t"].leased == 4


@pytest.mark.parametrize(
    ("config", "params"),
    [
        ({"max_deliveries": 2}, {}),
        ({"ranked": True}, {}),
        ({"ranked": True, "dp_size": 1, "replicas": None}, {}),
        ({}, {"max_unacked": 8}),
        ({}, {"prefetch": 0}),
    ],
    ids=str,
)
def test_there_is_no_consent_where_the_controller_decides_each_step(driver, config, params):
    stream = quick_stream(driver, 42, wire.TaskConfig(("x",), 1, **config), **params)
    assert not stream.consent
    assert len(stream.offers) == stream.params.prefetch


def test_a_sampler_that_may_change_its_mind_is_asked_no_further_ahead_than_prefetch(driver):
    stream = quick_stream(driver, 42, wire.TaskConfig(("x",), 1, sampler="plugin"))
    assert len(stream.offers) == len(stream.consent) == 2


def test_extra_steps_are_bounded_in_bytes(driver, monkeypatch):
    monkeypatch.setattr(delivery, "_EXTRA_BYTES", 10 * 8)
    assert len(quick_stream(driver, 200).offers) in range(2 + 5, 2 + 10 + 1)
