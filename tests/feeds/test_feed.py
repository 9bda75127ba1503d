"""`Queue.feed`: order, backpressure, shared pools, and failures."""

import asyncio
import sys
import threading
from copy import copy

import pytest
import torch

import tqasync
from tests.client.forked import child, is_running, say_and_hang
from tests.feeds import pieces
from tests.feeds.pieces import drain, numbers, read
from tqasync import Collocated, Processes


async def aiterate(rows):
    for row in rows:
        await asyncio.sleep(0)
        yield row


@pytest.mark.parametrize("kind", [list, iter, aiterate])
@pytest.mark.parametrize("count", [0, 1, 130])
async def test_a_feed_fills_its_partition_and_seals_it(tq, kind, count):
    async with tq.feed("p", kind(numbers(count))) as feed:
        await feed.wait()
        assert feed.total == (count if kind is list else None)
    assert await drain(read(tq)) == list(range(count))


async def test_an_async_transform_runs_on_the_callers_loop_and_keeps_the_order(tq):
    loop, overtaken = asyncio.get_running_loop(), asyncio.Event()

    async def transform(columns):
        assert asyncio.get_running_loop() is loop
        if columns["n"] == [0]:
            await overtaken.wait()
        elif columns["n"] == [3]:
            overtaken.set()
        return columns

    async with tq.feed("p", numbers(9), batch_size=1, transform=transform, workers=Collocated(4)):
        assert await drain(read(tq)) == list(range(9))


async def test_an_unordered_feed_does_not_wait_for_a_slow_batch(tq):
    release = threading.Event()
    feed = tq.feed(
        "p", numbers(30), batch_size=10, ordered=False, workers=Collocated(2),
        transform=lambda columns: pieces.hang_at_10(release, columns),
    )  # fmt: skip
    async with feed:
        first = await drain(read(tq, batch_size=10, max_steps=2))
        release.set()
        assert sorted(first) == [*range(10), *range(20, 30)]
        assert await drain(read(tq)) == list(range(10, 20))


@pytest.mark.parametrize("width", [1000, 300_000], ids=["small", "reserving"])
async def test_the_next_batch_never_waits_for_room_behind_later_ones(tq, width):
    await tq.declare("p", tasks=["t"], capacity=int(1.5 * width))
    later = {n: asyncio.Event() for n in range(12)}

    async def transform(columns):
        (n,) = columns["n"]
        later[n].set()
        if n % 4 == 0:
            await later[n + 3].wait()
        return columns

    rows = numbers(12, width)
    async with tq.feed("p", rows, batch_size=1, transform=transform, workers=Collocated(4)):
        assert await drain(read(tq, batch_size=1)) == list(range(12))


async def test_a_feed_stays_a_buffer_ahead_and_says_why_it_waits(tq):
    workers = Processes(1, buffer_size=40_000)
    feed = tq.feed("p", numbers(400, 1000), tasks=["t"], batch_size=10, workers=workers)
    async with feed, read(tq, batch_size=10) as stream:
        async for _ in stream:
            assert (await tq.status()).bytes <= 40_000
    async with tq.feed("q", numbers(400, 1000), tasks=["t", "u"], batch_size=10, workers=workers):
        why = "has filled its buffer of 39.06 KB.*task 'u' is declared and has no consumer"
        stream = read(tq, "q", batch_size=10)
        assert len([await anext(stream) for _ in range(3)]) == 3
        await stream.aclose()
        with pytest.raises(tqasync.Timeout, match=why):
            await drain(read(tq, "q", batch_size=10, timeout=0.5))


async def test_a_step_larger_than_the_buffer_still_forms(tq):
    workers = Processes(1, buffer_size=2000)
    async with tq.feed("p", numbers(90, 1000), tasks=["t"], batch_size=3, workers=workers):
        assert await drain(read(tq, batch_size=40)) == list(range(90))


async def test_a_wait_for_a_stalled_source_says_so(tq):
    async def stalled():
        await asyncio.Event().wait()
        yield {}

    async with tq.feed("p", stalled()) as feed:
        why = "waits for its source or its transform to give batch 0"
        with pytest.raises(tqasync.Timeout, match=why):
            await feed.wait(timeout=0)
        with pytest.raises(tqasync.Timeout, match=why):
            await drain(read(tq, timeout=0))


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_iterable_that_passes_the_timeout_fails(tq, is_async):
    release = threading.Event()

    async def stalled():
        yield await asyncio.Event().wait()

    source = stalled() if is_async else iter(release.wait, True)
    async with tq.feed("p", source, timeout=0.01):
        with pytest.raises(tqasync.ProducerFailed, match=r"give a batch within timeout=0\.01"):
            await drain(read(tq))
    release.set()


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_transform_may_change_its_input_and_refill_its_output(tq, is_async):
    rows = [{"ids": [n], "x": torch.tensor([n])} for n in range(20)]
    output = torch.zeros(1, dtype=torch.int64)

    def in_place(columns):
        (ids,), (x,) = columns["ids"], columns["x"]
        ids.append(100)
        return {"n": output.copy_(x.add_(sum(ids)))}

    async def awaited(columns):
        return in_place(columns)

    async with tq.feed("p", rows, batch_size=1, epochs=2, transform=[in_place, awaited][is_async]):
        assert await drain(read(tq)) == [*range(100, 140, 2)] * 2


