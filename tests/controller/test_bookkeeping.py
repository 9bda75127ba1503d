"""The controller's own memory has a bound, which no program that could finish waits at for ever."""

import tracemalloc
from contextlib import AsyncExitStack

import pytest
import torch
from msgspec import msgpack
from msgspec.structs import replace

import tqasync
from tests.controller.driver import Driver
from tests.controller.test_sparse_fields import at_most
from tests.logs import capture_warnings
from tqasync import ConfigError, Full, Timeout
from tqasync import _wire as wire
from tqasync._controller.scheduling import step_size
from tqasync._controller.state import bookkeeping
from tqasync.samplers.group import WholeGroups
from tqasync.samplers.priority import Priority

BOUND = 1 << 17
"""The capacity, with nothing added. It takes two puts of `ROWS` and their bookkeeping."""

ROWS = 1200
TASK = ("p", "t", 0)


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(bookkeeping, "BASE", 0)
    return Driver(capacity=BOUND, samplers={"priority": Priority}).connect()


def start_put(client, partition="p", rows=ROWS, **how):
    """Start a put of one-byte rows, and return the list in which its reply will appear."""
    header, [blob], cells = client.store(partition, [{"x": 0}] * rows, **how)
    write = replace(header, nbytes=rows), [replace(blob, nbytes=rows)], cells
    replies = []
    client.send(wire.Write(client.driver.new_id(), *write), replies.append)
    return replies


def fill(client, partition="p", **how):
    """Put until a put waits or fails. Returns how many went in, and the last one's replies."""
    for count in range(100):
        replies = start_put(client, partition, **how)
        if not replies or isinstance(replies[0], wire.Failed):
            return count, replies
    raise AssertionError("nothing bounds these puts")


def take_step(stream):
    stream.ask()
    stream.settle(stream.begun[-1], sorted(stream.begun[-1].pending))


def test_a_put_waits_at_the_bound_until_an_ack_frees_rows(client):
    client.declare("p", tasks=("t",))
    stream = client.join(TASK, wire.TaskConfig(("x",), ROWS), prefetch=0)
    count, replies = fill(client)
    status = client.status().partitions["p"]
    assert (count, replies, client.notices) == (2, [], [])
    assert (status.bytes, status.capacity, status.blocked_puts) == (2 * ROWS, BOUND, 1)
    take_step(stream)
    assert [type(reply) for reply in replies] == [wire.Written]


def test_the_diagnosis_blames_the_partition_with_the_most_bookkeeping(client):
    client.put("heavy", [{"x": 0}] * ROWS)  # more bytes, and fewer rows
    client.declare("p", tasks=("t",))
    client.declare("heavy", tasks=("u",))
    stream = client.join(TASK, wire.TaskConfig(("x",), 1), prefetch=0)
    start_put(client, rows=ROWS + 100)
    fill(client)
    take_step(stream)
    client.driver.wait(10)
    status = client.status()
    assert status.partitions["p"].blocked_for == {"room for bookkeeping": 1}
    assert [str(finding) for finding in status.diagnosis] == [
        "task 't' is the slow stage in partition 'p': "
        "the producers of 'p' waited 100% of the last 10 s for room for bookkeeping"
    ]


def test_a_put_that_waits_for_an_absent_consumer_warns_at_once_and_goes_on_after_a_while(client):
    client.declare("p", tasks=("t",))
    _, replies = fill(client)
    [warning] = client.notices
    assert "of bookkeeping in partition 'p'" in warning
    assert "task 't' is declared and has no consumer" in warning
    client.driver.wait(29)
    assert not replies
    client.driver.wait(1)
    assert [type(reply) for reply in replies] == [wire.Written]

    count, replies = fill(client)
    client.driver.wait(1000)
    assert (count, replies) == (1, [])  # at twice the bound, since a trainer may yet come

    stream = client.join(TASK, wire.TaskConfig(("x",), ROWS), prefetch=0)
    for _ in range(5):
        take_step(stream)
    assert replies
    assert fill(client)[0] == 2


def test_a_group_waits_at_the_bound_as_a_put_does(client):
    client.declare("p", tasks=("t",))
    start_put(client, rows=ROWS), start_put(client, rows=ROWS)
    client.update("p", list(range(2 * ROWS)), [{"y": 0}] * 2 * ROWS)
    with pytest.raises(Timeout, match="of bookkeeping"):
        client.call(wire.OpenGroup, "p", "key", timeout=0)
    replies = []
    client.send(wire.OpenGroup(client.driver.new_id(), "p", "key"), replies.append)
    assert not replies
    client.driver.wait(30)
    assert [type(reply) for reply in replies] == [wire.GroupAdmitted]


