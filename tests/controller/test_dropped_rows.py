"""Dropped rows outlast any restart, stay within every bound, and change no put's outcome."""

import random
from functools import partial

import pytest

from tests.controller.driver import CELL, Driver
from tqasync import Error
from tqasync import _wire as wire
from tqasync._controller.state.incremental_work import SLICE

CAPACITY = 24 * CELL
TASK = ("p", "t", 0)


def start(keep_dropped, capacity=CAPACITY):
    driver = Driver(capacity=capacity)
    client = driver.connect()
    client.declare("p", tasks=("t",), keep_dropped=keep_dropped)
    config = wire.TaskConfig(fields=("x",), batch_size=1, max_deliveries=1)
    return driver, client, client.join(TASK, config, manual=True, prefetch=0)


def settle_next(stream, *, release):
    """Ack or drop the next row, and give its id. None if there is no row."""
    if not (stream.leases or stream.asking):
        stream.ask()
    for lease in stream.leases.values():
        stream.settle(lease, [0], release=release)
        return lease.ids[0]
    return None


def dropped(client):
    """The values of each dropped row, by id."""
    ids = client.call(wire.Find, "p", dropped=True).row_metadata.ids
    if not ids:
        return {}
    located = client.call(wire.Locate, "p", ids)
    rows = client.driver.read(located.layout)
    client.tell(wire.Cancel(located.id))
    return dict(zip(wire.unpack_ids(ids).tolist(), rows, strict=True))


def try_put(client, partition, rows):
    """The ids of the rows, or None if they would have to wait."""
    try:
        first = client.call(wire.Write, *client.store(partition, rows), timeout=0).first
    except Error:
        return None
    return list(range(first, first + len(rows)))


@pytest.mark.parametrize("seed", range(6))
def test_any_history_goes_as_it_would_without_dropped_rows(seed):
    rng, values, drops, seen = random.Random(seed), {}, [], 0
    (driver, client, stream), (plain, plain_client, plain_stream) = start(5), start(None)
    for turn in range(120):
        action = rng.choice(["put", "put", "other", "restart", "compact", *["settle"] * 6])
        if action in ("put", "other"):
            rows = [{"x": (turn, row)} for row in range(rng.randint(1, 8))]
            put = partial(try_put, partition="p" if action == "put" else "q", rows=rows)
            ids = put(client)
            assert ids == put(plain_client)
            values |= dict(zip(ids or (), rows, strict=False))
            for each in (client, plain_client):
                each.call(wire.Clear, "q")
        elif action == "settle":
            release = rng.random() < 0.5
            id = settle_next(stream, release=release)
            assert id == settle_next(plain_stream, release=release)
            drops += [id] if release and id is not None else []
        else:
            before = dropped(client)
            getattr(driver, action)()
            assert dropped(client) == before
        kept, usage = dropped(client), driver.machine.ledger.usage
        assert kept == {id: values[id] for id in drops[len(drops) - len(kept) :]}
        assert len(kept) <= 5
        assert usage.held == plain.machine.ledger.usage.held
        assert usage.stored == CELL * sum(map(len, driver.storage.values())) <= CAPACITY
        seen += len(kept)
    assert seen


def test_dropped_rows_give_way_at_the_bound_on_bookkeeping():
    driver, client, stream = start(1000, capacity=1 << 20)
    bookkeeping = driver.machine.ledger.bookkeeping
    bookkeeping.bound = 20_000
    ids = client.put("p", [{"x": row} for row in range(100)])
    for _ in ids:
        settle_next(stream, release=True)
    kept = list(dropped(client))
    assert kept == ids[-len(kept) :]
    assert bookkeeping.bound / 2 < bookkeeping.dropped <= bookkeeping.bound
    assert try_put(client, "q", [{"x": row} for row in range(300)])
    assert 0 < len(dropped(client)) < len(kept)


def test_a_reader_keeps_the_bytes_of_a_row_that_gives_way():
    driver, client, stream = start(5)
    ids = client.put("p", [{"x": 7}])
    settle_next(stream, release=True)
    located = client.call(wire.Locate, "p", wire.pack_ids(ids))
    assert try_put(client, "q", [{"x": 0}] * 24)
    assert (dropped(client), driver.read(located.layout)) == ({}, [{"x": 7}])
    client.tell(wire.Cancel(located.id))
    assert driver.machine.ledger.usage.stored == CAPACITY


def test_a_checkpoint_forgets_dropped_rows_that_are_lost():
    driver, client, stream = start(5)
    client.put("p", [{"x": 7}])
    settle_next(stream, release=True)
    driver.machine.set_units({}, own=["another unit"])
    assert client.call(wire.Find, "p", lost=True, dropped=True).drops
    client.call(wire.BeginCheckpoint)
    assert (dropped(client), driver.storage) == ({}, {})


def put_stale(client, partition, rows):
    """Put rows and have them dropped at once, as stale. Gives their ids."""
    ids = client.put(partition, rows)
    version = client.driver.machine.ledger.partitions[partition].version
    client.call(wire.SetVersion, partition, version + 1)
    return ids


def keep(client, partition, limit):
    client.declare(partition, tasks=("t",), keep_dropped=limit, max_staleness=0)
    client.join((partition, "t", 0), wire.TaskConfig(fields=("x",), batch_size=1), prefetch=0)


def test_rows_with_rare_fields_keep_their_values_as_others_come_and_go():
    driver = Driver()
    client, expected = driver.connect(), {}
    keep(client, "p", 3000)
    for turn, count in enumerate([2900, 5, 7, 2000, 3, 1500, 4]):
        rows = [{"x": row} | {f"f{turn}.{n}": (n, row) for n in range(3)} for row in range(count)]
        expected[turn] = put_stale(client, "p", rows)[-1], rows[-1]
        driver.compact()
        if turn % 3 == 2:
            driver.restart()
        for id, row in list(expected.values())[-3:]:
            located = client.call(wire.Locate, "p", wire.pack_ids([id]))
            assert driver.read(located.layout) == [row]
            client.tell(wire.Cancel(located.id))
    assert len(dropped(client)) == 3000


@pytest.mark.parametrize("by_ids", [False, True])
def test_a_clear_frees_dropped_rows_in_slices_and_they_give_way_first(by_ids):
    many = 8 * SLICE
    driver = Driver(capacity=(many + 1) * CELL)
    client, ledger = driver.connect(), driver.machine.ledger
    keep(client, "p", 1)
    keep(client, "q", many)
    [id] = put_stale(client, "p", [{"x": 7}])
    ids = put_stale(client, "q", [{"x": row} for row in range(many)])
    put = client.store("r", [{"x": 0}])
    client.call(wire.Clear, "q", wire.pack_ids(ids) if by_ids else None)
    assert "q" in ledger.pending_work
    assert not client.call(wire.Find, "q", dropped=True).drops
    client.call(wire.Write, *put)
    assert dropped(client) == {id: {"x": 7}}
    assert ledger.usage.stored == 2 * CELL == CELL * len(driver.storage)
