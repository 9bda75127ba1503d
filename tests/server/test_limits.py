"""Past a limit comes a refusal that names it. Nothing is lost, and the queue goes on."""

import asyncio
import re
from pathlib import Path

import aiohttp
import pytest

import tqasync
from tests.server.raw import raw_client
from tqasync import ConfigError, Full, Rank
from tqasync import _wire as wire
from tqasync._limits import Limits
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._sizes import parse_size

HOW = {"task": "t", "fields": ["x"], "batch_size": 1}
SMALL = {
    "max_message_size": 4096,
    "max_rows": 4,
    "max_name_length": 8,
    "max_tag_size": 20,
    "max_tag_depth": 2,
    "max_ranks": 2,
    "max_prefetch": 3,
    "max_fields": 3,
    "max_partitions": 2,
}


def put(data=None, partition="p", **arguments):
    return lambda tq: tq.put(partition, data or {"x": [0]}, **arguments)


def stream(**arguments):
    async def first_batch(tq):
        async with tq.stream("p", **HOW | arguments) as batches:
            await anext(batches)

    return first_batch


@pytest.mark.parametrize(
    ("limit", "error", "within", "past"),
    [
        ("max_rows", ConfigError, put({"x": [0] * 4}), put({"x": [0] * 5})),
        ("max_rows", ConfigError, stream(batch_size=4, max_wait=0), stream(batch_size=5)),
        ("max_name_length", ConfigError, put(partition="n" * 8), put(partition="n" * 9)),
        ("max_name_length", ConfigError, put({"n" * 8: [0]}), put({"n" * 9: [0]})),
        ("max_name_length", ConfigError, put(keys=["n" * 8]), put(keys=["n" * 9])),
        ("max_name_length", ConfigError, put(), put(groups=["n" * 9], group_size=1)),
        ("max_name_length", ConfigError, stream(task="n" * 8), stream(task="n" * 9)),
        ("max_tag_size", ConfigError, put(tags=[{"t": "x" * 16}]), put(tags=[{"t": "x" * 17}])),
        (
            "max_tag_size",
            ConfigError,
            put(keys=["k"], tags=[{"a": "x" * 10}]),
            put(keys=["k"], tags=[{"b": "x" * 10}]),
        ),
        ("max_tag_depth", ConfigError, put(tags=[{"t": [1]}]), put(tags=[{"t": [{"u": 1}]}])),
        ("max_ranks", ConfigError, stream(rank=Rank(0, 2), max_wait=0), stream(rank=Rank(0, 3))),
        ("max_prefetch", ConfigError, stream(prefetch=3), stream(prefetch=4)),
        ("max_fields", Full, put({"y": [0], "z": [0]}), put({"w": [0]})),
        ("max_partitions", Full, put(partition="q"), put(partition="r")),
        ("max_message_size", ConfigError, put(), put(tags=[{"t": "x" * 5000}])),
    ],
)
async def test_a_call_past_a_limit_is_refused_by_name(limit, error, within, past):
    async with tqasync.open(capacity="1MB", **SMALL) as tq:
        await tq.put("p", {"x": [7]})
        await within(tq)
        before = await tq.status()
        with pytest.raises(error, match=f"has {limit}={SMALL[limit]}: .* or raise that setting"):
            await past(tq)
        after = await tq.status()
        assert (after.bytes, after.partitions.keys()) == (before.bytes, before.partitions.keys())
        assert (await tq.get((await tq.find("p"))[0]))["x"].tolist() == [7]


async def test_an_oversized_message_is_never_sent_and_costs_no_lease(tmp_path):
    async with tqasync.open(tmp_path, capacity="1MB", max_message_size="4KB") as tq:
        await tq.put("p", {"x": [7]})
        async with tq.stream("p", **HOW, ack="manual") as prompts:
            _, meta = await anext(prompts)
            with pytest.raises(ConfigError, match=r"a message takes \d+ bytes"):
                await tq.put("out", {"y": list(range(1000))}, consumes=meta)
            await tq.put("out", {"y": [1]}, consumes=meta)
        partitions = (await tq.status()).partitions
        assert (partitions["out"].rows, partitions["p"].tasks["t"].done) == (1, 1)


async def test_calls_that_together_exceed_the_message_size_all_pass():
    async with tqasync.open(capacity="64MB", max_message_size="40KB") as tq:
        await asyncio.gather(*(tq.put("p", tags=[{"t": "x" * 30_000}]) for _ in range(100)))
        assert len(await tq.find("p")) == 100


