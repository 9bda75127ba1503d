"""Times, rates and history on a made-up clock, and the counts that outlive a controller."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.controller.driver import CELL, Driver
from tests.rl import messages
from tests.status.staged import ROWS, Pipeline
from tqasync import _wire as wire


def test_rates_and_shares_are_those_of_the_last_minute():
    pipeline = Pipeline("score")
    pipeline.producer(4)
    pipeline.consumer("score", ["ids"], 1, writes="reward")
    train = pipeline.run(200).partitions["train"]
    score = train.tasks["score"]
    assert (train.window, train.rate, score.rate, train.fields["reward"].rate) == (60, 1, 1, 1)
    assert (score.waited_for, score.waited) == ({"new rows": 0.75}, 151)
    assert (train.fields["ids"].writer, train.fields["reward"].writer) == (None, "score")


def test_an_idle_period_costs_no_timer_and_is_accounted_for_afterwards():
    driver = Driver(warn_after=1e6)
    client = driver.connect()
    client.join(("p", "t", 0), wire.TaskConfig(("x",), 100)).ask()
    driver.wait(0.5)
    client.put("p", [{"x": 0}] * 3)
    assert driver.machine.clock.deadline == 1e6  # the wait's own warning
    driver.wait(99.5)
    history = driver.machine.monitor.status(histories=1).partitions["p"].history
    assert (history.put, history.bytes) == ([3] + [0] * 99, [3 * CELL] * 100)
    driver.wait(10_000)
    p = driver.machine.monitor.status(histories=1).partitions["p"]
    assert (p.rate, p.age, p.history.put) == (0, pytest.approx(10_100, abs=1), [0] * 120)
    assert (p.tasks["t"].waited, p.tasks["t"].waited_for) == (10_100, {"new rows": 1})


def test_a_task_waits_as_long_as_its_mean_consumer():
    driver = Driver()
    client = driver.connect()
    client.put("p", [{"x": 0}])
    for _ in range(4):
        client.join(("p", "t", 0), wire.TaskConfig(("x",), 1), prefetch=0).ask()
    driver.wait(8)
    task = client.status().partitions["p"].tasks["t"]
    assert (task.consumers, task.waited, task.waited_share) == (4, 6, 0.75)


def test_the_age_is_that_of_the_oldest_row_that_is_left():
    driver = Driver()
    client, ids = driver.connect(), []
    for _ in range(600):
        ids += client.put("p", [{"x": 0}])
        driver.wait(1)
    for gone in (0, 300, 590):
        client.call(wire.Clear, "p", wire.pack_ids(ids[:gone]))
        assert client.status().partitions["p"].age == pytest.approx(600 - gone, rel=0.04)


def test_staleness_is_reported_for_the_oldest_row_and_for_the_latest_step():
    driver = messages.new_driver()
    client = driver.connect()
    client.declare("train")
    for version in (1, 4):
        messages.put(client, [1], version=version)
    client.call(wire.SetVersion, "train", 5)
    client.join(("train", "t", 0), wire.TaskConfig(("ids",), 2)).ask()
    train = client.status().partitions["train"]
    assert (train.staleness, train.tasks["t"].staleness) == (4, 2.5)


def test_a_step_that_a_lost_rank_left_counts_as_redelivered_once_it_is():
    driver = Driver()
    client, config = driver.connect(), wire.TaskConfig(("x",), ROWS, ranked=True, dp_size=2)
    client.put("p", [{"x": 0}] * 2 * ROWS)

    def redelivered():
        return client.status().partitions["p"].tasks["t"].redelivered

    for crashes in range(3):
        ranks = [client.join(("p", "t", 0), config, rank_id=(rank, 0)) for rank in range(2)]
        for rank in ranks:
            rank.ask()
        assert redelivered() == crashes * 2 * ROWS
        ranks[1].leave(lost=True)
    driver.compact()
    driver.restart()
    assert redelivered() == 2 * 2 * ROWS


changes = st.tuples(
    st.sampled_from(["put", "update", "clear", "restart"]),
    st.sets(st.sampled_from("abc"), min_size=1),
    st.integers(0, 255),
)


@settings(max_examples=25)
@given(st.lists(changes, max_size=12))
def test_a_fields_row_count_is_the_number_of_rows_that_have_it(history):
    driver = Driver()
    client, rows = driver.connect(), {}
    client.declare("p")
    for change, fields, mask in history:
        row = dict.fromkeys(sorted(fields), 0)
        chosen = [id for id in rows if mask >> id % 8 & 1]
        if change == "put":
            rows |= {id: set(fields) for id in client.put("p", [row] * (1 + mask % 3))}
        elif change == "restart":
            driver.compact()
            driver.restart()
        elif change == "clear":
            client.call(wire.Clear, "p", wire.pack_ids(np.array(chosen)))
            rows = {id: names for id, names in rows.items() if id not in chosen}
        elif chosen:
            client.update("p", chosen, [row] * len(chosen))
            rows |= {id: rows[id] | fields for id in chosen}
        reported = client.status().partitions["p"].fields
        filled = {name: field.rows for name, field in reported.items()}
        assert filled == {name: sum(name in names for names in rows.values()) for name in filled}
