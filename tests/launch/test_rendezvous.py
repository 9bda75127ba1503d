"""`rendezvous` between forked ranks, which have the variables and the store of torchrun."""

import asyncio
import logging
import os
import socket
from contextlib import ExitStack
from functools import partial

import pytest
import torch.distributed as dist

import tqasync
from tests.client.forked import child
from tqasync.sync import rendezvous

VARIABLES = "RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_USE_AGENT_STORE"


class Forwarder(logging.Handler):
    def __init__(self, pipe):
        super().__init__()
        self.pipe = pipe

    def emit(self, record):
        if record.getMessage().startswith("waiting for"):
            self.pipe.send(("warning", record.getMessage()))


def serve(pipe, variables):
    """Run each function that the test sends, with this rank's state, and send back the outcome."""
    os.environ.update(variables)
    logging.getLogger("tqasync").addHandler(Forwarder(pipe))
    queues = []
    while True:
        try:
            pipe.send(("result", pipe.recv()(queues)))
        except tqasync.Error as error:
            pipe.send(("result", error))


class Process:
    """A rank that does as it is told."""

    def __init__(self, started):
        self.kill, self._pipe = started.kill, started.pipe

    def begin(self, action, **arguments):
        self._pipe.send(partial(action, **arguments))
        return self

    def result(self):
        while (message := self._pipe.recv())[0] != "result":
            pass
        return message[1]

    def wait_for_warning(self, text):
        while text not in (message := self._pipe.recv())[1]:
            assert message[0] == "warning"


