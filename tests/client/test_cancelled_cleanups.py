"""A cleanup goes on when its caller is cancelled, and may then fail without a word."""

import asyncio
import gc

import pytest

import tqasync
from tests.proxy import proxy_to


async def test_a_cancelled_exit_from_a_group_logs_no_error(tq, caplog):
    async with proxy_to(tq.address) as proxy, tqasync.connect(proxy.address) as client:

        async def roll_out():
            async with client.group("p", "g"):
                await tq.seal("p")  # so that completing the group is refused
                proxy.losing = "replies"

        rollout = asyncio.create_task(roll_out())
        await proxy.lost.wait()
        rollout.cancel()
        proxy.cut()
        with pytest.raises(asyncio.CancelledError):
            await rollout
    del rollout
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_a_second_cancel_frees_an_exit_that_a_silent_controller_holds_up(tq):
    async with proxy_to(tq.address) as proxy, tqasync.connect(proxy.address) as client:

        async def roll_out():
            async with client.group("p", "g"):
                proxy.losing = "replies"

        rollout = asyncio.create_task(roll_out())
        await proxy.lost.wait()
        rollout.cancel()
        await tq.status()  # long enough for the first to arrive
        assert not rollout.done()
        rollout.cancel()
        with pytest.raises(asyncio.CancelledError):
            await rollout
        proxy.cut()
