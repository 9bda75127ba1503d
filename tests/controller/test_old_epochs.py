"""Old epochs cost no time and bounded memory, and go on as recent ones do or are refused."""

import gc
import random

import numpy as np
import pytest
from msgspec.structs import replace

from tests.controller.driver import Driver
from tqasync import ConfigError, LeaseLost
from tqasync import _wire as wire
from tqasync._controller.scheduling import registry
from tqasync._controller.state import epochs
from tqasync._controller.state.epochs import IdRuns

ALONE = wire.TaskConfig(("x",), 2)
LOCKSTEP = wire.TaskConfig(("x",), 2, ranked=True, dp_size=1, sampler="shuffle")
PAIR = replace(LOCKSTEP, batch_size=1, dp_size=2)
ROWS = 6


@pytest.fixture
def client():
    client = Driver().connect()
    client.put("p", [{"x": number} for number in range(ROWS)])
    return client


def read(client, epoch, steps=ROWS, config=LOCKSTEP, task="t", **params):
    """Ack up to this many steps of an epoch and leave. Returns each step's number and ids."""
    stream = client.join(("p", task, epoch), config, **params)
    while len(stream.begun) < steps and not stream.ended:
        stream.ask(timeout=0)
        if not stream.leases:
            break
        stream.settle(stream.begun[-1], sorted(stream.begun[-1].pending))
    stream.leave()
    del client.streams[stream.id]
    return [(lease.number, list(lease.ids.values())) for lease in stream.begun]


def position(client):
    return client.call(wire.GetPositions, "p").tasks[0]


def load(client, saved):
    client.call(wire.Seek, saved.task, saved.config, (0, 0), saved.mark)


def active(client):
    return [key[2] for key in client.driver.machine.ledger.partitions["p"].tasks]


@pytest.mark.parametrize("steps", [1, ROWS], ids=["left early", "finished"])
@pytest.mark.parametrize("config", [ALONE, LOCKSTEP], ids=["no rank", "lockstep"])
def test_the_controller_keeps_as_many_items_after_any_number_of_epochs(
    client, monkeypatch, config, steps
):
    monkeypatch.setattr(epochs, "MAX_ARCHIVED", 2)

    def size():
        seen, stack = {}, [client.driver.machine.ledger, client.driver.machine._schedulers]
        while stack:
            if id(item := stack.pop()) not in seen and not callable(item):
                seen[id(item)] = len(item) if isinstance(item, dict | list | set) else 0
                stack += gc.get_referents(item)
        return sum(seen.values()), len(client.driver.machine.ledger.partitions["p"].table.columns)

    sizes = []
    for epoch in range(24):
        read(client, epoch, steps, config)
        sizes += [size()] if epoch in (11, 23) else []
    assert sizes[0] == sizes[1]
    assert active(client) == [20, 21, 22, 23]
    status = client.status().partitions["p"].tasks["t"]
    assert (status.epoch, status.total.done) == (23, 24 * min(2 * steps, ROWS))


@pytest.mark.parametrize("seed", range(6))
def test_archiving_changes_nothing_that_a_client_sees(monkeypatch, seed):
    def play(idle_epochs):
        monkeypatch.setattr(registry, "IDLE_EPOCHS", idle_epochs)
        rng, client, seen, states = random.Random(seed), Driver().connect(), [], []
        config = replace(LOCKSTEP, sampler="fifo" if seed % 2 else "shuffle")
        client.put("p", [{"x": 0}] * 12)
        for _ in range(30):
            match rng.choice(["read"] * 5 + ["save", "load", "restart", "put"]):
                case "read":
                    seen.append(read(client, rng.randrange(7), rng.randint(1, 4), config))
                case "save":
                    states += client.call(wire.GetPositions, "p").tasks
                case "load" if states:
                    load(client, rng.choice(states))
                case "restart":
                    if rng.random() < 0.5:
                        client.driver.compact()
                    client.driver.restart()
                case "put" if config.sampler == "fifo":
                    client.put("p", [{"x": 0}] * 2)
        client.driver.check_replay()
        total = client.status().partitions["p"].tasks["t"].total
        return (seen, states, total), len(active(client))

    (expected, every), (seen, fewer) = play(100), play(1)
    assert seen == expected
    assert fewer < every


def test_rows_that_an_archived_epoch_has_had_are_freed_once_the_other_task_has_too(client):
    client.declare("p", tasks=("t", "u"))
    read(client, 0, 2, ALONE)
    for epoch in range(1, 6):
        read(client, epoch, 1, ALONE)
    client.driver.compact(), client.driver.restart()
    assert 0 not in active(client)
    read(client, 0, config=ALONE, task="u")
    assert client.status().partitions["p"].rows == 2


def test_an_archived_epoch_keeps_its_failed_deliveries_and_refuses_a_late_ack(client):
    config = replace(ALONE, max_deliveries=2)

    def fail_first_step():
        stream = client.join(("p", "t", 0), config)
        stream.ask()
        stream.leave(lost=True)
        return stream

    stream = fail_first_step()
    for epoch in range(1, 6):
        read(client, epoch, config=config)
    assert 0 not in active(client)
    with pytest.raises(LeaseLost):
        client.call(wire.Settle, stream.lease_ref(stream.begun[0], [0]), wire.pack_ids([0]), False)
    fail_first_step()
    assert [ids for _, ids in read(client, 0, config=config)] == [[2, 3], [4, 5]]