async def test_feeding_goes_on_while_its_owners_loop_is_blocked(tq):
    dataset = tqasync.StreamingDataset(tq.address, "p", task="t", fields=["n"], batch_size=50)
    async with tq.feed("p", numbers(200), tasks=["t"], batch_size=4):
        assert [n for batch, _ in dataset for n in batch["n"].tolist()] == list(range(200))


async def test_the_order_is_a_function_of_seed_and_epoch(tq):
    async def order(name, **arguments):
        async with tq.feed(name, numbers(50), shuffle=True, **arguments):
            return await drain(read(tq, name))

    two = await order("a", epochs=2, batch_size=8)
    assert two[:50] == await order("b", batch_size=3) != two[50:]
    assert await order("c", seed=1) not in (two[:50], two[50:])


async def test_a_feed_without_an_end_goes_on_and_an_empty_one_ends(tq):
    async with tq.feed("p", numbers(3), tasks=["t"], epochs=None):
        assert await drain(read(tq, batch_size=5, max_steps=2)) == [0, 1, 2] * 3 + [0]
    async with tq.feed("q", [], epochs=None):
        assert await drain(read(tq, "q")) == []


async def test_callers_with_one_key_share_one_pool(tq):
    calls = []

    def transform(columns):
        calls.append(columns["n"][0])
        return columns

    arguments = {"batch_size": 10, "transform": transform, "key": "k"}
    async with tqasync.connect(tq.address) as other, tq.feed("p", numbers(30), **arguments):
        async with other.feed("p", numbers(30), **arguments) as second:
            await second.wait()
        async with other.feed("p", numbers(30), **arguments):  # a latecomer
            assert await drain(read(other)) == list(range(30))
        with pytest.raises(tqasync.ConfigError, match="rows=30, not 31"):
            await other.feed("p", numbers(31), **arguments).__aenter__()
    assert calls == [0, 10, 20]


async def test_when_the_owner_leaves_the_others_raise_and_a_successor_resumes(tq):
    arguments = {"tasks": ["t"], "batch_size": 5, "key": "k"}
    arguments["workers"] = Processes(1, buffer_size=10_000)
    rows, seen = numbers(100, 1000), []
    async with tqasync.connect(tq.address) as other:
        owner = await tq.feed("p", rows, **arguments).__aenter__()
        async with other.feed("p", rows, **arguments) as guest:
            stream = read(other, batch_size=5)
            seen += (await anext(stream))[0]["n"].tolist()
            await owner.aclose()
            with pytest.raises(tqasync.ProducerFailed, match="left it before batch"):
                await guest.wait()
            with pytest.raises(tqasync.ProducerFailed, match="left it before batch"):  # noqa: PT012
                async for batch, _ in stream:
                    seen += batch["n"].tolist()
        async with other.feed("p", rows, **arguments):
            assert seen + await drain(read(other)) == list(range(100))


def own_a_feed(pipe, address):
    with tqasync.sync.connect(address) as tq:
        rows, workers = numbers(1000, 1000), Processes(1, buffer_size=10_000)
        with tq.feed(
            "p", rows, tasks=["t"], batch_size=7, transform=pieces.with_pid, workers=workers
        ):
            say_and_hang(pipe, "open")


async def test_a_killed_owner_fails_the_consumers_and_takes_its_workers_along(tq):
    with child(own_a_feed, tq.address) as owner:
        owner.hear()
        stream = read(tq, fields=["n", "pid"])
        worker = int((await anext(stream))[0]["pid"][0])
    with pytest.raises(tqasync.ProducerFailed, match="died or lost its connection"):
        await drain(stream)
    while is_running(worker):  # noqa: ASYNC110 - no event tells of a grandchild's end
        await asyncio.sleep(0.01)


async def test_two_feeds_of_one_partition_need_declared_producers(tq):
    await tq.declare("p", producers=2)
    async with tq.feed("p", numbers(3)), tq.feed("p", [{"n": 7}]):
        assert sorted(await drain(read(tq))) == [0, 1, 2, 7]
    with pytest.raises(tqasync.Sealed, match="cannot be fed"):
        await tq.feed("p", numbers(3)).__aenter__()
    async with tq.feed("q", numbers(3), tasks=["t"], epochs=None):
        with pytest.raises(tqasync.ConfigError, match="already has a feed"):
            await tq.feed("q", numbers(3)).__aenter__()