@pytest.mark.parametrize("declared", [True, False], ids=["starved task", "kept rows"])
def test_where_no_ack_can_free_rows_puts_go_to_twice_the_bound_and_are_then_refused(
    client, declared
):
    if declared:
        client.declare("p", tasks=("t",))
        client.join(TASK, wire.TaskConfig(("x",), 100 * ROWS)).ask()
    count, [refusal] = fill(client)
    assert count == 4
    with pytest.raises(Full, match=r"bookkeeping.*No room will come: raise the queue's `capacity`"):
        raise refusal.failure.error()
    client.call(wire.Clear, "p")
    assert fill(client)[0] == 4


def test_a_backlog_stops_neither_a_small_partition_nor_work_under_way(client):
    client.declare("p", tasks=("t",))
    stream = client.join(TASK, wire.TaskConfig(("x",), 1), prefetch=0)
    fill(client)
    client.update("p", list(range(2 * ROWS)), [{"y": 0}] * 2 * ROWS)
    assert start_put(client, "metrics", rows=1)
    stream.ask()
    assert start_put(client, "out", consumes=stream.lease_ref(stream.begun[0], [0]))
    assert not start_put(client, "out")


def test_updates_stop_at_the_ceiling(client):
    ids = client.put("p", [{"x": 0}] * ROWS)

    def add_fields():
        for number in range(100):
            header, [blob], cells = client.store("p", [{f"f{number}": 0}] * ROWS, ids=ids)
            client.call(wire.Write, replace(header, nbytes=1), [replace(blob, nbytes=1)], cells)

    with pytest.raises(Full, match="Work under way may go up to 512 KB"):
        add_fields()
    assert len(client.status().partitions["p"].fields) == 25


def test_rows_of_no_bytes_are_bounded_too(client):
    header = wire.WriteHeader("p", 5000, 0, 0, {})
    client.call(wire.Write, header, [], bytearray())
    with pytest.raises(Full, match="No room will come"):
        client.call(wire.Write, header, [], bytearray())


def test_reservations_count_until_they_are_given_up(client):
    client.declare("p", tasks=("t",))
    header, replies = wire.WriteHeader("p", 3000, 1, 0, {}), []
    first = client.call(wire.Reserve, header)
    client.send(wire.Reserve(client.driver.new_id(), header), replies.append)
    assert not replies
    client.tell(wire.Cancel(first.id))
    assert [type(reply) for reply in replies] == [wire.Reserved]


def test_a_write_a_get_and_a_step_that_can_never_fit_are_refused_by_name(client):
    [refusal] = start_put(client, rows=10 * ROWS)
    with pytest.raises(Full, match="write of 12,000 rows of 1 field to partition 'p' needs"):
        raise refusal.failure.error()

    [id] = client.put("p", [{f"f{number}": 0 for number in range(100)}])
    client.call(wire.Seal, "p")
    with pytest.raises(ConfigError, match=r"get of 2,000 rows of 100 fields.*can never fit"):
        client.call(wire.Locate, "p", wire.pack_ids([id] * 2000), None)

    padded = client.join(TASK, wire.TaskConfig(("f0",), 1 << 22, tail="pad"))
    with pytest.raises(ConfigError, match=r"step of 4,194,304 rows.*lower `batch_size`"):
        raise padded.error
    stream = client.join(TASK, wire.TaskConfig(("f0",), 1 << 22))
    stream.ask()
    assert list(stream.begun[0].ids.values()) == [id]


