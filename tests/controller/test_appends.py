"""Small appends are buffered and their advance is postponed, and no client can tell."""

import random

import numpy as np
import pytest
from msgspec import msgpack
from msgspec.structs import replace

from tests.controller.driver import CELL, Driver
from tqasync import _wire as wire
from tqasync._controller.state import table
from tqasync._controller.writes import postponement
from tqasync.samplers.fifo import Fifo

TASK = ("p", "t", 0)


def stored(client, partition, rows, **header):
    """A write that is ready to send, so that no other message need come before it."""
    plain, blobs, cells = client.store(partition, rows)
    return wire.Write(client.driver.new_id(), replace(plain, **header), blobs, cells)


def random_writes(rng, client, replies):
    """Send some writes in a row. Most are small appends to "p"."""
    writes = []
    for _ in range(rng.choice([1, 3, 12])):
        count, names = rng.choice([1, 1, 1, 2, 7]), rng.choice(["xy"] * 8 + ["yx", "x"])
        rows = [{name: rng.randrange(1000) for name in names} for _ in range(count)]
        keys = [f"key {key}" for key in rng.sample(range(200), count)]
        write = stored(client, rng.choice("pppq"), rows, keys=rng.choice([None, None, keys]))
        tags = [msgpack.encode({"n": rng.randrange(9)}) for _ in rows]
        header = replace(write.header, version=rng.choice([None, None, 3]))
        writes.append(replace(write, header=header, tags=rng.choice([None, tags]), timeout=0.5))
    for write in writes:
        client.send(write, replies.append)
        client.driver.machine.tick(client.driver.machine.clock.now + rng.choice([0, 0.01, 0.3]))
        yield


def play(seed):
    """All that a producer and its consumers see of a random job, in order."""
    rng, seen, streams = random.Random(seed), [], []
    driver = Driver(capacity=rng.choice([1 << 20, 150 * CELL]), warn_after=2.0)
    producer, consumer = driver.connect(), driver.connect()
    producer.declare("p", tasks=("t",))
    for partition in "pq":
        producer.put(partition, [{"x": 0, "y": 0}])
    sampler = rng.choice(["fifo", "fifo", "shuffle"])
    config = wire.TaskConfig(tuple(rng.choice(["x", "xy"])), rng.choice([4, 16]), sampler=sampler)
    for _ in range(50):
        stream = rng.choice(streams) if streams else None
        match rng.choice(["write", "write", "step", "step", "join", "look", "wait", "clear"]):
            case "write":
                for _ in random_writes(rng, producer, seen):
                    seen.append([(len(each.begun), len(each.offers)) for each in streams])
            case "step" if stream and not stream.asking:
                for lease in list(stream.leases.values()):
                    seen.append(driver.read(lease.offer.layout))
                    stream.settle(lease, lease.pending, release=rng.random() < 0.2)
                stream.ask()
            case "join" if len(streams) < 2:
                params = {"prefetch": rng.randrange(3), "max_wait": rng.choice([None, None, 0.2])}
                streams.append(consumer.join(TASK, config, **params))
            case "look":
                seen += [producer.status(), producer.call(wire.Find, rng.choice("pq"))]
            case "wait":
                driver.wait(rng.choice([0.1, 2.5]))
            case "clear":
                producer.call(wire.Clear, "q")
    driver.check_replay()
    return [*seen, producer.notices, consumer.notices, producer.status()]


@pytest.mark.parametrize("seed", range(25))
def test_a_job_sees_the_same_as_if_each_append_were_taken_in_at_once(monkeypatch, seed):
    seen = play(seed)
    monkeypatch.setattr(table, "_MAX_BUFFERED", 0)
    monkeypatch.setattr(postponement, "_MAX_ROWS", 0)
    for lazy, eager in zip(seen, play(seed), strict=True):
        assert lazy == eager


def test_lone_puts_reach_the_sampler_together_once_they_fill_a_step(monkeypatch):
    added, add = [], Fifo.add
    monkeypatch.setattr(Fifo, "add", lambda fifo, rows: (added.append(rows.ids), add(fifo, rows)))
    client = Driver().connect()
    client.put("p", [{"x": 0}])
    writes = [stored(client, "p", [{"x": number}]) for number in range(1, 8)]
    stream = client.join(TASK, wire.TaskConfig(("x",), 8))
    stream.ask()

    for write in writes:
        assert not stream.begun
        client.send(write, lambda written: None)
    assert [row["x"] for row in client.driver.read(stream.begun[0].offer.layout)] == [*range(8)]
    assert list(map(len, added)) == [1, 1, 6]


@pytest.mark.parametrize("compacts", [False, True])
def test_buffered_rows_outlast_a_restart(compacts):
    driver = Driver()
    client = driver.connect()
    client.put("p", [{"x": 0}])
    writes = [stored(client, "p", [{"x": n}], keys=[str(n)], version=n) for n in range(1, 4)]
    stream = client.join(TASK, wire.TaskConfig(("x",), 5))
    stream.ask()
    for write in writes:
        client.send(write, lambda written: None)
    if compacts:
        driver.compact()
    driver.restart()

    client.put("p", [{"x": 4}])
    offer = stream.begun[0].offer
    assert [row["x"] for row in driver.read(offer.layout)] == [0, 1, 2, 3, 4]
    assert offer.row_metadata.keys == [None, "1", "2", "3", None]
    assert offer.row_metadata.versions == [0, 1, 2, 3, 0]
    assert np.array_equal(wire.unpack_ids(offer.row_metadata.ids), range(5))
