"""What does not fit in memory goes to another backend."""

import asyncio
import gc
import weakref

import pytest
import torch

import tqasync
from tests.backends.rows import drain, everything, rows
from tests.backends.stores import Files


@pytest.fixture
def disk(tmp_path):
    return Files(tmp_path / "spill")


def spilling(store, **settings):
    url, options = store.settings["storage"], store.settings.get("storage_options")
    return tqasync.open(capacity="1MB", spill=url, storage_options=options, **settings)


async def test_puts_go_on_beyond_memory_and_all_comes_back(store, shared_memory):
    async with spilling(store, shared_memory=shared_memory) as tq:
        await tq.declare("p", tasks=["t"])
        await tq.put("p", rows(range(8), 10_000))
        assert not store.blobs()
        await asyncio.gather(*(tq.put("p", rows([n], 10_000), timeout=0) for n in range(8, 40)))
        await tq.put("p", rows(range(40, 100), 10_000), timeout=0)
        await tq.seal("p")
        assert store.blobs()
        assert sorted(await drain(tq, 30)) == list(range(100))
        await store.holds_only([])
    assert not store.names()


async def test_puts_wait_once_the_spill_is_used_too(disk):
    async with spilling(disk, spill_capacity="2MB") as tq:
        assert (await tq.status()).capacity == 3 << 20
        metas = [await tq.put("p", rows([n], 25_000), timeout=0) for n in range(31)]
        with pytest.raises(tqasync.Timeout, match="capacity of 3 MB"):
            await tq.put("p", rows([31], 25_000), timeout=0)
        await tq.clear(metas[-1])
        await tq.put("p", rows([31], 25_000), timeout=0)
        assert await everything(tq) == [*range(30), 31]


async def test_memory_is_used_again_once_it_has_room(disk):
    async with spilling(disk) as tq:
        await tq.put("p", rows(range(60), 10_000))
        await tq.clear("p")
        await disk.holds_only([])
        await tq.put("p", rows(range(20), 10_000))
        assert not disk.blobs()


async def test_spilled_bytes_carry_a_checksum(disk):
    async with spilling(disk) as tq:
        meta = await tq.put("p", rows([0], 300_000))
        [name] = disk.blobs()
        disk.write(name, disk.read(name)[:-1] + b"\xff")
        with pytest.raises(tqasync.DataLost, match="checksum") as raised:
            await tq.get(meta)
        assert raised.value.ids == meta.ids


async def test_loader_workers_read_from_memory_and_spill(disk):
    async with spilling(disk) as tq:
        await tq.put("p", rows(range(60), 10_000))
        await tq.seal("p")
        dataset = tqasync.StreamingDataset(tq.address, "p", task="t", fields=["n"], batch_size=7)
        with tqasync.StreamingDataLoader(dataset, num_workers=1) as loader:
            assert [n for batch, _ in loader for n in batch["n"].tolist()] == list(range(60))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spill_capacity": "1GB"}, "needs a place to spill to"),
        ({"spill": "memory://"}, "outside memory"),
        ({"spill": "b", "storage": "a"}, "only storage memory:// spills"),
        ({"spill": "nowhere://"}, "unknown storage scheme"),
    ],
)
async def test_a_spill_that_cannot_work_is_refused(settings, message):
    with pytest.raises(tqasync.ConfigError, match=message):
        await tqasync.open(**settings)


@pytest.mark.parametrize("width", [10_000, 1_000_000])
async def test_a_put_that_a_full_arena_refused_keeps_no_tensor(tmp_path, shared_memory, width):
    """A reference cycle would keep it until a full garbage collection, which torch makes rare."""
    settings = {"capacity": "16KB", "spill": str(tmp_path), "shared_memory": shared_memory}
    async with tqasync.open(**settings) as tq:
        rows = torch.ones(1, width)
        storage = weakref.ref(rows.untyped_storage())
        gc.disable()
        try:
            await tq.put("p", {"x": rows})
            del rows
            await tq.put("p", {"x": torch.ones(1, width)})  # for threads that keep their last job
            await tq.status()
            assert storage() is None
        finally:
            gc.enable()
