"""Long waits warn once for all that are alike, and none of them stays silent."""

from itertools import chain

from tests.controller.driver import CELL, Driver
from tests.rl.messages import new_driver
from tqasync import _wire as wire

CONFIG = wire.TaskConfig(("x",), 1)


def start(client, kind, *arguments):
    """Send a request that waits, and return its id."""
    request = kind(client.driver.new_id(), *arguments)
    client.send(request, lambda reply: None)
    return request.id


def run(driver, seconds):
    for _ in range(seconds):
        driver.wait(1)


def waited(client):
    return [notice.partition(":")[0].removeprefix("waiting for ") for notice in client.notices]


def test_groups_that_wait_for_admission_warn_once_with_their_number_and_ever_more_rarely():
    driver = new_driver()
    client = driver.connect()
    client.declare("train", groups_per_version=1, max_staleness=0)
    for number in range(201):
        start(client, wire.OpenGroup, "train", str(number))
        driver.wait(0.125 if number else 0)
    run(driver, 100)
    assert waited(client) == ["30 s", "60 s", "120 s"]
    assert client.notices[0].endswith("; 200 calls of this process wait for the same")


def test_puts_of_any_size_warn_once_for_each_partition():
    driver = Driver(capacity=8 * CELL)
    client = driver.connect()
    for partition in "pq":
        client.declare(partition, tasks=("t",))
        client.put(partition, [{"x": 0}] * 4)
    for partition in "pq":
        for rows in range(1, 5):
            start(client, wire.Write, *client.store(partition, [{"x": 0}] * rows))
    run(driver, 30)
    assert sorted(notice.split("'")[1] for notice in client.notices) == ["p", "q"]


def test_streams_warn_once_in_each_process_whatever_their_connections():
    driver = Driver()
    clients = [driver.connect(process) for process in ("1 on a", "1 on a", "1 on a", "2 on a")]
    for client in clients:
        client.join(("p", "t", 0), CONFIG).ask()
    run(driver, 30)
    *together, alone = (client.notices for client in clients)
    [shared], [own] = chain(*together), alone
    assert shared == f"{own}; 3 calls of this process wait for the same"


def test_another_wait_takes_over_from_one_that_has_ended():
    driver = Driver()
    client = driver.connect()
    first = start(client, wire.WaitVersion, "p", 1)
    run(driver, 5)
    start(client, wire.WaitVersion, "p", 1)
    run(driver, 26)
    client.tell(wire.Cancel(first))
    run(driver, 34)
    assert waited(client) == ["30 s", "60 s"]
    assert ["2 calls" in notice for notice in client.notices] == [True, False]