class Job:
    def __init__(self, stack):
        self._stack = stack
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True)

    def start(self, size, **changes):
        variables = {
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self.store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        children = [child(serve, variables | {"RANK": str(n)} | changes) for n in range(size)]
        return [Process(self._stack.enter_context(started)) for started in children]


@pytest.fixture(autouse=True)
def outside_torchrun(monkeypatch):
    for name in VARIABLES.split():
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def job():
    with ExitStack() as stack:
        yield Job(stack)


def on_all(ranks, action, **arguments):
    return [rank.result() for rank in [rank.begin(action, **arguments) for rank in ranks]]


def enter(queues, **settings):
    queues.append(rendezvous(**{"warn_after": 0.05, "grace": 0.1} | settings))
    return queues[-1].address


def leave(queues, error=None):
    queues.pop().__exit__(type(error), error, None)


def put(queues):
    return len(queues[-1].put("p", {"n": [1]}))


async def test_outside_torchrun_it_opens_a_queue(monkeypatch, caplog):
    async with tqasync.rendezvous(capacity="1MB") as tq:
        assert (await tq.status()).capacity == 1 << 20
    assert not caplog.text
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with rendezvous() as blocking:
        assert len(blocking.put("p", {"n": [1]})) == 1
    assert "rank 1 of 2, but has no MASTER_ADDR" in caplog.text


def test_the_queue_lasts_until_every_rank_has_left_or_died(job):
    host, *others = ranks = job.start(3)
    (address,) = set(on_all(ranks, enter))
    assert "@127.0.0.1:" in address
    host.begin(leave).wait_for_warning("for ranks 1, 2 to leave the rendezvous")
    assert on_all(others, put) == [1, 1]
    assert on_all(others[:1], leave) == [None]
    host.wait_for_warning("for rank 2 to leave")
    others[1].kill()
    assert host.result() is None
    with pytest.raises(tqasync.Disconnected):
        tqasync.sync.connect(address)


def test_rank_0_does_not_wait_when_an_exception_leaves_its_block(job):
    host, other = ranks = job.start(2)
    on_all(ranks, enter)
    assert host.begin(leave, error=ValueError()).result() is None
    assert "has stopped: rank 0 failed" in str(other.begin(put).result())


def enter_nested_and_in_turn(queues):
    addresses = [enter(queues), enter(queues)]
    leave(queues)
    leave(queues)
    return [*addresses, enter(queues)]


def test_each_rendezvous_of_a_job_has_its_own_queue(job):
    first, second, third = on_all(job.start(3), enter_nested_and_in_turn)
    assert first == second == third
    assert len(set(first)) == 3


@pytest.mark.parametrize(("arrived", "first"), [([1, 2], 0), ([0, 1], 0), ([0, 1, 2], 1)])
def test_a_restart_ignores_what_killed_ranks_left_in_the_store(job, arrived, first):
    killed = [rank.begin(enter) for n, rank in enumerate(job.start(3)) if n in arrived]
    for rank in killed:
        _ = rank.result() if len(killed) == 3 else rank.wait_for_warning("in the rendezvous")
    for rank in killed:
        rank.kill()
    ranks = job.start(3)
    ranks[first].begin(enter).wait_for_warning("in the rendezvous")
    addresses = on_all([rank for n, rank in enumerate(ranks) if n != first], enter)
    assert addresses == [ranks[first].result()] * 2
    assert on_all(ranks, put) == [1, 1, 1]


def test_a_queue_that_does_not_open_fails_every_rank_and_they_can_try_again(job):
    ranks = job.start(3)
    errors = on_all(ranks, enter, spill_capacity="1MB")
    assert [type(error) for error in errors] == [tqasync.ConfigError] * 3
    assert all("spill_capacity needs a place" in str(error) for error in errors)
    assert str(errors[2]).startswith("rank 0 could not open the queue")
    on_all(ranks, enter)
    assert on_all(ranks, put) == [1, 1, 1]


def test_a_token_that_the_user_set_never_enters_the_store(job):
    ranks = job.start(3)
    for rank in ranks[:2]:
        rank.begin(enter, token="chosen")
    job.store.set(
        "tqasync/rendezvous/2", '{"attempt":"a","stage":"waiting","value":"","failure":null}'
    )
    while b"offered" not in (offer := job.store.get("tqasync/rendezvous/2")):
        pass
    assert b"tq://@127.0.0.1:" in offer
    ranks[2].begin(enter)
    for rank in ranks:
        error = rank.result()
        assert isinstance(error, tqasync.Unauthorized)
        assert "rank 2 could not connect to the queue: rank 0 has a `token`" in str(error)
    assert all(
        address.startswith("tq://chosen@") for address in on_all(ranks, enter, token="chosen")
    )


def test_a_rank_that_never_comes_is_named(job):
    host, early, _ = job.start(3)
    early.begin(enter).wait_for_warning("in the rendezvous for rank 0 to enter")
    error = host.begin(enter, timeout=0).result()
    assert isinstance(error, tqasync.Timeout)
    assert "rank 0 waited for ranks 1, 2 to enter" in str(error)
    assert str(early.result()) == str(error)


@pytest.mark.parametrize(
    ("killed", "message"),
    [(0, "rank 0 was lost before all ranks"), (1, "rank 1 died or gave up before rank 2 entered")],
)
def test_a_rank_that_dies_while_others_enter_ends_their_wait(job, killed, message):
    ranks = [rank.begin(enter, reconnect_timeout=0.1) for rank in job.start(3)[:2]]
    ranks[0].wait_for_warning("for rank 2 to enter")
    ranks.pop(killed).kill()
    error = ranks[0].result()
    assert isinstance(error, tqasync.Disconnected)
    assert message in str(error)


def enter_two_at_once(queues):
    async def both():
        await asyncio.gather(tqasync.rendezvous(), tqasync.rendezvous())

    asyncio.run(both())


def test_two_rendezvous_at_once_are_refused(job):
    error = job.start(2)[1].begin(enter_two_at_once).result()
    assert "rank 1 is entering two rendezvous at once" in str(error)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def enter_around_a_process_group(queues):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    addresses = [enter(queues)]
    leave(queues)
    dist.init_process_group("gloo")
    del os.environ["RANK"], os.environ["LOCAL_WORLD_SIZE"]  # as under Lightning's launcher
    return [*addresses, enter(queues)]


def test_without_torchruns_store_rank_0_serves_one(job):
    host, other = job.start(2, MASTER_PORT=free_port(), TORCHELASTIC_USE_AGENT_STORE="False")
    other.begin(enter_around_a_process_group).wait_for_warning("for rank 0 to enter")
    addresses = host.begin(enter_around_a_process_group).result()
    assert other.result() == addresses
    assert all("@127.0.0.1:" in address for address in addresses)


@pytest.mark.parametrize("variables", [{}, {"LOCAL_WORLD_SIZE": "", "SLURM_JOB_NUM_NODES": "1"}])
def test_one_host_stays_on_loopback_and_leaves_no_token_in_the_store(job, variables):
    """127.1 stands for a host's name: it resolves, but is not written as a loopback address."""
    (address,) = set(on_all(job.start(2, MASTER_ADDR="127.1", **variables), enter))
    token, _, endpoint = address.removeprefix("tq://").partition("@")
    assert endpoint.startswith("127.0.0.1:")
    assert token.encode() not in job.store.get("tqasync/rendezvous/1")


def test_a_store_that_has_gone_ends_the_wait(job):
    _, late = job.start(2, MASTER_PORT=free_port())
    assert "cannot use the job's store" in str(late.begin(enter).result())
    host, waiting, _ = job.start(3, MASTER_PORT=free_port(), TORCHELASTIC_USE_AGENT_STORE="False")
    waiting.begin(enter)
    host.begin(enter).wait_for_warning("for rank 2 to enter")
    host.kill()
    assert "cannot use the job's store" in str(waiting.result())


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "2"}, "RANK=2 is out of range"),
        ({"MASTER_PORT": ""}, "MASTER_PORT must be an integer"),
    ],
)
def test_a_wrong_variable_is_named(job, variables, message):
    assert message in str(job.start(2, **variables)[1].begin(enter).result())
