"""Ways of using a stream in which a row could be lost or dropped without anybody hearing of it."""

import asyncio
import enum
import subprocess
import sys

import pytest
import torch

import tqasync


async def fill(tq, rows):
    await tq.put("p", {"x": list(range(rows))})
    await tq.seal("p")


def reader(tq, **options):
    return tq.stream("p", task="t", fields=["x"], batch_size=1, **options)


async def rest(tq, **options):
    return [int(batch["x"]) async for batch, _ in reader(tq, **options)]


async def test_leaving_early_under_ack_lag_keeps_the_batch_that_was_only_read_ahead(tq):
    await fill(tq, 4)
    async with reader(tq, ack_lag=1) as stream:
        for _ in range(3):
            await anext(stream)
    assert await rest(tq) == [2, 3]


async def test_a_dropped_stream_gives_back_the_step_that_ack_lag_held_and_says_so(tq, caplog):
    await fill(tq, 3)
    assert await rest(tq, ack_lag=1) == [0, 1, 2]
    assert await rest(tq) == [2]
    assert "with ack_lag, iterate inside `with`" in caplog.text


async def test_a_step_is_not_acked_when_a_write_that_it_waits_for_fails(tq):
    await fill(tq, 2)
    await tq.seal("out")
    stream = reader(tq)
    _, meta = await anext(stream)
    write = asyncio.create_task(tq.put("out", {"y": [1]}, consumes=meta))
    for waiter in (anext(stream), write):
        with pytest.raises(tqasync.Sealed):
            await waiter
    assert await rest(tq) == [0, 1]


async def test_a_step_that_was_begun_for_a_cancelled_wait_is_no_delivery(tq):
    await fill(tq, 1)
    async with reader(tq, max_deliveries=1) as stream:
        wait = asyncio.ensure_future(anext(stream))
        await asyncio.sleep(0)  # the request is sent, and its answer is yet to come
        wait.cancel()
        await asyncio.wait([wait])
        assert wait.cancelled()
    assert await rest(tq, max_deliveries=1) == [0]


def test_ctrl_c_as_a_batch_arrives_does_not_lose_it(monkeypatch):
    with tqasync.sync.open() as tq:
        tq.put("p", {"x": [0, 1, 2]})
        tq.seal("p")
        stream = reader(tq)
        seen = [int(next(stream)[0]["x"])]
        call = stream._thread.call

        def interrupted(work):
            call(work)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(stream._thread, "call", interrupted)
            with pytest.raises(KeyboardInterrupt):
                next(stream)
        assert seen + [int(batch["x"]) for batch, _ in stream] == [0, 1, 2]


async def test_a_stream_that_an_exception_has_left_does_not_pass_for_ended(tq):
    await fill(tq, 2)
    stream = reader(tq)
    with pytest.raises(ZeroDivisionError):
        async with stream:
            raise ZeroDivisionError
    with pytest.raises(tqasync.LeaseLost, match="left by an exception"):
        await anext(stream)
    with pytest.raises(tqasync.ConfigError, match="is closed"):
        await stream.__aenter__()


async def test_a_string_enum_names_the_same_partition_and_field_as_its_value(tq):
    Name = enum.Enum("Name", {"PARTITION": "p", "FIELD": "x"}, type=str)
    await tq.put(Name.PARTITION, {Name.FIELD: [7]})
    stream = tq.stream(Name.PARTITION, task="t", fields=[Name.FIELD], batch_size=1)
    _, meta = await anext(stream)
    await tq.update(meta, {"y": [8]})
    assert (await tq.get(await tq.find("p"))).to_dict() == {"x": 7, "y": 8}


async def test_sampler_options_need_strings_for_names(tq):
    with pytest.raises(tqasync.ConfigError, match="sampler_options"):
        reader(tq, sampler_options={0: 1})


async def test_pad_for_a_parent_pads_the_fields_within_it(tq):
    meta = await tq.put("p", {"obs": {"a": [[1], [2, 3]]}})
    assert (await tq.get(meta, pad={"obs": 0}))["obs", "a"].tolist() == [[1, 0], [2, 3]]


@pytest.mark.parametrize("order", [1, -1])
async def test_tensors_among_numbers_give_the_same_kind_in_any_order(tq, order):
    data = {"r": [torch.tensor(1.0), 0.0][::order], "ids": [torch.tensor([1, 2]), [3]][::order]}
    batch = await tq.get(await tq.put("p", data))
    assert batch["r"].tolist() == [1.0, 0.0][::order]
    assert [row.tolist() for row in batch["ids"].unbind()] == [[1, 2], [3]][::order]


async def test_breaking_out_of_a_connecting_stream_as_a_program_ends_is_quiet(tq):
    await fill(tq, 3)
    program = """if True:
        import asyncio, sys, tqasync
        async def main():
            async for _ in tqasync.stream(sys.argv[1], "p", task="t", fields=["x"], batch_size=1):
                break
        asyncio.run(main())
    """
    command = [sys.executable, "-c", program, tq.address]
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert await rest(tq) == [0, 1, 2]