async def test_an_oversized_frame_or_body_is_turned_away():
    async with tqasync.open(capacity="1MB", max_message_size="4KB") as tq:
        async with raw_client(tq.address) as raw:
            await raw.send(wire.Discard(["x" * (1 << 20), "x" * 5000]))
            assert (await raw.socket.receive()).type is not aiohttp.WSMsgType.BINARY
        async with aiohttp.ClientSession() as session:
            with pytest.raises(ConfigError, match="max_message_size=4096"):
                async with http.post(session, Address.parse(tq.address), "/blobs/get", bytes(5000)):
                    pass
        assert len(await tq.put("p", {"x": [1]})) == 1


async def test_a_client_too_many_is_refused_until_another_leaves():
    async with tqasync.open(capacity="1MB", max_connections=2) as tq:
        async with tqasync.connect(tq.address):
            with pytest.raises(Full, match=r"too many clients .* max_connections=2"):
                await tqasync.connect(tq.address)
        async with tqasync.connect(tq.address) as next_one:
            assert len(await next_one.put("p", {"x": [1]})) == 1


async def test_a_client_with_too_many_calls_can_still_finish_its_work():
    async with tqasync.open(capacity="1MB", max_requests=2) as tq:
        meta = await tq.put("p", {"x": [1]})
        waits = [asyncio.create_task(tq.wait_version("p", 1)) for _ in range(2)]
        await asyncio.sleep(0)
        with pytest.raises(Full, match=r"too many calls under way.* max_requests=2"):
            await tq.put("p", {"x": [2]})
        await tq.update(meta, {"y": [3]})
        await stream()(tq)
        await tq.set_version("p", 1)
        assert await asyncio.gather(*waits) == [1, 1]
        assert (await tq.get(await tq.find("p"))).to_dict() == {"x": 1, "y": 3}


async def test_the_controller_counts_waiting_calls_for_itself():
    async with tqasync.open(capacity="1MB", max_requests=2) as tq, raw_client(tq.address) as raw:
        await raw.send(*(wire.WaitVersion(id, "p", 1) for id in (1, 2, 3)))
        refusal = await raw.receive()
        assert (refusal.id, refusal.failure.kind) == (3, "Full")


async def test_large_answers_stop_until_a_client_has_read_the_last():
    async with (
        tqasync.open(capacity="1MB", max_backlog="25KB") as tq,
        raw_client(tq.address) as raw,
    ):
        await tq.put("p", tags=[{"t": "x" * 10_000}])
        await raw.send(*(wire.Find(id, "p") for id in range(10)))
        replies = [await raw.receive() for _ in range(10)]
        assert [type(reply) for reply in replies] == [wire.Found] * 3 + [wire.Failed] * 7
        assert "max_backlog=25600" in replies[-1].failure.message
        assert isinstance(await raw.call(wire.Find(10, "p")), wire.Found)


async def test_a_client_that_asks_and_never_reads_is_dropped_and_its_rows_go_on():
    async with (
        tqasync.open(capacity="1MB", max_backlog=100, max_requests=5, grace=600) as tq,
        raw_client(tq.address) as raw,
    ):
        await tq.put("p", {"x": [7]}, tags=[{"t": "x" * 200}])
        task = ("p", "t", 0)
        await raw.call(wire.Join(1, "s", task, wire.TaskConfig(("x",), 1), wire.ConsumerParams()))
        assert isinstance(await raw.call(wire.Next(2, task, "s")), wire.Begin)
        await raw.send(*(wire.Find(id, "p") for id in range(3, 20)))
        batch, _ = await anext(tq.stream("p", **HOW))
        assert batch["x"].tolist() == [7]


async def test_a_client_whose_socket_is_full_holds_up_neither_others_nor_the_end():
    tq = await tqasync.open(capacity="64MB")
    async with raw_client(tq.address) as raw:
        await tq.put("p", tags=[{"t": "x" * 1_000_000}] * 8)
        await raw.send(*(wire.Find(id, "p") for id in range(6)), wire.SetVersion(6, "p", 1))
        assert await tq.wait_version("p", 1) == 1
        assert (await tq.get(await tq.put("q", {"x": [1]})))["x"].tolist() == [1]
        await tq.aclose()


def test_the_table_states_every_limit_with_its_default():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    rows = re.findall(r"^\| `(max_\w+)` \| ([^|]+) \|", page, re.MULTILINE)
    assert Limits(**{name: parse_size(text.replace(",", "")) for name, text in rows}) == Limits()
    assert [name for name, _ in rows] == list(Limits.__struct_fields__)
