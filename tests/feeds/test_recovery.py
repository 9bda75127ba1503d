"""Feeds and shards across a checkpoint, and across a restart of the controller."""

import pytest

import tqasync
from tests.durable.controllers import restartable
from tests.feeds.pieces import drain, numbers, read
from tqasync import Processes


@pytest.mark.parametrize("ordered", [True, False])
async def test_a_feed_goes_on_from_a_checkpoint(tq, tmp_path, ordered):
    def feed(queue):
        workers = Processes(2, buffer_size=8000)
        rows = numbers(60, 1000)
        return queue.feed("p", rows, tasks=["t"], batch_size=2, workers=workers, ordered=ordered)

    async with feed(tq):
        async with read(tq, max_steps=2) as stream:
            before = await drain(stream)
        await tq.checkpoint(tmp_path / "saved")
    async with tqasync.open(restore=tmp_path / "saved") as restored:
        with pytest.raises(tqasync.Timeout, match="goes on once `feed` is called again"):
            async with read(restored, batch_size=100, timeout=0) as stream:
                await drain(stream)
        async with feed(restored):
            rows = before + await drain(read(restored))
    assert (rows if ordered else sorted(rows)) == list(range(60))


async def test_a_checkpoint_leaves_passes_out(tq, tmp_path):
    manager = tqasync.DatasetManager(tq, {"d": numbers(200)})
    async with manager, aiter(await manager.get_dataset_shard("d", 0)):
        await tq.checkpoint(tmp_path / "saved")
    async with tqasync.open(restore=tmp_path / "saved") as restored:
        assert (await restored.status()).partitions == {}


@pytest.mark.parametrize("width", [1000, 200_000], ids=["small", "reserving"])
async def test_a_feed_and_a_pass_outlast_a_killed_controller(tmp_path, width):
    async def read_through_restarts(stream):
        seen = []
        async for batch, meta in stream:
            seen += batch["n"].tolist()
            if meta.step == 3:
                controller.restart()
        return seen

    rows, workers = numbers(24, width), Processes(1, buffer_size=6 * width)
    config = tqasync.DataConfig(execution_options=tqasync.ExecutionOptions(workers, batch_size=2))
    with restartable(tmp_path) as controller:
        async with tqasync.connect(controller.address, reconnect_timeout=30) as tq:
            async with tq.feed("p", rows, tasks=["t"], batch_size=2, workers=workers):
                assert await read_through_restarts(read(tq, batch_size=2)) == list(range(24))
            async with tqasync.DatasetManager(tq, {"d": rows}, config) as manager:
                shard = await manager.get_dataset_shard("d", 0)
                assert await read_through_restarts(shard) == list(range(24))
                assert await drain(shard) == list(range(24))
            assert (await tq.status()).bytes == 0


async def test_a_look_at_a_shard_changes_nothing_across_a_killed_controller(tmp_path):
    with restartable(tmp_path) as controller:
        async with (
            tqasync.connect(controller.address, reconnect_timeout=30) as tq,
            tqasync.DatasetManager(tq, {"d": iter(numbers(8))}, world_size=2) as manager,
        ):
            shards = [
                await manager.get_dataset_shard("d", rank, batch_size=2, epoch=0) for rank in (0, 1)
            ]
            async with aiter(shards[0]) as look:
                await anext(look)
            assert await drain(shards[1]) == [2, 3, 6, 7]
            controller.restart()
            assert await drain(shards[0]) == [0, 1, 4, 5]
