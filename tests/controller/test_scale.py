"""Long work goes on between other requests, and is still all or nothing to those who look."""

import asyncio
from functools import partial

import pytest
import torch
from msgspec.structs import replace

import tqasync
from tests.controller.driver import CELL, Driver, snapshot
from tqasync import _wire as wire
from tqasync._controller.state.incremental_work import SLICE

MANY = 12 * SLICE
TASK = ("p", "t", 0)
A_TURN = 1e-3


def numbered(count, first=0):
    return [{"x": number} for number in range(first, first + count)]


def waiting(client, kind, *arguments):
    """The list in which the reply will appear."""
    replies = []
    client.send(kind(client.driver.new_id(), *arguments), replies.append)
    return replies


def iterations_until(driver, condition):
    for batch_id in range(1000):
        if condition():
            return batch_id
        driver.wait(A_TURN)
    raise AssertionError("it never happened")


def rows_of(lease, driver):
    return [row["x"] for row in driver.read(lease.offer.layout)]


@pytest.mark.parametrize("removal", [wire.Clear, wire.Delete])
def test_many_rows_go_at_once_and_their_room_comes_back_in_slices(removal):
    driver = Driver()
    client = driver.connect()
    client.put("p", numbered(MANY))

    assert not client.call(removal, "p").reclaimed
    reclaimed = waiting(client, wire.Reclaim, None, "p")
    assert client.call(wire.Find, "p").row_metadata.ids == b""
    new = client.put("p", numbered(2))
    assert not reclaimed

    assert iterations_until(driver, lambda: reclaimed) > 4
    assert wire.unpack_ids(client.call(wire.Find, "p").row_metadata.ids).tolist() == new
    assert client.status().bytes == 2 * CELL
    assert list(driver.storage.values()) == [[0, 1]]


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("restarts", [False, True])
def test_many_rows_that_are_cleared_by_id_go_at_once_and_so_do_their_keys(stride, restarts):
    driver = Driver()
    client = driver.connect()

    def put(rows):
        header, blobs, cells = client.store("p", rows)
        keyed = replace(header, keys=[f"{row['x']:05}" for row in rows])
        return client.call(wire.Write, keyed, blobs, cells).first

    put(numbered(MANY))
    client.put("p", [{"rare": 0}])
    cleared = range(MANY % stride, MANY + 1, stride)
    assert not client.call(wire.Clear, "p", wire.pack_ids(cleared)).reclaimed
    with pytest.raises(tqasync.NotFound):
        client.call(wire.Find, "p", [f"{MANY - 2:05}"])
    assert put(numbered(1, MANY - 2)) == MANY + 1
    if restarts:
        driver.restart()
    reclaimed = waiting(client, wire.Reclaim, None, "p")
    assert not reclaimed

    iterations_until(driver, lambda: reclaimed)
    left = [*sorted(set(range(MANY)) - set(cleared)), MANY + 1]
    assert wire.unpack_ids(client.call(wire.Find, "p").row_metadata.ids).tolist() == left
    found = client.call(wire.Find, "p", [f"{MANY - 2:05}"]).row_metadata
    assert wire.unpack_ids(found.ids).tolist() == [MANY + 1]
    values = sum(map(len, driver.storage.values()))
    assert values == (1 if stride == 1 else MANY + 1)
    assert client.status().bytes == CELL * values + 5 * len(left)


@pytest.mark.parametrize("rows", [2, 6 * SLICE])
def test_a_large_clear_holds_up_no_other_partition_that_was_just_cleared(rows):
    driver = Driver()
    client = driver.connect()
    client.put("large", numbered(4 * MANY))
    client.put("p", numbered(rows))
    stream = client.join(TASK, wire.TaskConfig(("x",), 2), prefetch=0)
    client.call(wire.Clear, "large")
    large = waiting(client, wire.Reclaim, None, "large")

    assert client.call(wire.Clear, "p").reclaimed == (rows == 2)
    own = waiting(client, wire.Reclaim, None, "p")
    client.put("p", numbered(2, -2))
    stream.ask()
    iterations_until(driver, lambda: own and stream.begun)
    assert rows_of(stream.begun[0], driver) == [-2, -1]
    assert not large
    iterations_until(driver, lambda: large)


@pytest.mark.parametrize("restart_after", [None, 0, 3])
@pytest.mark.parametrize("by_id", [False, True])
def test_a_stream_gets_no_row_of_a_clear_that_is_under_way(restart_after, by_id):
    driver = Driver()
    client = driver.connect()
    ids = client.put("p", numbered(MANY))
    stream = client.join(TASK, wire.TaskConfig(("x",), 2), prefetch=0)
    for cleared in (ids[:1:-1], ids[:2]) if by_id else [None]:
        client.call(wire.Clear, "p", cleared and wire.pack_ids(cleared))
    client.put("p", numbered(2, MANY))
    stream.ask()
    if restart_after is not None:
        for _ in range(restart_after):
            driver.wait(A_TURN)
        driver.restart()

    iterations_until(driver, lambda: stream.begun)
    assert rows_of(stream.begun[0], driver) == [MANY, MANY + 1]
    assert (stream.error, stream.refusals) == (None, [])


def test_a_put_waits_for_the_room_of_a_deleted_partition_and_is_not_refused():
    driver = Driver(capacity=CELL * (MANY + 1))
    client = driver.connect()
    client.put("old", numbered(MANY))
    client.declare("p", tasks=("t",))
    client.put("p", numbered(1))
    client.join(TASK, wire.TaskConfig(("x",), 4)).ask()
    client.call(wire.Delete, "old")
    written = waiting(client, wire.Write, *client.store("p", numbered(3)))
    iterations_until(driver, lambda: written)
    assert isinstance(written[0], wire.Written)


