"""A feed and a task that wait for each other."""

import pytest

import tqasync


async def test_a_feed_and_a_task_that_wait_for_each_other_are_both_explained():
    async with tqasync.open(capacity="10KB") as tq:
        rows = [{"x": "x" * 3000}] * 10
        async with tq.feed("p", rows, tasks=["t", "absent"], batch_size=1):
            stream = tq.stream("p", task="t", fields=["x", "reward"], batch_size=1, timeout=0.02)
            message = ""
            while "task 'absent' is declared and has no consumer" not in message:
                with pytest.raises(tqasync.Timeout) as raised:
                    await anext(stream)
                message = str(raised.value)
            assert "lack 'reward'" in message
            assert "the feed of partition 'p'" in message
