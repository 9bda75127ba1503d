"""A large request travels in fragments. Others pass it, and it is carried out once or never."""

import asyncio

import pytest
import torch

import tqasync
from tests.controller.driver import Driver
from tests.proxy import proxy_to
from tqasync import _wire as wire

ROWS = 70_000  # whose cells make three fragments


def before_sending(tq, kind, nth, action):
    """Call `action` just before the client sends its `nth` message of a kind."""
    channel, sent = tq._client.connection.channel, []
    send = channel.send

    def watched(messages, *limits):
        sent.extend(message for message in messages if type(message) is kind)
        if len(sent) == nth:
            channel.send = send
            action()
        send(messages, *limits)

    channel.send = watched


async def test_a_small_put_passes_a_large_one_and_a_cancelled_one_leaves_nothing():
    async with tqasync.open() as tq:
        small = []
        before_sending(
            tq,
            wire.Fragment,
            1,
            lambda: small.append(asyncio.create_task(tq.put("p", {"x": [-1]}))),
        )
        large = await tq.put("p", {"x": torch.arange(2 * ROWS)})
        assert ((await small[0]).ids, large.ids[0]) == ((0,), 1)

        putting = asyncio.create_task(tq.put("p", {"x": torch.arange(ROWS)}))
        before_sending(tq, wire.Fragment, 2, putting.cancel)
        with pytest.raises(asyncio.CancelledError):
            await putting
        await tq.clear(large)
        assert (await tq.find("p")).ids == (0,)
        assert (await tq.status()).bytes == 8


@pytest.mark.parametrize(
    ("kind", "nth", "losing"),
    [
        (wire.Fragment, 2, "requests"),
        (wire.Reassemble, 1, "requests"),
        (wire.Reassemble, 1, "replies"),
    ],
)
async def test_a_large_put_happens_once_across_a_restart(controller, kind, nth, losing):
    async with proxy_to(controller.address) as proxy, tqasync.connect(proxy.address) as tq:
        before_sending(tq, kind, nth, lambda: setattr(proxy, "losing", losing))
        putting = asyncio.create_task(tq.put("p", {"x": torch.arange(ROWS)}))
        await proxy.lost.wait()
        controller.restart()
        proxy.cut()
        assert (await putting).ids == tuple(range(ROWS))
        assert torch.equal((await tq.get(await tq.find("p")))["x"], torch.arange(ROWS))


async def test_large_requests_take_turns_and_a_small_one_passes_both():
    async with tqasync.open() as tq:
        connection, many = tq._client.connection, bytes(8 * 2 * ROWS)
        answered = []

        async def clear(name):
            await (await connection.send_rows(None, len(many), wire.Clear, name, many)).reply
            answered.append(name)

        both = asyncio.gather(clear("first"), clear("second"))
        await asyncio.sleep(0)
        assert connection.channel.backlog < len(many)
        await tq.status()
        assert not answered
        await both
        assert answered == ["first", "second"]


async def test_a_large_request_that_awaits_its_turn_notices_silence(controller, monkeypatch):
    monkeypatch.setattr("tqasync._client.connection.SLACK", 0.01)
    async with tqasync.connect(controller.address) as tq:
        send, many = tq._client.connection.send_rows, bytes(8 * 2 * ROWS)
        controller.freeze()
        first = asyncio.create_task(send(None, len(many), wire.Clear, "p", many))
        await asyncio.sleep(0)
        with pytest.raises(tqasync.Disconnected, match="does not answer"):
            await send(0.01, len(many), wire.Clear, "p", many)
        controller.thaw()
        await first


async def test_a_request_over_the_size_of_a_message_is_refused_before_any_fragment():
    async with tqasync.open(max_message_size="1MB") as tq:
        before_sending(tq, wire.Fragment, 1, pytest.fail)
        with pytest.raises(tqasync.ConfigError, match=r"takes 11\d{5} bytes.*max_message_size"):
            await tq.put("p", {"x": torch.arange(ROWS)})
        assert (await tq.put("p", {"x": [0]})).ids == (0,)


async def test_the_controller_holds_fragments_to_the_size_of_a_message():
    async with tqasync.open(max_message_size="4KB") as tq:
        request = tq._client.connection.request
        await request(None, wire.Fragment, 0, bytes(3000))
        with pytest.raises(tqasync.ConfigError, match="max_message_size"):
            await request(None, wire.Fragment, 3000, bytes(3000))


def test_fragments_that_make_no_request_are_refused():
    client = Driver().connect()
    client.call(wire.Fragment, 0, b"\xc1")
    with pytest.raises(tqasync.ConfigError, match="fragments cannot be read"):
        client.call(wire.Reassemble)