@pytest.mark.parametrize("sampler", ["fifo", "shuffle", "priority", "group"])
async def test_every_sampler_goes_on_with_the_rows_put_during_a_large_clear(sampler):
    def put(numbers):
        return tq.put(
            "p",
            {"x": torch.tensor(numbers)},
            keys=[str(number % MANY) for number in numbers],
            tags=[{"priority": 1.0}] * len(numbers),
            groups=[number % MANY // 2 for number in numbers],
            group_size=2,
        )

    options = {"shuffle": {"window": 4}, "priority": {"max_times_sampled": 1}}.get(sampler)
    how = {"task": "t", "fields": ["x"], "batch_size": 2, "sampler": sampler}
    how["sampler_options"] = options
    async with tqasync.open() as tq:
        await put(range(MANY))
        async with tq.stream("p", max_steps=1, **how) as stream:
            assert len([batch async for batch in stream]) == 1
        await asyncio.gather(tq.clear("p"), put(range(MANY, MANY + 4)))
        partition = (await tq.status()).partitions["p"]
        assert partition.rows == 4
        assert partition.bytes < 200
        await tq.seal("p")
        async with tq.stream("p", max_steps=2, **how) as stream:
            had = [number async for batch, _ in stream for number in batch["x"].tolist()]
        assert sorted(had) == list(range(MANY, MANY + 4))


def test_a_checkpoint_comes_in_small_pages_of_the_queue_as_it_was():
    driver = Driver()
    client = driver.connect()
    ids = client.put("p", numbered(3 * MANY))
    client.call(wire.Clear, "p", wire.pack_ids(ids[5::7]))
    iterations_until(driver, partial(bool, waiting(client, wire.Reclaim, None, "p")))
    client.join(TASK, wire.TaskConfig(("x",), 2), prefetch=0).leave()
    before, stored = snapshot(driver.machine.ledger), list(driver.storage)
    freeze = client.call(wire.BeginCheckpoint).id

    client.update("p", ids[-1:], numbered(1))
    client.call(wire.Clear, "p", wire.pack_ids(ids[-9:-1]))
    client.join(TASK, wire.TaskConfig(("x",), 2)).ask()
    pages = []
    while page := client.call(wire.ReadCheckpoint, freeze).page:
        pages.append(page)
        client.put("p", numbered(1))
    assert max(len(page.state) for page in pages) < 400_000
    assert [blob for page in pages for blob in page.blobs] == stored

    other, state = Driver(), b"".join(page.state for page in pages)
    sizes = [size for page in pages for size in page.sizes]
    other.machine.connect("restorer", "restorer/0")
    other.machine.handle("restorer", wire.Restore(1, state, sizes, stored))
    sent = other.machine.run_until_idle().messages
    assert sent == [("restorer", wire.Restored(0)), ("restorer", wire.Done(1))]
    assert snapshot(other.machine.ledger)[0]["p"][2:] == before[0]["p"][2:]


def test_the_pages_of_a_checkpoint_do_not_outlast_its_controller():
    driver = Driver()
    client = driver.connect()
    client.put("p", numbered(2))
    freeze = client.call(wire.BeginCheckpoint).id
    driver.restart()
    client.call(wire.BeginCheckpoint)
    with pytest.raises(tqasync.Disconnected, match="restarted during a checkpoint"):
        client.call(wire.ReadCheckpoint, freeze)


async def test_a_full_queue_refuses_no_put_while_rows_have_yet_to_reach_their_consumers():
    async def produce(name):
        for number in range(3):
            await tq.put(name, {"x": torch.full((1, 128), number)})
        await tq.seal(name)

    async def consume(name):
        async with tq.stream(name, task="t", fields=["x"], batch_size=1) as stream:
            return [int(batch["x"][0, 0]) async for batch, _ in stream]

    names = [f"p{number}" for number in range(20)]
    async with tqasync.open(capacity=1024) as tq:
        for name in names:
            await tq.declare(name, tasks=["t"])
        done = await asyncio.gather(*map(consume, names), *map(produce, names))
    assert done[: len(names)] == [[0, 1, 2]] * len(names)


def test_room_goes_to_the_first_waiting_put_that_it_fits():
    driver = Driver(capacity=4 * CELL)
    client = driver.connect()
    ids = client.put("kept", numbered(1)) + client.put("kept", numbered(3))
    large, small, later = (
        waiting(client, wire.Write, *client.store(name, numbered(rows)))
        for name, rows in (("a", 3), ("b", 1), ("c", 1))
    )
    client.call(wire.Clear, "kept", wire.pack_ids(ids[:1]))
    assert (len(large), len(small), len(later)) == (0, 1, 0)
    client.call(wire.Seal, "c")
    assert later[0].failure.kind == "Sealed"
    client.call(wire.Clear, "kept")
    assert isinstance(large[0], wire.Written)


def test_the_status_of_many_partitions_is_read_between_other_requests():
    driver = Driver()
    client = driver.connect()
    for number in range(100):
        client.put(f"p{number}", numbered(1))
    withdrawn = waiting(client, wire.GetStatus)
    client.tell(wire.Cancel(driver.new_id() - 1))
    reported = waiting(client, wire.GetStatus)
    for _ in range(4):
        driver.wait(A_TURN)
    client.call(wire.Delete, "p1")
    client.put("new", numbered(2))
    client.join(("p0", "t", 0), wire.TaskConfig(("y",), 2)).ask()
    assert not reported

    iterations_until(driver, lambda: reported)
    partitions = reported[0].status.partitions
    rows = {f"p{number}": 1 for number in range(100) if number != 1} | {"new": 2}
    assert {name: status.rows for name, status in partitions.items()} == rows
    assert partitions["p0"].tasks["t"].consumers == 1
    assert isinstance(withdrawn[0], wire.Failed)
