"""`checkpoint` saves a queue's rows and progress, and `restore` brings them back."""

import asyncio
import itertools
import os
import subprocess
import sys
from collections import Counter
from contextlib import AsyncExitStack

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import tqasync
from tests.backends import stores
from tests.backends.rows import drain, everything, numbers_in, rows, stream
from tests.cli.test_serve import serve  # noqa: F401
from tests.server.test_units import unit_for
from tqasync import ConfigError, DataLost, Full, NotFound, Rank
from tqasync._client import checkpoints
from tqasync._client.writes.client import WriteClient


@pytest.fixture
def url(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
async def saved(tq, url):
    """A checkpoint of rows 0 to 3, sealed."""
    await tq.put("p", rows(range(4)))
    await tq.seal("p")
    await tq.checkpoint(url)
    return url


async def test_a_checkpoint_goes_to_any_backend_and_back(tq, storage, url):
    data = {"ids": [torch.arange(3), torch.arange(0)], "text": ["a", None], **rows([0, 1])}
    await tq.set_version("p", 2)
    await tq.put("p", data, keys=["a", "b"], tags=[{"k": [1]}, {}], groups=[7, 7], group_size=2)
    await tq.checkpoint(url)
    async with tqasync.open(restore=url, **storage) as there:
        await asyncio.gather(*(there.put("p", rows([n])) for n in range(2, 20)))
        await there.checkpoint(url)
    async with tqasync.open(restore=url) as back:
        assert sorted(await everything(back)) == list(range(20))
        meta = await back.find("p", keys=["a", "b"])
        assert (meta.tags, meta.groups, meta.versions) == (({"k": [1]}, {}), (7, 7), (2, 2))
        batch = await back.get(meta)
        assert [row.tolist() for row in batch["ids"].unbind()] == [[0, 1, 2], []]
        assert list(batch["text"]) == ["a", None]
        assert (await back.status()).partitions["p"].version == 2


@pytest.mark.server
async def test_a_checkpoint_goes_to_an_object_store_and_back(tq, s3_server):
    settings = stores.Bucket(s3_server).settings
    url = f"{settings['storage']}/run[1]/step*"  # which is no pattern
    options = settings["storage_options"] | {"patience": 30}
    with pytest.raises(NotFound, match="no checkpoint was completed"):
        await tq.restore(url, storage_options=options)
    for numbers in (range(3), range(3, 9)):
        await tq.put("p", rows(numbers, 500_000))
        await tq.checkpoint(url, storage_options=options)
    async with tqasync.open(restore=url, storage_options=options) as restored:
        assert await everything(restored) == list(range(9))


async def test_a_path_with_brackets_is_no_pattern_where_files_cannot_be_renamed(tq, tmp_path):
    class Copying(LocalFileSystem):
        protocol, mv = "copying", fsspec.AbstractFileSystem.mv

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("copying://")

    await tq.put("p", rows(range(3)))
    folder = tmp_path / "run[1]"
    fsspec.register_implementation("copying", Copying, clobber=True)
    await tq.checkpoint(f"copying://{folder}")
    assert os.listdir(folder) == ["queue.tqasync"]
    async with tqasync.open(restore=folder) as restored:
        assert await everything(restored) == [0, 1, 2]


async def test_prompts_that_were_not_finished_come_back(tq, url):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", rows(range(4)))
    await tq.seal("p")
    async with stream(tq, 1, ack="manual") as prompts:
        metas = [(await anext(prompts))[1] for _ in range(4)]
        await tq.ack(metas[0])
        await tq.put("out", rows([2]), consumes=metas[2])
        async with tq.group("out", "under way", consumes=metas[3]) as group:
            await group.put(rows([3]))
            await tq.checkpoint(url)
    async with tqasync.open(restore=url) as restored:
        assert await drain(restored, 1) == [1, 3]
        assert numbers_in(await restored.get(await restored.find("out"))) == [2]


async def test_ranks_resume_at_the_first_unfinished_step(tq, url):
    await tq.put("p", rows(range(12)))
    await tq.seal("p")
    async with stream(tq, 2, rank=Rank(0, 2)) as fast, stream(tq, 2, rank=Rank(1, 2)) as slow:
        for batches in (fast, fast, fast, slow, slow):
            await anext(batches)
        await tq.checkpoint(url)
    async with tqasync.open(restore=url) as restored:
        both = await asyncio.gather(*(drain(restored, 2, rank=Rank(rank, 2)) for rank in (0, 1)))
        assert both == [[4, 5, 8, 9], [6, 7, 10, 11]]
    async with tqasync.open(restore=url) as restored:
        batches = stream(restored, 4, rank=Rank(0, 1))
        steps = [(meta.step, numbers_in(batch)) async for batch, meta in batches]
        assert steps == [(1, [4, 5, 6, 7]), (2, [8, 9, 10, 11])]


@pytest.mark.parametrize(
    ("sampler", "options"),
    [("fifo", {}), ("shuffle", {}), ("group", {}), ("priority", {"max_times_sampled": 3})],
)
async def test_a_sampler_goes_on_as_it_would_have(tq, url, sampler, options):
    sampling = {"sampler": sampler, "sampler_options": options, "rank": Rank(0, 1)}
    meta = await tq.put(
        "p", None, tags=[{"priority": 1 + n % 3} for n in range(40)],
        groups=[n // 2 for n in range(40)], group_size=2,
    )  # fmt: skip
    async with stream(tq, 2, **sampling) as batches:
        waiting = asyncio.create_task(anext(batches))
        for start in (30, 10, 20, 0):  # so that rows become ready in another order than their ids'
            await tq.update(meta[start : start + 10], rows(range(start, start + 10)))
        await tq.seal("p")
        first = numbers_in((await waiting)[0])
        unacked = numbers_in((await anext(batches))[0])
        await tq.checkpoint(url)
        rest = [n async for batch, _ in batches for n in numbers_in(batch)]
    assert set(Counter(first + unacked + rest).values()) == {options.get("max_times_sampled", 1)}
    async with tqasync.open(restore=url) as restored:
        assert await drain(restored, 2, **sampling) == unacked + rest


async def test_a_checkpoint_under_traffic_has_each_row_in_one_partition(url):
    async def produce(tq):
        for n in itertools.count():
            await tq.put("p", rows([n], 4000))

    async def forward(tq):
        async for batch, meta in stream(tq, 2):
            await tq.put("out", rows(numbers_in(batch)), consumes=meta)
            moved.set()

    moved = asyncio.Event()
    async with tqasync.open() as tq:
        await tq.declare("p", tasks=["t"], capacity="200KB")
        traffic = [asyncio.create_task(work(tq)) for work in (produce, forward)]
        for attempt in range(5):
            moved.clear()
            await moved.wait()
            await asyncio.gather(*(tq.checkpoint(url / str(attempt)) for _ in range(2)))
        for task in traffic:
            task.cancel()
        await asyncio.wait(traffic)
    for attempt in range(5):
        async with tqasync.open(restore=url / str(attempt)) as restored:
            await restored.seal("p")
            done = numbers_in(await restored.get(await restored.find("out")))
            numbers = done + await drain(restored, 2)
            assert numbers == list(range(len(numbers)))


async def test_waiting_clients_stay_connected_through_a_restore(saved):
    async with tqasync.open() as tq, tqasync.connect(tq.address) as other, stream(other) as batches:
        waiting = asyncio.create_task(anext(batches))
        await asyncio.sleep(0)
        await other.status()
        await tq.restore(saved)
        assert numbers_in((await waiting)[0]) == [0, 1, 2, 3]
        assert await anext(batches, None) is None


async def test_an_earlier_meta_cannot_touch_a_restored_row(saved):
    async with tqasync.open() as tq:
        earlier = await tq.put("p", {"other": ["kind"]})
        await tq.clear("p")
        await tq.restore(saved)
        assert (await tq.find("p")).ids[0] == earlier.ids[0]
        with pytest.raises(NotFound, match="before a restore"):
            await tq.clear(earlier)
        assert await everything(tq) == [0, 1, 2, 3]


async def test_an_update_in_flight_cannot_touch_a_restored_row(saved, monkeypatch):
    store = WriteClient._commit

    async def restore_and_store(*arguments):
        await tq.clear("p")
        await tq.restore(saved)
        monkeypatch.setattr(WriteClient, "_commit", store)
        return await store(*arguments)

    async with tqasync.open() as tq:
        earlier = await tq.put("p", rows([7]))
        monkeypatch.setattr(WriteClient, "_commit", restore_and_store)
        with pytest.raises(NotFound, match="before a restore"):
            await tq.update(earlier, rows([9]))
        assert await everything(tq) == [0, 1, 2, 3]


async def test_a_restore_is_journaled(saved, controller):
    async with tqasync.connect(controller.address) as tq:
        await tq.restore(saved)
        controller.restart()
        assert await drain(tq) == [0, 1, 2, 3]


async def test_a_queue_with_rows_or_without_room_refuses_a_restore(tq, saved):
    with pytest.raises(ConfigError, match=r"only an empty queue.*partition 'p' has 4 rows"):
        await tq.restore(saved)
    with pytest.raises(Full, match=r"cannot restore .* raise `capacity`"):
        await tqasync.open(restore=saved, capacity=1000)


@pytest.mark.parametrize(
    ("corrupt", "error", "message"),
    [
        (lambda data: data[:20] + b"\2" + data[21:], ConfigError, "format 2.*upgrade"),
        (lambda data: data[:-1], DataLost, "not as long as its index says"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), DataLost, "frame 2 fails its checksum"),
        (lambda data: data[:100], DataLost, "ends too early"),
        (lambda data: b"PK" + data, DataLost, "does not begin as a checkpoint does"),
    ],
)
async def test_a_bad_file_is_refused_by_name_and_changes_nothing(saved, corrupt, error, message):
    file = saved / "queue.tqasync"
    file.write_bytes(corrupted := corrupt(file.read_bytes()))
    async with tqasync.open() as tq:
        with pytest.raises(error, match=f"cannot restore file://{saved}: .*{message}"):
            await tq.restore(saved)
        assert not (await tq.status()).partitions
    assert file.read_bytes() == corrupted


async def test_lost_rows_fail_a_checkpoint_and_leave_the_last_one(tq, saved):
    async with unit_for(tq), tqasync.connect(tq.address) as client:
        await client.put("q", rows([9]))
    with pytest.raises(DataLost, match="storage has lost some rows"):
        await tq.checkpoint(saved)
    assert [path.name for path in saved.iterdir()] == ["queue.tqasync"]
    async with tqasync.open(restore=saved) as restored:
        assert list((await restored.status()).partitions) == ["p"]
    await tq.clear(await tq.find("q", lost=True))
    await tq.checkpoint(saved)


@pytest.mark.server
async def test_a_full_disk_fails_a_checkpoint_and_leaves_the_last_one(tq, small_disk):
    await tq.put("p", rows(range(4)))
    await tq.checkpoint(small_disk)
    await tq.put("large", rows(range(4), 250_000))
    with pytest.raises(Full, match="is full"):
        await tq.checkpoint(small_disk)
    assert [path.name for path in small_disk.iterdir()] == ["queue.tqasync"]
    assert numbers_in(await tq.get(await tq.find("large"))) == [0, 1, 2, 3]
    async with tqasync.open(restore=small_disk) as restored:
        assert await everything(restored) == [0, 1, 2, 3]


async def test_a_cancelled_checkpoint_is_whole_or_absent_and_holds_nothing(tq, url):
    await tq.put("p", rows(range(4)))
    for calls in itertools.count(step=3):
        saving = asyncio.create_task(tq.checkpoint(url / str(calls)))
        for _ in range(calls):
            await tq.status()
        saving.cancel()
        await asyncio.wait([saving])
        assert {path.name for path in url.glob(f"{calls}/*")} <= {"queue.tqasync"}
        if not saving.cancelled():
            break
    await tq.clear("p")
    assert (await tq.status()).bytes == 0


async def test_a_checkpoint_that_is_cancelled_as_it_ends_holds_up_no_other(tq, url, monkeypatch):
    saving, close = asyncio.create_task(tq.checkpoint(url)), checkpoints._Folder.close

    async def cancel_and_close(*arguments):
        saving.cancel()
        await close(*arguments)

    monkeypatch.setattr(checkpoints._Folder, "close", cancel_and_close)
    await asyncio.wait([saving])
    await tq.checkpoint(url, timeout=0)


async def test_a_restore_whose_unit_has_gone_restores_nothing(saved, monkeypatch):
    copy_in, unit = checkpoints.CheckpointClient._copy_in, AsyncExitStack()

    async def copy_in_and_lose(*arguments):
        await copy_in(*arguments)
        await unit.aclose()

    monkeypatch.setattr(checkpoints.CheckpointClient, "_copy_in", copy_in_and_lose)
    async with tqasync.open() as tq, unit:
        await unit.enter_async_context(unit_for(tq))
        async with tqasync.connect(tq.address) as client:
            with pytest.raises(DataLost, match="restore it again"):
                await client.restore(saved)
        await tq.restore(saved)
        assert await everything(tq) == [0, 1, 2, 3]


@pytest.mark.parametrize("location", ["", 7, "nonsense://x", "host:6379"])
async def test_a_bad_location_is_refused(tq, location):
    with pytest.raises(ConfigError):
        await tq.checkpoint(location)


def test_the_command_line_saves_and_restores_a_checkpoint(serve, url, tmp_path):  # noqa: F811
    with tqasync.sync.open() as tq:
        tq.put("p", rows(range(4)))
        command = [sys.executable, "-m", "tqasync", "checkpoint", url, "--address", tq.address]
        subprocess.run(command, check=True, timeout=60)
    serve("--restore", url, "--state-dir", tmp_path / "state", "--address-file", tmp_path / "at")
    with tqasync.sync.connect((tmp_path / "at").read_text()) as tq:
        assert numbers_in(tq.get(tq.find("p"))) == [0, 1, 2, 3]
