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


async def test_a_request_in_fragments_is_held_to_the_size_of_a_message():
    async with tqasync.open(max_message_size="1MB") as tq:
        with pytest.raises(tqasync.ConfigError, match="max_message_size"):
            await tq.put("p", {"x": torch.arange(ROWS)})
        assert (await tq.put("p", {"x": [0]})).ids == (0,)


def test_fragments_that_make_no_request_are_refused():
    client = Driver().connect()
    client.call(wire.Fragment, 0, b"\xc1")
    with pytest.raises(tqasync.ConfigError, match="fragments cannot be read"):
        client.call(wire.Reassemble)
