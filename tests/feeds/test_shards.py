"""`DatasetManager` and its shards: splitting, passes, and managers that share a pool."""

import asyncio
import pickle
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

import tqasync
from tests.client.forked import child
from tests.feeds import pieces
from tests.feeds.pieces import drain, numbers, real
from tqasync import DataConfig, DatasetManager, ExecutionOptions, Processes, Rank

BUFFER, ROWS = 8_000, 80  # of 1,000 bytes, and so ten buffers


def manage(tq, world_size=2, split=("train",), **options):
    """Two datasets of ten times their buffer."""
    options = {"workers": Processes(1, buffer_size=BUFFER), "batch_size": 2} | options
    datasets = {"train": numbers(ROWS, 1000), "valid": numbers(ROWS, 1000)}
    return DatasetManager(tq, datasets, DataConfig(split, ExecutionOptions(**options)), world_size)


def share(rank, ranks=2):
    return [n for n in range(ROWS) if n // 2 % ranks == rank]


async def take(manager, name, rank, **arguments):
    return await drain(await manager.get_dataset_shard(name, rank, **arguments))


async def is_empty(tq):
    status = await tq.status()
    return (status.partitions, status.bytes) == ({}, 0)


async def test_101_rows_over_4_ranks_arrive_once_each_in_equally_many_steps(tq):
    async def batches(rank):
        shard = await manager.get_dataset_shard("d", rank, batch_size=5)
        return [real(batch, meta) async for batch, meta in shard]

    async with DatasetManager(tq, {"d": numbers(101)}, world_size=4) as manager:
        ranks = await asyncio.gather(*map(batches, range(4)))
        assert [len(steps) for steps in ranks] == [6] * 4
        assert sorted(n for steps in ranks for batch in steps for n in batch) == list(range(101))
        assert await is_empty(tq)
        dropping = [take(manager, "d", rank, batch_size=5, tail="drop") for rank in range(4)]
        assert [len(batches) for batches in await asyncio.gather(*dropping)] == [25] * 4


async def test_ranks_may_come_one_after_another_over_two_epochs(tq):
    async with manage(tq, shuffle=True) as manager:
        shards = [await manager.get_dataset_shard("train", rank) for rank in (0, 1)]
        late = [await drain(shards[1]), await drain(shards[1])]
        early = [await drain(shards[0]), await take(manager, "train", 0)]
        assert await is_empty(tq)
    for epoch in (0, 1):
        assert sorted(early[epoch] + late[epoch]) == list(range(ROWS))
    assert early[0] != early[1]


async def test_ranks_may_ask_for_datasets_in_opposite_orders(tq):
    async def rank(number, names):
        return [await take(manager, name, number) for _ in range(2) for name in names]

    async with manage(tq, split="all") as manager:
        both = await asyncio.gather(rank(0, ["train", "valid"]), rank(1, ["valid", "train"]))
    assert both == [[share(0)] * 4, [share(1)] * 4]


async def test_one_rank_alone_validates_in_mid_epoch_within_the_buffers(tq):
    barrier = asyncio.Barrier(2)

    async def rank(number):
        seen = []
        async for batch, meta in await manager.get_dataset_shard("train", number):
            seen += real(batch, meta)
            if number == 0 and meta.step in (3, 11):
                assert await take(manager, "valid", 0) == list(range(ROWS))
            assert (await tq.status()).bytes <= 2 * BUFFER
            await barrier.wait()  # as a collective would
        return seen

    async with manage(tq) as manager:
        for _ in range(2):
            assert await asyncio.gather(rank(0), rank(1)) == [share(0), share(1)]
        assert await is_empty(tq)


@pytest.mark.parametrize("ordered", [True, False])
async def test_passes_that_fill_a_small_queue_cannot_starve_another(ordered):
    async with tqasync.open(capacity=16_000) as tq, manage(tq, 6, (), ordered=ordered) as manager:
        paused = [aiter(await manager.get_dataset_shard("train", rank)) for rank in range(6)]
        for stream in paused:
            await anext(stream)
        rows = await take(manager, "valid", 0)
        assert (rows if ordered else sorted(rows)) == list(range(ROWS))
        for stream in paused:
            await stream.aclose()


async def test_after_a_break_the_next_iteration_is_a_whole_new_pass(tq):
    async def rank(number):
        shard = await manager.get_dataset_shard("train", number)
        async for _, meta in shard:
            if meta.step == 2 + number:
                break
        return await drain(shard)

    async with manage(tq) as manager:
        assert await asyncio.gather(rank(0), rank(1)) == [share(0), share(1)]
        assert await is_empty(tq)


async def test_a_rank_that_breaks_out_holds_up_neither_the_others_nor_memory(tq):
    async with manage(tq) as manager:
        async with aiter(await manager.get_dataset_shard("train", 0)) as stream:
            await anext(stream)
        seen = []
        async for batch, meta in await manager.get_dataset_shard("train", 1):
            seen += real(batch, meta)
            assert (await tq.status()).bytes <= 2 * BUFFER
        assert seen == share(1)
        assert await is_empty(tq)


async def test_an_earlier_iteration_raises_once_its_rank_has_moved_on(tq):
    async with manage(tq, 1) as manager:
        shard = await manager.get_dataset_shard("train", 0)
        async with aiter(shard) as earlier:
            assert await drain(shard) == list(range(ROWS))
            with pytest.raises(tqasync.LeaseLost, match="has begun another pass"):
                await anext(earlier)


async def test_replicas_get_the_same_rows(tq):
    ranks = [Rank(dp_rank, 2, replica, 2) for dp_rank in (0, 1) for replica in (0, 1)]
    async with manage(tq, 4) as manager:
        rows = await asyncio.gather(*[take(manager, "train", rank) for rank in ranks])
        assert rows == [share(0), share(0), share(1), share(1)]
        rows = await asyncio.gather(*[take(manager, "valid", rank) for rank in ranks[2:]])
        assert rows == [list(range(ROWS))] * 2
        assert await is_empty(tq)


def load(pipe, pickled):
    with tqasync.StreamingDataLoader(pickle.loads(pickled), num_workers=1) as loader:
        pipe.send([[n for batch, meta in loader for n in real(batch, meta)] for _ in range(2)])


async def test_a_shard_works_in_a_loader_here_and_in_another_process(tq):
    async with manage(tq) as manager:
        own, other = [await manager.get_dataset_shard("train", rank) for rank in (0, 1)]
        with child(load, pickle.dumps(other)) as peer:
            loader = tqasync.StreamingDataLoader(own)  # it blocks the manager's loop
            for _ in range(2):
                assert [n for batch, meta in loader for n in real(batch, meta)] == share(0)
            assert peer.hear() == [share(1)] * 2


async def test_set_epoch_chooses_the_shuffle(tq):
    async with manage(tq, 1, shuffle=True) as manager:
        shard = await manager.get_dataset_shard("train", 0)
        first, second = await drain(shard), await drain(shard)
        shard.set_epoch(0)
        assert await drain(shard) == first != second


@pytest.fixture
async def ranks(tq):
    """Builds each rank's own connection and manager, as under torchrun."""
    async with AsyncExitStack() as stack:

        async def build(**options):
            queue = await stack.enter_async_context(tqasync.connect(tq.address))
            return await stack.enter_async_context(manage(queue, **options))

        yield build


async def test_every_rank_may_build_the_manager_and_one_pool_feeds_them(tq, ranks):
    async def pids(manager, rank):
        return {*await drain(await manager.get_dataset_shard("train", rank), "pid")}

    managers = [await ranks(transform=pieces.with_pid) for _ in range(2)]
    rows = await asyncio.gather(
        *[take(manager, "train", rank) for rank, manager in enumerate(managers)]
    )
    assert rows == [share(0), share(1)]
    second, first = await pids(managers[1], 1), await pids(managers[0], 0)
    assert len(first | second) == 1


async def test_the_others_raise_if_the_pools_owner_leaves_early(tq, ranks):
    owner, other = await ranks(), await ranks()
    async with aiter(await owner.get_dataset_shard("train", 0)) as first:
        await anext(first)
        second = aiter(await other.get_dataset_shard("train", 1))
        await anext(second)
    await owner.aclose()
    with pytest.raises(tqasync.ProducerFailed, match=r"owner.* left it before batch"):
        await drain(second)
    await second.aclose()
    await other.aclose()
    assert await is_empty(tq)


async def test_an_owner_that_has_finished_may_leave(tq, ranks):
    owner, other = await ranks(), await ranks()
    assert await take(owner, "train", 0) == share(0)
    await owner.aclose()
    assert await take(other, "train", 1) == share(1)
    assert await take(other, "train", 1) == share(1)


async def test_managers_that_disagree_are_refused(ranks):
    await ranks()
    with pytest.raises(tqasync.ConfigError, match=r"dataset 'train'.* shuffle=False, not True"):
        await ranks(shuffle=True)


@pytest.mark.parametrize("other", [{"batch_size": 5}, {"sampler": "shuffle"}, {"tail": "drop"}])
async def test_a_late_rank_cannot_cut_a_pass_in_another_way(tq, other):
    async with DatasetManager(tq, {"d": numbers(40)}, world_size=2) as manager:
        await take(manager, "d", 0, batch_size=3)
        with pytest.raises(tqasync.ConfigError, match=f"ranks that began .*{next(iter(other))}="):
            await take(manager, "d", 1, **{"batch_size": 3} | other)


async def test_closing_stops_every_worker_and_frees_every_byte(tq, left_running):
    async with manage(tq) as manager:
        shard = await manager.get_dataset_shard("train", 0)
        stream = aiter(shard)
        await anext(stream)
    assert left_running() == []
    assert await is_empty(tq)
    for reading in (stream, aiter(shard)):
        with pytest.raises(tqasync.ProducerFailed, match="feeds dataset 'train' is closed"):
            await drain(reading)
        await reading.aclose()


async def test_a_raising_transform_reaches_every_rank(tq):
    async with manage(tq, transform=pieces.raise_at_10) as manager:
        for rank in (0, 1):
            with pytest.raises(tqasync.ProducerFailed, match="row 10 is bad"):
                await take(manager, "train", rank)


async def test_an_iterator_gives_one_pass_and_an_empty_dataset_ends(tq):
    async with DatasetManager(tq, {"once": iter(numbers(3)), "none": []}) as manager:
        assert await take(manager, "none", 0) == []
        assert await take(manager, "once", 0) == [0, 1, 2]
        with pytest.raises(tqasync.ProducerFailed, match="gives its rows only once"):
            await take(manager, "once", 0)


async def test_a_shard_takes_stream_arguments(tq):
    rows = [{"ids": [1] * n, "text": "x"} for n in (1, 3)]
    async with DatasetManager(tq, {"d": rows}) as manager:
        shard = await manager.get_dataset_shard("d", 0, pad={"ids": 0})
        ((batch, _),) = [item async for item in shard]
        assert (batch["ids"].tolist(), list(batch["text"])) == ([[1, 0, 0], [1, 1, 1]], ["x"] * 2)
        shard = await manager.get_dataset_shard("d", 0, fields=["text"], batch_size=1)
        assert [list(batch.keys()) async for batch, _ in shard] == [["text"]] * 2


async def test_a_config_can_be_overridden(tq):
    class Own(DataConfig):
        @staticmethod
        def default_ingest_options():
            return ExecutionOptions(batch_size=3)

        def configure(self, datasets, world_size, worker_node_ids):
            ingests = super().configure(datasets, world_size, worker_node_ids)
            options = replace(ingests["d"].options, transform=pieces.with_pid)
            return {"d": ingests["d"]._replace(split=False, options=options)}

    async with DatasetManager(tq, {"d": numbers(4)}, Own(), 2) as manager:
        shard = await manager.get_dataset_shard("d", 1)
        assert [len(batch["pid"]) async for batch, _ in shard] == [3, 1]


async def test_pools_leave_the_cpus_of_training_free(tq):
    config = DataConfig(execution_options=ExecutionOptions(Processes(3), pieces.with_pid, 1))
    config.set_train_total_resources(10_000, 0)
    async with DatasetManager(tq, {"d": numbers(30)}, config) as manager:
        assert len({*await drain(await manager.get_dataset_shard("d", 0), "pid")}) == 1


async def test_bad_names_and_ranks_are_refused(tq):
    with pytest.raises(tqasync.ConfigError, match="datasets_to_split names 'trian'"):
        manage(tq, split=["trian"])
    with pytest.raises(tqasync.ConfigError, match="datasets_to_split must be a list"):
        DataConfig("train")
    with pytest.raises(tqasync.ConfigError, match="execution_options names 'e'"):
        DatasetManager(tq, {"d": []}, DataConfig(execution_options={"e": ExecutionOptions()}))
    async with manage(tq) as manager:
        with pytest.raises(tqasync.NotFound, match="no dataset 'test'"):
            await manager.get_dataset_shard("test", 0)
        for rank in (2, -1, Rank(0, 3), Rank(0, None)):
            with pytest.raises(tqasync.ConfigError, match=r"(?i)rank"):
                await manager.get_dataset_shard("train", rank)
    with pytest.raises(tqasync.ConfigError, match="is not open"):
        await manager.get_dataset_shard("train", 0)


def test_a_manager_works_without_await():
    with tqasync.sync.open() as tq, tqasync.sync.DatasetManager(tq, {"d": numbers(5)}) as manager:
        shard = manager.get_dataset_shard("d", 0, batch_size=2)
        assert [batch["n"].tolist() for batch, _ in shard] == [[0, 1], [2, 3], [4]]


async def test_a_subclass_of_the_options_may_have_its_own_constructor(tq):
    class Pairs(ExecutionOptions):
        def __init__(self):
            super().__init__(batch_size=2)

    config = DataConfig(execution_options=Pairs())
    async with DatasetManager(tq, {"train": numbers(4, 8)}, config) as manager:
        shard = await manager.get_dataset_shard("train", 0)
        assert [len(meta) async for _, meta in shard] == [2, 2]


def test_a_blocking_manager_opens_with_its_first_shard_and_closes_later(left_running):
    with tqasync.sync.open() as tq:
        manager = tqasync.sync.DatasetManager(tq, {"d": numbers(5)})
        shard = manager.get_dataset_shard("d", 0)
        for _ in range(2):
            assert [batch["n"].tolist() for batch, _ in shard] == [[0, 1, 2, 3, 4]]
        manager.close()
        assert left_running() == []
        assert not tq.status().partitions
        with pytest.raises(tqasync.ConfigError, match="is not open any more"):
            manager.get_dataset_shard("d", 0)
