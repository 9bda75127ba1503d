"""Whatever opens a connection of its own waits for a restarting controller, as its queue does."""

import asyncio
import logging
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

import pytest

import tqasync
from tests.backends.rows import numbers_in, rows
from tests.durable.controllers import restartable
from tqasync import Disconnected
from tqasync._net.address import Address
from tqasync._net.outages import known_controllers

EACH_ROW = {"task": "t", "fields": ["n", "x"], "batch_size": 1}


class Waits(logging.Handler):
    """Sets an event once some number of connections have warned that they wait."""

    def __init__(self, count):
        super().__init__()
        self._left = count
        self.begun = Event()

    def emit(self, record):
        self._left -= "for it to restart" in record.getMessage()
        if self._left <= 0:
            self.begun.set()


@contextmanager
def waits_of(count):
    logger, waits = logging.getLogger("tqasync"), Waits(count)
    logger.addHandler(waits)
    try:
        yield waits.begun
    finally:
        logger.removeHandler(waits)


def across_a_restart(controller, call, open_connections=1):
    """Make a call while the controller is down, and start it once that call waits as well."""
    with waits_of(open_connections + 1) as begun, ThreadPoolExecutor(1) as thread:
        controller.kill()
        result = thread.submit(call)
        result.add_done_callback(lambda _: begun.set())
        begun.wait()
        controller.start()
        return result.result()


def read(batches):
    return [n for batch, _ in batches for n in numbers_in(batch)]


@pytest.fixture
def tq(controller):
    with tqasync.sync.connect(controller.address) as queue:
        queue.put("p", rows(range(2)))
        queue.seal("p")
        yield queue


def test_a_loaders_first_and_next_epoch_wait(controller, tq):
    loader = tqasync.StreamingDataLoader(tqasync.StreamingDataset(tq.address, "p", **EACH_ROW))
    assert across_a_restart(controller, lambda: read(loader)) == [0, 1]
    tq.close()
    loader.set_epoch(1)
    assert across_a_restart(controller, lambda: read(loader), open_connections=0) == [0, 1]


def test_a_dataset_that_is_pickled_to_a_new_process_waits(controller, tq, monkeypatch):
    pickled = pickle.dumps(tqasync.StreamingDataset(tq.address, "p", **EACH_ROW))
    tq.close()
    monkeypatch.setattr(known_controllers, "_policies", {})
    assert across_a_restart(controller, lambda: read(pickle.loads(pickled)), 0) == [0, 1]


def test_a_stream_with_its_own_connection_waits(controller, tq):
    async def numbers():
        stream = tqasync.stream(controller.address, "p", **EACH_ROW)
        return read([each async for each in stream])

    assert across_a_restart(controller, lambda: asyncio.run(numbers())) == [0, 1]


def test_a_feed_and_its_state_wait(controller, tq):
    feed = tq.feed("fed", [{"x": 1}], tasks=["t"])
    with ExitStack() as stack:
        across_a_restart(controller, lambda: stack.enter_context(feed))
        feed.wait()
        state = feed.state_dict()
        assert across_a_restart(controller, feed.state_dict, open_connections=2) == state


def test_a_manager_waits(controller, tq):
    async def first_row():
        async with tqasync.connect(controller.address) as queue:
            with waits_of(3) as begun:
                controller.kill()
                restart = asyncio.create_task(asyncio.to_thread(begun.wait))
                restart.add_done_callback(lambda _: controller.start())
                async with tqasync.DatasetManager(queue, {"d": [{"x": 7}]}) as manager:
                    shard = await manager.get_dataset_shard("d", 0, batch_size=1)
                    return [batch["x"].item() async for batch, _ in shard]

    assert asyncio.run(first_row()) == [7]


def test_the_wait_is_the_given_reconnect_timeout_and_connect_has_none(controller, tq, caplog):
    tq.close()
    controller.kill()
    with pytest.raises(Disconnected, match="no controller answers"):
        tqasync.sync.connect(controller.address)
    assert not caplog.messages
    dataset = tqasync.StreamingDataset(controller.address, "p", reconnect_timeout=0.1, **EACH_ROW)
    with pytest.raises(Disconnected, match="no controller answers"):
        read(dataset)
    assert "waiting up to 0.1 s for it to restart" in caplog.text


def test_nothing_waits_for_a_controller_that_was_closed(tmp_path, caplog):
    with tqasync.sync.open(tmp_path / "blobs", state_dir=tmp_path / "state") as queue:
        dataset = tqasync.StreamingDataset(queue.address, "p", **EACH_ROW)
    with pytest.raises(Disconnected, match="no controller answers"):
        read(dataset)
    assert not caplog.messages


def test_closing_another_hosts_controller_with_the_same_port_and_token_changes_nothing(
    controller, tq
):
    address = Address.parse(tq.address)
    tq.close()
    tqasync.sync.open(host="127.0.0.2", port=address.port, token=address.token).close()
    dataset = tqasync.StreamingDataset(controller.address, "p", **EACH_ROW)
    assert across_a_restart(controller, lambda: read(dataset), open_connections=0) == [0, 1]


def test_nothing_waits_for_a_killed_controller_of_this_host_that_has_no_journal(tmp_path, caplog):
    with restartable(tmp_path, state_dir=None, grace=None) as controller:
        tqasync.sync.connect(controller.address).close()
        controller.kill()
        with pytest.raises(Disconnected, match="no controller answers"):
            read(tqasync.StreamingDataset(controller.address, "p", **EACH_ROW))
    assert not caplog.messages