def test_epochs_keep_their_steps_for_a_rank_that_is_far_behind(client):
    ranks = [
        [read(client, epoch, config=PAIR, rank_id=(rank, 0)) for epoch in range(8)]
        for rank in range(2)
    ]
    for first, second in zip(*ranks, strict=True):
        assert sorted(id for _, ids in first + second for id in ids) == list(range(ROWS))
    assert len(active(client)) <= 5
    assert client.notices == []


def test_a_rank_that_returns_to_an_old_epoch_gets_no_step_that_it_has_acked(client):
    first = read(client, 0, 1, PAIR)
    for epoch in range(6):
        read(client, epoch, 0, PAIR, rank_id=(1, 0))
        read(client, epoch, 0, PAIR)
    own, other = (read(client, 0, config=PAIR, rank_id=(rank, 0)) for rank in range(2))
    assert [number for number, _ in own] == [1, 2]
    assert sorted(id for _, ids in first + own + other for id in ids) == list(range(ROWS))
    assert client.notices == []


def test_epochs_that_ranks_break_out_of_a_step_apart_are_archived(client):
    for epoch in range(8):
        ahead, behind = (client.join(("p", "t", epoch), PAIR, rank_id=(n, 0)) for n in range(2))
        ahead.ask(), behind.ask()
        ahead.settle(ahead.begun[0], [0])
        ahead.leave(), behind.leave()
    assert active(client) == [4, 5, 6, 7]


@pytest.mark.parametrize("config", [ALONE, LOCKSTEP], ids=["no rank", "lockstep"])
def test_a_job_that_starts_over_without_a_state_passes_through_its_forgotten_epochs(
    monkeypatch, config
):
    def play(archived):
        monkeypatch.setattr(epochs, "MAX_ARCHIVED", archived)
        client = Driver().connect()
        client.put("p", [{"x": 0}] * ROWS)
        seen = [read(client, epoch, config=config) for epoch in range(10)]
        client.driver.compact(), client.driver.restart()
        seen += [read(client, epoch, config=config) for epoch in range(11)]
        client.put("p", [{"x": 0}] * 2)
        seen.append([(number, sorted(ids)) for number, ids in read(client, 1, config=config)])
        client.driver.check_replay()
        return seen, client.status().partitions["p"].tasks["t"].total

    seen, total = play(2)
    assert (seen, total) == play(100)
    assert seen[10:20] == [[]] * 10
    assert seen[-1] == [(3, [6, 7])]


@pytest.fixture
def saved(client, monkeypatch, request):
    """A state after the first step of epoch 1, which the controller has since forgotten.

    Epoch 0 stops early, unless a test gives its steps.
    """
    monkeypatch.setattr(epochs, "MAX_ARCHIVED", 2)
    read(client, 0, getattr(request, "param", 1)), read(client, 1, 1)
    state = position(client)
    client.expected = [read(client, epoch) for epoch in range(1, 10)]
    return state


def test_a_forgotten_epoch_repeats_no_row_and_starts_afresh_once_its_rows_are_gone(client, saved):
    with pytest.raises(ConfigError, match=r"epoch 1 of task 't'.* forgotten which rows it had"):
        read(client, 1)
    load(client, saved)
    with pytest.raises(ConfigError, match=r"epoch 0 .* forgotten"):
        read(client, 0)
    for epoch in range(1, 10):
        read(client, epoch)
    client.call(wire.Clear, "p")
    ids = client.put("p", [{"x": 0}] * 2)
    assert sorted(read(client, 1)[0][1]) == ids


@pytest.mark.parametrize("saved", [1, ROWS], ids=["unlike", "all finished"], indirect=True)
def test_a_state_of_a_forgotten_epoch_resumes_exactly_over_kept_rows(client, saved):
    load(client, saved)
    assert [read(client, epoch) for epoch in range(1, 10)] == client.expected


def test_a_state_of_a_forgotten_epoch_is_refused_once_a_row_has_left(client, saved):
    client.call(wire.Clear, "p", wire.pack_ids([0]))
    with pytest.raises(ConfigError, match="restore a checkpoint of the queue first"):
        load(client, saved)
    assert read(client, 5) == []


def test_large_records_are_forgotten_sooner(client, monkeypatch):
    monkeypatch.setattr(epochs, "_MAX_RUN_BYTES", 100)
    client.put("p", [{"x": 0}] * 100)
    for epoch in range(10):
        read(client, epoch, 1, replace(LOCKSTEP, batch_size=50), prefetch=0)
    archive = client.driver.machine.ledger.partitions["p"].archives["t"]
    assert 0 < sum(epoch.settled.lengths.nbytes for epoch in archive.epochs.values()) <= 100
    assert archive.forgotten == [0, min(archive.epochs)]


@pytest.mark.parametrize("seed", range(5))
def test_runs_of_ids_give_back_the_chosen_rows_and_no_later_one(seed):
    rng = np.random.default_rng(seed)
    ids = np.cumsum(rng.choice([1, 2, 70_000], 10 * seed))
    chosen = rng.random(len(ids)) < seed / 4
    runs = IdRuns.of(ids, chosen)
    assert runs.contains(ids).tolist() == chosen.tolist()
    assert not runs.contains(ids[-1:] + 1).any()
