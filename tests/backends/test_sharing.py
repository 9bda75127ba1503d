"""Concurrent small puts share a blob, and each keeps its own fate."""

import asyncio
import shutil

import pytest

import tqasync
from tests.backends.rows import everything, rows
from tests.backends.stores import Files

ROW = 8 + 4 * 256


@pytest.fixture
def disk(tmp_path):
    return Files(tmp_path / "store")


@pytest.fixture
async def tq(disk):
    async with tqasync.open(capacity="64MB", **disk.settings) as queue:
        yield queue


def put_each(tq, numbers, partition="p", **arguments):
    return [asyncio.create_task(tq.put(partition, rows([n]), **arguments)) for n in numbers]


async def fill_up(tq, *, room):
    """Leaves room for so many rows in a partition of 1 MB, until the returned rows are cleared."""
    await tq.declare("p", tasks=["t"], capacity="1MB")
    return await tq.put("p", rows(range(1000, 1000 + (1 << 20) // ROW - room)))


async def test_a_shared_blob_counts_once_and_goes_with_its_last_row(tq, disk):
    first, *others = await asyncio.gather(*put_each(tq, range(50)))
    assert len(disk.blobs()) == 1
    assert await everything(tq) == list(range(50))
    for meta in others:
        await tq.clear(meta)
    assert (await tq.status()).bytes == 50 * ROW
    assert await everything(tq) == [0]
    await tq.clear(first)
    assert (await tq.status()).bytes == 0
    await disk.holds_only([])


async def test_partitions_share_no_blob(tq, disk):
    await asyncio.gather(*put_each(tq, range(5)), *put_each(tq, range(5), "q"))
    assert len(disk.blobs()) == 2


async def test_a_refused_put_takes_no_other_with_it(tq, disk):
    kept = await tq.put("p", rows([0]), keys=["kept"])
    await tq.seal("p")
    refused, updated = await asyncio.gather(
        tq.put("p", rows([1])), tq.put("p", rows([2]), keys=["kept"]), return_exceptions=True
    )
    assert isinstance(refused, tqasync.Sealed)
    assert updated.ids == kept.ids
    assert await everything(tq) == [2]
    await tq.clear("p")
    await disk.holds_only([])


@pytest.mark.parametrize("cancelled", [[0], [1, 2], [0, 1, 2]])
async def test_a_cancelled_put_takes_no_other_with_it(tq, disk, cancelled):
    await tq.put("p", rows([9]))
    puts = put_each(tq, range(3))
    await asyncio.sleep(0)  # all have joined the blob, and none has been committed
    for n in cancelled:
        puts[n].cancel()
    await asyncio.wait(puts)
    assert await everything(tq) == [9, *(n for n in range(3) if n not in cancelled)]
    await tq.clear("p")
    await disk.holds_only([])


async def test_a_blob_stays_for_a_waiting_put_after_its_rows_have_gone(tq, disk):
    await fill_up(tq, room=1)
    before = len(disk.blobs())
    async with tqasync.connect(tq.address) as client:  # a client's first puts are committed singly
        first, second = put_each(client, range(2))
        impatient = asyncio.create_task(client.put("p", rows([2]), timeout=0))
        with pytest.raises(tqasync.Timeout):
            await impatient
        assert len(disk.blobs()) == before + 1
        assert not second.done()
        await tq.clear(await first)
        await second
    assert (await everything(tq))[-1] == 1
    await tq.clear("p")
    await disk.holds_only([])


async def test_a_blob_goes_when_its_writer_leaves_with_puts_waiting(tq, disk):
    await fill_up(tq, room=1)
    before = disk.blobs()
    async with tqasync.connect(tq.address) as client:
        first, second = put_each(client, range(2))
        meta = await first
    with pytest.raises(tqasync.Disconnected):
        await second
    await tq.clear(meta)
    await disk.holds_only(before)


async def test_a_failed_upload_fails_each_of_its_puts(tq, disk):
    shutil.rmtree(disk.settings["storage"])
    errors = await asyncio.gather(*put_each(tq, range(3)), return_exceptions=True)
    assert all(isinstance(error, tqasync.Error) for error in errors)
    assert (await tq.status()).bytes == 0