def broken_source():
    yield {"n": 0}
    raise OSError("the disk is gone")


class Unbuildable:
    def __init__(self, worker_id, device):
        raise MemoryError("no room for the model")


async def cancelling(columns):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("source", "transform", "message"),
    [
        (broken_source, None, "(?s)source of partition 'p' failed.*in broken_source"),
        (lambda: aiterate(broken_source()), None, "OSError: the disk is gone"),
        (lambda: numbers(3), Unbuildable, "building the transform.*no room for the model"),
        (lambda: numbers(3), lambda columns: next(iter(())), "StopIteration"),
        (lambda: numbers(3), lambda columns: sys.exit(3), "SystemExit"),
        (lambda: numbers(3), cancelling, "CancelledError"),
        (lambda: numbers(3), lambda columns: None, "the transform returned None"),
        (lambda: numbers(3), lambda columns: [1, 2], "must be a TensorDict or a mapping"),
        (lambda: numbers(3), lambda data: {"n": torch.zeros(1, data["n"][0])}, "SchemaError"),
    ],
)
async def test_a_failure_is_never_taken_for_the_end(tq, source, transform, message):
    async with tq.feed("p", source(), batch_size=1, transform=transform):
        with pytest.raises(tqasync.ProducerFailed, match=message):
            await drain(read(tq))


async def test_deleting_the_partition_ends_its_feed(tq):
    async with tq.feed("p", numbers(10), tasks=["t"], epochs=None) as feed:
        await anext(read(tq))
        await tq.delete("p")
        with pytest.raises(tqasync.NotFound):
            await feed.wait()
    assert (await tq.status()).partitions == {}


async def test_closing_the_queue_stops_its_feeds(left_running):
    async with tqasync.open() as tq:
        feed = tq.feed("p", numbers(10), tasks=["t"], epochs=None, workers=Processes(1))
        await feed.__aenter__()
        await anext(read(tq))
    assert left_running() == []


async def test_rows_keep_their_sources_tags(tq, caplog):
    blend = tqasync.Blend([numbers(4), numbers(4)])
    async with tq.feed("p", blend, transform=pieces.with_pid) as feed:
        await feed.wait()
    assert [tags["source"] for tags in (await tq.find("p")).tags] == [0, 1] * 4
    async with tq.feed("q", blend, transform=lambda columns: {"n": columns["n"][:3]}) as feed:
        await feed.wait()
    assert "lose their source's tags" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"tasks": "t"}, "tasks must be a list"),
        ({"workers": 2}, "workers must be Collocated"),
        ({"transform": "tokenize"}, "transform must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"epochs": 2, "source": iter([])}, "gives its rows only once"),
        ({"source": 5}, "is not a source"),
        ({"timeout": -1}, "timeout must be"),
    ],
)
async def test_bad_arguments_are_refused_before_anything_starts(tq, arguments, message):
    with pytest.raises(tqasync.ConfigError, match=message):
        await tq.feed("p", **{"source": []} | arguments).__aenter__()
    assert (await tq.status()).partitions == {}


class Restarting:
    def __iter__(self):
        return iter(numbers(2))


@pytest.mark.parametrize(
    ("mistake", "advice", "remedy", "rows"),
    [
        ({"source": iter([])}, "give a list", {"source": numbers(2)}, [0, 1] * 2),
        ({"source": iter([])}, "__iter__ starts again", {"source": Restarting()}, [0, 1] * 2),
        ({"source": [5]}, "a row must be a dict", {"source": [{"n": 5}]}, [5] * 2),
        ({"transform": lambda _: None}, "return its columns", {"transform": copy}, [0, 1] * 2),
        ({"transform": lambda _: None}, "or {} for no rows", {"transform": lambda _: {}}, []),
    ],
)
async def test_the_advice_of_a_refusal_works(tq, mistake, advice, remedy, rows):
    async def feed(partition, changes):
        async with tq.feed(partition, **{"source": numbers(2), "epochs": 2} | changes):
            return await drain(read(tq, partition))

    with pytest.raises(tqasync.Error, match=advice):
        await feed("p", mistake)
    assert await feed("q", remedy) == rows


def test_a_feed_works_without_await():
    with tqasync.sync.open() as tq, tq.feed("p", aiterate(numbers(20)), tasks=["t"]) as feed:
        assert [n for batch, _ in read(tq) for n in batch["n"].tolist()] == list(range(20))
        feed.wait()