@pytest.mark.parametrize(
    ("config", "text"),
    [
        (wire.TaskConfig(("x",), 1 << 22, sampler="priority", tail="drop"), 0),
        (wire.TaskConfig(("x",), 3000, tail="pad"), 0),
        (wire.TaskConfig(("x",), 100, sampler="priority"), 10_000),
        (wire.TaskConfig(("x",), 100, tail="pad"), 10_000),
    ],
    ids=["draws", "padding", "drawn tags", "padded tags"],
)
def test_a_step_of_too_many_repeats_is_refused_before_they_are_made(
    client, monkeypatch, config, text
):
    monkeypatch.setattr(step_size, "_FEW_DRAWS", 100)
    tags = [msgpack.encode({"priority": 1, "text": "a" * text})]
    client.call(wire.Write, *client.store("p", [{"x": 0}]), tags)
    client.call(wire.Seal, "p")
    with at_most(4 * BOUND):
        refused = client.join(TASK, config)
    with pytest.raises(ConfigError, match=f"step of {config.batch_size:,} rows.*can never fit"):
        raise refused.error
    options = {"max_times_sampled": 7}
    stream = client.join(
        TASK, wire.TaskConfig(("x",), 1 << 22, sampler="priority", sampler_options=options)
    )
    stream.ask()
    assert len(stream.begun[0].ids) == 7


def test_the_steps_of_a_replay_are_bounded_though_one_row_serves_them_all(client):
    header, blobs, cells = client.store("p", [{"x": 0}])
    client.call(wire.Write, header, blobs, cells, [msgpack.encode({"priority": 1})])
    config = wire.TaskConfig(("x",), 500, sampler="priority")
    stream = client.join(TASK, config, prefetch=1000, manual=True)
    assert len(stream.offers) == 2
    while not stream.asking:
        stream.ask(timeout=5)
    client.driver.wait(5)
    assert "8 unacked steps fill the controller's bookkeeping" in str(stream.refusals[0])
    stream.settle(stream.begun[0], range(500))
    stream.ask()
    assert len(stream.begun) == 9


@pytest.mark.parametrize("shape", ["plain", "keys and tags", "groups", "one row a put"])
def test_the_estimate_is_within_a_factor_of_two_of_the_memory_that_rows_take(shape):
    driver = Driver(samplers={"group": WholeGroups})
    client, machine = driver.connect(), driver.machine
    config = wire.TaskConfig(("x",), 1 << 20, sampler="group" if shape == "groups" else "fifo")
    client.put("p", [{"x": 0}]), client.call(wire.Clear, "p")
    client.join(TASK, config)
    rows, puts = (1, 500) if shape == "one row a put" else (1000, 4)
    writes, decoder = [], msgpack.Decoder(wire.Write)
    for put in range(puts):
        header, blobs, cells = client.store("p", [{"x": 0}] * rows)
        keys, tags = [f"{put}/{row}" for row in range(rows)], None
        if shape == "keys and tags":
            header, tags = replace(header, keys=keys), [msgpack.encode({"n": 1})] * rows
        elif shape == "groups":
            header = replace(header, grouping=wire.FixedGroups(keys[::4] * 4, 4))
        writes.append(msgpack.encode(wire.Write(driver.new_id(), header, blobs, cells, tags)))

    tracemalloc.start()
    for write in writes:
        machine.handle(client.session, decoder.decode(write))
        machine.run_until_idle()
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    ledger = machine.ledger
    assert ledger.partitions["p"].table.rows == rows * puts
    ledger.partitions["p"].estimate_bookkeeping()
    assert 0.5 < taken / (ledger.bookkeeping.held + bookkeeping.blobs_bytes(puts)) < 2
    client.call(wire.Delete, "p")
    assert ledger.bookkeeping.held == 0


async def test_a_small_queue_takes_its_whole_capacity_of_the_smallest_rows():
    async with tqasync.open(capacity="1MB") as tq:
        await tq.declare("p", tasks=["t"])
        for _ in range(4):
            await tq.put("p", {"x": torch.zeros(1 << 18, dtype=torch.bool)}, timeout=0)
        assert (await tq.status()).bytes == 1 << 20


async def test_a_feed_of_small_rows_waits_at_the_bound_and_says_so(monkeypatch):
    monkeypatch.setattr(bookkeeping, "BASE", 0)
    source = [{"x": number} for number in range(6000)]
    async with AsyncExitStack() as stack:
        warnings = stack.enter_context(capture_warnings())
        tq = await stack.enter_async_context(tqasync.open(capacity=2 * BOUND))
        feed = await stack.enter_async_context(tq.feed("p", source, tasks=["t"], batch_size=500))
        await warnings.next("of bookkeeping")
        with pytest.raises(Timeout, match=r"the feed of partition 'p'.* of bookkeeping"):
            await feed.wait(timeout=0)
        stream = tq.stream("p", task="t", fields=["x"], batch_size=700)
        assert [x async for batch, _ in stream for x in batch["x"].tolist()] == list(range(6000))
